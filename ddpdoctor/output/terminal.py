"""The report as a terminal shows it. Prose is wrapped; what is meant to be pasted never is."""

from __future__ import annotations

import contextlib
import shutil
from typing import IO, Iterable, Sequence

from ddpdoctor.model.facts import Table
from ddpdoctor.model.problem import Finding
from ddpdoctor.model.remedy import Remedy
from ddpdoctor.model.report import Report
from ddpdoctor.model.trial import MAX_SAVED_RANKS, Trial
from ddpdoctor.output import text as words
from ddpdoctor.output.hiding import hide_secrets
from ddpdoctor.output.text import printable, printable_lines

MAX_WIDTH = 110
EVIDENCE_LINES = 10
MAX_EVIDENCE_LENGTH = 600
# For each status or severity: its sign, the sign for a stream that can't encode that one, and its style.
MARKS = {
    "passed": ("✓", "+", "green"),
    "warned": ("!", "!", "yellow"),
    "failed": ("✗", "x", "red"),
    "skipped": ("-", "-", "dim"),
    "crashed": ("?", "?", "magenta"),
    "not-tried": ("-", "-", "dim"),
    "error": ("✗", "x", "red"),
    "warning": ("!", "!", "yellow"),
    "info": ("i", "i", "cyan"),
}
VERDICT_STYLES = {"ready": "green", "warnings": "yellow", "not-ready": "red", "incomplete": "magenta"}
PLAIN_SPELLINGS = str.maketrans({"·": "|", "×": "x", "…": "...", "–": "-"})


class Page:
    """Writes lines to a stream, without their secrets and in what that stream can encode."""

    def __init__(self, stream: IO[str]) -> None:
        self._stream = stream
        self._encoding = getattr(stream, "encoding", None) or "utf-8"
        self._unicode = self._encoding.lower().startswith("utf")
        self._lines: list[list[tuple[str, str]]] = []
        self.width = max(40, min(shutil.get_terminal_size().columns, MAX_WIDTH) - 1)

    def mark(self, status: str) -> tuple[str, str]:
        """The sign for a status or a severity, and its style."""
        sign, plain_sign, style = MARKS[status]
        return f"{sign if self._unicode else plain_sign} ", style

    def line(self, *parts: tuple[str, str]) -> None:
        """Add one line, made of (text, style) parts."""
        self._lines.append([(self._encodable(printable(text)), style) for text, style in parts])

    def prose(self, text: str, *lead: tuple[str, str], indent: int = 0, style: str = "") -> None:
        """Add wrapped text after the `lead` parts. Later lines start under the first one's text."""
        from ddpdoctor.output.console import wrapped

        hanging = indent + sum(len(part) for part, _ in lead)
        start: Sequence[tuple[str, str]] = ((" " * indent, ""), *lead)
        for paragraph in printable_lines(text) if text or lead else ():
            for line in wrapped(self._encodable(paragraph), max(20, self.width - hanging)):
                self.line(*start, (line, style))
                start = ((" " * hanging, ""),)

    def verbatim(self, lines: Iterable[str], indent: int, style: str = "") -> None:
        """Add lines that are never wrapped, so that they can be pasted."""
        for line in hide_secrets(list(lines)):
            self.line((" " * indent, ""), (line, style))

    def table(self, table: Table) -> None:
        """Add a table under its title."""
        from ddpdoctor.output.console import aligned

        rows = [hide_secrets(list(row)) for row in (table.columns, *table.rows)]
        lines = list(aligned([[self._encodable(printable(cell)) for cell in row] for row in rows]))
        self.prose(table.title, indent=2, style="bold")
        self.verbatim(lines[:1], 4, "dim")
        self.verbatim(lines[1:], 4)

    def flush(self) -> None:
        """Write the lines that have been added. A stream that is closed, or has no reader, gets none."""
        from ddpdoctor.output.console import write_lines

        with contextlib.suppress(OSError, ValueError):
            write_lines(self._lines, self._stream)
        self._lines = []

    def _encodable(self, text: str) -> str:
        """Respell text in what the stream can encode."""
        spelled = text if self._unicode else text.translate(PLAIN_SPELLINGS)
        return spelled.encode(self._encoding, "backslashreplace").decode(self._encoding)


def write_report(report: Report, stream: IO[str], verbose: bool = False) -> None:
    """Write the whole report. `verbose` adds every check, every trial and all the evidence."""
    page = Page(stream)
    name, headline = f"{report.tool.name} {report.tool.version}", " · ".join(report.headline)
    if len(name) + len(headline) + 3 <= page.width:
        page.line((name, "bold"), (headline and f"   {headline}", ""))
    else:
        page.line((name, "bold"))
        page.prose(headline)
    _subjects(page, report, verbose)
    for table in report.tables:
        page.line()
        page.table(table)
    for finding in report.findings:
        write_finding(page, finding, verbose)
    for trial in report.trials if verbose else ():
        _trial(page, trial)
    page.line()
    page.prose(words.working_sentence(report), style="green")
    page.prose(words.verdict_sentence(report), style=f"bold {VERDICT_STYLES[report.verdict]}")
    page.prose(words.scope_sentences(report))
    for step in words.next_steps(report):
        page.prose(step.text, style="bold")
        page.verbatim((*step.commands, *step.code), 2, "cyan")
    page.flush()


def write_findings(findings: Iterable[Finding], stream: IO[str], verbose: bool = False) -> None:
    """Write findings without the report around them."""
    page = Page(stream)
    for finding in findings:
        write_finding(page, finding, verbose)
    page.flush()


def _subjects(page: Page, report: Report, verbose: bool) -> None:
    """Add a row for each subject, and for each check that crashed, or with `verbose` for every check."""
    details = {subject.detail for subject in report.subjects}
    crashed = [check for check in report.checks if check.status == "crashed" and check.detail not in details]
    groups = [
        [(subject.status, subject.title, subject.detail) for subject in report.subjects],
        [(check.status, check.id, check.detail) for check in (report.checks if verbose else crashed)],
    ]
    for rows in filter(None, groups):
        page.line()
        width = max(len(title) for _, title, _ in rows) + 2
        for status, title, detail in rows:
            shown = f"crashed: {detail}" if status == "crashed" and detail else detail
            page.prose(shown, page.mark(status), (title.ljust(width if shown else 0), "bold"), indent=2)


def write_finding(page: Page, finding: Finding, verbose: bool) -> None:
    """Add a finding: its title, summary, evidence and remedies."""
    page.line()
    mark = page.mark(finding.severity)
    title = (finding.title or finding.code) + words.who_is_at_fault(finding)
    gap = page.width - 2 - len(title) - len(finding.code)
    if gap >= 2:
        page.line(mark, (title, f"bold {mark[1]}"), (" " * gap + finding.code, "dim"))
    else:
        page.prose(f"{title}  [{finding.code}]", mark, style=f"bold {mark[1]}")
    page.prose(finding.summary, indent=2)
    page.prose(finding.why if finding.severity != "info" or verbose else "", indent=2)
    evidence = [line for item in hide_secrets(list(finding.evidence)) for line in item.split("\n")]
    for line in evidence if verbose else evidence[:EVIDENCE_LINES]:
        shown = line if verbose or len(line) <= MAX_EVIDENCE_LENGTH else f"{line[:MAX_EVIDENCE_LENGTH]}…"
        page.prose(shown, ("| ", "dim"), indent=2, style="dim")
    if not verbose and len(evidence) > EVIDENCE_LINES:
        page.prose(f"and {len(evidence) - EVIDENCE_LINES} more lines, under -v", indent=4, style="dim")
    for remedy in finding.remedies:
        write_remedy(page, remedy)


def write_remedy(page: Page, remedy: Remedy) -> None:
    """Add a remedy with its proof, and its steps unless it was tried and did not help."""
    failed = remedy.proof == "failed"
    page.line()
    page.prose(words.remedy_sentence(remedy), indent=2, style="dim" if failed else "bold")
    if words.proof_sentence(remedy):
        mark = page.mark(remedy.proof)
        page.prose(words.proof_sentence(remedy), mark, indent=4, style=mark[1])
    for step in () if failed else remedy.steps:
        page.prose(step.text, indent=4)
        page.verbatim((*step.commands, *step.code), 6, "cyan")


def _trial(page: Page, trial: Trial) -> None:
    page.line()
    change = f" with {trial.change.describe()}" if trial.change else ""
    page.prose(
        f"Trial{change}, {trial.seconds:.1f} s. {trial.summary()}", page.mark("passed" if trial.passed else "failed")
    )
    for rank in trial.ranks[:MAX_SAVED_RANKS]:
        if rank.outcome != "passed":
            page.prose(words.rank_title(rank) + (f": {rank.error}" if rank.error else ""), indent=2)
            page.verbatim(rank.stack.splitlines(), 4, "dim")
