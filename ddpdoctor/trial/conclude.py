"""Turns the ranks of a finished trial into a Trial, with the cause of its failure and the ranks at fault."""

from __future__ import annotations

from dataclasses import replace
from typing import Mapping, NamedTuple, Sequence

from ddpdoctor.model.launcher import NO_LAUNCHER, rendezvous_of
from ddpdoctor.model.problem import Match
from ddpdoctor.model.signature import Tier
from ddpdoctor.model.trial import Plan, Rank, Trial
from ddpdoctor.plugins.catalog import Catalog
from ddpdoctor.trial.ranks_at_fault import ranks_at_fault

MAX_RANKS_READ = 8


class EndedRanks(NamedTuple):
    """How the ranks of one trial ended."""

    ranks: Sequence[Rank]
    """Those most to blame come first."""
    world_size: int
    nnodes: int
    is_trusted: bool = True
    """False if some are told by a node without the token. No words of their errors may then reach the advice."""


def conclude(plan: Plan, ended: EndedRanks, catalog: Catalog, seconds: float = 0.0) -> Trial:
    """The Trial of `plan`, whose ranks ended so."""
    failed = [rank for rank in ended.ranks if rank.outcome != "passed"]
    matches = matches_in(failed[:MAX_RANKS_READ], catalog) if failed else []
    if not ended.is_trusted:
        matches = [replace(match, details=_numbers_in(match.details)) for match in matches]
    trial = Trial(
        # A patch can put another backend in place of the one that was asked for.
        backend=str(ended.ranks[0].notes.get("backend", plan.backend)) if plan.patches else plan.backend,
        device=plan.device,
        launcher=plan.launcher,
        world_size=ended.world_size,
        passed=not failed,
        failed_stage=failed[0].stage if failed else None,
        change=plan.change or None,
        init_method=plan.init_method,
        rendezvous=None if plan.launcher == NO_LAUNCHER else rendezvous_of(plan.launcher_args),
        nnodes=ended.nnodes,
        seconds=round(seconds, 3),
        ranks=tuple(ended.ranks),
        plan=plan,
        matches=tuple(match for match in matches if match.tier < Tier.ECHO),
    )
    at_fault = ranks_at_fault(trial.culprits(), ended.world_size, lambda rank: _is_witness(rank, catalog))
    return replace(trial, at_fault=at_fault)


def _numbers_in(details: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in details.items() if value.replace(".", "").isdecimal()}


def matches_in(ranks: Sequence[Rank], catalog: Catalog) -> list[Match]:
    """The known problems that these failed ranks show, the root cause first."""
    return recognise(catalog, [rank.error for rank in ranks], [rank.output for rank in ranks])


def recognise(catalog: Catalog, errors: Sequence[str], outputs: Sequence[str]) -> list[Match]:
    """Call the log reader, which a healthy run never has to load."""
    from ddpdoctor.logs.recognise import Recogniser

    return Recogniser(catalog).recognise(errors, outputs)


def _is_witness(rank: Rank, catalog: Catalog) -> bool:
    """Whether the rank only reports a timeout, a lost connection or another sign of a failure elsewhere."""
    tiers = [match.tier for match in matches_in([rank], catalog)]
    return Tier.CAUSE not in tiers and any(tier < Tier.NOISE for tier in tiers)
