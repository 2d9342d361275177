"""The report as a GitHub issue: verdict first, details folded, within GitHub's limit on length."""

from __future__ import annotations

import json
import re
from typing import Iterable, Iterator, Sequence

from ddpdoctor.model.problem import Finding
from ddpdoctor.model.report import Report
from ddpdoctor.output import text as words
from ddpdoctor.output.text import printable, printable_lines

MAX_CHARACTERS = 64_000
MAX_LINE_LENGTH = 1000
MAX_EVIDENCE_LINES = 40
LEFT_OUT = "*The rest is left out for length. The JSON report has all of it.*"
SIGNS = {"passed": "✅", "warned": "⚠️", "failed": "❌", "skipped": "⏭️", "crashed": "💥"}
SEVERITY_SIGNS = {"error": "❌", "warning": "⚠️", "info": "💡"}


def to_markdown(report: Report) -> str:
    """Render the report as Markdown.

    Blocks are kept whole or left out, so that no fence or fold is left open.
    """
    kept, room = [], MAX_CHARACTERS
    blocks = list(filter(None, _blocks(report)))
    for block in blocks:
        if len(block) + 2 <= room:
            kept.append(block)
            room -= len(block) + 2
    if len(kept) < len(blocks):
        kept.append(LEFT_OUT)
    return "\n\n".join(kept) + "\n"


def escape(text: str) -> str:
    """Escape text so that Markdown shows it as it is, and it mentions or links nobody."""
    shown = printable(" ".join(text.split("\n")))[:MAX_LINE_LENGTH].strip()
    escaped = re.sub(r"[\\`*_\[\]<>|~&$]|^[#+=-]|(?<=^\d)[.)]", r"\\\g<0>", shown)
    return re.sub(r"([@#])(?=\w)", r"\1<!-- -->", escaped)


def fenced(lines: Iterable[str], language: str = "text") -> str:
    """A code block that no backticks in `lines` can close, or "" if they are empty."""
    body = "\n".join(part[:MAX_LINE_LENGTH] for line in lines for part in printable_lines(line))
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", body))])
    return f"{fence}{language}\n{body}\n{fence}" if body else ""


def _blocks(report: Report) -> Iterator[str]:
    """Yield the report's paragraphs, tables and folds, the most important first."""
    yield f"## ddpdoctor: {escape(words.verdict_sentence(report))}"
    for step in words.next_steps(report):
        yield escape(step.text)
        yield fenced((*step.commands, *step.code))
    yield escape(" · ".join((f"{report.tool.name} {report.tool.version}", *report.headline)))
    yield escape(f"{words.working_sentence(report)} {words.scope_sentences(report)}")
    yield table(("", "Subject", "Result"), [(SIGNS[row.status], row.title, row.detail) for row in report.subjects])
    yield from map(_finding, report.findings)
    for grid in report.tables:
        yield f"**{escape(grid.title)}**\n\n{table(grid.columns, grid.rows)}"
    yield _folded("Trials", "\n\n".join(_trials(report)))
    yield _folded("Checks", table(("Check", "Status", ""), [(row.id, row.status, row.detail) for row in report.checks]))
    for name, section in report.facts.items():
        as_json = json.dumps(section, indent=1, ensure_ascii=False).splitlines()
        yield _folded("Facts: " + re.sub(r"[^\w .-]", "", name), fenced(as_json, "json"))


def _finding(finding: Finding) -> str:
    evidence = [line for item in finding.evidence for line in item.split("\n")]
    title = escape(finding.title + words.who_is_at_fault(finding))
    parts = [
        f"### {SEVERITY_SIGNS[finding.severity]} {title} · {escape(finding.code)}",
        escape(f"{finding.summary} {finding.why}"),
        fenced(evidence[:MAX_EVIDENCE_LINES]),
    ]
    for remedy in finding.remedies:
        proof = words.proof_sentence(remedy)
        parts.append(f"**{escape(words.remedy_sentence(remedy))}**" + (f" ({escape(proof)})" if proof else ""))
        for step in () if remedy.proof == "failed" else remedy.steps:
            parts += [escape(step.text), fenced((*step.commands, *step.code))]
    return "\n\n".join(filter(None, parts))


def _trials(report: Report) -> Iterator[str]:
    rows = []
    for trial in report.trials:
        change = trial.change.describe() if trial.change else ""
        rows.append((SIGNS["passed" if trial.passed else "failed"], change, trial.summary()))
    yield table(("", "Change", "Result"), rows)
    for rank in report.trials[0].culprits()[:2] if report.trials else ():
        yield fenced([words.rank_title(rank), rank.stack or rank.error])


def table(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """A Markdown table of escaped cells, or "" if there are no rows."""
    lines = [f"| {' | '.join(map(escape, row))} |" for row in (columns, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(columns), *lines[1:]]) if rows else ""


def _folded(title: str, body: str) -> str:
    return f"<details><summary>{title}</summary>\n\n{body}\n\n</details>" if body else ""
