"""Tells a rank that waits for others from one that is busy or stuck, and finds the collectives that are held up."""

from __future__ import annotations

from typing import Iterator, NamedTuple, Sequence

from ddpdoctor import Collective, GroupProgress, Location, RankState, RankStates, SeenRank

WAITS_FOR_RANKS = ("collective", "rendezvous")


class HeldUp(NamedTuple):
    """The first collective of a process group that has not finished."""

    group: str
    number: int
    callers: list[tuple[SeenRank, Collective | None]]
    """The ranks that have called it, each with what it called, if that is known."""
    behind: list[SeenRank]
    """Those that have not."""


def is_waiting(state: RankState) -> bool:
    """Whether a rank stands still because it waits for another. Such a rank is a witness."""
    if state.timed_out:
        return True
    if state.process != "alive" or state.motion in ("advancing", "working"):
        return False
    activity = state.place.activity if state.place else None
    if activity in WAITS_FOR_RANKS or (has_pending_collective(state) and (state.on_gpu or activity is None)):
        return True
    if not state.on_gpu:
        return False
    # NCCL's calls return at once, and the rank then stands at whatever next needs its GPU.
    if state.gpu and state.gpu.use != "unknown":
        return state.gpu.use == "waiting"
    has_finished_all = any(group.collectives for group in state.groups)
    return activity == "gpu" or (activity == "code" and state.motion != "spinning" and not has_finished_all)


def is_known_to_wait(state: RankState) -> bool:
    """Whether a timeout, its records, its stack or NVML shows that a rank waits. On a GPU it may only be presumed."""
    in_a_call = state.place is not None and state.place.activity in WAITS_FOR_RANKS
    return in_a_call or is_measured_to_wait(state)


def is_measured_to_wait(state: RankState) -> bool:
    """Whether a timeout, its records or NVML shows that a rank waits."""
    gpu_waits = state.gpu is not None and state.gpu.use == "waiting"
    return state.timed_out or has_pending_collective(state) or gpu_waits


def has_pending_collective(state: RankState) -> bool:
    """Whether a rank's records have a collective that has not finished."""
    return any(group.waits_in is not None for group in state.groups)


def held_up(job: RankStates, ranks: Sequence[SeenRank]) -> Iterator[HeldUp]:
    """Yield what each process group waits for, as far as flight records, RAS or a log tell."""
    by_group: dict[str, list[tuple[SeenRank, GroupProgress]]] = {}
    for rank in ranks:
        for progress in rank.state.groups:
            by_group.setdefault(progress.group, []).append((rank, progress))
    with_records = {rank.who.rank: rank for rank in ranks if rank.state.groups}
    for group, members in by_group.items():
        number = min((progress.waits_in for _, progress in members if progress.waits_in is not None), default=None)
        if number is None:
            continue
        callers = [
            (rank, next((each for each in progress.collectives if each.number == number), None))
            for rank, progress in members
            if progress.issued >= number
        ]
        behind = [rank for rank, progress in members if progress.issued < number]
        known = {rank.who.rank for rank, _ in members}
        behind += [
            with_records[each] for each in job.members.get(group, ()) if each in with_records and each not in known
        ]
        yield HeldUp(group, number, callers, behind)


def line_of_call(held: HeldUp, rank: SeenRank, call: Collective | None) -> Location | None:
    """The line at which a rank called that collective: the recorded one or, on a CPU, where it waits in it."""
    state = rank.state
    is_in_it = any((each.group, each.waits_in) == (held.group, held.number) for each in state.groups)
    stands_there = is_in_it and not state.on_gpu and state.place and state.place.activity == "collective"
    return (call and call.location) or (state.place.location if state.place and stands_there else None)
