"""The scratch folder and the processes of one examination. Closing it, or dying, removes them all."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from typing import IO, Any, Mapping, Sequence

from ddpdoctor.model.errors import UsageError
from ddpdoctor.process import reaper

MAX_OUTPUT_BYTES = 8 * 1024 * 1024

if sys.platform == "win32":
    from ddpdoctor.process.windows import CREATE_SUSPENDED, JobObject

    OUT_OF_CTRL_C: dict[str, Any] = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
else:
    OUT_OF_CTRL_C: dict[str, Any] = {"start_new_session": True}


class Closed(Exception):
    """Raised in threads that are still at work when the examination is over."""


class NoTemporaryFolder(UsageError):
    """Raised where no folder can be written, as in a read-only container."""


def send_line(stream: IO[bytes] | None, message: object) -> None:
    """Write a line of JSON to a child. One that has died is noticed by its exit code, not here."""
    with contextlib.suppress(OSError, ValueError):
        if stream:
            stream.write(json.dumps(message).encode() + b"\n")
            stream.flush()


def changed(variables: Mapping[str, str], changes: Mapping[str, str | None]) -> dict[str, str]:
    """The variables with these changes made. None removes one."""
    return {name: value for name, value in {**variables, **changes}.items() if value is not None}


def temporary_folder() -> str:
    """The folder for temporary files. On Windows it is an ASCII path, which torch's file store needs."""
    folder = tempfile.gettempdir()
    if sys.platform == "win32" and not folder.isascii():
        import ctypes

        short = ctypes.create_unicode_buffer(1024)
        ctypes.windll.kernel32.GetShortPathNameW(folder, short, len(short))
        return short.value if short.value and short.value.isascii() else os.environ.get("PUBLIC", folder)
    return folder


class Workspace:
    """Owns a scratch folder and child processes, and has the reaper remove them if the doctor dies."""

    def __init__(self, with_folder: bool = True) -> None:
        self.closed = False
        self.folder = ""
        self._lock = threading.RLock()
        self._numbers = itertools.count()
        self._trees: dict[subprocess.Popen[bytes], Any] = {}
        self._commands: dict[subprocess.Popen[bytes], Any] = {}
        self._reaper = subprocess.Popen(
            [sys.executable, "-I", "-S", reaper.__file__, json.dumps(sys.path, default=str)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            **OUT_OF_CTRL_C,
        )
        try:
            self.folder = self.new_folder() if with_folder else ""
        except NoTemporaryFolder:
            self.close()
            raise

    def __enter__(self) -> Workspace:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def claim(self, path: str) -> str:
        """Have `path` removed at the end, and return it."""
        self._tell_reaper("path", path)
        return path

    def new_folder(self, suffix: str = "") -> str:
        """Make a temporary folder that is removed at the end."""
        try:
            folder = self.claim(os.path.join(temporary_folder(), f"ddpdoctor-{os.urandom(6).hex()}{suffix}"))
            os.mkdir(folder, 0o700)
        except OSError as error:
            raise NoTemporaryFolder(f"can't make a temporary folder ({error}); set TMPDIR to a writable one") from error
        return folder

    def new_prefix(self) -> str:
        """An unused prefix for file names."""
        return os.path.join(self.folder, f"{next(self._numbers)}-")

    def spawn(self, command: Sequence[str], env: Mapping[str, str], output: str) -> subprocess.Popen[bytes]:
        """Start a child whose output goes to the file `output`.

        It must wait for a line on its standard input, so that none runs unknown to the reaper.
        """
        temporary = dict.fromkeys(("TEMP", "TMP") if sys.platform == "win32" else ("TMPDIR",), self.folder)
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        settings = {"env": {**env, **temporary}, **pipes, **OUT_OF_CTRL_C}
        with self._lock:
            if self.closed:
                raise Closed
            if sys.platform == "win32":
                settings["creationflags"] |= CREATE_SUSPENDED
                process = subprocess.Popen(command, **settings)
                self._trees[process] = JobObject(process.pid)
            else:
                process = subprocess.Popen(command, **settings)
                self._trees[process] = None
                self._tell_reaper("process", process.pid)
        threading.Thread(target=_save_output, args=(process.stdout, output), daemon=True).start()
        return process

    def adopt(self, command: str | Sequence[str], **settings: Any) -> subprocess.Popen[bytes]:
        """Start the user's own command. If the doctor is killed, so is that process, but none that it has started."""
        if sys.platform == "win32":
            process = subprocess.Popen(command, close_fds=False, creationflags=CREATE_SUSPENDED, **settings)
            self._commands[process] = JobObject(process.pid, with_descendants=False)
        else:
            process = subprocess.Popen(command, close_fds=False, **settings)
            self._tell_reaper("command", process.pid)
        return process

    def disown(self, process: subprocess.Popen[bytes]) -> None:
        """Forget a command that has ended."""
        if sys.platform == "win32":
            self._commands.pop(process).close()
        else:
            self._tell_reaper("ended", process.pid)

    def kill(self, process: subprocess.Popen[bytes]) -> None:
        """Kill a child with its descendants, and wait a little for it."""
        with self._lock:
            if process not in self._trees:
                return
            job_object = self._trees.pop(process)
            if sys.platform == "win32":
                job_object.close()
                process.kill()
            else:
                reaper.kill_tree(process.pid)
                self._tell_reaper("ended", process.pid)
        _hang_up(process, patience=2)  # A process stuck in a driver call can't be killed.

    def close(self) -> None:
        """Kill all children, and remove the folder and all that was claimed."""
        with self._lock:
            self.closed = True
        for process in list(self._trees):
            self.kill(process)
        for job_object in self._commands.values():  # Elsewhere than on Windows, the reaper kills these.
            job_object.close()
        shutil.rmtree(self.folder, ignore_errors=True)  # The reaper would too, but more slowly.
        _hang_up(self._reaper, patience=10)

    def _tell_reaper(self, kind: str, value: object) -> None:
        with self._lock:
            send_line(self._reaper.stdin, [kind, value])


def _hang_up(process: subprocess.Popen[bytes], patience: float) -> None:
    with contextlib.suppress(OSError):
        if process.stdin:
            process.stdin.close()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(patience)


def _save_output(pipe: IO[bytes], path: str) -> None:
    """Copy a child's output from a pipe to a file. Python under Wine can't start with a file as its output."""
    room = MAX_OUTPUT_BYTES
    with pipe:
        for chunk in iter(lambda: os.read(pipe.fileno(), 65536), b""):
            room -= len(chunk)
            if room > 0:
                with contextlib.suppress(OSError), open(path, "ab") as file:
                    file.write(chunk)
