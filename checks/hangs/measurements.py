"""Sorts a job's ranks by what was measured: who waits, for which collective, and what the others do.

Stacks, flight records, RAS and logs have all been read into the same record of a rank. Nothing here blames one.
"""

from __future__ import annotations

from typing import Callable, Hashable, Iterable, Iterator, NamedTuple, Sequence, TypeVar

from ddpdoctor.model.problem import Location
from ddpdoctor.model.ranks import AT_WORK, WAITS_FOR_RANKS, Collective, GroupProgress, RankState, RankStates, SeenRank

T = TypeVar("T")

BLOCKED_BY_ITSELF = ("debugger", "input", "file", "batch", "gpu", "code")
MAY_BE_POLLING = ("sleep", "child", "network", "compiling")


class Pending(NamedTuple):
    """The first collective of a process group that has not finished."""

    group: str
    number: int
    callers: list[tuple[SeenRank, Collective | None]]
    """The ranks that have called it, each with what it called, if that is known."""
    behind: list[SeenRank]
    """The members that have not called it."""

    @property
    def calls(self) -> list[Collective]:
        return [call for _, call in self.callers if call]

    def line_of(self, rank: SeenRank, call: Collective | None) -> Location | None:
        """The line at which a rank called it: the recorded line or, on a CPU, where the rank waits in it."""
        state = rank.state
        is_in_it = any((progress.group, progress.waits_in) == (self.group, self.number) for progress in state.groups)
        waits_there = is_in_it and not state.on_gpu and state.activity == "collective"
        return (call and call.location) or (state.place.location if state.place and waits_there else None)


class Measurements(NamedTuple):
    """All that the rules decide by."""

    job: RankStates
    ranks: list[SeenRank]
    waiting: list[SeenRank]
    """The ranks that wait for another rank. They are witnesses."""
    not_waiting: list[SeenRank]
    pending: list[Pending]
    """What each process group waits for, as far as flight records, RAS or a log tell. The smallest group is first."""
    # The ranks that `waiting` may be waiting for are in one of these three.
    left: list[SeenRank]
    at_work: list[SeenRank]
    still: list[SeenRank]
    blocked: list[SeenRank]
    """The ranks of `still` that are the least likely to be waiting for another."""

    @property
    def awaited(self) -> Pending | None:
        """The pending collective that tells most: one that some rank has not called, if there is one."""
        return min(self.pending, key=lambda pending: not pending.behind, default=None)

    @property
    def sees_every_rank(self) -> bool:
        return self.job.is_whole and all(rank.state.place or rank.state.groups for rank in self.not_waiting)

    @property
    def shows_a_wait(self) -> bool:
        """Whether a rank waits, besides ranks on plain lines that may as well be computing on their GPUs."""
        return not all(self.may_be_computing(rank) and rank.state.activity == "code" for rank in self.waiting)

    def may_be_computing(self, rank: SeenRank) -> bool:
        """Whether a rank that is presumed to wait for its GPU kept a CPU busy, as it would also do at work."""
        return self.job.watched_seconds > 0 and rank.state.motion == "unknown" and not is_known_to_wait(rank.state)


def measure(job: RankStates) -> Measurements:
    ranks = job.each()
    waiting, not_waiting = split(ranks, lambda rank: _is_waiting(rank.state))
    pending = sorted(_pending(job, ranks), key=lambda pending: len(pending.callers) + len(pending.behind))
    suspects = not_waiting
    # Where counts show what every waiting rank waits for, no other rank is a suspect. They don't show Gloo's recv.
    if pending and all(rank.state.has_pending_collective for rank in waiting):
        behind = {rank.who for collective in pending for rank in collective.behind}
        suspects = [rank for rank in not_waiting if rank.who in behind or not rank.state.groups]
    left, present = split(suspects, lambda rank: rank.state.process == "gone" or rank.state.activity == "exiting")
    at_work, still = split(present, lambda rank: rank.state.motion in AT_WORK)
    # While any rank works, a still one may be waiting for it through a file, a pipe or a lock, but not at a prompt.
    blocked = _first_suspects(list(filter(is_at_a_prompt, still)) if at_work else still)
    return Measurements(job, ranks, waiting, not_waiting, pending, left, at_work, still, blocked)


def _is_waiting(state: RankState) -> bool:
    if state.timed_out:
        return True
    if state.process != "alive" or state.motion in AT_WORK:
        return False
    if state.activity in WAITS_FOR_RANKS:
        return True
    return _waits_for_its_gpu(state) if state.on_gpu else state.has_pending_collective and state.place is None


def _waits_for_its_gpu(state: RankState) -> bool:
    """NCCL's calls return at once, and the rank is then blocked at whatever next needs its GPU."""
    if state.has_pending_collective:
        return True
    if state.gpu and state.gpu.use != "unknown":
        return state.gpu.use == "waiting"
    has_finished_all = any(progress.collectives for progress in state.groups)
    return state.activity == "gpu" or (state.activity == "code" and state.motion != "spinning" and not has_finished_all)


def is_measured_to_wait(state: RankState) -> bool:
    """Whether a timeout, its records or NVML shows that a rank waits."""
    return state.timed_out or state.has_pending_collective or (state.gpu is not None and state.gpu.use == "waiting")


def is_known_to_wait(state: RankState) -> bool:
    """Whether a measurement or its stack shows that a rank waits. On a GPU it may only be presumed."""
    return state.activity in WAITS_FOR_RANKS or is_measured_to_wait(state)


def is_at_a_prompt(rank: SeenRank) -> bool:
    return rank.state.activity in ("input", "debugger") and rank.state.motion != "advancing"


def is_blocked_by_itself(rank: SeenRank) -> bool:
    return rank.state.motion == "spinning" or rank.state.activity in BLOCKED_BY_ITSELF


def may_go_on(rank: SeenRank) -> bool:
    """Whether a rank was measured to be alive, or is blocked in a call that may return by itself."""
    return bool(rank.state.signs_of_life) or rank.state.may_return


def _first_suspects(ranks: Sequence[SeenRank]) -> list[SeenRank]:
    """A rank of a later kind may only be waiting, in some way of its own, for a rank of an earlier kind."""
    polling = [rank for rank in ranks if rank.state.activity in MAY_BE_POLLING]
    at_a_lock = [rank for rank in ranks if rank.state.activity == "lock"]
    return list(filter(is_blocked_by_itself, ranks)) or polling or at_a_lock


def _pending(job: RankStates, ranks: Sequence[SeenRank]) -> Iterator[Pending]:
    by_group: dict[str, list[tuple[SeenRank, GroupProgress]]] = {}
    for rank in ranks:
        for progress in rank.state.groups:
            by_group.setdefault(progress.group, []).append((rank, progress))
    with_records = {rank.who.rank: rank for rank in ranks if rank.state.groups}
    for group, members in by_group.items():
        number = min((progress.waits_in for _, progress in members if progress.waits_in is not None), default=None)
        if number is None:
            continue
        callers = [(rank, progress.collective(number)) for rank, progress in members if progress.issued >= number]
        behind = [rank for rank, progress in members if progress.issued < number]
        never_called = set(job.members.get(group, ())) - {rank.who.rank for rank, _ in members}
        behind += [with_records[member] for member in sorted(never_called) if member in with_records]
        yield Pending(group, number, callers, behind)


def split(ranks: Sequence[SeenRank], test: Callable[[SeenRank], bool]) -> tuple[list[SeenRank], list[SeenRank]]:
    """The ranks that pass a test, and the rest."""
    return [rank for rank in ranks if test(rank)], [rank for rank in ranks if not test(rank)]


def group_by(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    """Group items that agree, the largest group first."""
    alike: dict[Hashable, list[T]] = {}
    for item in items:
        alike.setdefault(key(item), []).append(item)
    return sorted(alike.values(), key=len, reverse=True)
