"""The doctor's view of one child: what it has told so far, and how it ended."""

from __future__ import annotations

import contextlib
import json
import os
import re
import signal
import time
from typing import Any, Callable, Mapping

from ddpdoctor.model.outcome import Outcome
from ddpdoctor.process.workspace import Closed, Workspace
from ddpdoctor.util.text import decode

POLL_SECONDS = 0.004
TAIL_BYTES = 64 * 1024
BOOKKEEPING = ("pid", "exit_code", "raising", "raised", "at", "returned")
FIRST_WINDOWS_CRASH = 0xC0000000
WINDOWS_CRASHES = {
    0xC0000005: "an access violation",
    0xC000001D: "an illegal instruction",
    0xC00000FD: "a stack overflow",
    0xC0000135: "a missing DLL",
    0xC0000409: "a fatal error in native code",
}

Timeouts = Mapping[str, float]
"""Seconds without progress by stage, and under "" for every other stage."""


class ChildProcess:
    """Follows one child through its journal, a file of JSON lines. `told` has the latest value of each key."""

    def __init__(self, workspace: Workspace, file_prefix: str = "") -> None:
        self.file_prefix = file_prefix or workspace.new_prefix()
        self.told: dict[str, Any] = {"stage": "start"}
        self.last_progress = time.monotonic()
        self.exit_code_of: Callable[[], int | None] = lambda: self.told.get("exit_code")
        self.kill: Callable[[], None] = lambda: None
        self.exit_code: int | None = None
        self._workspace = workspace
        self._bytes_read = {self.file_prefix: 0}

    def follow_first(self, file_prefix: str) -> None:
        """Also read the files that its process wrote under another prefix, before it got this request."""
        self._bytes_read = {file_prefix: 0, **self._bytes_read}

    def poll(self) -> None:
        """Read what it has told since the last call, and see whether it has exited."""
        if self._workspace.closed:
            raise Closed
        # The exit comes first, so that nothing told just before it is missed.
        self.exit_code = self.exit_code_of()
        for file_prefix, start in self._bytes_read.items():
            unread = _read(file_prefix + ".journal", start)
            whole_lines = unread[: unread.rfind(b"\n") + 1]
            self._bytes_read[file_prefix] += len(whole_lines)
            for line in whole_lines.splitlines():
                self.told.update(json.loads(line))
                self.last_progress = time.monotonic()

    def last_output(self) -> float:
        """The `time.monotonic()` at which it last printed something, or 0."""
        try:
            return time.monotonic() - (time.time() - os.path.getmtime(self.file_prefix + ".output"))
        except OSError:
            return 0.0

    @property
    def ending(self) -> str | None:
        """How it ended (returned, raised or crashed), or None while it runs."""
        for ending in ("raised", "returned"):
            if ending in self.told:
                return ending
        if self.exit_code is None:
            return None
        return "raised" if "raising" in self.told else "crashed"

    def timeout(self, timeouts: Timeouts) -> float:
        """The seconds for which its current stage may make no progress."""
        return timeouts.get(self.told["stage"], timeouts[""])

    def wait(self, timeouts: Timeouts, until: str = "returned") -> None:
        """Wait until it tells `until`, ends, or makes no progress for its current stage's timeout."""
        while True:
            self.poll()
            silence = time.monotonic() - self.last_progress
            if until in self.told or self.ending or silence > self.timeout(timeouts):
                return
            time.sleep(POLL_SECONDS)

    def outcome(self) -> Outcome:
        """What came of it. One that is still running counts as hung."""
        ending = self.ending or "hung"
        if ending == "crashed":
            time.sleep(0.05)  # Its last words may still be in the pipe.
        errors = {
            "raised": self.told.get("raising", ""),
            "crashed": self._how_it_died(),
            "hung": f"no progress for {time.monotonic() - self.last_progress:.0f} s",
        }
        return Outcome(
            ending=ending,
            value=self.told.get("returned"),
            told={key: value for key, value in self.told.items() if key not in BOOKKEEPING},
            error=errors.get(ending, ""),
            stack="" if ending == "returned" else self.told.get("raised") or self._last_stack(),
            output=self._text(".output"),
        )

    def _how_it_died(self) -> str:
        """Its exit code in words, as in "killed by signal 9 (SIGKILL)"."""
        code = self.exit_code or 0
        if code < 0:
            return f"killed by signal {-code} ({signal_name(-code)})"
        if code >= FIRST_WINDOWS_CRASH:
            return f"ended by {WINDOWS_CRASHES.get(code, 'a Windows exception')} (0x{code:08X})"
        return f"exited with code {code}"

    def _last_stack(self) -> str:
        dumps = self._text(".stacks").split("Timeout (")
        return dumps[-1].partition("\n")[2].strip()

    def _text(self, suffix: str) -> str:
        return decode(b"".join(_read(file_prefix + suffix, -TAIL_BYTES) for file_prefix in self._bytes_read))


class LaunchedProcess(ChildProcess):
    """A launcher's child, whose exit code only the launcher learns.

    If it tells its `variables`, `take_over` starts another process with them, which goes on in the same journal.
    """

    def __init__(
        self, workspace: Workspace, file_prefix: str, take_over: Callable[[ChildProcess, dict[str, str]], object]
    ) -> None:
        super().__init__(workspace, file_prefix)
        self.exit_code_of = self._gone
        self._take_over = take_over
        self._was_taken_over = False

    def poll(self) -> None:
        super().poll()
        if "variables" in self.told:
            del self.told["pid"]
            self._was_taken_over = True
            self._take_over(self, self.told.pop("variables"))

    def _gone(self) -> int | None:
        import psutil

        with contextlib.suppress(psutil.NoSuchProcess):
            if "pid" not in self.told or (
                psutil.pid_exists(self.told["pid"])
                if os.name == "nt"
                else psutil.Process(self.told["pid"]).status() != psutil.STATUS_ZOMBIE
            ):
                return None
        self.told.setdefault("at", time.time())
        return 1

    def _how_it_died(self) -> str:
        if self._was_taken_over:
            return super()._how_it_died()
        said = re.search(r"(?:Fatal Python error|Windows fatal exception): (.+)", self._text(".stacks"))
        return f"killed by a signal: {said[1].strip()}" if said else "ended without a word, as after SIGKILL"


def signal_name(number: int) -> str:
    """Such as "SIGKILL" for 9."""
    return {int(each): each.name for each in signal.Signals}.get(number, "unknown")


def _read(path: str, start: int) -> bytes:
    """Read a file from `start` on. A negative one counts from the end, and a missing file is empty."""
    try:
        size = os.path.getsize(path)
        if size == start:
            return b""
        with open(path, "rb") as file:
            file.seek(max(0, size + start) if start < 0 else start)
            return file.read()
    except FileNotFoundError:
        return b""
