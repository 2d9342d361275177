"""`explain` of everything that a job left: its logs, and among them or beside them the traces of a hang."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import TYPE_CHECKING, Any, BinaryIO, Iterable, Iterator

from ddpdoctor.diagnosis.parts import ReportPart
from ddpdoctor.logs.explain import JobLogs
from ddpdoctor.logs.inputs import Input, Kind
from ddpdoctor.logs.windows_shells import for_both_shells
from ddpdoctor.model.options import Options
from ddpdoctor.model.problem import Case
from ddpdoctor.model.report import Report
from ddpdoctor.plugins.catalog import Catalog

if TYPE_CHECKING:
    from ddpdoctor.ranks.files.from_files import HangFiles


def explain_files(files: Iterable[tuple[str, BinaryIO]], catalog: Catalog, **settings: Any) -> Report:
    """Give one diagnosis for all (name, stream) pairs. `settings` are those of `JobLogs`."""
    job_files = JobFiles(files, catalog, **settings)
    reports = [job_files.part(case).report("explain") for case in job_files.logs.cases]
    return for_both_shells(*reports) if len(reports) > 1 else reports[0]


class JobFiles:
    """The logs and dumps of one job. Making one reads each file once."""

    def __init__(self, files: Iterable[tuple[str, BinaryIO]], catalog: Catalog, **settings: Any) -> None:
        self._catalog = catalog
        self._dump_names: list[str] = []
        self.logs = JobLogs(self._logs_among(files), catalog, **settings)
        if not self._dump_names:
            self.logs.refuse_if_empty()

    @functools.cached_property
    def _dumps(self) -> HangFiles:
        from ddpdoctor.ranks.files.from_files import HangFiles

        return HangFiles()

    def _logs_among(self, files: Iterable[tuple[str, BinaryIO]]) -> Iterator[Input]:
        for name, stream in files:
            file = Input(name, stream)
            if file.kind in (Kind.PICKLE, Kind.DUMP):
                self._dumps.read(file)
                self._dump_names.append(name)
                continue
            if file.may_hold_a_report and self._dumps.take_report_from(file):
                self._dump_names.append(name)
            yield file

    def part(self, case: Case) -> ReportPart:
        """What the files show, with advice for `case`."""
        output = self.logs.part(case)
        hang = self._hang(output, case) if self._dump_names or self.logs.has_hang_traces else None
        if hang is None:
            return replace(output, complete=output.complete and self.logs.shows_an_outcome)

        from ddpdoctor.ranks.report import fold_hang_into

        if names := self._dump_names:
            dumps = names[0] if len(names) == 1 else f"{len(names)} dumps and reports"
            output += ReportPart(untested=tuple(self._dumps.passed_over))
            output = replace(output, headline=(dumps, *(output if self.logs.parsed else hang).headline))
        return fold_hang_into(output, hang)

    def _hang(self, output: ReportPart, case: Case) -> ReportPart | None:
        """What the dumps and the logs show of the ranks' states, if that adds anything to `output`."""
        from ddpdoctor.ranks.files.from_stacks import stacks_in
        from ddpdoctor.ranks.files.from_waits import arrivals_in, timeouts_in
        from ddpdoctor.ranks.merge import merge_ranks
        from ddpdoctor.ranks.report import judge_ranks

        logs = self.logs.parsed
        dumped = [*self._dumps.parts(), *stacks_in(logs)]
        timeouts = timeouts_in(logs, self.logs.world_size, with_counts=not self._dumps.has_counts)
        states = [*dumped, *timeouts] or (arrivals_in(logs) if self.logs.ending == "none" else [])
        if not states:
            return None
        job = merge_ranks(states)
        # torch's recorder dumps at a timeout. With no sign of one, a collective that has not finished may yet have.
        job = replace(job, is_overdue=job.is_overdue or output.has_an_error)
        hang = judge_ranks(job, case, Options(), self._catalog)
        return _beyond_the_timeout(hang, output) if timeouts and not dumped else hang


def _beyond_the_timeout(hang: ReportPart, output: ReportPart) -> ReportPart | None:
    """Messages of timeouts alone count only where they name a rank, or say more about the same problem."""
    from ddpdoctor.ranks.report import causes_among

    failure = output.failure
    if failure is None:
        return None
    causes = [
        cause for cause in causes_among(hang.findings, failure) if cause.ranks or cause.problem is failure.problem
    ]
    return replace(hang, findings=tuple(causes)) if causes else None
