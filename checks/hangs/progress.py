"""Puts what holds a job up into words, as a finding."""

from __future__ import annotations

from typing import Any, Iterator, Sequence

from ddpdoctor import (
    Facts,
    Finding,
    RankState,
    RankStates,
    SeenRank,
    StackSummary,
    check,
    count,
    duration,
    named,
    numbered,
)

from ..cluster.roll_call import RANKS_MISSING
from ..collectives.bandwidth import SLOW_RANK
from ..gpu.hardware import GPU_HARDWARE_FAULT
from ..training.timeouts import COLLECTIVE_TIMEOUT
from . import advice
from .blame import TRAINING_STEP, Fault, find_fault
from .waits import HeldUp, line_of_call

MAX_SIDES = 4
FRAMES_SHOWN = 5
SHARDING_CALLS = ("allgather_base", "all_gather_base", "reduce_scatter_base", "allgather_into_tensor")
WATCHDOGS_BARRIER = ("ALLREDUCE", "1 element")
"""The name and the shape that NCCL's watchdog logs for a barrier."""
UNREAD_BECAUSE = {
    "another-user": "The job is another user's.",
    "not-permitted": "This system lets only root read a process that it didn't start.",
    "no-capability": "Here even root may not read another process, as in a container without SYS_PTRACE.",
    "no-py-spy": "py-spy is not installed.",
    "failed": "py-spy could not read this Python.",
}


@check("ranks.progress", scope="ranks")
def job_makes_progress(facts: Facts) -> Iterator[Finding]:
    """The ranks get through their collectives, and none holds the others up."""
    job = facts[RankStates]
    fault = find_fault(job)
    if fault:
        finding = _finding(job, fault)
        at_fault = [rank.who for rank in fault.about if fault.are_at_fault]
        nodes = {rank.who.node for rank in job.each()} - {None}
        finding = finding.on(who.node for who in at_fault if who.node is not None and len(nodes) > 1)
        yield finding.blaming(who.rank for who in at_fault if who.rank is not None).located(fault.location)


def _finding(job: RankStates, fault: Fault) -> Finding:
    who, place = _names(fault.about), _place_of(fault.about[0]) if fault.about else None
    details = _details(job, fault)
    evidence = [*_calls(fault.held), *_gpus(fault)]
    if fault.kind == "unread":
        summary = UNREAD_BECAUSE[job.unread_because or "failed"]
        return advice.STACKS_UNREADABLE.warning(f"{summary} {_how_long(job)}", because=job.unread_because, **details)
    if fault.kind == "slow":
        summary = f"The job makes progress, and {_names(fault.waiting)} spent most of the time waiting for {who}"
        return SLOW_RANK.warning(f"{summary}{_at(place, ', which was mostly at')}.", *_frames(place), in_a_job=True)
    if fault.kind == "idle":
        summary = _sentences(_doing(fault.about), _life(job.with_signs_of_life()), _how_long(job))
        return advice.NO_PROGRESS_SEEN.warning(summary, *_frames(place), **details)
    if fault.kind == "busy":
        summary = _sentences(_doing(fault.about), _life(fault.about), _doing(fault.waiting), _how_long(job))
        return advice.RANK_BUSY.warning(summary, *_frames(place), **details)
    problem, summary = advice.COLLECTIVE_STALLED, _doing(fault.waiting)
    if fault.kind in ("stuck", "stopped"):
        problem = advice.RANK_STUCK if fault.kind == "stuck" else advice.RANK_STOPPED
        summary, evidence = f"{_doing(fault.about)} {summary}", [*evidence, *_frames(place)]
    elif fault.kind == "absent":
        problem, summary = COLLECTIVE_TIMEOUT, f"{_absence(fault)} {summary}"
        details = {"absent": who, "sequence": fault.held.number if fault.held else 0}
    elif fault.kind == "exited":
        problem, summary = advice.RANK_EXITED, f"{_doing(fault.about)} {summary}"
    elif fault.kind in ("mismatch", "uneven"):
        problem = advice.COLLECTIVE_MISMATCH if fault.kind == "mismatch" else advice.UNEVEN_BATCHES
        everyone = list({rank.who: rank for rank in (*fault.waiting, *fault.about)}.values())
        summary = " ".join([*_calls(fault.held)][:1] or [_doing(everyone)])
        evidence = [*_gpus(fault), *(_frames(place) if fault.are_at_fault else ())]
        if _may_have_a_barrier(fault.held):
            evidence.insert(0, "An ALLREDUCE of 1 element is also how the watchdog logs a barrier.")
        summary += "" if fault.are_at_fault else " Nothing shows which side is wrong."
    elif fault.kind == "gpu":
        problem, details = GPU_HARDWARE_FAULT, {"gpus": [r.state.gpu.index for r in fault.about if r.state.gpu]}
    elif fault.kind == "unmet":
        problem = advice.RENDEZVOUS_STALLED if job.is_whole else RANKS_MISSING
    doubt = "" if fault.is_certain else _doubt(job, fault)
    sentences = _sentences(summary.strip(), _out_of_sight(job), _how_long(job), doubt)
    return problem.finding("error" if fault.is_certain else "warning", sentences, *evidence, **details)


def _details(job: RankStates, fault: Fault) -> dict[str, Any]:
    """What the remedies read."""
    state = fault.about[0].state if fault.about else None
    place = _place_of(fault.about[0]) if fault.about else None
    activity: str | None = place.activity if place else None
    if state and state.motion == "spinning":
        activity = "spinning"
    elif place and place.file.startswith("standard"):
        activity = "output"
    calls = [call for _, call in fault.held.callers if call] if fault.held else []
    differ_in_size = len({call.name for call in calls}) == 1 and len({call.shape for call in calls}) > 1
    here = [rank for rank in job.each() if rank.who.pid is not None]
    nodes = {rank.who.node for rank in here}
    return {
        "activity": activity,
        "is_working": bool(state and state.motion in ("working", "advancing")),
        "in_worker": bool(state and state.worker),
        "in_size": differ_in_size and not _may_have_a_barrier(fault.held),
        "uses_ddp": any(r.state.place and r.state.place.call in TRAINING_STEP for r in (*fault.waiting, *fault.about)),
        "is_sharded": any(call.name.lower().lstrip("_").startswith(SHARDING_CALLS) for call in calls),
        "on_gpu": any(same.state.on_gpu for same in job.states),
        "has_records": fault.held is not None,
        "is_certain": fault.is_certain and fault.kind != "idle",
        "is_overdue": job.is_overdue,
        "is_partial": not job.is_whole,
        "nnodes": job.nnodes or max(2, -(-(job.world_size or 0) * len(nodes) // max(1, len(here)))),
        "slurm_job": job.slurm_job,
        "pid": job.pid,
        "pids": [rank.who.pid for rank in fault.about] if job.pid and len(nodes) == 1 else [],
    }


def _may_have_a_barrier(held: HeldUp | None) -> bool:
    return held is not None and any(call and (call.name, call.shape) == WATCHDOGS_BARRIER for _, call in held.callers)


def _absence(fault: Fault) -> str:
    """The sentence on the ranks that the others timed out waiting for."""
    who = _capital(_names(fault.about))
    if not fault.about[0].state.is_silent:
        return f"{who} had not called the collective that timed out."
    if fault.are_at_fault:
        return f"{who} is the only one that reports no timeout."
    return f"{who} reported no timeout, but may have been ended first, or have no part in that collective."


def _doing(ranks: Sequence[SeenRank]) -> str:
    """A sentence for each place at which these ranks stand."""
    alike: dict[str, list[SeenRank]] = {}
    for rank in ranks:
        state = rank.state
        text = state.describe() + _at(state.place, " at") + _in_file(state.place)
        if state.worker:
            doing = "working" if state.motion == "working" else state.worker.describe()
            text += f". Its DataLoader worker is {doing}{_at(state.worker, ' at')}{_in_file(state.worker)}"
        alike.setdefault(text, []).append(rank)
    sides = sorted(alike.items(), key=lambda each: -len(each[1]))
    sentences = [f"{_capital(_names(each))} {'is' if len(each) == 1 else 'are'} {text}." for text, each in sides]
    more = sum(len(each) for _, each in sides[MAX_SIDES:])
    return " ".join([*sentences[:MAX_SIDES], *([f"Others are elsewhere: {count(more, 'rank')}."] if more else [])])


def _calls(held: HeldUp | None) -> Iterator[str]:
    """Yield the sentence on who has called the collective that is held up, and as what."""
    if held is None:
        return
    alike: dict[str, list[SeenRank]] = {}
    shows_shapes = len({call.shape for _, call in held.callers if call and call.shape}) > 1
    for rank, call in held.callers:
        location = line_of_call(held, rank, call)
        what = (call.name if call else "called") + (f" of {call.shape}" if call and call.shape and shows_shapes else "")
        alike.setdefault(what + _at(StackSummary("collective", location=location), " at"), []).append(rank)
    sides = sorted(alike.items(), key=lambda each: -len(each[1]))[:MAX_SIDES]
    parts = [f"{what} on {_names(ranks)}" for what, ranks in sides]
    parts += [f"not yet called on {_names(held.behind)}"] if held.behind else []
    group = "" if held.group == "0" else f" of process group {held.group}"
    yield f"Collective {held.number}{group} is {', and '.join(parts)}."


def _gpus(fault: Fault) -> Iterator[str]:
    """Yield what NVML says of the GPUs of the ranks at fault."""
    for rank in fault.about[:MAX_SIDES] if fault.are_at_fault else ():
        gpu = rank.state.gpu
        if gpu and (gpu.fault or gpu.use == "idle"):
            yield f"GPU {gpu.index}, of {_names([rank])}, {gpu.fault or 'is idle'}."


def _frames(place: StackSummary | None) -> Iterator[str]:
    """Yield the innermost frames of a stack, and the user's line if that is further out."""
    frames = place.stack if place else ()
    for index, frame in enumerate(frames):
        is_users = place and place.location and (frame.path, frame.line) == (place.location.path, place.location.line)
        if is_users or index >= len(frames) - FRAMES_SHOWN:
            path = frame.path.replace("\\", "/").rpartition("-packages/")[2]
            yield f"{path}:{frame.line} in {frame.function}" + (
                f": {place.source}" if is_users and place and place.source else ""
            )


def _out_of_sight(job: RankStates) -> str:
    if job.is_whole:
        return ""
    absent = job.absent()
    if not absent:
        return "The job has further ranks, which were not seen."
    return f"{_capital(numbered('rank', absent))} of {job.world_size} {'was' if len(absent) == 1 else 'were'} not seen."


def _how_long(job: RankStates) -> str:
    if not job.watched_seconds:
        return "" if job.is_overdue else "That is one moment, which doesn't show whether they move."
    may_have_moved = job.with_signs_of_life() or any(_may_move_unseen(same.state) for same in job.states)
    watched = f"{'That lasted' if may_have_moved else 'Nothing moved in'} the {duration(job.watched_seconds)}"
    is_longer = job.still_seconds > job.watched_seconds + 2
    longer = f", and no collective has finished for {duration(job.still_seconds)}" if is_longer else ""
    return f"{watched} that it was watched{longer}."


def _may_move_unseen(state: RankState) -> bool:
    return state.may_return or (state.place is not None and state.place.activity == "rendezvous")


def _life(ranks: Sequence[SeenRank]) -> str:
    """The sentence on the signs of life that the first of these ranks has, and on the ranks with the same."""
    signs = next(filter(None, (rank.state.describe_life() for rank in ranks)), "")
    alike = [rank for rank in ranks if rank.state.describe_life() == signs]
    return f"Signs of life on {_names(alike)}: {signs}." if signs else ""


def _doubt(job: RankStates, fault: Fault) -> str:
    """The sentence on why a job that makes no progress may still be healthy."""
    if fault.kind == "stuck" and any(rank.state.may_return for rank in fault.about):
        return "That call may return by itself."
    return _life(job.with_signs_of_life())


def _sentences(*sentences: str) -> str:
    return " ".join(filter(None, sentences))


def _place_of(rank: SeenRank) -> StackSummary | None:
    return rank.state.worker or rank.state.place


def _at(place: StackSummary | None, lead: str) -> str:
    return f"{lead} {place.line}" if place and place.line else ""


def _in_file(place: StackSummary | None) -> str:
    return f", on {place.file}" if place and place.file else ""


def _names(ranks: Sequence[SeenRank]) -> str:
    return named([rank.who for rank in ranks])


def _capital(text: str) -> str:
    return text[:1].upper() + text[1:]
