"""Builds and prints what `ddpdoctor run` says once the job has ended."""

from __future__ import annotations

import contextlib
import platform
import sys
from dataclasses import replace
from typing import BinaryIO, Iterable, Sequence

from ddpdoctor.diagnosis.parts import ReportPart
from ddpdoctor.model.activity import JobActivity
from ddpdoctor.model.facts import Facts, Section
from ddpdoctor.model.job import Interpreter, Job
from ddpdoctor.model.options import Options
from ddpdoctor.model.problem import Case, Finding, Problem
from ddpdoctor.model.remedy import Step
from ddpdoctor.model.report import Report
from ddpdoctor.model.serialize import ShapeError, from_json
from ddpdoctor.model.shell import Shell
from ddpdoctor.output.terminal import Page
from ddpdoctor.plugins.catalog import Catalog
from ddpdoctor.plugins.declare import Probe
from ddpdoctor.process.own_command import own_command
from ddpdoctor.run.decision import Decision
from ddpdoctor.run.fix import has_a_proved_remedy
from ddpdoctor.run.permanent import shown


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


def examination_part(decision: Decision | None, has_succeeded: bool, catalog: Catalog) -> ReportPart:
    """What was found at the job's start. An error says that the job will fail, so a success makes it a warning."""
    if decision is None:
        return ReportPart(complete=False, untested=("anything, since no torch job started",))
    part = ReportPart.of_report(decision.report)
    if not has_succeeded:
        return part
    lasting = {problem.code for problem in catalog.of(Problem) if problem.corrupts_results}
    findings = (
        replace(finding, severity="warning", summary=f"{finding.summary} The job succeeded all the same.")
        if finding.severity == "error" and finding.code not in lasting
        else finding
        for finding in part.findings
    )
    return replace(part, findings=tuple(findings))


def failure_part(
    output: BinaryIO, decision: Decision | None, case: Case, activity: JobActivity, catalog: Catalog
) -> ReportPart:
    """Why the job failed, from its output. Without an examination, the output has to say what the machine has."""
    from ddpdoctor.ranks.explain import JobFiles

    used = activity.group_made_through
    files = JobFiles([("output", output)], catalog, case=case if decision else None, failed=True, also_used=used)
    shown = files.logs.cases[0]
    part = files.part(replace(shown, shell=case.shell, facts=shown.facts.replacing(activity)))
    foretold = decision.report.findings if decision and not decision.change else ()
    return replace(part, findings=tuple(_with_tried_remedies(finding, foretold) for finding in part.findings))


def _with_tried_remedies(finding: Finding, foretold: Sequence[Finding]) -> Finding:
    """Give a failure the remedies that its examination proved, but no patch: the job has failed with or without it."""
    proved = {earlier.code: earlier.remedies for earlier in foretold if has_a_proved_remedy(earlier)}
    remedies = proved.get(finding.code, finding.remedies)
    kept = (remedy for remedy in remedies if not (remedy.change and remedy.change.patches))
    return replace(finding, remedies=tuple(kept))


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
    error = cause.quoted_error or cause.summary
    return f"ddpdoctor: the job exited with {exit_code}. {cause.title} ({cause.code}){where}: {error}"
