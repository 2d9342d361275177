"""A process that carries one of the job's output streams to its place, for as long as anything writes to it.

It outlives the doctor, so that a background worker keeps its output. It copies standard input to standard
output. Standard error takes a copy for the doctor, as marshalled `Chunk`s; an empty one first says "ready". The
argument is a pipe that the doctor closes when the command has ended; the copy is closed once all that the command
wrote has been delivered.
"""

from __future__ import annotations

import codecs
import contextlib
import errno
import functools
import marshal
import mmap
import os
import queue
import select
import signal
import sys
import threading
import time
from typing import NamedTuple

SOURCE, TARGET, COPY = 0, 1, 2
CHUNK_BYTES = 64 * 1024
MAX_PENDING_BYTES = 32 * mmap.PAGESIZE
"""More than a pipe or a terminal holds."""
MAX_QUEUED_CHUNKS = 64
STALLED_SECONDS = 0.5
POLL_SECONDS = 0.005
MODES_POLL_SECONDS = 0.02


class Chunk(NamedTuple):
    """A piece of the doctor's copy."""

    data: bytes = b""
    written_after: float = 0.0
    """The `time.time()` at which the job's stream was last empty before this was read."""
    error: int = 0
    """The errno of the first write to the target that failed so far. EPIPE means that the reader has left."""
    is_last: bool = False
    """A copy that ends without such a chunk is that of a relay that was killed."""


class Target:
    """Where the job's output belongs."""

    def __init__(self) -> None:
        self.error = 0
        self._is_windows_console = is_windows_console(TARGET)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def write(self, data: bytes) -> bool:
        """Write, and return whether anyone still reads. After any other error the job goes on: a disk can be freed."""
        try:
            if self._is_windows_console:  # Only Python's own stream turns UTF-8 into console text.
                sys.stdout.buffer.write(self._decoder.decode(data).encode())
                sys.stdout.buffer.flush()
            else:
                write_all(TARGET, data)
        except OSError as error:
            # Windows reports a closed pipe as EINVAL.
            reader_left = isinstance(error, ConnectionError) or error.errno == errno.EINVAL
            self.error = self.error or (errno.EPIPE if reader_left else error.errno or errno.EIO)
            return not reader_left
        return True


class Copier:
    """Sends the doctor its copy. What a stopped or dead doctor doesn't take is dropped, so that the job goes on."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._chunks: queue.Queue[Chunk] = queue.Queue(MAX_QUEUED_CHUNKS)
        self._chunks.put(Chunk())
        self._is_stalled = False
        self._is_closed = threading.Event()
        threading.Thread(target=self._send_all).start()

    def add(self, chunk: Chunk) -> None:
        try:
            self._chunks.put(chunk, block=not self._is_stalled, timeout=STALLED_SECONDS)
            self._is_stalled = False
        except queue.Full:
            self._is_stalled = True

    def close(self) -> None:
        """Have the copy closed after what is queued."""
        self._is_closed.set()
        with contextlib.suppress(queue.Full):
            self._chunks.put_nowait(Chunk())

    def _send_all(self) -> None:
        while not (self._is_closed.is_set() and self._chunks.empty()):
            self._send(self._chunks.get())
        self._send(Chunk(is_last=True))
        os.close(COPY)

    def _send(self, chunk: Chunk) -> None:
        with contextlib.suppress(OSError):
            write_all(COPY, marshal.dumps(tuple(chunk._replace(error=self._target.error))))


def is_windows_console(descriptor: int) -> bool:
    """Whether this is a console. On Windows, `isatty` is true for NUL too."""
    with contextlib.suppress(OSError):
        os.get_terminal_size(descriptor)
        return sys.platform == "win32"
    return False


def write_all(descriptor: int, data: bytes) -> None:
    while data:
        try:
            data = data[os.write(descriptor, data) :]
        except BlockingIOError:
            time.sleep(POLL_SECONDS)


def read() -> bytes:
    """The job's next output, or nothing at its end, which a terminal reports as an error."""
    try:
        return os.read(SOURCE, CHUNK_BYTES)
    except OSError:
        return b""


if sys.platform == "win32":
    import _winapi
    import msvcrt

    def wait_for_output(command_ended: int) -> list[int]:
        """Wait until the job has written or the command has ended, and return which. There is no `select` for pipes."""
        while not (ready := list(filter(is_readable, (SOURCE, command_ended)))):
            time.sleep(POLL_SECONDS)
        return ready

    def is_readable(descriptor: int) -> bool:
        """Whether it has data or is closed."""
        try:
            return bool(_winapi.PeekNamedPipe(msvcrt.get_osfhandle(descriptor), 0)[0])
        except OSError:
            return True

    def prepare(handle: int) -> int:
        """Become deaf to Ctrl-C and Ctrl-Break, and return a file descriptor for the handle."""
        for number in (signal.SIGINT, signal.SIGBREAK):
            signal.signal(number, signal.SIG_IGN)
        return msvcrt.open_osfhandle(handle, os.O_RDONLY)

else:
    import fcntl
    import termios

    def is_readable(descriptor: int) -> bool:
        """Whether it has data or is closed."""
        return bool(select.select([descriptor], [], [], 0)[0])

    class TerminalModes:
        """Gives the real terminal the modes that the job sets on its own.

        curses sets them through standard output, and reads its keys from standard input, which is the real terminal.
        """

        def __init__(self) -> None:
            self._modes = termios.tcgetattr(SOURCE)

        def follow(self) -> None:
            with contextlib.suppress(termios.error):
                modes = termios.tcgetattr(SOURCE)
                if modes != self._modes:
                    self._modes = modes
                    processes_output = termios.tcgetattr(TARGET)[1] & termios.OPOST  # The job's terminal leaves that.
                    termios.tcsetattr(TARGET, termios.TCSANOW, [modes[0], modes[1] | processes_output, *modes[2:]])

    @functools.lru_cache(maxsize=None)
    def _terminal_modes() -> TerminalModes | None:
        return TerminalModes() if os.isatty(SOURCE) else None

    def wait_for_output(command_ended: int) -> list[int]:
        """Wait until the job has written or the command has ended, and return which. Nothing tells of new modes."""
        modes = _terminal_modes()
        while True:
            ready = select.select([SOURCE, command_ended], [], [], MODES_POLL_SECONDS if modes else None)[0]
            if modes:
                modes.follow()
            if ready:
                return ready

    def prepare(handle: int) -> int:
        """Become deaf to signals, follow the terminal's size, and return a descriptor low enough for `select`."""
        signal.signal(signal.SIGWINCH, _copy_terminal_size)
        signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals() - {signal.SIGWINCH})
        _copy_terminal_size()
        _terminal_modes()
        return os.dup(handle)

    def _copy_terminal_size(*_: object) -> None:
        with contextlib.suppress(OSError):
            fcntl.ioctl(SOURCE, termios.TIOCSWINSZ, fcntl.ioctl(TARGET, termios.TIOCGWINSZ, bytes(8)))


def carry_commands_output(command_ended: int, target: Target, copier: Copier) -> bool:
    """Carry and copy all that is written until the command ends. Return whether there may be more."""
    bytes_after_end, empty_at = 0, 0.0
    while bytes_after_end < MAX_PENDING_BYTES:  # A background worker may never leave the pipe empty.
        has_ended = command_ended in wait_for_output(command_ended)
        if has_ended and not is_readable(SOURCE):
            break
        chunk, now = Chunk(read(), empty_at), time.time()
        if not is_readable(SOURCE):
            empty_at = now
        has_a_reader = bool(chunk.data) and target.write(chunk.data)
        copier.add(chunk)
        if not has_a_reader:
            return False
        if has_ended:
            bytes_after_end += len(chunk.data)
    return True


def main() -> None:
    """Carry the stream until it ends or its reader leaves. Closing it then gives the job its broken pipe."""
    command_ended = prepare(int(sys.argv[1]))
    target = Target()
    copier = Copier(target)
    try:
        is_open = carry_commands_output(command_ended, target, copier)
    finally:
        copier.close()
    while is_open:
        data = read()
        is_open = bool(data) and target.write(data)
    os.close(SOURCE)
    os.close(TARGET)


if __name__ == "__main__":
    main()
