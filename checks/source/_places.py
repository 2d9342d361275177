"""Makes a Place of an edit to Python code if that keeps the code's meaning, and else one with advice in words."""

from __future__ import annotations

import ast
import functools
from typing import Callable, NamedTuple

from ddpdoctor import Problem
from ddpdoctor.scan import Place, PythonSource, Severity

from ..remedies.edits import EditedFile, Unsafe


@functools.lru_cache(maxsize=1)
def _edited_file(source: PythonSource) -> EditedFile:
    """The places of one file share it, since it indexes the whole file."""
    return EditedFile(source)


class Fault(NamedTuple):
    """What the places of one rule have in common."""

    problem: Problem
    severity: Severity
    reason: str

    def in_words(self, line: int, advice: str) -> Place:
        """A place without an edit."""
        return Place(self.problem, self.severity, line, None, self.reason, advice=advice)

    def edited(
        self, source: PythonSource, node: ast.expr, advice: str, edit: Callable[..., None], *more: object
    ) -> Place:
        """A place with what `edit(file, node, *more)` makes of its lines, or with the advice if that raises Unsafe."""
        file = _edited_file(source)
        file.edits.clear()
        try:
            edit(file, node, *more)
            first, last, replacement = file.changed_lines()
        except Unsafe:
            return self.in_words(node.lineno, advice)
        return Place(self.problem, self.severity, first, replacement, self.reason, last, advice)
