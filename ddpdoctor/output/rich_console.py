"""rich, set up to take text as it is. Importing it takes 25 ms, so only what is about to print imports this module."""

from __future__ import annotations

import contextlib
import io
from typing import IO, Callable, Iterator, Sequence

from rich.console import Console
from rich.live import Live
from rich.text import Text


class PlainConsole(Console):
    """Reads no markup or emoji code in text, highlights nothing, and writes to its stream in a notebook too."""

    def __init__(self, stream: IO[str], width: int | None = None) -> None:
        super().__init__(file=stream, width=width, markup=False, emoji=False, highlight=False, force_jupyter=False)

    def on_broken_pipe(self) -> None:
        """Do nothing. rich would discard standard output and exit, and under `preflight()` the process is the job."""


# It lays text out, and is so wide that it cuts no table.
_LAYOUT = PlainConsole(io.StringIO(), width=100_000)


def wrapped(paragraph: str, width: int) -> list[str]:
    """Break a paragraph at spaces. A word that is too long for a line, such as a path, stays whole."""
    return [line.plain.rstrip() for line in Text(paragraph, overflow="ignore").wrap(_LAYOUT, width)]


def aligned(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """Yield the lines of a table, each column as wide as its cells."""
    from rich.table import Table

    table = Table.grid(padding=(0, 2, 0, 0))
    for row in rows:
        table.add_row(*map(Text, row))
    for line in _LAYOUT.render_lines(table, _LAYOUT.options, pad=False):
        yield "".join(segment.text for segment in line).rstrip()


def write_lines(lines: Sequence[Sequence[tuple[str, str]]], stream: IO[str]) -> None:
    """Write lines of (text, style) parts, and neither wrap nor crop any."""
    PlainConsole(stream).print(Text("\n").join(Text.assemble(*line) for line in lines), soft_wrap=True)


@contextlib.contextmanager
def status_line(stream: IO[str]) -> Iterator[Callable[[str], None]]:
    """Give a function that redraws one line of a terminal, behind a spinner. The line is erased at the end."""
    from rich.spinner import Spinner

    console, spinner = PlainConsole(stream), Spinner("line")
    with Live(
        spinner, console=console, auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False
    ) as live:
        console.show_cursor(True)  # Live hides it, and a process that is killed or suspended would leave it so.

        def show(text: str) -> None:
            spinner.text = Text(text)
            live.refresh()

        yield show
