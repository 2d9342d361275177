"""The handle that each call returns in place of Gloo's own."""

from __future__ import annotations

import atexit
import functools
import threading
import time
import weakref
from typing import Any, Callable, Sequence

from .calls import bindings, torch


def inference_mode(is_on: bool) -> Any:
    """A tensor that is made while this is on can be written to only while it is on, and each thread has its own."""
    return torch.inference_mode(is_on) if hasattr(torch, "inference_mode") else torch.no_grad()


class Work:
    """Waits for Gloo's calls and then finishes the caller's, in whichever thread first asks for the result."""

    def __init__(
        self,
        handles: Sequence[Any],
        outputs: list[Any],
        finish: Callable[[], None] | None = None,
        tell: Callable[[], None] | None = None,
        can_be_polled: bool = True,
    ) -> None:
        """`tell` reports that Gloo's own Work would not have done. Some of those complete only in `wait`."""
        if type(self) is not Work:
            super().__init__()
        self.outputs, self.is_over = outputs, False
        self.listed_in: dict[Work, Any] = {}
        self.last = handles[-1] if handles else None
        self._handles = [each for each in handles if each is not None]
        self._finish, self._tell, self.can_be_polled = finish, tell, can_be_polled
        self._lock = threading.Lock()
        self._future: Any = None
        self._error: Exception | None = None

    def wait(self, timeout: Any = None) -> bool:
        if self.is_over and not self._error:
            return True
        if not self._lock.acquire(timeout=timeout.total_seconds() if timeout else -1):
            raise RuntimeError("Operation timed out!")
        try:
            if self._error:
                raise self._error
            while self._handles:
                self._handles[0].wait(*([timeout] if timeout else []))
                del self._handles[0]
            if self._finish:
                self._finish()
                self._finish = None
                self._wait_for_streams()
            self.is_over = True
        except Exception as error:
            if not timeout:  # After the caller's own timeout the call goes on, and can be waited for again.
                self._error, self.is_over = error, True
            raise
        finally:
            self._lock.release()
            if self.is_over:
                self.listed_in.pop(self, None)
        return True

    def _wait_for_streams(self) -> None:
        for device in {each.device for each in self.outputs if each.is_cuda}:
            torch.cuda.current_stream(device).synchronize()

    def is_completed(self) -> bool:
        if not (self.is_over or self.can_be_polled):
            self.get_future()
        elif self._future is None and all(each.is_completed() for each in list(self._handles)):
            try:  # noqa: SIM105 - an error is kept for `wait`.
                self.wait()
            except Exception:
                pass
        return self.is_over

    def get_future(self) -> Any:
        if self._future is None:
            if self._tell:
                self._tell()
            # The callback runs in the thread that completes `started`, and its error becomes the future's.
            started = torch.futures.Future()
            self._future = started.then(self._wait_for_result)
            _in_background(functools.partial(started.set_result, None))
        return self._future

    def _wait_for_result(self, _: Any) -> list[Any]:
        with inference_mode(True):  # Gloo's reduce-scatter writes its output in `wait`.
            self.wait()
        self._wait_for_streams()
        return self.outputs

    def result(self) -> list[Any]:
        self.wait()
        return self.outputs

    def exception(self) -> Exception | None:
        return self._error

    def is_success(self) -> bool:
        return self._error is None

    def synchronize(self) -> None:
        self.wait()

    def _source_rank(self) -> Any:
        last: Any = self.last
        return last._source_rank() if hasattr(last, "_source_rank") else last.source_rank()

    source_rank = _source_rank

    def for_cpp(self) -> Any:
        """The same as a Work that C++ can keep."""
        if hasattr(bindings(), "_create_work_from_future"):
            return bindings()._create_work_from_future(self.get_future())
        self.wait()
        return self.last  # It reduced the same values, in host memory if need be.


@functools.lru_cache(maxsize=None)
def work_class() -> type[Work]:
    """`Work`, which also counts as torch's where that can be subclassed."""
    return type("Work", (Work, bindings().Work), {}) if hasattr(bindings(), "_create_work_from_future") else Work


_waiters: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


def _in_background(function: Callable[[], None]) -> None:
    thread = threading.Thread(target=function, name="ddpdoctor-gloo", daemon=True)
    _waiters.add(thread)
    _join_waiters_at_exit()
    thread.start()


@functools.lru_cache(maxsize=None)
def _join_waiters_at_exit() -> None:
    atexit.register(_join_waiters)


def _join_waiters() -> None:
    """Let the threads that are ending do so, since one that returns from torch during Python's exit aborts it."""
    deadline = time.monotonic() + 1
    for thread in list(_waiters):
        thread.join(max(0, deadline - time.monotonic()))
