"""The files through which a job's processes tell `ddpdoctor run` what happens: one of JSON lines for each process."""

from __future__ import annotations

import contextlib
import json
import os
from typing import Any, Iterator

import psutil

from ddpdoctor.inside.hook._ddpdoctor_rank import WATCHED
from ddpdoctor.run.job_folder import files_in

SUFFIX = ".events"


class EventWriter:
    """Tells of events from a doctor that the hook started. The hook has a writer of its own."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._last: dict[str, object] = {}

    def tell(self, event: str, **fields: object) -> bool:
        """Write an event, and return whether anybody will read it."""
        if not os.path.exists(os.path.join(self.folder, WATCHED)):
            return False
        with open(os.path.join(self.folder, f"{os.getpid()}{SUFFIX}"), "ab") as file:
            file.write(json.dumps({"event": event, **fields}).encode() + b"\n")
        return True

    def tell_if_new(self, event: str, **fields: object) -> None:
        """Write an event unless it repeats the last of its kind."""
        if self._last.get(event) != fields:
            self._last[event] = fields
            with contextlib.suppress(OSError):
                self.tell(event, **fields)


class EventReader:
    """Reads each event once."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._read: dict[int, bytes] = {}
        """What has been read of each process's file. A cleaner may remove that, and the process start a new one."""

    def has_loaded_the_hook(self, pid: int) -> bool:
        return pid in self._read or os.path.exists(os.path.join(self._folder, f"{pid}{SUFFIX}"))

    def new_events(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """The events since the last call, each with the process that told of it."""
        files = {int(file.name[: -len(SUFFIX)]): file for file in files_in(self._folder) if file.name.endswith(SUFFIX)}
        self._read = {pid: lines for pid, lines in self._read.items() if pid in files or psutil.pid_exists(pid)}
        for pid, file in files.items():
            with contextlib.suppress(FileNotFoundError):
                yield from ((pid, json.loads(line)) for line in self._new_lines(pid, file.path))

    def _new_lines(self, pid: int, path: str) -> list[bytes]:
        with open(path, "rb") as file:
            data = file.read()
        before, whole_lines = self._read.get(pid, b""), data[: data.rfind(b"\n") + 1]
        self._read[pid] = whole_lines
        return whole_lines[len(before) if whole_lines.startswith(before) else 0 :].splitlines()


def torch_processes(folder: str) -> set[int]:
    """The ids of the job's processes that have imported torch."""
    return {pid for pid, event in EventReader(folder).new_events() if event["event"] == "torch"}
