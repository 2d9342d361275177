"""From a project and what is known of this machine to a Report."""

from __future__ import annotations

import textwrap
import warnings
from dataclasses import replace
from typing import Iterator, Mapping, Sequence

from ddpdoctor.logs.explain import advised_safely
from ddpdoctor.model.facts import Table, Unavailable
from ddpdoctor.model.problem import SEVERITIES, Case, Finding
from ddpdoctor.model.remedy import Remedy, Step
from ddpdoctor.model.report import SCHEMA_VERSION, CheckResult, Report, Tool, verdict_of
from ddpdoctor.model.words import count
from ddpdoctor.scan.rules import Place, ScanRule
from ddpdoctor.scan.source import Project, Source

MOST_FILES_LISTED = 30
LONGEST_LINE = 300


def scan_project(
    project: Project,
    unread: Mapping[str, str],
    rules: Sequence[ScanRule],
    case: Case,
    crashed: Sequence[CheckResult] = (),
) -> Report:
    """`crashed` are the plug-ins and probes that failed, without which no verdict is complete."""
    places: list[tuple[Source, Place]] = []
    checks = [*crashed, *(_apply(rule, project, case, places) for rule in rules)]
    places.sort(key=lambda each: (SEVERITIES.index(each[1].severity), each[0].name, each[1].line))
    codes = dict.fromkeys(place.problem.code for _, place in places)
    # Advice is for the frameworks that the project uses, of all that are installed.
    used = {name: version for name, version in case.packages.items() if name == "torch" or _uses(project, name, codes)}
    findings = tuple(
        _finding([each for each in places if each[1].problem.code == code], replace(case, packages=used), checks)
        for code in codes
    )
    is_complete = bool(project.sources) and all(check.status != "crashed" for check in checks)
    rows = tuple(unread.items())[:MOST_FILES_LISTED]
    title = "Could not be parsed" + (f" (the first {len(rows)}; --json has all)" if len(rows) < len(unread) else "")
    listed = [
        {"file": source.name, "line": place.line, "code": place.problem.code, "replacement": list(place.replacement)}
        for source, place in places
    ]
    return Report(
        schema_version=SCHEMA_VERSION,
        tool=Tool.running("scan"),
        verdict=verdict_of(findings, is_complete),
        findings=findings,
        checks=tuple(checks),
        tables=(Table(title, ("File", "Why"), rows),) if rows else (),
        tested=(f"the text of {count(len(project.sources), 'file')}",),
        untested=(*[f"{count(len(unread), 'file')} that could not be parsed"] * bool(unread), "values set at run time"),
        facts={
            "scan": {
                "files": len(project.sources),
                "places": listed,
                "unparsed": [{"file": name, "reason": reason} for name, reason in unread.items()],
            }
        },
    )


def _apply(rule: ScanRule, project: Project, case: Case, places: list[tuple[Source, Place]]) -> CheckResult:
    found: list[tuple[Source, Place]] = []
    crash = ""
    for source in project.sources:
        lowered = source.text.lower()
        if not any(cue in lowered for cue in rule.cues):
            continue
        # A copy, so that its syntax tree is freed once the rule is done with it.
        copy = type(source)(source.name, source.kind, source.text, project)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                found += [(source, place) for place in dict.fromkeys(rule.function(copy, case))]
        except Unavailable as reason:
            return CheckResult(rule.id, "skipped", str(reason))
        except Exception as error:
            crash = f"{source.name}: {type(error).__name__}: {error}"
    places += found
    if crash:
        return CheckResult(rule.id, "crashed", crash)
    severities = {place.severity for _, place in found}
    status = "failed" if "error" in severities else "warned" if "warning" in severities else "passed"
    return CheckResult(rule.id, status, count(len(found), "place") if found else "")  # type: ignore[arg-type]


def _uses(project: Project, package: str, codes: Mapping[str, None]) -> bool:
    module = package.replace("-", "_")
    return bool(codes) and any(
        f"import {module}" in each.text or f"from {module}" in each.text for each in project.sources
    )


def _finding(places: Sequence[tuple[Source, Place]], case: Case, checks: list[CheckResult]) -> Finding:
    first = places[0][1]
    reasons = " ".join(dict.fromkeys(place.reason for _, place in places))
    evidence = (
        f"{source.name}:{place.line}: {source.lines[place.line - 1].strip()[:LONGEST_LINE]}" for source, place in places
    )
    finding = advised_safely(first.problem.finding(first.severity, reasons, *evidence, scanned=True), case, checks)
    edits = Remedy(
        f"change {'this place' if len(places) == 1 else f'these {len(places)} places'}.", steps=tuple(_edits(places))
    )
    return replace(finding, remedies=(edits, *finding.remedies))


def _edits(places: Sequence[tuple[Source, Place]]) -> Iterator[Step]:
    """Places that take the same lines share a step."""
    by_text: dict[str, list[str]] = {}
    for source, place in places:
        span = f"{place.line}-{place.last_line}" if place.last_line > place.line else place.line
        by_text.setdefault(textwrap.dedent("\n".join(place.replacement)), []).append(f"{source.name}:{span}")
    for text, names in by_text.items():
        yield Step(f"{', '.join(names)} {'becomes' if len(names) == 1 else 'become'}:", code=tuple(text.split("\n")))
