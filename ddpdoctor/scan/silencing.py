"""The comments with which a user silences one place."""

from __future__ import annotations

import re

from ddpdoctor.scan.rules import Place
from ddpdoctor.scan.source import Source

COMMENT = r"(?i)(?:#|\brem\b|::)\s*ddpdoctor:\s*ignore\b(?:\s*\[(?P<codes>[^\]]*))?"
CONTINUES = ("\\", "^", "`")


def is_silenced(source: Source, place: Place) -> bool:
    """Whether such a comment is on the place's lines, or alone above them or above the command that they continue."""
    lines, first = source.lines, place.line
    while first > 1 and lines[first - 2].endswith(CONTINUES):
        first -= 1
    comments = [re.search(COMMENT, line) for line in lines[place.line - 1 : max(place.line, place.last_line)]]
    if first > 1:
        comments.append(re.match(COMMENT, lines[first - 2].lstrip(" \t@")))
    named = (found["codes"] for found in comments if found)
    return any(codes is None or place.problem.code in re.split(r"[\s,]+", codes) for codes in named)
