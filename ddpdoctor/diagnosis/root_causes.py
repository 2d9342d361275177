"""Folds everything that was found into one finding for each root cause."""

from __future__ import annotations

from dataclasses import replace
from typing import Iterable, Sequence

from ddpdoctor.model.problem import SEVERITIES, Finding, Problem
from ddpdoctor.model.signature import Tier
from ddpdoctor.model.trial import Trial, stage_order


def explains(cause: Problem | None, effect: Problem | None) -> bool:
    """Whether `cause` declares that it brings `effect` about."""
    return cause is not None and effect is not None and effect.code in cause.explains


def effects_of(cause: Problem, found: Iterable[Problem]) -> set[Problem]:
    """The problems among `found` that `cause` brings about, directly or through others that were found.

    A chain with a link that was not found doesn't count, so it can't hide a fault of its own.
    """
    candidates, effects, newest = set(found), set(), {cause}
    while newest:
        newest = {problem for problem in candidates if any(explains(link, problem) for link in newest)}
        effects |= newest
        candidates -= newest
    return effects


def downgrade_if_trial_passed(finding: Finding, trial: Trial | None) -> Finding:
    """Turn an error that predicts a failure into a warning, if the job's own trial passed."""
    if trial and trial.passed and trial.is_the_real_thing and finding.severity == "error" and finding.stage:
        return replace(finding, severity="warning").adding(f"The trial passed all the same ({trial.setup()}).")
    return finding


def root_causes(findings: Iterable[Finding]) -> list[Finding]:
    """The findings that nothing else accounts for, worst first. Each has the evidence of those folded into it."""
    ordered = sorted(findings, key=lambda each: (SEVERITIES.index(each.severity), each.tier, stage_order(each.stage)))
    parents = [_parent_of(index, ordered) for index in range(len(ordered))]
    roots = [_root_of(index, parents) for index in range(len(ordered))]
    kept = {root: ordered[root] for root in sorted(set(roots))}
    for index, root in enumerate(roots):
        if index != root:
            effect = ordered[index]
            summary = [] if effect.summary == kept[root].summary else [effect.summary]
            kept[root] = kept[root].adding(*summary, *effect.evidence)
    return list(kept.values())


def _parent_of(index: int, ordered: Sequence[Finding]) -> int | None:
    """The position of the finding that this one is folded into: an earlier one of the same fault, or its cause."""
    finding = ordered[index]
    twins = (other for other in range(index) if _is_same_fault(ordered[other], finding))
    causes = (
        other
        for other, cause in enumerate(ordered)
        if _accounts_for(cause, finding) and not _accounts_for(finding, cause)
    )
    return next(twins, next(causes, None))


def _root_of(index: int, parents: Sequence[int | None]) -> int:
    """Follow the causes back. Of findings that explain each other in a circle, the worst is the root."""
    path = [index]
    while (parent := parents[path[-1]]) is not None:
        if parent in path:
            return min(path[path.index(parent) :])
        path.append(parent)
    return path[-1]


def _is_same_fault(first: Finding, second: Finding) -> bool:
    """Whether `second` repeats `first`. A trial often names fewer nodes than the check that foresaw its failure."""
    adds_no_node = set(second.nodes) <= set(first.nodes)
    return first.code == second.code and adds_no_node and not _are_independent(first, second)


def _accounts_for(cause: Finding, effect: Finding) -> bool:
    is_milder = SEVERITIES.index(cause.severity) > SEVERITIES.index(effect.severity)
    if cause.code == effect.code or is_milder or _are_independent(cause, effect):
        return False
    if explains(cause.problem, effect.problem):
        return True
    is_symptom = cause.severity == effect.severity == "error" and cause.tier == Tier.CAUSE < effect.tier
    return is_symptom and bool(cause.stage) and stage_order(cause.stage) <= stage_order(effect.stage)


def _are_independent(first: Finding, second: Finding) -> bool:
    """Whether both say what they are about, and it is not the same thing."""
    return bool(first.topics and second.topics) and first.topics.isdisjoint(second.topics)
