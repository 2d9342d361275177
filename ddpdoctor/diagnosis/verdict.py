"""Builds the Report. Every command's verdict, and every check's status, is decided here and nowhere else."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Callable, Collection, Iterable, Sequence

from ddpdoctor.diagnosis.root_causes import root_causes
from ddpdoctor.diagnosis.shared_fixes import agree_on_shared_fixes
from ddpdoctor.model.problem import Finding, Severity
from ddpdoctor.model.report import SCHEMA_VERSION, CheckResult, Report, Status, Tool, Verdict

WORST_FIRST: tuple[Status, ...] = ("failed", "crashed", "warned", "passed", "skipped")


def build_report(
    command: str,
    findings: Iterable[Finding],
    checks: Iterable[CheckResult] = (),
    *,
    complete: bool,
    ignore: Collection[str] = (),
    order: Callable[[list[Finding]], list[Finding]] = root_causes,
    **others: Any,
) -> Report:
    """Drop the findings whose code is in `ignore`, fold and sort the rest with `order`, and judge them.

    Ignoring comes first, so that an ignored cause takes nothing with it. `complete` is false if the command could not
    look at all that it was asked to; a check that crashed counts as that too. `others` are the Report's other fields.
    """
    everything, checks = list(findings), list(checks)
    kept = agree_on_shared_fixes(order(not_ignored(everything, ignore)), checks)
    ignored = {*others.pop("ignored", ()), *(finding.code for finding in everything if finding.code in ignore)}
    verdict = _verdict(kept, complete and not any_crashed(checks))
    return Report(
        SCHEMA_VERSION, Tool.running(command), verdict, kept, tuple(checks), ignored=tuple(sorted(ignored)), **others
    )


def downgraded(report: Report, is_harmless: Callable[[Finding], bool]) -> Report:
    """The report with its harmless errors as warnings, and the verdict that then follows."""
    findings = tuple(
        replace(finding, severity="warning") if finding.severity == "error" and is_harmless(finding) else finding
        for finding in report.findings
    )
    return replace(report, findings=findings, verdict=_verdict(findings, is_complete(report)))


def not_ignored(findings: Iterable[Finding], ignore: Collection[str]) -> list[Finding]:
    return [finding for finding in findings if finding.code not in ignore]


def is_complete(report: Report) -> bool:
    """Whether nothing is known to be missing from a report. An error in it can hide that from its verdict."""
    return report.verdict != "incomplete" and not any_crashed(report.checks)


def any_error(findings: Iterable[Finding]) -> bool:
    return any(finding.severity == "error" for finding in findings)


def any_crashed(checks: Iterable[CheckResult]) -> bool:
    return any(check.status == "crashed" for check in checks)


def check_result(check_id: str, findings: Sequence[Finding], ignore: Collection[str] = ()) -> CheckResult:
    """The result of a check that found these. One whose only faults are ignored has not passed: it is `skipped`."""
    counted = not_ignored(findings, ignore)
    status = status_of(finding.severity for finding in counted)
    if status == "passed" and status_of(finding.severity for finding in findings) != "passed":
        ignored = (finding for finding in findings if finding.code in ignore)
        return CheckResult(check_id, "skipped", f"ignored: {_codes(ignored)}")
    return CheckResult(check_id, status, _codes(counted))


def status_of(severities: Iterable[Severity]) -> Status:
    """The status of a check whose findings have these severities."""
    found = set(severities)
    if "error" in found:
        return "failed"
    return "warned" if "warning" in found else "passed"


def worst(statuses: Iterable[Status]) -> Status:
    return min(statuses, key=WORST_FIRST.index)


def _verdict(findings: Iterable[Finding], complete: bool) -> Verdict:
    status = status_of(finding.severity for finding in findings)
    if status == "failed":
        return "not-ready"
    if not complete:
        return "incomplete"
    return "warnings" if status == "warned" else "ready"


def _codes(findings: Iterable[Finding]) -> str:
    return ", ".join(dict.fromkeys(finding.code for finding in findings))
