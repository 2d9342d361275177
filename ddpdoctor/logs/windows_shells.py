"""Gives a report's commands for both of Windows' shells, where a log doesn't show which one the user has."""

from __future__ import annotations

from dataclasses import replace
from typing import Iterator

from ddpdoctor.model.remedy import Remedy, Step
from ddpdoctor.model.report import Report


def for_both_shells(in_powershell: Report, in_cmd: Report) -> Report:
    """Join one diagnosis that was written for each shell. A remedy's `commands` stay PowerShell's."""
    findings = []
    for finding, for_cmd in zip(in_powershell.findings, in_cmd.findings):
        pairs = zip(finding.remedies, for_cmd.remedies)
        remedies = tuple(replace(remedy, steps=tuple(_steps_for_both(remedy, other))) for remedy, other in pairs)
        findings.append(replace(finding, remedies=remedies))
    return replace(in_powershell, findings=tuple(findings))


def _steps_for_both(in_powershell: Remedy, in_cmd: Remedy) -> Iterator[Step]:
    """Yield PowerShell's steps. One whose lines differ in cmd is labelled, and followed by cmd's."""
    cmds_steps = (step for step in in_cmd.steps if step.commands or step.code)
    for step in in_powershell.steps:
        for_cmd = next(cmds_steps, step) if step.commands or step.code else step
        if (step.commands, step.code) == (for_cmd.commands, for_cmd.code):
            yield step
            continue
        names_its_shell = step.text != for_cmd.text
        labelled = f"{step.text.rstrip(':.')}, in PowerShell:" if step.text else "In PowerShell:"
        yield step if names_its_shell else replace(step, text=labelled)
        yield replace(for_cmd, text="Or in cmd, such as the Anaconda Prompt:")
