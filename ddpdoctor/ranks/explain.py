"""`explain` of everything that a job left: its logs, and among them or beside them the traces of a hang."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import TYPE_CHECKING, Any, BinaryIO, Iterable, Iterator, Sequence

from ddpdoctor.logs.explain import explain_logs
from ddpdoctor.logs.inputs import Input, Kind
from ddpdoctor.logs.parsed_log import ParsedLog
from ddpdoctor.model.options import Options
from ddpdoctor.model.problem import Case
from ddpdoctor.model.report import Report
from ddpdoctor.plugins.catalog import Catalog

if TYPE_CHECKING:
    from ddpdoctor.ranks.files.from_files import HangFiles

MAY_HOLD_A_REPORT = rb'"command": ?"attach"|"id": ?"ranks\.progress"'


def explain_files(files: Iterable[tuple[str, BinaryIO]], catalog: Catalog, **settings: Any) -> Report:
    """Give one diagnosis for all (name, stream) pairs. `settings` are those of `explain_logs`."""
    others: list[HangFiles] = []

    def hang_files() -> HangFiles:
        from ddpdoctor.ranks.files.from_files import HangFiles

        others[:] = others or [HangFiles()]
        return others[0]

    def has_dumps() -> bool:
        return bool(others and others[0].names)

    def logs() -> Iterator[Input]:
        for name, stream in files:
            file = Input(name, stream)
            if file.kind in (Kind.PICKLE, Kind.DUMP):
                hang_files().read(file)
                continue
            if file.kind is Kind.LOG and re.search(MAY_HOLD_A_REPORT, file.head):
                hang_files().take_report_from(file)
            yield file

    def amend(report: Report, parsed: Sequence[ParsedLog], case: Case, stated_size: int) -> Report:
        traces = [log.hang_traces for log in parsed]
        if has_dumps() or any(each.watchdog or each.has_timeout or each.dumps or each.arrived for each in traces):
            return _with_the_hang(report, parsed, stated_size, others[0] if has_dumps() else None, case, catalog)
        return report

    return explain_logs(logs(), catalog, amend=amend, has_other_evidence=has_dumps, **settings)


def _with_the_hang(
    report: Report, logs: Sequence[ParsedLog], stated_size: int, others: HangFiles | None, case: Case, catalog: Catalog
) -> Report:
    from ddpdoctor.ranks.files.from_stacks import stacks_in
    from ddpdoctor.ranks.files.from_waits import arrivals_in, timeouts_in
    from ddpdoctor.ranks.merge import merge_ranks
    from ddpdoctor.ranks.report import hang_report, with_ranks

    dumped = [*(others.parts() if others else ()), *stacks_in(logs)]
    timeouts = timeouts_in(logs, stated_size, with_counts=not (others and others.has_counts))
    has_no_end = report.facts["log"]["ending"] == "none"
    parts = [*dumped, *timeouts] or (arrivals_in(logs) if has_no_end else [])
    if not parts:
        return report
    job = merge_ranks(parts)
    # torch's recorder dumps at a timeout. With no sign of one, a collective that has not finished may yet have.
    job = replace(job, is_overdue=job.is_overdue or report.verdict == "not-ready")
    hang = hang_report(job, case, Options(), catalog)
    if others:
        names = others.names[0] if len(others.names) == 1 else f"{len(others.names)} dumps and reports"
        report = replace(
            report,
            headline=(names, *(report.headline if logs else hang.headline)),
            untested=(*report.untested, *others.passed_over),
        )
    return with_ranks(report, hang, needs_a_rank=bool(timeouts and not dumped))
