"""Makes a Place of an edit to Python code if that keeps the code's meaning, and else one with advice in words."""

from __future__ import annotations

import functools
from typing import Callable, NamedTuple, Sequence

from ddpdoctor import Problem
from ddpdoctor.scan import Place, PythonSource, Severity

from ..remedies.edits import EditedFile, TextEdit, Unsafe


@functools.lru_cache(maxsize=1)
def _edited_file(source: PythonSource) -> EditedFile:
    """The places of one file share it, since it indexes the whole file. No edit is accepted in it."""
    return EditedFile(source)


class Fault(NamedTuple):
    """What the places of one rule have in common."""

    problem: Problem
    severity: Severity
    reason: str

    def in_words(self, line: int, advice: str) -> Place:
        """A place without an edit."""
        return Place(self.problem, self.severity, line, None, self.reason, advice=advice)

    def becomes(self, line: int, text: str) -> Place:
        """A place with another text for its line."""
        return Place(self.problem, self.severity, line, (text,), self.reason)

    def edited(
        self, source: PythonSource, line: int, edit: Callable[[EditedFile], Sequence[TextEdit]], advice: str
    ) -> Place:
        """A place with what `edit` gives, or with the advice if that raises Unsafe."""
        try:
            file = _edited_file(source)
            first, last, replacement = file.lines_with(edit(file))
        except Unsafe:
            return self.in_words(line, advice)
        return Place(self.problem, self.severity, first, replacement, self.reason, last, advice)
