"""Has the checks judge the states of a job's ranks, and joins what they find to what the job's output shows."""

from __future__ import annotations

from dataclasses import replace
from typing import Sequence

from ddpdoctor.diagnosis.parts import ReportPart
from ddpdoctor.diagnosis.root_causes import explains
from ddpdoctor.examine.judge import judge
from ddpdoctor.model.options import Options
from ddpdoctor.model.problem import Case, Finding
from ddpdoctor.model.ranks import RankStates
from ddpdoctor.model.report import Report
from ddpdoctor.model.words import count
from ddpdoctor.plugins.catalog import Catalog


def hang_report(
    job: RankStates, case: Case, options: Options, catalog: Catalog, names: Sequence[str] = (), *others: ReportPart
) -> Report:
    """The report on a running job's ranks. `names` start its headline, and `others` follow the ranks' findings."""
    named = ReportPart(headline=tuple(filter(None, names)))
    return sum(others, named + judge_ranks(job, case, options, catalog)).report("attach")


def judge_ranks(job: RankStates, case: Case, options: Options, catalog: Catalog) -> ReportPart:
    """What the ranks' states show. That is complete only if some rank was seen to make progress."""
    judged = judge("ranks", job, case, replace(options, only=(), skip=()), catalog)
    part = judged + ReportPart(checks=tuple(catalog.failures))
    seen = len(job.each())
    ranks = count(seen, "rank") if job.is_whole or not job.world_size else f"{seen} of {job.world_size} ranks"
    headline = tuple(filter(None, (ranks, job.headline())))
    return replace(part, complete=job.shows_progress and bool(judged.checks), headline=headline)


def causes_among(findings: Sequence[Finding], failure: Finding | None) -> list[Finding]:
    """The findings on a job's ranks that account for the failure in its output. Without a failure, all count."""
    return [finding for finding in findings if failure is None or _replaces(finding, failure)]


def fold_hang_into(output: ReportPart, hang: ReportPart) -> ReportPart:
    """Join what the ranks show to what the output shows. A cause among the ranks takes the place of its effects."""
    failure = output.failure
    causes = causes_among(hang.findings, failure)
    effects = [finding for finding in output.findings if any(_replaces(cause, finding) for cause in causes)]
    if causes and failure:
        quotes = (line for effect in effects for line in effect.evidence)
        causes[0] = replace(causes[0], severity="error", quoted_error=failure.quoted_error).adding(*quotes)
    findings = (*causes, *(finding for finding in output.findings if finding not in effects))
    complete = output.complete and (hang.complete or failure is not None)
    return replace(output + hang, findings=findings, complete=complete, headline=output.headline)


def _replaces(cause: Finding, effect: Finding) -> bool:
    return cause.problem is effect.problem or explains(cause.problem, effect.problem)
