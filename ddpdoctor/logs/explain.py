"""Reads the logs of one job, and makes the Report."""

from __future__ import annotations

import platform
import re
from dataclasses import replace
from typing import Any, Callable, Collection, Iterable, Iterator, Sequence

from ddpdoctor.diagnosis.remedies import advise_safely, best_remedies_first
from ddpdoctor.diagnosis.verdict import build_report, judged_again
from ddpdoctor.logs.blocks import BlockReader
from ddpdoctor.logs.diagnosis import Diagnosis, diagnose
from ddpdoctor.logs.environment import LogEnvironment
from ddpdoctor.logs.findings import FindingWriter
from ddpdoctor.logs.inputs import Input
from ddpdoctor.logs.matching import LogRules
from ddpdoctor.logs.parsed_log import ParsedLog
from ddpdoctor.logs.rules import NextFailure
from ddpdoctor.logs.runs import Runs, read_log
from ddpdoctor.logs.unread import Unread, describe
from ddpdoctor.logs.windows_shells import for_both_shells
from ddpdoctor.model.errors import UsageError
from ddpdoctor.model.launcher import NO_LAUNCHER
from ddpdoctor.model.problem import Case, Finding
from ddpdoctor.model.report import CheckResult, Report
from ddpdoctor.model.serialize import to_json
from ddpdoctor.model.shell import Shell
from ddpdoctor.model.words import count
from ddpdoctor.plugins.catalog import Catalog

SYSTEM_NAMES = {"Darwin": "macOS"}
MAX_UNREAD_LISTED = 10_000
LINES_OF_A_JOB_AT_WORK = 50
WORDS_OF_A_JOB = re.compile(rb"(?i)torch|cuda|nccl|gpu|rank|loss|epoch")


def explain_logs(
    logs: Iterable[Input],
    catalog: Catalog,
    *,
    case: Case | None = None,
    failed: bool = False,
    also_used: Collection[str] = (),
    doctor: tuple[str, ...] = (),
    unread: Sequence[Unread] = (),
    amend: Callable[[Report, Sequence[ParsedLog], Case, int], Report] | None = None,
    has_other_evidence: Callable[[], bool] = bool,
) -> Report:
    """Read each log once, in turn, and give one diagnosis for all.

    `case` takes the place of the machine that the logs show, and `also_used` has packages that its job is known to
    use. With `failed`, the job is known to have failed. `doctor` is the command that starts the doctor here. `unread`
    has what lay beside the logs. `amend` adds what they show of a hang, and is given the world size that they state.
    If `has_other_evidence()` once they are read, there need be none.
    """
    rules = LogRules.of(catalog)
    environment = LogEnvironment(rules.packages)
    runs, readers, not_logs = _read_all(logs, rules, environment)
    if not runs and not (failed or has_other_evidence()):
        raise UsageError(str(not_logs[0]) if len(not_logs) == 1 else "every log is empty or binary")
    parsed, unread = [each.log for each in runs], [*not_logs, *unread]
    is_utf16 = any(reader.file.encoding.startswith("utf_16") for reader in readers)
    shown = environment.narrow(case, also_used) if case else environment.case(saved_as_utf16=is_utf16)
    if doctor and shown.system in ("", platform.system()):  # The log may well be this machine's.
        shown = replace(shown, doctor=doctor)
    diagnosis = diagnose(parsed, failed)
    writer = FindingWriter(runs, diagnosis, rules.inconclusive, environment.world_size)
    is_at_work = any(_shows_a_job_at_work(run.log, reader.file) for run, reader in zip(runs, readers))

    def report_for(machine: Case) -> Report:
        report = _report(readers, runs, unread, diagnosis, writer, machine, catalog)
        report = amend(report, parsed, machine, environment.world_size) if amend else report
        shows_an_outcome = report.facts["log"]["ending"] != "none" or "ranks" in report.facts
        return judged_again(report, report.findings, complete=shows_an_outcome or is_at_work)

    if shown.system == "Windows" and not (case or is_utf16 or environment.shows_a_windows_prompt):
        return for_both_shells(report_for(shown), report_for(replace(shown, shell=Shell("cmd"))))
    return report_for(shown)


def _shows_a_job_at_work(log: ParsedLog, file: Input) -> bool:
    """Whether a log shows training steps, or else much output of a torch job. One that hangs as it starts doesn't."""
    has_printed_much = log.timeline.ordinary_lines >= LINES_OF_A_JOB_AT_WORK
    return log.timeline.is_training or (has_printed_much and bool(WORDS_OF_A_JOB.search(file.head)))


def _read_all(
    logs: Iterable[Input], rules: LogRules, environment: LogEnvironment
) -> tuple[list[Runs], list[BlockReader], list[Unread]]:
    """Parse the logs. Return what each comes to, their readers, and the files that are empty or no text."""
    runs, readers, not_logs = [], [], []
    for file in logs:
        if file.unread:
            not_logs.append(file.unread)
            continue
        reader = BlockReader(file)
        read = read_log(file.name, reader, rules, environment)
        if reader.is_blank:
            not_logs.append(Unread(file.name, "empty"))
        else:
            runs.append(read)
            readers.append(reader)
    return runs, readers, not_logs


def _report(
    readers: Sequence[BlockReader],
    runs: Sequence[Runs],
    unread: Sequence[Unread],
    diagnosis: Diagnosis,
    writer: FindingWriter,
    case: Case,
    catalog: Catalog,
) -> Report:
    """The report on the logs, with advice for `case`."""
    findings = _with_next_failures(list(writer.findings()), case, catalog)
    cut_short = [reader.file.name for reader in readers if reader.file.is_cut_short]
    gaps = [*describe(unread), *(f"the rest of {name}, which is cut short" for name in cut_short)]
    checks = [*(CheckResult("log", "skipped", gap) for gap in gaps), *catalog.failures]
    advised = tuple(best_remedies_first(advise_safely(finding, case, checks)) for finding in findings)
    has_finished = any(run.log.timeline.finished_after(0) or run.log.timeline.has_exited for run in runs)
    may_have_missed_a_log = bool(cut_short) or any(file.may_be_a_log for file in unread)
    return build_report(
        "explain",
        advised,
        checks,
        complete=diagnosis.cause is not None or not (diagnosis.failed or may_have_missed_a_log),
        order=list,
        headline=(*_what_was_read(readers, runs), *_names(case)),
        untested=tuple(gaps),
        facts={
            "log": {
                "files": [_facts_of_file(reader, run) for reader, run in zip(readers, runs)],
                "not_read": [{"name": file.path, "reason": file.reason} for file in unread[:MAX_UNREAD_LISTED]],
                "ending": "failed" if diagnosis.failed else "finished" if has_finished else "none",
                **writer.facts(),
                **_facts_of(case),
            },
            "job": to_json(case.job),
        },
    )


def _with_next_failures(findings: list[Finding], case: Case, catalog: Catalog) -> list[Finding]:
    """Add, after the first finding, what the job will meet once that is mended."""
    for next_failure in catalog.of(NextFailure):
        if any(finding.code == next_failure.code and finding.severity == "error" for finding in findings):
            codes = {finding.code for finding in findings}
            findings[1:1] = [finding for finding in next_failure.findings(case) if finding.code not in codes]
    return findings


def _what_was_read(readers: Sequence[BlockReader], runs: Sequence[Runs]) -> Iterator[str]:
    """Yield the start of the report's headline."""
    lines = count(sum(reader.lines for reader in readers), "line")
    yield f"{lines} of {readers[0].file.name if len(readers) == 1 else count(len(readers), 'log')}"
    if len(runs) == 1 and runs[0].first_line > 1:
        yield f"the last of several runs, from line {runs[0].first_line}"
    elif any(each.first_line > 1 for each in runs):
        yield "the last run in each"


def _facts_of_file(reader: BlockReader, runs: Runs) -> dict[str, Any]:
    return {"name": reader.file.name, "lines": reader.lines, "last_run_from": runs.first_line}


def _names(case: Case) -> Iterator[str]:
    """Yield the system, the versions and the launcher, for the report's headline."""
    if case.system:
        yield SYSTEM_NAMES.get(case.system, case.system)
    if case.python_version:
        yield f"Python {case.python_version}"
    if not case.live:
        yield from (f"{name} {version}".strip() for name, version in case.packages.items())
    if case.job.launcher not in (NO_LAUNCHER, *case.packages):
        yield case.job.launcher_info.command


def _facts_of(case: Case) -> dict[str, Any]:
    """The machine's part of `facts.log`."""
    packages = {} if case.live else dict(case.packages)
    return {
        "system": case.system,
        "shell": case.shell.name,
        "python_version": case.python_version,
        "packages": packages,
    }
