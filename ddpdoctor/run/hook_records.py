"""Reads what the hook's thread writes down in each process of the job; see `inside/hook/_ddpdoctor_rank.py`."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import socket
import time
from dataclasses import dataclass, field
from typing import Any, Dict, Iterator, Tuple

import psutil

from ddpdoctor.logs.stack_text import last_stacks_in
from ddpdoctor.model.frames import Frame
from ddpdoctor.model.ranks import GroupProgress
from ddpdoctor.model.samples import Dump
from ddpdoctor.ranks.files import flight_records
from ddpdoctor.ranks.files.plain_pickle import load_plain
from ddpdoctor.ranks.find.jobs import Candidate
from ddpdoctor.ranks.places import choose_stack, is_worker
from ddpdoctor.ranks.sources import py_spy
from ddpdoctor.ranks.sources.process_table import is_asleep, read_process
from ddpdoctor.ranks.sources.py_spy import dump_of
from ddpdoctor.run.job_folder import files_in

MIN_STALE_SECONDS = 2.0
EXITING = Dump((Frame("<python>/threading.py", 0, "_shutdown"),))


Flight = Tuple[Tuple[GroupProgress, ...], Dict[str, Tuple[int, ...]]]
"""A rank's progress in each process group, and the groups' members."""


@dataclass
class Hooked:
    """One process that writes records."""

    process: psutil.Process
    ancestors: tuple[int, ...]
    record: dict[str, Any] = field(default_factory=dict)
    written_at: float = 0.0
    """When its thread last showed that it runs, or it was last seen stopped."""
    modified: int = 0
    """The time of its record's file."""
    is_mute: bool = False
    """Its thread runs, and can't write."""
    flight: tuple[object, Flight] = (None, ((), {}))
    """What its last dump came to, and when that was made."""
    stacks_read_to: int = 0
    was_read: bool = False
    was_asked: bool = False


class HookRecords:
    """The latest record of each living process."""

    def __init__(self, folder: str, tick_seconds: float) -> None:
        self._folder, self._stale_seconds = folder, max(MIN_STALE_SECONDS, 3 * tick_seconds)
        self._hooked: dict[int, Hooked] = {}
        self._host = socket.gethostname()

    def refresh(self) -> None:
        """Read the files anew, and forget the processes that have ended, as workers do with each epoch."""
        self._hooked = {pid: hooked for pid, hooked in self._hooked.items() if hooked.process.is_running()}
        for pid in [int(file.name[:-5]) for file in files_in(self._folder) if file.name.endswith(".rank")]:
            try:
                with open(self._path(pid, "rank"), "rb") as file:
                    record, modified = json.load(file), os.fstat(file.fileno()).st_mtime_ns
                if record["host"] == self._host or pid in self._hooked:
                    self._take(pid, record, modified)
            except (OSError, psutil.Error):
                continue  # On Windows, a file can't be opened while it is being replaced.

    def candidates(self) -> Iterator[Candidate]:
        """The processes, as far as they have described themselves."""
        for pid, each in self._hooked.items():
            record = each.record
            yield Candidate(
                pid,
                each.ancestors,
                (record["program"],),
                record.get("variables", {}),
                has_torch=True,
                has_group=record["has_group"],
                is_worker=any(is_worker(tuple(Frame(*frame) for frame in stack)) for stack in record.get("stacks", ())),
                numbers=record["numbers"],
                numbers_were_given_to_torch=True,
                folder=record["folder"],
            )

    def value(self, pid: int, name: str) -> Any:
        """One entry of a process's record, or None."""
        return self._hooked[pid].record.get(name) if pid in self._hooked else None

    def dump(self, pid: int) -> Dump | None:
        """Where a process stands. If its thread doesn't run, that comes from faulthandler, or else from py-spy."""
        hooked = self._hooked.get(pid)
        reading = read_process(hooked.process) if hooked else None
        if hooked is None or reading is None:
            return None
        if hooked.record.get("is_exiting"):
            return EXITING
        stacks = [tuple(Frame(*frame) for frame in stack) for stack in hooked.record["stacks"]]
        if reading.is_stopped:
            hooked.written_at = time.monotonic()
            return py_spy.dump(pid) or dump_of(stacks)
        if time.monotonic() - hooked.written_at > self._stale_seconds:
            return self._dump_of_one_that_holds_the_gil(hooked)
        is_new, hooked.was_read = not hooked.was_read, True
        return dump_of(stacks)._replace(holds_gil=False) if stacks[0] and is_new else None

    def flight_records(self, pid: int) -> Flight:
        """What a rank's flight recorder holds, if it has dumped that since it last moved."""
        made = self.value(pid, "counts"), self.value(pid, "flight_at")
        if made[1] is None:
            return (), {}
        hooked = self._hooked[pid]
        if hooked.flight[0] != made:
            hooked.flight = made, ((), {})
            unreadable = contextlib.suppress(OSError, ValueError, KeyError, TypeError)
            with unreadable, open(self._path(pid, "flight"), "rb") as file:
                members = {group: tuple(ranks) for group, ranks in json.loads(file.readline()).items()}
                hooked.flight = made, (flight_records.progress_in(load_plain(file.read())), members)
        return hooked.flight[1]

    def shows_nothing(self, pid: int) -> bool:
        """Whether a process can't write its record, or only waits for the doctor's own examination of the job."""
        main = next(iter(self.value(pid, "stacks") or ()), ())
        is_examined = any(path.endswith("_ddpdoctor_doctor.py") for path, _, _ in main)
        return is_examined or (pid in self._hooked and self._hooked[pid].is_mute)

    def after_a_gap(self) -> None:
        """Give every thread time to write again, since the whole job may have been suspended."""
        for hooked in self._hooked.values():
            hooked.written_at = time.monotonic()

    def _take(self, pid: int, record: dict[str, Any], modified: int) -> None:
        if pid not in self._hooked:
            process = psutil.Process(pid)
            self._hooked[pid] = Hooked(process, tuple(parent.pid for parent in process.parents()))
        hooked = self._hooked[pid]
        if (record, modified) != (hooked.record, hooked.modified):
            hooked.is_mute = record == hooked.record
            hooked.record, hooked.modified, hooked.written_at = record, modified, time.monotonic()
            hooked.was_read = hooked.was_asked = False
            with contextlib.suppress(OSError):
                hooked.stacks_read_to = os.path.getsize(self._path(pid, "stacks"))

    def _dump_of_one_that_holds_the_gil(self, hooked: Hooked) -> Dump | None:
        pid, thread = hooked.process.pid, hooked.record.get("thread")
        if thread and not hooked.was_asked and is_asleep(pid, thread):
            hooked.was_asked = True
            with contextlib.suppress(OSError):
                os.kill(thread, signal.SIGURG)  # Linux hands a signal to the thread whose id it is sent to.
        with contextlib.suppress(OSError), open(self._path(pid, "stacks"), "rb") as file:
            file.seek(hooked.stacks_read_to)
            stacks = last_stacks_in(file.read().decode("ascii", "replace").splitlines())
            if stacks:
                return Dump(choose_stack(stacks), holds_gil=True)
        return None if thread or os.name == "nt" else py_spy.dump(pid)

    def _path(self, pid: int, suffix: str) -> str:
        return os.path.join(self._folder, f"{pid}.{suffix}")
