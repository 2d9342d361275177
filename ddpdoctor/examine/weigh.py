"""From everything that was found to one finding per root cause, in order."""

from __future__ import annotations

from dataclasses import replace
from typing import Iterable

from ddpdoctor.model.problem import SEVERITIES, Finding
from ddpdoctor.model.signature import Tier
from ddpdoctor.model.trial import Trial, stage_order


def overruled(finding: Finding, trial: Trial | None) -> Finding:
    """An error that predicts a failure is only a warning once the real thing has passed."""
    if trial and trial.passed and trial.is_the_real_thing and finding.severity == "error" and finding.stage:
        return replace(finding, severity="warning").adding(f"The trial passed all the same ({trial.setup()}).")
    return finding


def root_causes(findings: Iterable[Finding]) -> list[Finding]:
    ordered = in_order(findings)
    kept: list[Finding] = []
    effects: list[Finding] = []
    for finding in ordered:
        is_effect = any(_explains(cause, finding) and not _explains(finding, cause) for cause in ordered)
        (effects if is_effect or any(_same(first, finding) for first in kept) else kept).append(finding)
    for effect in effects:
        causes = (index for index, cause in enumerate(kept) if _same(cause, effect) or _explains(cause, effect))
        index = next(causes, None)
        if index is not None:
            told = [] if effect.summary == kept[index].summary else [effect.summary]
            kept[index] = kept[index].adding(*told, *effect.evidence)
    return kept


def in_order(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda each: (SEVERITIES.index(each.severity), each.tier, stage_order(each.stage)))


def _same(first: Finding, second: Finding) -> bool:
    return (first.code, first.nodes) == (second.code, second.nodes)


def _explains(cause: Finding, effect: Finding) -> bool:
    if cause.code == effect.code or SEVERITIES.index(cause.severity) > SEVERITIES.index(effect.severity):
        return False
    if cause.problem and effect.code in cause.problem.explains:
        return True
    is_symptom = cause.severity == effect.severity == "error" and cause.tier == Tier.CAUSE < effect.tier
    return is_symptom and bool(cause.stage) and stage_order(cause.stage) <= stage_order(effect.stage)
