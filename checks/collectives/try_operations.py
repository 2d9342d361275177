"""Runs the trials that go through the operations, and goes on after one that crashes or hangs."""

from __future__ import annotations

from dataclasses import replace
from typing import Iterator, NamedTuple

from ddpdoctor import Call, Change, Context, Plan, Trial, Unavailable, backends_in, probe, unused_file_url

from ..facts.operations import CRASHES, HANGS, NOT_TRIED, RAISES, WORKS, WRONG_RESULT, Operations
from ..facts.placement import CPU_RANKS, Placement
from ..facts.torch_build import TorchBuild
from ..inside.operations import ABSENT, CASES, WRONG, try_operations
from ..pytorch.backends import nccl_is_built
from ..remedies.gloo_gaps import FILL_GLOO_GAPS
from .bisect import Search

STAGE = "operations"
MAX_TRIALS = 4
BACKENDS_OWN_STAGES = ("process-group", "all-reduce")


class Result(NamedTuple):
    """What came of one case."""

    outcome: str
    error: str = ""


@probe(Operations)
def probe_operations(context: Context) -> Operations:
    """Try the operations on Gloo wherever it is offered in place of NCCL, and with --deep on the job's backend.

    The rendezvous is in a file, which works in every release, whatever is wrong with the job's own.
    """
    facts, trial = context.facts, context.facts[Trial]
    facts.get(Search)  # That has a budget, so it goes first.
    placement, backend = facts[Placement], _backend_to_try(context)
    change = Change(backend=backend, init_method=unused_file_url())
    plan = Plan(backend, placement.device, placement.device_indexes, env=placement.env) + change
    if backend != placement.backend or not context.options.deep:
        device = "cuda" if placement.cards and placement.device == "cuda" else "cpu"
        indexes = range(min(len(placement.cards), CPU_RANKS) if device == "cuda" else CPU_RANKS)
        plan = replace(plan, device=device, device_indexes=tuple(indexes))
    first = trial if _gloo_died_on_gpus(trial) else _run_from(context, plan, 0)
    crashes_on_gpus, on_device = _gloo_died_on_gpus(first), plan
    if crashes_on_gpus:
        plan = replace(plan, device="cpu")
        first = _run_from(context, plan, 0)
    operations = replace(_go_on(context, plan, first), crashes_on_gpus=crashes_on_gpus)
    if backend != "gloo" or not operations.failing() or not (context.job.can_be_patched or context.options.deep):
        return operations
    patched = on_device + Change(patches=(FILL_GLOO_GAPS.name,))
    try:
        lacking = _go_on(context, patched, _run_from(context, patched, 0))
    except Unavailable:
        return operations
    return replace(operations, lacking_with_fix=(*lacking.failing(), *lacking.untested()))


def _backend_to_try(context: Context) -> str:
    facts, trial = context.facts, context.facts[Trial]
    is_on_gloo = backends_in(trial.backend) == ["gloo"]
    if trial.failed_stage in ("import", "device") or (is_on_gloo and trial.failed_stage in BACKENDS_OWN_STAGES):
        if not _gloo_died_on_gpus(trial):
            raise Unavailable("the all-reduce has to work first")
        return "gloo"
    has_lost_its_backend = trial.failed_stage in BACKENDS_OWN_STAGES
    if "gloo" in facts[TorchBuild].backends and (has_lost_its_backend or any(True for _ in nccl_is_built(facts))):
        return "gloo"
    is_wanted = context.options.deep or (context.job.can_be_patched and context.job.backend == "gloo")
    if is_wanted and not has_lost_its_backend:
        return trial.backend
    raise Unavailable("only tried with --deep, or where Gloo is offered in place of NCCL")


def _gloo_died_on_gpus(trial: Trial) -> bool:
    """Whether it crashed in the plain all-reduce. If a rank reports a lost peer, the fault is one GPU's."""
    outcomes = {rank.outcome for rank in trial.ranks}
    is_gloo_on_gpus = trial.backend == "gloo" and trial.device == "cuda"
    return is_gloo_on_gpus and trial.failed_stage == "all-reduce" and outcomes - {"stopped"} == {"crashed"}


def _run_from(context: Context, plan: Plan, first: int) -> Trial:
    return context.run_trial(replace(plan, extras=(replace(Call.to(try_operations, first), stage=STAGE),)))


def _go_on(context: Context, plan: Plan, trial: Trial) -> Operations:
    """Read a trial that began with the first case. After each that ended its ranks, try the next collective."""
    results: dict[int, Result] = {}
    first = 0
    for trials_left in reversed(range(MAX_TRIALS)):
        if trial.failed_stage not in (None, STAGE, "shutdown"):
            if not results:
                raise Unavailable(f"not tried, since {trial.result()}")
            break
        results.update(_results_of(trial, first))
        last = max(results)
        first = next((index for index in range(last, len(CASES)) if CASES[index][0] != CASES[last][0]), len(CASES))
        if first == len(CASES) or not trials_left:
            break
        trial = _run_from(context, plan, first)
    matrix: dict[str, dict[str, str]] = {}
    for index, (collective, variant) in enumerate(CASES):
        outcome = results.get(index, Result(NOT_TRIED)).outcome
        if outcome != ABSENT:
            matrix.setdefault(collective, {})[variant] = outcome
    errors = {" ".join(CASES[index]): error for index, (outcome, error) in results.items() if outcome == RAISES}
    return Operations(plan.backend, plan.device, matrix, errors)


def _results_of(trial: Trial, first: int) -> Iterator[tuple[int, Result]]:
    """Yield the cases from `first` up to any that ended a rank. What follows shows only that the rank is gone."""
    ended = trial.culprits() if trial.failed_stage == STAGE else []
    last = min((rank.notes.get("case", first) for rank in ended), default=len(CASES))
    told = {int(index): text for rank in trial.ranks for index, text in rank.notes.get("failures", {}).items()}
    for index in range(first, last):
        outcome = {None: WORKS, ABSENT: ABSENT, WRONG: WRONG_RESULT}.get(told.get(index), RAISES)
        yield index, Result(outcome, told.get(index, ""))
    if last < len(CASES):
        yield last, Result(HANGS if ended[0].outcome == "hung" else CRASHES)
