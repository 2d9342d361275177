"""Makes the ranks' records of what they logged while they waited: timeouts, and their arrival at the rendezvous."""

from __future__ import annotations

import os
import re
from typing import Iterator, Sequence

from ddpdoctor.logs.hang_traces import WatchdogRecord
from ddpdoctor.logs.parsed_log import ParsedLog
from ddpdoctor.logs.ranks import RankKind
from ddpdoctor.model.ranks import (
    Collective,
    GroupProgress,
    RankProcess,
    RankState,
    RankStates,
    SeenRank,
    StackSummary,
    by_state,
)
from ddpdoctor.model.words import count
from ddpdoctor.ranks.files.from_stacks import FILE_OF_A_RANK, who_is
from ddpdoctor.ranks.places import place_of

HAS_ONE_SIZE = ("ALLREDUCE", "BROADCAST", "REDUCE", "_ALLGATHER_BASE", "_REDUCE_SCATTER_BASE")
MAX_RANKS = 200_000


def timeouts_in(logs: Sequence[ParsedLog], stated_size: int, with_counts: bool) -> list[RankStates]:
    """The records of the ranks that timed out, and of those that didn't though their output is in the logs.

    The watchdog spells collectives in its own way, so its counts are left out where a flight recorder has better.
    """
    if not any(log.hang_traces.watchdog or log.hang_traces.has_timeout for log in logs):
        return []
    size = max(stated_size, *(_ranks_in_sight(log).stop for log in logs))
    stacks = {stack for log in logs for stack in log.hang_traces.waits.values()}
    states = {stack: RankState(place=place_of(stack), timed_out=True) for stack in stacks}
    raised = [
        SeenRank(who_is(log, rank), states[stack]) for log in logs for rank, stack in log.hang_traces.waits.items()
    ]
    counted = [SeenRank(who, _watchdog_state(record, with_counts)) for who, record in _watchdog_records(logs, size)]
    silent = [SeenRank(RankProcess(rank), RankState(is_silent=True)) for rank in _silent(logs, raised + counted, size)]
    return [RankStates(by_state(part), size or None, is_overdue=True) for part in (counted, raised, silent) if part]


def arrivals_in(logs: Sequence[ParsedLog]) -> list[RankStates]:
    """The records of the ranks that came to the rendezvous, if the logs end there.

    Only rank 0 says when they have met, so only logs with that one tell.
    """
    arrived = {rank for log in logs for rank in log.hang_traces.arrived}
    went_on = any(log.timeline.last_ordinary_line > log.hang_traces.last_arrival for log in logs)
    if 0 not in arrived or went_on:
        return []
    size = max(max(arrived) + 1, *(log.hang_traces.world_size for log in logs))
    waiting = RankState(place=StackSummary("rendezvous", call="init_process_group"))
    ranks = by_state(SeenRank(RankProcess(rank), waiting) for rank in sorted(arrived))
    return [RankStates(ranks, min(size, MAX_RANKS), is_overdue=True)]


def _watchdog_records(logs: Sequence[ParsedLog], size: int) -> Iterator[tuple[RankProcess, WatchdogRecord]]:
    """Yield what each rank's watchdog said.

    Up to torch 2.2 its lines name no process group, and give only the rank within the group. A group with more than
    half of the ranks is taken to be the default one.
    """
    records = [(log, rank, record) for log in logs for rank, record in log.hang_traces.watchdog.items()]
    unnamed = [(log.numbering.resolve(rank), record) for log, rank, record in records if record.group is None]
    numbers = {record.group_rank for _, record in unnamed if record.group_rank is not None}
    differs = any(
        rank.kind is RankKind.GLOBAL and record.group_rank not in (None, rank.number) for rank, record in unnamed
    )
    members = max(2, max(numbers, default=0) + 1)  # At the least. One rank alone waits for no other.
    is_the_default = not differs and members <= size < 2 * members
    for log, rank, record in records:
        if is_the_default and record.group is None and record.group_rank is not None:
            yield RankProcess(record.group_rank), record._replace(group="0")
        elif rank.kind is not RankKind.GROUP or not any(other.kind is RankKind.GLOBAL for other, _ in unnamed[:8]):
            yield who_is(log, rank), record


def _watchdog_state(record: WatchdogRecord, with_counts: bool) -> RankState:
    """A rank's record. It has counts only if their process group is known, as each counts for itself."""
    number, kind, size = record.timed_out or (None, "", None)
    if not with_counts or record.group is None or re.search("SEND|RECV|COALESCED", kind):
        return RankState(on_gpu=True, timed_out=record.timed_out is not None)
    enqueued, completed = record.enqueued, record.completed
    if number is None and enqueued is not None and completed is not None and enqueued > completed:
        number = max(0, completed) + 1
    shape = count(size, "element") if kind in HAS_ONE_SIZE and size is not None else ""
    calls = (Collective(number, kind, shape),) if number and kind else ()
    progress = GroupProgress(record.group, max(enqueued or 0, number or 0), number, calls)
    return RankState(groups=(progress,), on_gpu=True, timed_out=record.timed_out is not None)


def _silent(logs: Sequence[ParsedLog], heard: Sequence[SeenRank], size: int) -> list[int]:
    """The ranks whose output is in the logs, and that report no wait there.

    Without the launcher's last words a log may be an excerpt, so it then has to cover all ranks, and two have to wait.
    """
    in_sight = {rank for log in logs for rank in _ranks_in_sight(log)}
    waiting = {seen.who.rank for seen in heard if seen.who.rank is not None}
    if len(logs) == 1 and waiting:
        in_sight.update(range(min(waiting), max(waiting) + 1))
    has_launchers_end = all(log.launcher.first_exit for log in logs if log.witnesses())
    has_unknown_ranks = any(seen.who.rank is None for seen in heard)
    if has_unknown_ranks or not (has_launchers_end or (len(in_sight) == size and len(waiting) > 1)):
        return []
    witnesses = {rank.number for log in logs for rank in log.witnesses() if rank and rank.kind is RankKind.GLOBAL}
    return sorted(in_sight - witnesses - waiting)


def _ranks_in_sight(log: ParsedLog) -> range:
    """The ranks that write to this log. Those of one node are consecutive, and no node starts at rank 1."""
    named = FILE_OF_A_RANK.search(os.path.basename(log.name))
    lowest, highest = log.numbering.lowest, min(log.numbering.highest, MAX_RANKS)
    if highest < 0:
        return range(int(named[1]), int(named[1]) + 1) if named else range(0)
    if lowest == 1 and (highest > 1 or log.launcher.first_exit):
        lowest = 0
    return range(lowest, max(highest, lowest + len(log.launcher.terminated)) + 1)
