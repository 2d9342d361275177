"""What the launcher says in a log: which node it ran, which rank it saw fail, and which it ended itself."""

from __future__ import annotations

import re
from collections import deque

from ddpdoctor.logs.ranks import RankId, RankKind, RankNumbering

MAX_PROCESSES = 256
# torchrun's line on a failed process, and that of multiprocessing.spawn.
FAILED_PROCESS = (
    r"(?:\(exitcode: (?P<exit_code>-?\d{1,10})\) |\) )local_rank: (\d{1,9})|[Pp]rocess (\d{1,9}) terminated with"
)
ROOT_CAUSE = r"(?s)Root Cause.{0,1000}?\brank *: (?P<rank>\d{1,9}) (?:.{0,300}?exitcode *: (?P<exit_code>-?\d{1,10}))?"


def failed_process_in(text: str) -> RankId | None:
    """The process whose end a launcher reports in this text."""
    found = _report_of_a_failure(text)
    return RankId(RankKind.LOCAL, int(found[2] or found[3])) if found else None


def _report_of_a_failure(text: str) -> re.Match[str] | None:
    return re.search(FAILED_PROCESS, text) if "local_rank: " in text or " terminated with " in text else None


class LauncherRecord:
    """Gathers the launcher's statements from the excerpts of one log."""

    def __init__(self, numbering: RankNumbering) -> None:
        self.node: int | None = None
        self.host: str | None = None
        self.first_exit: RankId | None = None
        """The rank that it saw fail first, which may only have been waiting for another."""
        self.first_exit_code: int | None = None
        self.terminated: deque[str] = deque(maxlen=MAX_PROCESSES)
        """The ids of the processes that it ended, once another had failed."""
        self._numbering = numbering

    def read(self, text: str) -> None:
        """Take in one excerpt."""
        if "closing signal" in text:
            pids = re.findall(r"Sending process (\d+) closing signal", text)
            self.terminated += [pid for pid in dict.fromkeys(pids) if pid not in self.terminated]
        if "(local_rank: " in text:
            for rank, local in re.findall(r"\brank *: (\d{1,9}) \(local_rank: (\d{1,9})\)", text):
                self._numbering.learn(int(rank), RankId(RankKind.LOCAL, int(local)))
        self._read_first_exit(text)
        if self.host is None and "host  " in text:
            host = re.search(r"\bhost {2,}: (\S{1,253})", text)
            self.host = host[1] if host else None
        if self.node is None and any(cue in text for cue in ("node_rank", "node-rank", "group_rank")):
            node = re.search(r"(?:--node.rank[= ]|group_rank=)(\d{1,6})\b", text)
            self.node = int(node[1]) if node else None

    def has_terminated(self, text: str) -> bool:
        """Whether `text` is about the end of a process that the launcher ended itself."""
        pid = re.search(r"(?:\(pid: |received by PID )(\d+)", text) if self.terminated else None
        return pid is not None and pid[1] in self.terminated

    def _read_first_exit(self, text: str) -> None:
        """torchrun's summary has the global rank, so it replaces what the line on the failed process said."""
        if self.first_exit and self.first_exit.kind is RankKind.GLOBAL:
            return
        if found := "Root Cause" in text and re.search(ROOT_CAUSE, text):
            self.first_exit = RankId(RankKind.GLOBAL, int(found["rank"]))
        elif found := self.first_exit is None and _report_of_a_failure(text):
            self.first_exit = failed_process_in(text)
        if found:
            self.first_exit_code = int(found["exit_code"]) if found["exit_code"] else None
