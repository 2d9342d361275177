"""Puts the places that a scan found into words, as findings."""

from __future__ import annotations

import re
import textwrap
from dataclasses import replace
from typing import Iterator, Sequence

from ddpdoctor.diagnosis.remedies import advise_safely, best_remedies_first
from ddpdoctor.model.problem import Case, Finding, Location
from ddpdoctor.model.remedy import Remedy, Step
from ddpdoctor.model.report import CheckResult
from ddpdoctor.model.words import count
from ddpdoctor.output.edit_steps import steps_for_edit
from ddpdoctor.scan.edits import Edit
from ddpdoctor.scan.source import PythonSource, Source

MAX_LINE_LENGTH = 300
MAX_REASONS = 4
LINES_OF_A_NOTEBOOK = "In a notebook, the lines of all code cells are counted as one script."
IN_OUTLINE = "with the file's own text for each <...>, since its encoding is not known"
BY_HAND = "change it by hand: no edit is sure to keep the meaning of the code around it."


def finding_for(edits: Sequence[Edit], case: Case, checks: list[CheckResult]) -> Finding:
    """One finding for all the places of a problem, the worst first. What to do at them is its first remedy."""
    first = edits[0].place
    listed = [edit for edit in edits if edit.place.severity != "info"] or list(edits[:1])
    reasons = list(dict.fromkeys(edit.place.reason for edit in listed))
    has_many_reasons = len(reasons) > MAX_REASONS
    evidence = [_quote(edit) + (f" | {edit.place.reason}" if has_many_reasons else "") for edit in listed]
    evidence += _folded(edits[len(listed) :])
    evidence += [LINES_OF_A_NOTEBOOK for edit in listed if edit.source.is_notebook]
    summary = reasons[0] if has_many_reasons else " ".join(reasons)
    finding = first.problem.finding(first.severity, summary, *dict.fromkeys(evidence), scanned=True)
    finding = best_remedies_first(advise_safely(finding, case, checks))
    lines = len({(edit.source, edit.place.line) for edit in listed})
    remedy = Remedy(f"change {'this place' if lines == 1 else f'these {lines} places'}.", steps=tuple(_steps(listed)))
    remedies = (
        finding.remedies if first.severity == "info" and first.replacement is None else (remedy, *finding.remedies)
    )
    return replace(finding, remedies=remedies).located(_location(edits[0].source, first.line))


def _quote(edit: Edit) -> str:
    source, line = edit.source, edit.place.line
    return f"{source.name}:{line}: {source.lines[line - 1].strip()[:MAX_LINE_LENGTH]}"


def _folded(notes: Sequence[Edit]) -> Iterator[str]:
    """Yield one line for all the notes that have the same reason."""
    by_reason: dict[str, list[Edit]] = {}
    for edit in notes:
        by_reason.setdefault(edit.place.reason, []).append(edit)
    for reason, same in by_reason.items():
        yield f"Not listed: {count(len(same), 'place')} like {same[0].source.name}:{same[0].place.line}. {reason}"


def _location(source: Source, line: int) -> Location:
    """Where a place is, with its function if the file is Python."""
    if not isinstance(source, PythonSource):
        return Location(source.name, line)
    return Location(source.name, line, source.with_text(source.text).function_at(line))


def _steps(edits: Sequence[Edit]) -> Iterator[Step]:
    """Yield a step for each replacement and each advice. Places that take the same share one."""
    by_text: dict[tuple[str, bool], dict[str, None]] = {}
    by_advice: dict[str, dict[str, None]] = {}
    beside_secrets: list[Step] = []
    for edit in edits:
        first, last = edit.first_line, edit.last_line
        if edit.replacement is None:
            by_advice.setdefault(edit.place.advice or BY_HAND, {})[f"{edit.source.name}:{edit.place.line}"] = None
        elif edit.holds_a_secret and not edit.may_be_garbled:
            old = edit.source.lines[first - 1 : last]
            beside_secrets += steps_for_edit(edit.source.name, first, old, edit.replacement)
        else:
            text = textwrap.dedent("\n".join(edit.replacement))
            shown = re.sub(r"[^\0-\x7f]+", "<...>", text) if edit.may_be_garbled else text
            name = f"{edit.source.name}:{first}" + (f"-{last}" if last > first else "")
            by_text.setdefault((shown, edit.may_be_garbled), {})[name] = None
    for (text, is_outline), names in by_text.items():
        intro = f"{', '.join(names)} {'becomes' if len(names) == 1 else 'become'}"
        yield Step(f"{intro}, {IN_OUTLINE}: {text}") if is_outline else Step(f"{intro}:", code=tuple(text.split("\n")))
    yield from dict.fromkeys(beside_secrets)
    for advice, names in by_advice.items():
        yield Step(f"{', '.join(names)}: {advice}")
