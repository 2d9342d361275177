"""Edits to one of the user's Python files, given as the lines that they should read. The file is never written."""

from __future__ import annotations

import ast
import bisect
import contextlib
import itertools
import tokenize
from collections import defaultdict
from functools import cached_property
from typing import Iterator, Sequence

from ddpdoctor import Step
from ddpdoctor.output.edit_steps import steps_for_edit
from ddpdoctor.scan import Project, PythonSource, argument
from ddpdoctor.scan.source import FUNCTIONS, bound_by, meaning_of, parsing

PLACEHOLDER = "\0"


class Unsafe(Exception):
    """The code is not such that an edit is sure to be right, so the advice has to be given in words."""


class EditedFile:
    """A Python file and the edits that were made in it. Any method may raise `Unsafe`."""

    def __init__(self, source: PythonSource) -> None:
        self.source = source
        self._lines = self.source.lines
        self.edits: list[tuple[int, int, str]] = []
        """Where each starts and ends in the file's text, and what it puts there."""
        self._rebound: dict[str, bool] = {}

    @classmethod
    def read(cls, path: str) -> EditedFile:
        """Read a file as Python does, if it is valid."""
        try:
            with tokenize.open(path) as file:
                source = PythonSource(path, "python", file.read(), Project())
                source.tree  # noqa: B018
        except (OSError, SyntaxError, ValueError) as error:
            raise Unsafe from error
        return cls(source)

    def call_at(self, line: int, *names: str) -> ast.Call:
        """The one call of such a function that spans the line. Pythons differ in which line a frame shows."""
        calls = [call for call in self.source.calls(*names) if call.lineno <= line <= (call.end_lineno or 0)]
        if len(calls) != 1:
            raise Unsafe
        return calls[0]

    def replace(self, node: ast.expr, text: str) -> None:
        """Put other text in a node's place."""
        start = self._offset(node.lineno, node.col_offset)
        self.edits.append((start, start + len(self.source.segment(node)), text))

    def set_argument(
        self, call: ast.Call, name: str, position: int | None, value: str, given: Sequence[str] = ()
    ) -> None:
        """Give a call's parameter this value. `given` are those that it got as it ran, through * and ** too."""
        node = self.argument(call, name, position, given)
        if node:
            self.replace(node, value)
        else:
            marked = "\n".join(self.source.with_arguments(call, PLACEHOLDER)).partition(PLACEHOLDER)[0]
            comma = ", " if call.args or call.keywords else ""
            at = self._offset(call.lineno) + len(marked) - len(comma)
            self.edits.append((at, at, f"{comma}{name}={value}"))

    def argument(self, call: ast.Call, name: str, position: int | None, given: Sequence[str]) -> ast.expr | None:
        """What a call writes for a parameter, or None if it gives nothing."""
        is_starred = any(isinstance(given, ast.Starred) for given in call.args)
        node = argument(call, name, None if is_starred else position)
        if node is None and name in given:
            raise Unsafe
        return node

    def statement_of(self, node: ast.AST) -> ast.stmt:
        """The statement that a node is, or is part of."""
        return node if isinstance(node, ast.stmt) else self.statement_of(self.source.parents[node])

    def insert_above(self, node: ast.AST, *lines: str) -> None:
        """Put lines above the statement that a node is part of, at its depth."""
        statement = self.statement_of(node)
        line, at = self._lines[statement.lineno - 1], self._offset(statement.lineno)
        indent = line[: statement.col_offset]
        continues = statement.lineno > 1 and self._lines[statement.lineno - 2].endswith("\\")
        is_first_on_its_line = not indent.strip(" \t") and not continues
        if not is_first_on_its_line or line.lstrip().startswith("elif") or getattr(statement, "decorator_list", None):
            raise Unsafe
        self.edits.append((at, at, "".join(f"{indent}{text}\n" for text in lines)))

    def indent(self, first: ast.stmt, last: ast.stmt) -> None:
        """Move the lines of these statements one level in."""
        for number in range(first.lineno, (last.end_lineno or last.lineno) + 1):
            at = self._offset(number) + first.col_offset
            if self._lines[number - 1].strip():
                if self._lines[number - 1][: first.col_offset].strip(" "):
                    raise Unsafe
                self.edits.append((at, at, "    "))

    def name_for(self, module: str, node: ast.expr) -> str | None:
        """How code at that node can name a module, through an import that nothing shadows there."""
        names = []
        for statement in self._top_imports:
            if statement.lineno < node.lineno:
                for name in map(bound_by, statement.names):
                    meaning = self.source.imports.get(name, "")
                    if f"{module}.".startswith(f"{meaning}.") and not self._is_rebound(name):
                        names.append(name + module[len(meaning) :])
        return min(names, key=len, default=None)

    def imported(self, module: str, node: ast.expr) -> str:
        """A name for a module at that node. An import is added if it has none."""
        name = self.name_for(module, node)
        if name:
            return name
        if self.uses_name(module.partition(".")[0]):
            raise Unsafe
        self.insert_above(node, f"import {module}")
        return module

    def uses_name(self, name: str) -> bool:
        """Whether any variable, parameter, function or class of the file has this name."""
        return any(not isinstance(node, ast.alias) for node in self._nodes_by_name.get(name, ()))

    @contextlib.contextmanager
    def all_or_none(self) -> Iterator[None]:
        """Take back the block's edits if one is unsafe, or if they clash with earlier ones or leave no valid Python."""
        earlier = list(self.edits)
        try:
            yield
            with parsing():
                compile(self._edited_text(), self.source.name, "exec", dont_inherit=True)
        except (Unsafe, SyntaxError, ValueError) as error:
            self.edits = earlier
            raise Unsafe from error

    def steps(self) -> list[Step]:
        """A step for each run of changed lines. If lines move, the last comes first, so that the numbers hold."""
        from difflib import SequenceMatcher

        old, new = self._lines, self._edited_text().split("\n")
        steps = []
        for kind, first, end, new_first, new_end in SequenceMatcher(None, old, new, False).get_opcodes():
            if kind == "equal":
                continue
            if first == end or new_first == new_end:  # Only lines that exist can be named, and something must be left.
                end, new_end = end + 1, new_end + 1
            indent = old[first][: len(old[first]) - len(old[first].lstrip())]
            before, after = (
                [line[len(indent) :] if line.startswith(indent) else line for line in lines]
                for lines in (old[first:end], new[new_first:new_end])
            )
            steps += steps_for_edit(self.source.name, first + 1, before, after)
        return steps if len(old) == len(new) else steps[::-1]

    def changed_lines(self) -> tuple[int, int, tuple[str, ...]]:
        """The first and the last line that the edits touch, and what those lines become."""
        first = bisect.bisect_right(self._line_starts, min(start for start, _, _ in self.edits))
        last = bisect.bisect_right(self._line_starts, max(end for _, end, _ in self.edits))
        new = self._edited_text(self._line_starts[first - 1], self._line_starts[last] - 1)
        return first, last, tuple(new.split("\n"))

    def _edited_text(self, since: int = 0, until: int | None = None) -> str:
        text, done, parts = self.source.text, since, []
        for start, end, new in sorted(dict.fromkeys(self.edits), key=lambda edit: edit[:2]):
            if start < done:
                raise Unsafe
            parts += [text[done:start], new]
            done = end
        return "".join([*parts, text[done:until]])

    def _offset(self, line: int, column: int = 0) -> int:
        """The place in the text. `ast` counts columns in UTF-8 bytes."""
        return self._line_starts[line - 1] + len(self._lines[line - 1].encode()[:column].decode())

    @cached_property
    def _line_starts(self) -> list[int]:
        return [0, *itertools.accumulate(len(line) + 1 for line in self._lines)]

    @cached_property
    def _top_imports(self) -> list[ast.Import | ast.ImportFrom]:
        return [statement for statement in self.source.tree.body if isinstance(statement, (ast.Import, ast.ImportFrom))]

    @cached_property
    def _nodes_by_name(self) -> dict[str | None, list[ast.AST]]:
        """The variables, parameters, definitions and imports."""
        found: dict[str | None, list[ast.AST]] = defaultdict(list)
        for node in self.source.parents:
            field = "id" if isinstance(node, ast.Name) else "arg" if isinstance(node, ast.arg) else "name"
            found[bound_by(node) if isinstance(node, ast.alias) else getattr(node, field, None)].append(node)
        return found

    def _is_rebound(self, name: str) -> bool:
        """Whether the file also uses the name for something else, or imports it inside a function."""
        if name not in self._rebound:
            bindings = [node for node in self._nodes_by_name[name] if not isinstance(getattr(node, "ctx", 0), ast.Load)]
            imports = [node for node in bindings if isinstance(node, ast.alias)]
            outers = (outer for node in imports for outer, _ in self.source.ancestors(node))
            self._rebound[name] = (
                len(imports) < len(bindings)
                or len({meaning_of(node, self.source.parents[node]) for node in imports}) > 1
                or any(isinstance(outer, FUNCTIONS) for outer in outers)
            )
        return self._rebound[name]


def scope_of(source: PythonSource, node: ast.AST) -> ast.AST:
    """The function that a node is in, or else the module."""
    return next((outer for outer, _ in source.ancestors(node) if isinstance(outer, FUNCTIONS)), source.tree)


def has_unpacking(call: ast.Call) -> bool:
    """Whether a call has * or ** among its arguments, and so may give any parameter."""
    has_stars = any(isinstance(node, ast.Starred) for node in call.args)
    return has_stars or any(keyword.arg is None for keyword in call.keywords)
