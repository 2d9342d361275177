"""Gathers what a log shows of where its ranks stood: dumped stacks, counts, tracebacks of waits, and arrivals."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, NamedTuple

from ddpdoctor.logs.lines import Line
from ddpdoctor.logs.messages import LoggedException
from ddpdoctor.logs.passages import Passage
from ddpdoctor.logs.ranks import RankId, RankKind
from ddpdoctor.model.frames import Frame

if TYPE_CHECKING:
    from ddpdoctor.logs.stack_text import StackTextReader, TextDump

MAX_RECORDS = 20_000
DUMP_CUES = ("most recent call first", "(idle)", "(active", '"MainThread"')
NAMES_THE_GROUP = r"(?:\[PG (?:ID )?\d+ (?:PG GUID (?P<group>\w{1,64})[^\]]{0,80}? ?)?|\[)Rank (?P<rank>\d{1,9})\]"
TIMED_OUT = r"collective operation timeout: Work[NX]CCL\(SeqNum=(\d{1,12}), OpType=(\w{1,40})(?:, NumelIn=(\d{1,18}))?"
# From torch 2.15. The line names no collective.
NCCL2_TIMED_OUT = r"\[TC\]\[rank=(?P<rank>\d{1,9})\]\[name=(?P<group>\w{1,64})\] Operation timed out after"
COUNTS = r"(?i)last enqueued (?:NCCL )?work: (-?\d{1,12}), last completed (?:NCCL )?work: (-?\d{1,12})"
GLOO_TIMEOUT = r"Timed out waiting \d+ms for (?:recv|send) operation"
GLOO_LOST_A_PEER = r"Connection (?:closed|reset) by peer|Application timeout caused pair closure"
# What a rank of Lightning's prints as it enters init_process_group.
ARRIVAL = r"GLOBAL_RANK: (\d{1,7}), MEMBER: \d+/(\d{1,7})"


class WatchdogRecord(NamedTuple):
    """What the NCCL watchdog of one rank has said."""

    group: str | None = None
    enqueued: int | None = None
    completed: int | None = None
    timed_out: tuple[int, str, int | None] | None = None
    """The number, the kind and the size of the first collective that timed out, as far as it says."""
    group_rank: int | None = None


class HangTraces:
    """Takes in the excerpts of one log."""

    def __init__(self) -> None:
        self.watchdog: dict[RankId, WatchdogRecord] = {}
        self.waits: dict[RankId, tuple[Frame, ...]] = {}
        """The stack of each rank that raised Gloo's timeout, or lost its connection to a rank."""
        self.has_timeout = False
        """Some rank has raised the former."""
        self.arrived: set[int] = set()
        self.world_size = 0
        self.last_arrival = 0
        """The line on which a rank last said that it has come to the rendezvous."""
        self._stacks: StackTextReader | None = None
        self._known_stacks: dict[tuple[Frame, ...], tuple[Frame, ...]] = {}

    @property
    def dumps(self) -> list[TextDump]:
        """The stacks that were dumped of a process that had not crashed."""
        return [dump for dump in self._stacks.dumps if not dump.is_of_a_crash] if self._stacks else []

    def read(self, passage: Passage) -> None:
        text, lines = passage.text, passage.lines
        if any(cue in text for cue in DUMP_CUES):
            self._read_stacks(lines)
        for line in lines:
            if len(self.watchdog) < MAX_RECORDS and ("SeqNum=" in line.text or "ast enqueued" in line.text):
                self._read_watchdog(line)
            if len(self.arrived) < MAX_RECORDS and "MEMBER: " in line.raw:
                for rank, size in re.findall(ARRIVAL, line.raw):
                    self.arrived.add(int(rank))
                    self.world_size, self.last_arrival = int(size), line.number
        for line in lines:
            named = "[TC]" in line.raw and re.search(NCCL2_TIMED_OUT, line.raw[:600])
            if named and len(self.watchdog) < MAX_RECORDS:
                self.watchdog.setdefault(_rank_of(line, named), WatchdogRecord(timed_out=(0, "", None)))
        for exception in passage.exceptions:
            self._read_wait(exception)

    def _read_wait(self, exception: LoggedException) -> None:
        first = exception.messages[0]
        is_a_timeout = "Timed out waiting" in first.text and bool(re.search(GLOO_TIMEOUT, first.text))
        self.has_timeout |= is_a_timeout
        if first.rank and len(self.waits) < MAX_RECORDS and (is_a_timeout or re.search(GLOO_LOST_A_PEER, first.text)):
            stack = tuple(frame for frame, _ in exception.frames)
            self.waits.setdefault(first.rank, self._known_stacks.setdefault(stack, stack))

    def _read_stacks(self, lines: list[Line]) -> None:
        from ddpdoctor.logs.stack_text import StackTextReader

        self._stacks = self._stacks or StackTextReader()
        for line in lines:
            if line.is_own and len(self._stacks.dumps) < MAX_RECORDS:
                self._stacks.feed(line.text, line.rank, line.number)

    def _read_watchdog(self, line: Line) -> None:
        named = re.search(NAMES_THE_GROUP, line.raw[:600])
        rank = _rank_of(line, named) if named else line.rank
        if rank is None:
            return
        record = self.watchdog.get(rank, WatchdogRecord())
        group = named["group"] if named else None
        if group and record.group not in (None, group):
            return  # Each group counts for itself, and the first to speak is the one that timed out.
        if (timed_out := re.search(TIMED_OUT, line.text)) and record.timed_out is None:
            size = int(timed_out[3]) if timed_out[3] else None
            group_rank = int(named["rank"]) if named else None
            record = record._replace(timed_out=(int(timed_out[1]), timed_out[2], size), group_rank=group_rank)
        if counts := re.search(COUNTS, line.text):
            record = record._replace(enqueued=int(counts[1]), completed=int(counts[2]))
        self.watchdog[rank] = record._replace(group=record.group or group)


def _rank_of(line: Line, named: re.Match[str]) -> RankId:
    """The writer of a line that names its rank in a group. In the first group, that number is the global one."""
    rank = int(named["rank"])
    return RankId(RankKind.GLOBAL, rank) if named["group"] == "0" else line.rank or RankId(RankKind.GROUP, rank)
