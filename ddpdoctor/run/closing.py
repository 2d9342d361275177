"""Builds and prints what `ddpdoctor run` says once the job has ended."""

from __future__ import annotations

import contextlib
import platform
import sys
from dataclasses import replace
from typing import Iterable, Sequence

from ddpdoctor.diagnosis.verdict import build_report, is_complete, judged_again, rebuilt
from ddpdoctor.model.activity import JobActivity
from ddpdoctor.model.facts import Facts, Section
from ddpdoctor.model.job import Interpreter, Job
from ddpdoctor.model.options import Options
from ddpdoctor.model.problem import Case, Finding
from ddpdoctor.model.remedy import Remedy, Step
from ddpdoctor.model.report import CheckResult, Report
from ddpdoctor.model.serialize import ShapeError, from_json, to_json
from ddpdoctor.model.shell import Shell
from ddpdoctor.output.terminal import Page
from ddpdoctor.plugins.catalog import Catalog
from ddpdoctor.plugins.declare import Probe
from ddpdoctor.process.own_command import own_command
from ddpdoctor.run.decision import Decision
from ddpdoctor.run.permanent import shown

SILENT_FAULTS = ("wrong-sum", "gpu-hardware-fault", "bad-gpu", "bad-gpu-link", "bad-node")
"""A job can end well with these, and have wrong results."""


def case_of(decision: Decision | None, job: Job, options: Options, catalog: Catalog) -> Case:
    """What advice has to fit, rebuilt from an examination that may have run in another process."""
    shell = Shell(options.shell) if options.shell else Shell.detect()
    if decision is None or "python" not in decision.report.facts:
        return Case(shell, platform.system(), job=job, facts=Facts.of(job), doctor=own_command())
    python = replace(from_json(Interpreter, decision.report.facts["python"]), packages=decision.packages)
    sections: list[Section] = [decision.job, python]
    for probe in catalog.of(Probe):
        with contextlib.suppress(KeyError, TypeError, ShapeError):  # It is missing, or not all of it is saved.
            sections.append(from_json(probe.section, decision.report.facts[probe.id]))
    known = (python.system, python.executable, python.version, python.installer, python.packages)
    return Case(shell, *known, job=decision.job, facts=Facts.of(*sections), live=True, doctor=own_command())


def with_activity(
    report: Report | None,
    activity: JobActivity,
    findings: Sequence[Finding],
    results: Sequence[CheckResult],
    options: Options,
) -> Report:
    """The report with what was seen of the running job added. Without a report, nothing was examined."""
    report = report or build_report("check", (), complete=False, untested=("anything, since no torch job started",))
    ignore = options.ignore if report.tool.command == "check" else set(options.ignore) - _codes(report.findings)
    facts = {**report.facts, activity.section_id: to_json(activity)}
    return rebuilt(
        report, [*report.findings, *findings], results, complete=is_complete(report), ignore=ignore, facts=facts
    )


def after_a_success(report: Report) -> Report:
    """Make warnings of the errors that were found at the job's start, since an error says that the job will fail."""
    findings = [
        replace(finding, severity="warning", summary=f"{finding.summary} The job succeeded all the same.")
        if finding.severity == "error" and finding.code not in SILENT_FAULTS
        else finding
        for finding in report.findings
    ]
    return judged_again(report, findings, complete=True)


def without_patch_remedies(report: Report) -> Report:
    """Drop the remedies that are a patch of `--fix`, since the job has just failed with or without it."""
    findings = [
        replace(finding, remedies=tuple(each for each in finding.remedies if not (each.change and each.change.patches)))
        for finding in report.findings
    ]
    return replace(report, findings=tuple(findings))


def with_proved_remedies(failure: Report, examined: Report) -> Report:
    """Where a job has failed as its examination foretold, give the remedies that were proved then."""
    proved = {
        finding.code: finding.remedies
        for finding in examined.findings
        if any(remedy.proof == "passed" for remedy in finding.remedies)
    }
    findings = (replace(finding, remedies=proved.get(finding.code, finding.remedies)) for finding in failure.findings)
    return replace(failure, findings=tuple(findings))


def with_the_hook_suspected(report: Report, is_likely: bool) -> Report:
    """Add to the advice for a missing module that the hook may have kept a script's default off PYTHONPATH."""
    remedy = Remedy("if a script gives PYTHONPATH a default, the doctor's hook was in its way: give `run` --no-hook.")
    findings = [
        replace(finding, remedies=(remedy,) if is_likely else (*finding.remedies, remedy))
        if finding.code == "missing-module"
        else finding
        for finding in report.findings
    ]
    return replace(report, findings=tuple(findings))


def write_permanent(steps: Iterable[Step]) -> None:
    """Print the steps that make `--fix` needless, if there are any."""
    steps = list(dict.fromkeys(steps))
    if steps:
        page = Page(sys.stderr)
        page.line()
        page.prose("To make it permanent:", style="bold")
        for step in steps:
            page.prose(step.text, indent=2)
            page.verbatim((*step.commands, *step.code), 4, "cyan")
        page.line()
        page.flush()


def cause_line(report: Report, exit_code: int) -> str:
    """The last line on the screen after a failure: its cause, where it is, and the error that shows it."""
    if not report.findings:
        return f"ddpdoctor: the job exited with {exit_code}."
    cause = report.findings[0]
    where = f" at {shown(cause.location.path)}:{cause.location.line}" if cause.location else ""
    quoted = [line for line in cause.evidence if line.startswith("line ") and ': File "' not in line]
    error = quoted[0].partition(": ")[2] if quoted else cause.summary
    return f"ddpdoctor: the job exited with {exit_code}. {cause.title} ({cause.code}){where}: {error}"


def _codes(findings: Iterable[Finding]) -> set[str]:
    return {finding.code for finding in findings}
