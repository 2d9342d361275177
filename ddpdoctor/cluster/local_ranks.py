"""The ranks of one node. The first examines; the others wait for its report, in a folder that only they can name."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import json
import multiprocessing
import os
import select
import socket
import sys
import tempfile
import time
from typing import Callable, NamedTuple

from ddpdoctor.cluster.transport.deadlines import SHORT_ANSWER_SECONDS, Deadlines, repeating
from ddpdoctor.launchers.job_ids import local_job_id
from ddpdoctor.model.job import Job
from ddpdoctor.model.report import Report
from ddpdoctor.model.serialize import from_json, to_json
from ddpdoctor.output.files import write_atomically
from ddpdoctor.process.reaper import remove
from ddpdoctor.process.workspace import Workspace
from ddpdoctor.util.sockets import listen

POLL_SECONDS = 0.005
READING_SECONDS = 10.0
SECONDS_BEFORE_LISTENING = 1.0
MIN_QUIET_SECONDS = 20.0
"""The first rank shares its interpreter with the user's script, whose other threads can hold it up."""

_calls = itertools.count()


def shared_folder(job: Job) -> str:
    """Name a folder that is the same for the ranks of this node on their nth call, and for nobody else."""
    assert job.place is not None
    parent = multiprocessing.parent_process()
    identity = [
        socket.gethostname(),
        _user_id(),
        job.place.node if job.place.source != "variables" else job.place.rank - job.place.local_rank,
        job.place.world_size,
        job.master_port,
        parent and parent.pid,
        next(_calls),
        local_job_id(os.environ),
    ]
    return os.path.join(tempfile.gettempdir(), f"ddpdoctor-{hashlib.sha256(ascii(identity).encode()).hexdigest()[:16]}")


class GaveUp(NamedTuple):
    """How a rank's wait for the first rank of its node ended without a report."""

    seconds: float
    had_joined: bool


class LocalLeader:
    """The first rank's side. Until `release`, it touches a file each second to show that it is at work."""

    def __init__(self, folder: str, rank: int, workspace: Workspace) -> None:
        self._folder, self._rank = workspace.claim(folder), rank
        self.waiting_since = time.monotonic()
        remove(folder)
        os.mkdir(folder, 0o700)
        write_atomically(os.path.join(folder, "examiner"), str(os.getpid()))
        self._at_work = contextlib.ExitStack()
        self._at_work.enter_context(repeating(self._touch))

    def seats(self) -> tuple[int, ...]:
        """The ranks of this node that have joined."""
        return tuple(sorted({self._rank, *self._marked("here-")}))

    def other_machines_connect(self, world_size: int, port: int, seconds: float) -> bool:
        """Wait until all ranks are here or the time is over. Say whether something connected to the master port first.

        It listens on every address, as torch's store is about to, and accepts nothing. A doctor connects again.
        """

        def all_are_here() -> bool:
            return len(self.seats()) >= world_size

        if _wait_until(all_are_here, min(seconds, SECONDS_BEFORE_LISTENING)):
            return False
        with contextlib.suppress(OSError), listen(port) as listener:
            rest = seconds - SECONDS_BEFORE_LISTENING
            has_ended = _wait_until(lambda: all_are_here() or bool(select.select([listener], [], [], 0)[0]), rest)
            return has_ended and not all_are_here()
        return False

    def publish(self, report: Report) -> None:
        """Hand the report to the other ranks, and wait until they have read it."""
        write_atomically(os.path.join(self._folder, "report"), json.dumps(to_json(report)))
        _wait_until(lambda: self._marked("here-") <= self._marked("read-"), READING_SECONDS)

    def release(self) -> None:
        """Let the other ranks go on."""
        self._at_work.close()
        remove(self._folder)

    def _touch(self) -> None:
        with contextlib.suppress(OSError):
            os.utime(os.path.join(self._folder, "examiner"))

    def _marked(self, prefix: str) -> set[int]:
        return {int(name[len(prefix) :]) for name in os.listdir(self._folder) if name.startswith(prefix)}


def wait_for_report(folder: str, rank: int, deadlines: Deadlines) -> Report | GaveUp:
    """Wait for the first rank's report, and then until every node has shown it."""
    started, path = time.monotonic(), os.path.join(folder, "report")
    if not _wait_until(lambda: _is_examining(folder), deadlines.join):
        return GaveUp(round(time.monotonic() - started, 1), had_joined=False)
    is_at_work = _watch(folder, max(deadlines.quiet, MIN_QUIET_SECONDS))
    try:
        open(os.path.join(folder, f"here-{rank}"), "w").close()
        _wait_until(lambda: os.path.exists(path) or not is_at_work(), deadlines.whole_check)
        with open(path, encoding="utf-8") as file:
            report = from_json(Report, json.load(file))
        open(os.path.join(folder, f"read-{rank}"), "w").close()
    except OSError:
        return GaveUp(round(time.monotonic() - started, 1), had_joined=True)
    _wait_until(lambda: not os.path.exists(path) or not is_at_work(), READING_SECONDS + 2 * SHORT_ANSWER_SECONDS)
    return report


def _watch(folder: str, quiet_seconds: float) -> Callable[[], bool]:
    """Give a test of whether the first rank is alive, and has touched its file within `quiet_seconds`."""
    touched, seen = 0, time.monotonic()

    def is_at_work() -> bool:
        nonlocal touched, seen
        with contextlib.suppress(OSError):
            latest = os.stat(os.path.join(folder, "examiner")).st_mtime_ns
            if latest != touched:
                touched, seen = latest, time.monotonic()
        return _is_examining(folder) and time.monotonic() < seen + quiet_seconds

    return is_at_work


def _is_examining(folder: str) -> bool:
    import psutil

    with contextlib.suppress(OSError, ValueError, psutil.Error), open(os.path.join(folder, "examiner")) as file:
        return is_own_file(folder) and psutil.pid_exists(int(file.read()))
    return False


def is_own_file(path: str) -> bool:
    """Whether it exists and is this user's. Anybody can make a file of a known name in the temporary folder."""
    with contextlib.suppress(OSError):
        return os.stat(path).st_uid == _user_id()
    return False


def _user_id() -> int:
    """The owner of this user's files. Windows gives all the owner 0, and each user their own temporary folder."""
    if sys.platform == "win32":
        return 0
    return os.getuid()


def _wait_until(condition: Callable[[], bool], seconds: float) -> bool:
    """Wait for at most `seconds`, and say whether the condition holds by then."""
    started = time.monotonic()
    while not condition():
        waited = time.monotonic() - started
        if waited > seconds:
            return False
        time.sleep(POLL_SECONDS if waited < 0.5 else 5 * POLL_SECONDS)
    return True
