"""Lists what differs between two reports, what matters most first."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Iterator, Mapping

from ddpdoctor.model.problem import SEVERITIES
from ddpdoctor.model.report import Report

OUTCOME, KEY_FACTS, OTHER_FACTS = "Outcome", "Versions and settings", "Other facts"


@dataclass(frozen=True)
class Difference:
    """One value on which two reports disagree. None means that a report lacks it."""

    group: str
    what: str
    a: str | None
    b: str | None


def differences(a: Report, b: Report) -> list[Difference]:
    """Compare the outcomes, then the versions and settings, then all other facts."""
    found = [*_between(OUTCOME, _outcome(a), _outcome(b)), *_between(KEY_FACTS, _key_facts(a), _key_facts(b))]
    told = {(difference.a, difference.b) for difference in found}
    rest = _between(OTHER_FACTS, dict(_leaves(a.facts, "")), dict(_leaves(b.facts, "")))
    return found + [other for other in rest if (other.a, other.b) not in told or _is_a_number(other.a)]


def _between(group: str, a: Mapping[str, str], b: Mapping[str, str]) -> list[Difference]:
    found = [Difference(group, what, a.get(what), b.get(what)) for what in {**a, **b} if a.get(what) != b.get(what)]
    return sorted(found, key=_weight)


def _weight(difference: Difference) -> int:
    """The sort key: errors before warnings, and anything before an amount, which differs between any machines."""
    severities = [index for index, severity in enumerate(SEVERITIES) if severity in (difference.a, difference.b)]
    if difference.group == OUTCOME:
        return -1 if difference.what == "verdict" else min(severities, default=len(SEVERITIES))
    return int(_is_a_number(difference.a) and _is_a_number(difference.b))


def _is_a_number(text: str | None) -> bool:
    return text is not None and text.isdecimal()


def _outcome(report: Report) -> dict[str, str]:
    """The verdict, each finding's severity by its code, and the first trial's result."""
    outcome = {"verdict": str(report.verdict), **{finding.code: finding.severity for finding in report.findings[::-1]}}
    return {**outcome, "all-reduce": report.trials[0].summary()} if report.trials else outcome


def _key_facts(report: Report) -> dict[str, str]:
    return {**report.key_facts, "ddpdoctor": report.tool.version}


def _leaves(value: Any, path: str) -> Iterator[tuple[str, str]]:
    """Yield the dotted path and the text of each value in nested JSON."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _leaves(item, f"{path}.{key}" if path else key)
    elif isinstance(value, list) and any(isinstance(item, (dict, list)) for item in value):
        for index, item in enumerate(value):
            yield from _leaves(item, f"{path}[{index}]")
    elif value is not None and value != []:
        yield path, ", ".join(map(str, value)) if isinstance(value, list) else str(value)
