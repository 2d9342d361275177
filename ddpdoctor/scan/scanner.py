"""Applies the scan rules to a project, and makes the Report."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Collection, Iterator, Mapping, NamedTuple, Sequence

from ddpdoctor.diagnosis.verdict import build_report, status_of
from ddpdoctor.model.facts import Table, Unavailable, UnknownSection
from ddpdoctor.model.problem import SEVERITIES, Case, Severity
from ddpdoctor.model.report import CheckResult, Report
from ddpdoctor.model.words import count
from ddpdoctor.scan.edits import Edit, edits_for, places_in
from ddpdoctor.scan.files import may_hold
from ddpdoctor.scan.findings import finding_for
from ddpdoctor.scan.rules import Place, ScanRule
from ddpdoctor.scan.silencing import is_silenced
from ddpdoctor.scan.source import Project, Source, parsing

MAX_FILES_LISTED = 30


class Scan(NamedTuple):
    """A scan's report, and the edits that it lists."""

    report: Report
    edits: list[Edit]


class RuleRunner:
    """Applies rules to one file after another, and keeps count of what each found."""

    def __init__(self, rules: Sequence[ScanRule], case: Case, ignore: Collection[str]) -> None:
        self.ignored: set[str] = set()
        self.silenced = 0
        self._case, self._ignore = case, ignore
        self._severities: dict[ScanRule, list[Severity]] = {rule: [] for rule in rules}
        self._failures: dict[ScanRule, CheckResult] = {}

    @parsing()
    def edits_in(self, source: Source) -> list[Edit]:
        """Apply each rule whose cues the file holds."""
        # The rules share a copy, so that its syntax tree is built once and freed afterwards.
        copy, lowered = source.with_text(source.text), source.text.lower()
        rules = (rule for rule in self._severities if any(cue in lowered for cue in rule.cues))
        found = [(rule, place) for rule in rules for place in self._places(rule, copy) if self._counts(place, source)]
        for rule, place in found:
            self._severities[rule].append(place.severity)
        return edits_for(source, found, self._case)

    def results(self) -> list[CheckResult]:
        """How each rule fared."""
        return [
            self._failures.get(rule)
            or CheckResult(rule.id, status_of(found), count(len(found), "place") if found else "")
            for rule, found in self._severities.items()
        ]

    def _places(self, rule: ScanRule, source: Source) -> list[Place]:
        try:
            return places_in(source, rule, self._case)
        except Unavailable as reason:
            is_a_mistake = isinstance(reason, UnknownSection)
            self._failures[rule] = CheckResult(rule.id, "crashed" if is_a_mistake else "skipped", str(reason))
        except Exception as error:
            self._failures[rule] = CheckResult(rule.id, "crashed", f"{source.name}: {type(error).__name__}: {error}")
        return []

    def _counts(self, place: Place, source: Source) -> bool:
        if place.problem.code in self._ignore:
            self.ignored.add(place.problem.code)
            return False
        silenced = is_silenced(source, place)
        self.silenced += silenced
        return not silenced


def scan_project(
    project: Project,
    unread: Mapping[str, str],
    rules: Sequence[ScanRule],
    case: Case,
    crashed: Sequence[CheckResult] = (),
    ignore: Collection[str] = (),
) -> Scan:
    """Apply every rule to the project, and report one finding for each problem that is not in `ignore`.

    `crashed` are the plug-ins and probes that failed, without which no verdict is complete.
    """
    runner = RuleRunner(rules, case, ignore)
    edits = [edit for source in project.sources for edit in runner.edits_in(source)]
    edits.sort(key=lambda edit: (SEVERITIES.index(edit.place.severity), edit.source.name, edit.place.line))
    by_code: dict[str, list[Edit]] = {}
    for edit in edits:
        by_code.setdefault(edit.place.problem.code, []).append(edit)
    checks, advised_for = [*crashed, *runner.results()], _with_the_projects_packages(case, project) if edits else case
    cues = list({cue for rule in rules for cue in rule.cues})
    matter = {name for name in unread if may_hold(name, cues)}
    files = len({source.name for source in project.sources})
    report = build_report(
        "scan",
        [finding_for(same, advised_for, checks) for same in by_code.values()],
        checks,
        complete=bool(project.sources) and not matter,
        order=list,
        ignored=runner.ignored,
        tables=(_table_of(unread, matter),) if unread else (),
        tested=(f"the text of {count(files, 'file')}",),
        untested=tuple(_untested(unread, matter, runner.silenced)),
        facts={
            "scan": {
                "files": files,
                "places": [_as_data(edit) for edit in edits],
                "unparsed": [{"file": name, "reason": why, "matters": name in matter} for name, why in unread.items()],
            }
        },
    )
    return Scan(report, edits)


def _untested(unread: Mapping[str, str], matter: Collection[str], silenced: int) -> Iterator[str]:
    if unread:
        of_interest = f", of which {len(matter)} may hold what the rules look for" if matter else ""
        yield f"{count(len(unread), 'file')} that could not be parsed{of_interest}"
    if silenced:
        yield f"{count(silenced, 'place')} that a comment silences"
    yield "values set at run time"


def _table_of(unread: Mapping[str, str], matter: Collection[str]) -> Table:
    rows = tuple(sorted(unread.items(), key=lambda row: row[0] not in matter))[:MAX_FILES_LISTED]
    title = "Could not be parsed" + (f" (the first {len(rows)}; --json has all)" if len(rows) < len(unread) else "")
    return Table(title, ("File", "Why"), rows)


def _with_the_projects_packages(case: Case, project: Project) -> Case:
    """Narrow the installed packages to those that the project imports, so that advice is only for them."""
    used = {"torch", *(name.replace("_", "-").lower() for name in project.imported_packages())}
    return replace(case, packages={name: version for name, version in case.packages.items() if name in used})


def _as_data(edit: Edit) -> dict[str, Any]:
    """An edit as it appears under `facts.scan.places`."""
    cannot_be_pasted = edit.may_be_garbled or edit.holds_a_secret or edit.source.is_notebook
    return {
        "code": edit.place.problem.code,
        "severity": edit.place.severity,
        "file": edit.source.name,
        "line": edit.place.line,
        "replaces": [edit.first_line, edit.last_line],
        "replacement": None if cannot_be_pasted or edit.replacement is None else list(edit.replacement),
        "reason": edit.place.reason,
        "advice": edit.place.advice,
    }
