"""Passes a job's output through unchanged while keeping a copy. Where the doctor has a terminal, so has the job."""

from __future__ import annotations

import contextlib
import errno
import io
import marshal
import os
import signal
import subprocess
import sys
import threading
from typing import IO, Any, Callable, Iterator, cast

from ddpdoctor.run.decision import say
from ddpdoctor.run.own_python import start_script
from ddpdoctor.run.relay import CHUNK_BYTES, Chunk, is_windows_console
from ddpdoctor.run.transcript import Transcript


class Tap:
    """A stream for the job to write to. A relay process carries it to `target`, and a thread hands `keep` the copy.

    The doctor holds the relay's ends too, so that the job gets no broken pipe if the relay is killed.
    """

    def __init__(self, name: str, target: int, keep: Callable[[Chunk], None]) -> None:
        self.error = 0
        """The errno of the first write that failed."""
        self._name, self._keep = name, keep
        self._command_has_ended = False
        with contextlib.ExitStack() as relays_ends, contextlib.ExitStack() as own_ends:
            self._source, self.for_the_job = _stream_like(target)
            self._command_ended, self._command_runs = os.pipe()
            self._target = os.dup(target)
            for descriptor in (self._source, self._command_ended, self._target):
                relays_ends.callback(os.close, descriptor)
            for descriptor in (self.for_the_job, self._command_runs):
                own_ends.callback(os.close, descriptor)
            self._start_relay()
            self._thread = threading.Thread(target=self._follow, args=(relays_ends.pop_all(),), daemon=True)
            self._thread.start()
            own_ends.pop_all()

    @property
    def loss(self) -> str:
        """Why some of the stream didn't reach its place, or nothing. A reader that leaves has all that it wanted."""
        is_lost = self.error not in (0, errno.EPIPE)
        return f"can't write to {self._name}: {os.strerror(self.error)}" if is_lost else ""

    def resize(self) -> None:
        """Give the job's terminal the size of the real one."""
        if sys.platform != "win32":
            self._relay.send_signal(signal.SIGWINCH)

    def drain(self) -> None:
        """Wait until all that the command wrote has been delivered, but not for processes that it left running."""
        self._command_has_ended = True
        os.close(self._command_runs)
        while self._thread.is_alive():
            self._thread.join(0.1)  # On Windows, Ctrl-C can't interrupt a wait.

    def _start_relay(self) -> None:
        streams = {"stdin": self._source, "stdout": self._target, "stderr": subprocess.PIPE}
        with _detached_with(self._command_ended) as (handle, settings):
            self._relay = start_script("relay.py", str(handle), **streams, **settings)
        assert self._relay.stderr
        self._chunks = _chunks_in(self._relay.stderr)
        if next(self._chunks, None) is None:
            raise OSError("the relay did not start")

    def _follow(self, relays_ends: contextlib.ExitStack) -> None:
        with relays_ends, contextlib.suppress(OSError):
            while not self._copy_to_the_end():
                self._start_relay()
                say(f"ddpdoctor: the relay of the job's {self._name} was killed, and a new one took over.")

    def _copy_to_the_end(self) -> bool:
        """Take one relay's copy, and return whether that came to its end."""
        for chunk in self._chunks:
            if chunk.error and not self.error:
                self.error = chunk.error
                if self.loss and not self._command_has_ended:
                    say(f"ddpdoctor: {self.loss}. The job goes on, and will count as failed.")
            if chunk.is_last:
                return True
            with contextlib.suppress(Exception):
                self._keep(chunk)
        return False


def _chunks_in(copy: IO[bytes]) -> Iterator[Chunk]:
    with io.BufferedReader(cast(io.RawIOBase, copy)) as reader, contextlib.suppress(EOFError, ValueError, TypeError):
        while True:
            yield Chunk(*marshal.load(reader))


class Output:
    """The job's standard output and error. If they can't be tapped, the job writes straight to their places."""

    def __init__(self, output: int, transcript: Transcript) -> None:
        self._output = output
        self.stdout, self.stderr = output, 2
        self._taps: list[Tap] = []
        with contextlib.suppress(Exception):
            if not _lead_to_one_place(output, 2):  # Otherwise one tap serves both, which keeps their order.
                self._taps.append(Tap("standard error", 2, lambda chunk: transcript.hold(2, chunk.data)))
                self.stderr = self._taps[0].for_the_job
            self._taps.append(
                Tap("standard output", output, lambda chunk: transcript.add(1, chunk.data, chunk.written_after))
            )
            self.stdout, self.stderr = self._taps[-1].for_the_job, self._taps[0].for_the_job

    @property
    def losses(self) -> tuple[str, ...]:
        """Why output was lost, for each stream that lost any."""
        return tuple(tap.loss for tap in self._taps if tap.loss)

    @property
    def has_lost_a_reader(self) -> bool:
        return any(tap.error == errno.EPIPE for tap in self._taps)

    def hand_over(self) -> None:
        """Close the doctor's copies of the job's ends, so that the streams end when the job closes them.

        From here on the doctor's standard output, if it was the job's, leads to standard error.
        """
        for tap in self._taps:
            os.close(tap.for_the_job)
        if self._output == 1 and not os.isatty(1):
            with contextlib.suppress(OSError):
                os.dup2(2, 1)

    def resize(self) -> None:
        for tap in self._taps:
            tap.resize()

    def drain(self) -> None:
        for tap in self._taps:
            tap.drain()


def _lead_to_one_place(one: int, other: int) -> bool:
    if one == other or (is_windows_console(one) and is_windows_console(other)):
        return True
    return os.path.sameopenfile(one, other) and os.fstat(one).st_ino != 0  # Windows gives every pipe the number 0.


def _stream_like(target: int) -> tuple[int, int]:
    """The reading and writing ends of a terminal if `target` is one, and otherwise of a pipe."""
    if sys.platform == "win32":
        import _winapi
        import msvcrt

        reading, writing = _winapi.CreatePipe(None, CHUNK_BYTES)  # That of os.pipe holds only 4 KiB.
        return msvcrt.open_osfhandle(reading, os.O_RDONLY), msvcrt.open_osfhandle(writing, 0)
    if not os.isatty(target):
        return os.pipe()
    import termios

    leader, follower = os.openpty()
    modes = termios.tcgetattr(target)
    modes[1] &= ~termios.OPOST  # The real terminal turns \n into \r\n, and once is enough.
    termios.tcsetattr(follower, termios.TCSANOW, modes)
    return leader, follower


@contextlib.contextmanager
def _detached_with(descriptor: int) -> Iterator[tuple[int, dict[str, Any]]]:
    """The number by which a child knows `descriptor`, and Popen's settings to pass it to one that Ctrl-C misses."""
    if sys.platform == "win32":
        import msvcrt

        handle = msvcrt.get_osfhandle(descriptor)
        os.set_handle_inheritable(handle, True)
        inherit = subprocess.STARTUPINFO(lpAttributeList={"handle_list": [handle]})
        yield handle, {"startupinfo": inherit, "creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
        os.set_handle_inheritable(handle, False)  # Or the job would get it too.
    else:
        yield descriptor, {"pass_fds": [descriptor], "start_new_session": True}
