"""Decides which rank a hang is the fault of. Naming none is better than naming one that only waited.

Stacks, flight records, RAS and logs have all been read into the same record of a rank, and `find_fault` compares those.
"""

from __future__ import annotations

import re
from typing import Callable, Hashable, Iterable, Literal, NamedTuple, Sequence, TypeVar

from ddpdoctor import Location, RankStates, SeenRank, StackSummary

from .waits import (
    HeldUp,
    has_pending_collective,
    held_up,
    is_known_to_wait,
    is_measured_to_wait,
    is_waiting,
    line_of_call,
)

T = TypeVar("T")
Kind = Literal[
    "stuck",
    "absent",
    "stopped",
    "exited",
    "mismatch",
    "uneven",
    "unmet",
    "stalled",
    "gpu",
    "busy",
    "slow",
    "idle",
    "unread",
]

# A rank in a later row may only be waiting, in some way of its own, for one in an earlier row.
STUCK_BY_BLAME = (
    ("debugger", "input", "file", "batch", "gpu", "code"),
    ("sleep", "child", "network", "compiling"),
    ("lock",),
)
BLOCKED = ("batch", "lock", "file")
TRAINING_STEP = ("backward", "DDP's forward")
END_OF_THE_DATA = re.compile(r"on_(?:advance|run|train|train_epoch|epoch)_end|teardown|destroy_process_group")
NAMES_A_GROUP = re.compile(r"(?i)group|\bpg\b|mesh")
WRITTEN_ON_TWO_LINES = re.compile(r"barrier|broadcast|scatter|gather|reduce$|new_group")
"""The calls that one rank often makes from another line than the rest."""
BLOCKS_ON_A_GPU = re.compile(r"barrier|object")


class Fault(NamedTuple):
    """What holds a job up."""

    kind: Kind
    about: Sequence[SeenRank] = ()
    """The ranks that the finding describes, and takes its line from."""
    are_at_fault: bool = False
    """The evidence singles those out, so the finding also names them as at fault."""
    waiting: Sequence[SeenRank] = ()
    is_certain: bool = True
    """No long step, no call that returns by itself, and nothing out of sight would look the same."""
    held: HeldUp | None = None
    location: Location | None = None


def find_fault(job: RankStates) -> Fault | None:
    """Say what holds the job up, or give None if it makes progress and no rank holds it back."""
    ranks = job.each()
    waiting, others = _split(ranks, lambda rank: is_waiting(rank.state))
    stopped = [rank for rank in others if rank.state.process == "stopped"]
    if stopped:
        return _at("stopped", stopped, len(stopped) < len(ranks) or not job.is_whole, waiting)
    if not waiting:
        return _without_a_wait(job, ranks)
    held = sorted(held_up(job, ranks), key=lambda each: len(each.callers) + len(each.behind))
    mismatch = next(filter(None, (_in_different_calls(each, waiting) for each in held)), None)
    fault = mismatch or _outside_the_wait(job, waiting, others, held)
    if all(_may_be_computing(job, rank) and _activity(rank) == "code" for rank in waiting):  # Perhaps none waits.
        if fault is None:
            return _without_a_wait(job, ranks)
        return fault._replace(is_certain=fault.is_certain and any(map(_asks_a_person, fault.about)))
    if fault:
        return fault._replace(is_certain=fault.is_certain and not all(map(_may_wait_for_something_else, waiting)))
    # Nothing singles a rank out here, so the wait may be for whatever is alive: a thread, a child or a slow transfer.
    fault = _all_wait(job, waiting, others, held)
    may_go_on = job.with_signs_of_life() or any(map(_may_wait_for_something_else, ranks))
    return fault._replace(is_certain=fault.is_certain and not may_go_on)


def _may_wait_for_something_else(rank: SeenRank) -> bool:
    """Whether its call may return by itself, and no measurement shows that it waits for another rank."""
    return rank.state.may_return and not is_measured_to_wait(rank.state)


def _may_be_computing(job: RankStates, rank: SeenRank) -> bool:
    """Whether a rank that is presumed to wait for its GPU kept a CPU busy, as it would also do at work."""
    return job.watched_seconds > 0 and rank.state.motion == "unknown" and not is_known_to_wait(rank.state)


def _without_a_wait(job: RankStates, ranks: Sequence[SeenRank]) -> Fault | None:
    """No rank waits for another: the job runs, or all of it stands elsewhere."""
    asking = list(filter(_asks_a_person, ranks))
    if asking:
        fault = _at("stuck", asking, len(asking) < len(ranks) or not job.is_whole, ())
        return fault._replace(is_certain=not any(rank.state.may_return for rank in asking))
    if job.shows_progress:
        slow, rest = _split(ranks, lambda rank: rank.state.waits == "seldom")
        holds_back = slow and len(slow) <= len(rest) and all(rank.state.waits == "mostly" for rank in rest)
        advances = any(rank.state.motion == "advancing" for rank in ranks)
        return _at("slow", slow, True, rest) if holds_back and advances else None
    living = [rank for rank in ranks if rank.state.process == "alive"]
    if not any(rank.state.place for rank in living):
        return Fault("unread", living, is_certain=False)
    # Ranks that sleep, upload or exit may be meant to. Nothing explains it if all are blocked for so long.
    are_blocked = all(_activity(rank) in BLOCKED and not _may_go_on(rank) for rank in ranks)
    return _at("stuck" if job.is_overdue and job.is_whole and are_blocked else "idle", living, False, ())


def _outside_the_wait(
    job: RankStates, waiting: Sequence[SeenRank], others: Sequence[SeenRank], held: Sequence[HeldUp]
) -> Fault | None:
    """Look for the fault among the ranks that don't wait."""
    behind = {rank.who for each in held for rank in each.behind}
    # Where counts show what every waiting rank waits for, no other rank is a suspect. They don't show Gloo's recv.
    if held and all(has_pending_collective(rank.state) for rank in waiting):
        others = [rank for rank in others if rank.who in behind or not rank.state.groups]
    first = next((each for each in held if each.behind), held[0] if held else None)
    left, present = _split(others, lambda rank: rank.state.process == "gone" or _activity(rank) == "exiting")
    at_work, still = _split(present, lambda rank: rank.state.motion in ("working", "advancing"))
    # While any rank works, one that stands still may be waiting for it through a file, a pipe or a lock.
    if at_work and not any(map(_asks_a_person, still)):
        is_alone = len(at_work) <= len(waiting) + len(still) and all(r.state.motion == "working" for r in at_work)
        return _at("busy", at_work, is_alone, waiting)._replace(held=first)
    stuck = _stuck(job, list(filter(_asks_a_person, still)) if at_work else still, waiting)
    if stuck:
        return stuck._replace(held=first)
    alive = [rank for rank in still if rank.state.signs_of_life]
    if alive:
        return _at("busy", alive, len(alive) <= len(waiting), waiting)._replace(held=first)
    # Without its stack, only counts or its idle GPU point to a rank, and it may be at work.
    unread = [rank for rank in still if rank.who in behind or (rank.state.gpu and rank.state.gpu.use == "idle")]
    has_timed_out = job.is_overdue and not job.watched_seconds
    if unread and has_timed_out and any(rank.state.timed_out for rank in waiting):
        return Fault("absent", unread, True, waiting, held=first)
    if unread:
        is_certain = has_timed_out or all(rank.state.motion == "still" and not _may_go_on(rank) for rank in unread)
        return Fault("stuck", unread, True, waiting, is_certain, first)
    silent = [rank for rank in still if rank.state.is_silent]
    if silent and len(silent) <= len(waiting):
        # The launcher may end a rank that waits before it can say so, and then only one of several is absent.
        return Fault("absent", silent, len(silent) == 1 and _wait_for_the_same(waiting, held), waiting, held=first)
    # If most have left, they have finished or all crashed, and the few that wait are at fault only in the first case.
    if len(waiting) < len(left) and all(_is_in_a_loop(rank.state.place) for rank in waiting):
        have_finished = all(_activity(rank) == "exiting" for rank in left)
        return _at("uneven", waiting, job.is_whole, left) if have_finished else Fault("exited", left, False, waiting)
    return Fault("exited", left, True, waiting, held=first) if left else None


def _wait_for_the_same(waiting: Sequence[SeenRank], held: Sequence[HeldUp]) -> bool:
    """Whether the ranks on GPUs all wait in one collective. In any other group, a rank that is silent has no part."""
    on_gpus = [rank for rank in waiting if rank.state.on_gpu]
    waits = {(each.group, each.waits_in) for rank in on_gpus for each in rank.state.groups}
    return not on_gpus or (
        len(waits) == 1 and [each.group for each in held] == ["0"] and all(rank.state.groups for rank in on_gpus)
    )


def _stuck(job: RankStates, still: Sequence[SeenRank], waiting: Sequence[SeenRank]) -> Fault | None:
    """The fault of those ranks that stand in the earliest row of STUCK_BY_BLAME."""
    row = min((row for row in map(_row_of_blame, still) if row is not None), default=None)
    if row is None:
        return None
    stuck = [rank for rank in still if _row_of_blame(rank) == row]
    is_minority = 2 * len(stuck) < (job.world_size or len(waiting) + len(still))
    # Many ranks that poll are more likely waiting for the few than at fault.
    is_singled_out = len(stuck) <= len(waiting) if row > 0 else not _may_be_on_a_gpu(job, stuck, waiting)
    are_at_fault = is_minority or is_singled_out
    if any(rank.state.signs_of_life and not _asks_a_person(rank) for rank in stuck):
        return _at("busy", stuck, are_at_fault, waiting)
    # What a rank polls for, or waits for in a call that the doctor doesn't know, may be at work on another node.
    is_its_own_fault = row == 0 and all(_activity(rank) != "code" for rank in stuck)
    # Another process may yet open a named pipe.
    has_waited_enough = job.is_overdue or not job.watched_seconds or "file" not in map(_activity_awaited, stuck)
    is_certain = (job.is_whole or is_its_own_fault) and has_waited_enough and not any(map(_may_go_on, still))
    return _at("stuck", stuck, are_at_fault, waiting)._replace(is_certain=is_certain)


def _may_go_on(rank: SeenRank) -> bool:
    """Whether a rank was measured to be alive, or is blocked in a call that may return by itself."""
    return bool(rank.state.signs_of_life) or rank.state.may_return


def _asks_a_person(rank: SeenRank) -> bool:
    return _activity(rank) in ("input", "debugger") and rank.state.motion != "advancing"


def _in_different_calls(held: HeldUp, waiting: Sequence[SeenRank]) -> Fault | None:
    """Compare what the ranks of a group called as the same collective."""
    calls = {rank.who: call for rank, call in held.callers if call}
    compares_shapes = all(call.shape for call in calls.values())

    def signature(rank: SeenRank) -> Hashable:
        return calls[rank.who].name, calls[rank.who].shape if compares_shapes else ""

    sides = _group_by((rank for rank, call in held.callers if call), signature)
    if len(sides) < 2:
        return None
    fault = _between(sides, len(held.callers) + len(held.behind), waiting)._replace(held=held)
    # A rank whose tensor was too small may have got through, and the others then stand at that call.
    alike = [rank for rank in (*fault.about, *sides[0]) if calls[rank.who].name == calls[fault.about[0].who].name]
    lines = (line_of_call(held, rank, calls[rank.who]) for rank in alike)
    return fault._replace(location=next(filter(None, lines), None))


def _all_wait(
    job: RankStates, waiting: Sequence[SeenRank], unread: Sequence[SeenRank], held: Sequence[HeldUp]
) -> Fault:
    """Every rank that could be read waits. Either they wait in different places, or what they wait for never comes."""
    if any(rank.state.place and rank.state.place.call == "init_process_group" for rank in waiting) or all(
        _activity(rank) == "rendezvous" and not job.is_whole for rank in waiting
    ):
        # A node may be starting late, and the store looks up each client's name, which can take seconds a rank.
        return _at("unmet", waiting, False, waiting)._replace(is_certain=not job.watched_seconds)
    waits_in_a_group = {rank.who for rank in waiting if has_pending_collective(rank.state)}
    crossed = next((each for each in held if each.behind and {r.who for r in each.behind} <= waits_in_a_group), None)
    sees_all = job.is_whole and not any(rank.state.place is None and not rank.state.groups for rank in unread)
    if crossed and sees_all:  # Each waits in one group for a rank that waits in another. The smallest tells most.
        sides = sorted([[rank for rank, _ in crossed.callers], crossed.behind], key=len, reverse=True)
        return _between(sides, sum(map(len, sides)), waiting)._replace(held=crossed)
    has_called_the_same = bool(held) and not any(each.behind for each in held)
    # On a GPU, ranks that all wait for one collective can stand on different lines.
    if sees_all and not has_called_the_same and all(rank.state.place and not rank.state.on_gpu for rank in waiting):
        sides = _group_by(waiting, _call_and_line)
        if len(sides) > 1:
            fault = _between(sides, len(waiting), waiting)
            return fault._replace(are_at_fault=fault.are_at_fault and _stacks_tell(fault, sides))
    first = held[0] if held else None
    damaged = [rank for rank in waiting if rank.state.gpu and rank.state.gpu.fault]
    if damaged:
        return _at("gpu", damaged, True, waiting)._replace(held=first)
    # A rank that is out of sight may be at work, and on GPUs a long step looks the same unless counts tell.
    counts_tell = first is not None and all(is_known_to_wait(rank.state) for rank in waiting)
    is_no_long_step = job.is_overdue or counts_tell or not any(rank.state.on_gpu for rank in waiting)
    is_certain = sees_all and is_no_long_step and not any(_may_be_computing(job, rank) for rank in waiting)
    return _at("stalled", waiting, False, waiting)._replace(is_certain=is_certain, held=first)


def _between(sides: Sequence[Sequence[SeenRank]], size: int, waiting: Sequence[SeenRank]) -> Fault:
    """The fault of ranks that disagree, the largest side first. Those outside a majority of `size` are at fault."""
    most, odd = sides[0][0].state.place, sides[-1][0].state.place
    is_uneven = len(sides) == 2 and (_has_left_the_loop(odd, most) or _has_left_the_loop(most, odd))
    minority = [rank for camp in sides[1:] for rank in camp]
    return _at("uneven" if is_uneven else "mismatch", minority, 2 * len(sides[0]) > size, waiting)


def _stacks_tell(fault: Fault, sides: Sequence[Sequence[SeenRank]]) -> bool:
    """Whether stacks alone show the minority to be wrong. They show neither a call's group nor a send's peer."""
    most = sides[0][0].state.place
    for place in filter(None, (rank.state.place for rank in fault.about)):
        if place.is_point_to_point or (most and most.is_point_to_point):
            return False
        if (
            fault.kind == "mismatch"
            and most
            and NAMES_A_GROUP.search(place.source)
            and not NAMES_A_GROUP.search(most.source)
        ):
            return False  # It may be right to wait there, for a member that skipped the call.
        if most and place.call == most.call != "all_reduce" and WRITTEN_ON_TWO_LINES.search(place.call):
            return False
    return True


def _has_left_the_loop(one: StackSummary | None, other: StackSummary | None) -> bool:
    """Whether `one` is past the end of a loop that `other` is still in."""
    if one is None or other is None:
        return False
    for past, inside in zip(one.stack, other.stack):
        if past.file_and_line != inside.file_and_line:
            if past.function == inside.function and any(past.line > last for _, last in inside.loops):
                return True
            break
    return other.call in TRAINING_STEP and any(END_OF_THE_DATA.fullmatch(frame.function) for frame in one.stack)


def _is_in_a_loop(place: StackSummary | None) -> bool:
    return place is not None and (place.call in TRAINING_STEP or any(frame.loops for frame in place.stack))


def _may_be_on_a_gpu(job: RankStates, stuck: Sequence[SeenRank], waiting: Sequence[SeenRank]) -> bool:
    """Whether a dump shows these ranks on plain lines, which is also where they would wait for a GPU."""
    calls = (rank.state.place.call if rank.state.place else "" for rank in waiting)
    on_plain_lines = not job.watched_seconds and all(_activity(rank) == "code" for rank in stuck)
    return on_plain_lines and all(BLOCKS_ON_A_GPU.search(call) for call in calls)


def _at(kind: Kind, about: Sequence[SeenRank], are_at_fault: bool, waiting: Sequence[SeenRank]) -> Fault:
    """A fault at the line where most of these ranks stand, or their workers."""
    places = [rank.state.worker or rank.state.place for rank in about]
    lines = _group_by([place.location for place in places if place and place.location], lambda location: location.line)
    return Fault(kind, about, are_at_fault, waiting, location=lines[0][0] if lines else None)


def _call_and_line(rank: SeenRank) -> Hashable:
    assert rank.state.place
    place = rank.state.place
    return place.call, place.line, tuple(frame.file_and_line for frame in place.stack if frame.loops)


def _row_of_blame(rank: SeenRank) -> int | None:
    """The row of STUCK_BY_BLAME that a rank is in, or None if its stack was not read."""
    if rank.state.motion == "spinning":
        return 0
    return next((index for index, row in enumerate(STUCK_BY_BLAME) if _activity(rank) in row), None)


def _activity(rank: SeenRank) -> str | None:
    return rank.state.place.activity if rank.state.place else None


def _activity_awaited(rank: SeenRank) -> str | None:
    """The activity of its DataLoader worker if it waits for a batch, and else its own."""
    return rank.state.worker.activity if rank.state.worker else _activity(rank)


def _split(ranks: Iterable[SeenRank], test: Callable[[SeenRank], bool]) -> tuple[list[SeenRank], list[SeenRank]]:
    """The ranks that pass a test, and the rest."""
    passed: list[SeenRank] = []
    rest: list[SeenRank] = []
    for rank in ranks:
        (passed if test(rank) else rest).append(rank)
    return passed, rest


def _group_by(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    """Group items that agree, the largest group first."""
    alike: dict[Hashable, list[T]] = {}
    for item in items:
        alike.setdefault(key(item), []).append(item)
    return sorted(alike.values(), key=len, reverse=True)
