"""Has the checks judge where a job's ranks stand, and makes the report."""

from __future__ import annotations

from dataclasses import replace
from typing import Sequence

from ddpdoctor.diagnosis.root_causes import explains
from ddpdoctor.diagnosis.verdict import build_report, is_complete, rebuilt
from ddpdoctor.examine.judge import judge
from ddpdoctor.model.options import Options
from ddpdoctor.model.problem import Case, Finding
from ddpdoctor.model.ranks import RankStates
from ddpdoctor.model.report import Report
from ddpdoctor.model.serialize import to_json
from ddpdoctor.model.words import count
from ddpdoctor.plugins.catalog import Catalog
from ddpdoctor.ranks.records import NO_RECORDS, JudgedRecords


def hang_report(
    job: RankStates,
    case: Case,
    options: Options,
    catalog: Catalog,
    names: Sequence[str] = (),
    untested: Sequence[str] = (),
    recorded: JudgedRecords = NO_RECORDS,
) -> Report:
    """The report on a job. `names` start its headline.

    Without an error it is `incomplete` unless some rank was seen to make progress.
    """
    findings, results = judge("ranks", job, case, replace(options, only=(), skip=()), catalog)
    seen = len(job.each())
    ranks = count(seen, "rank") if job.is_whole or not job.world_size else f"{seen} of {job.world_size} ranks"
    return build_report(
        "attach",
        [*findings, *recorded.findings],
        [*results, *recorded.results, *catalog.failures],
        complete=job.shows_progress and bool(results),
        ignore=options.ignore,
        headline=tuple(filter(None, (*names, ranks, job.headline()))),
        tables=tuple(job.tables()),
        untested=(*job.untested(), *untested),
        facts={job.section_id: to_json(job), **recorded.facts},
    )


def with_ranks(failure: Report, hang: Report, needs_a_rank: bool = False) -> Report:
    """Add to the report on a job's output where its ranks stood, and what that shows.

    A hang counts if the output shows no failure, or only one that the hang brings about or says more about, which it
    then replaces. With `needs_a_rank` the output has to show a failure, and another problem has to name a rank.
    """
    first, causes = _first_failure(failure), causes_in(hang, failure)
    if needs_a_rank:
        causes = [each for each in causes if first and (each.ranks or each.problem is first.problem)]
    if needs_a_rank and not causes:
        return failure
    effects = [each for each in failure.findings if any(_replaces(cause, each) for cause in causes)]
    if causes and first:
        causes[0] = replace(causes[0], severity="error").adding(*(line for each in effects for line in each.evidence))
    return rebuilt(
        failure,
        [*causes, *(each for each in failure.findings if each not in effects)],
        [check for check in hang.checks if check not in failure.checks],
        complete=is_complete(failure) and (first is not None or is_complete(hang)),
        tables=(*failure.tables, *hang.tables),
        untested=(*failure.untested, *hang.untested),
        facts={**failure.facts, **hang.facts},
    )


def causes_in(hang: Report, failure: Report) -> list[Finding]:
    """The findings on a job's ranks that account for what its output shows."""
    first = _first_failure(failure)
    return [finding for finding in hang.findings if first is None or _replaces(finding, first)]


def _first_failure(report: Report) -> Finding | None:
    return report.findings[0] if report.verdict in ("not-ready", "incomplete") and report.findings else None


def _replaces(cause: Finding, effect: Finding) -> bool:
    return cause.problem is effect.problem or explains(cause.problem, effect.problem)
