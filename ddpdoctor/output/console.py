"""Wraps, aligns and writes text with rich, or without colours where Python 3.8 to 3.10 has no usable rich.

pip can't add rich there and replace nothing: a new one upgrades Pygments, and a cap downgrades a rich that is there.
"""

from __future__ import annotations

import textwrap
from typing import IO, Iterator, Sequence

__all__ = ["aligned", "wrapped", "write_lines"]

try:
    from ddpdoctor.output.rich_console import aligned, wrapped, write_lines
except ImportError:

    def wrapped(paragraph: str, width: int) -> list[str]:
        return textwrap.wrap(paragraph, width, break_long_words=False, break_on_hyphens=False) or [""]

    def aligned(rows: Sequence[Sequence[str]]) -> Iterator[str]:
        widths = [max(map(len, column)) for column in zip(*rows)]
        return ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)

    def write_lines(lines: Sequence[Sequence[tuple[str, str]]], stream: IO[str]) -> None:
        stream.writelines("".join(text for text, _ in line) + "\n" for line in lines)
        stream.flush()
