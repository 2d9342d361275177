"""Keeps the job's temporary folder small, and safe from cleaners of old files, however long the job runs."""

from __future__ import annotations

import contextlib
import os
import sys
import time

import psutil

from ddpdoctor.inside.hook._ddpdoctor_rank import WATCHED
from ddpdoctor.ranks.sources.hook_channel import files_in

SECONDS_BETWEEN_TOUCHES = 3600.0


class JobFolder:
    """The folder in which the hook writes. A file that belongs to one process is named PID.SUFFIX."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._left_behind: set[tuple[str, int]] = set()
        """The name and the time of each file whose process had ended at the last call of `tidy`."""

    def tidy(self) -> None:
        """Make anew what a cleaner has removed, keep the files in use young, and remove those of ended processes.

        A file goes at the second call that finds it unchanged, so whoever reads it between the calls has all of it.
        """
        self._mark_as_watched()
        left_before, self._left_behind = self._left_behind, set()
        for file in files_in(self._path):
            with contextlib.suppress(OSError):
                pid, status = file.name.partition(".")[0], file.stat()
                if (file.name, status.st_mtime_ns) in left_before:
                    os.remove(file)
                elif _is_a_pid(pid) and not psutil.pid_exists(int(pid)):
                    self._left_behind.add((file.name, status.st_mtime_ns))
                # A record's time says when its process last ran.
                elif time.time() - status.st_mtime > SECONDS_BETWEEN_TOUCHES and not file.name.endswith(".rank"):
                    os.utime(file)

    def stop_watching(self) -> None:
        """Have the processes that outlive the command stop writing."""
        with contextlib.suppress(FileNotFoundError):
            os.remove(os.path.join(self._path, WATCHED))

    def _mark_as_watched(self) -> None:
        watched = os.path.join(self._path, WATCHED)
        with contextlib.suppress(FileExistsError):
            os.mkdir(self._path, 0o700)
        if os.path.islink(self._path) or _is_another_users(self._path):
            raise PermissionError(f"{self._path} was removed, and something else has taken its name")
        with contextlib.suppress(FileNotFoundError):  # The cleaner is still at work.
            open(watched, "a").close()


def _is_a_pid(text: str) -> bool:
    """Other files are named after a digest of 16 characters, which can be all digits."""
    return text.isdecimal() and len(text) <= len(str(2**32))


def _is_another_users(path: str) -> bool:
    return sys.platform != "win32" and os.path.exists(path) and os.stat(path).st_uid != os.geteuid()
