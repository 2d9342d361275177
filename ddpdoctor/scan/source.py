"""A project's files, as rules see them."""

from __future__ import annotations

import ast
import contextlib
import gc
import re
import warnings
from functools import cached_property
from typing import Any, Iterator, NamedTuple, TypeVar

S = TypeVar("S", bound="Source")
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


@contextlib.contextmanager
def parsing() -> Iterator[None]:
    """Keep Python from warning of a file's escapes, and from searching a growing syntax tree for garbage."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        if was_enabled:
            gc.enable()


class Project:
    """All the files of a scan, for rules that depend on what other files say."""

    def __init__(self) -> None:
        self.sources: list[Source] = []
        self._answers: dict[tuple[str, tuple[str, ...]], bool] = {}

    def mentions(self, pattern: str, *kinds: str) -> bool:
        """Whether a line that is no comment matches, in any file or in those of the given kinds."""
        if (pattern, kinds) not in self._answers:
            chosen = (source for source in self.sources if not kinds or source.kind in kinds)
            likely = (source for source in chosen if re.search(pattern, source.text))
            found = any(re.search(pattern, line) for source in likely for _, line in source.code_lines())
            self._answers[pattern, kinds] = found
        return self._answers[pattern, kinds]

    def imported_packages(self) -> set[str]:
        """The top-level packages that the project's Python files import."""
        texts = (source.text for source in self.sources if source.kind == "python")
        return {name for text in texts for name in re.findall(r"\n *(?:import|from) (\w+)", f"\n{text}")}


class Setting(NamedTuple):
    """A plain value in a YAML file."""

    keys: tuple[str, ...]
    """The last few that lead to it, with "-" for an item of a list."""
    value: str
    line: int
    start: int
    end: int


class Source:
    """One file of the project: its name, its kind and its text."""

    def __init__(self, name: str, kind: str, text: str, project: Project) -> None:
        self.name = name
        self.kind = kind
        """python, yaml, sh, cmd, powershell, or text for other settings and commands."""
        self.text = text
        """Its lines end in a line feed, however they were saved."""
        self.project = project
        self.encoding = "utf-8"
        """The codec that it was read with."""
        self.encoding_is_guessed = False
        """It was read in a code page that nothing declares, so only its ASCII is sure to be right."""

    @property
    def is_notebook(self) -> bool:
        """Whether the text is the code of a notebook's cells. Its lines are then not those of the file."""
        return self.name.lower().endswith(".ipynb")

    @cached_property
    def lines(self) -> list[str]:
        """The file's lines, without their line feeds. Copy the list before you change it."""
        return self.text.split("\n")

    def with_text(self: S, text: str) -> S:
        """The same file, as if it held that text."""
        return type(self)(self.name, self.kind, text, self.project)

    def code_lines(self) -> Iterator[tuple[int, str]]:
        """Each line's number, and its text up to any comment."""
        comment = r"(?i)^\s*(?:@?rem\b|::).*" if self.kind == "cmd" else r"(?:^|(?<=\s))#.*"
        return ((number, re.sub(comment, "", line)) for number, line in enumerate(self.lines, 1))

    def settings(self) -> list[Setting]:
        """The plain values of a YAML file.

        They are read from the parser's events, so that no tag is run and no alias is expanded.
        """
        import yaml

        settings = []
        # For each open collection: the keys that lead to it, whether it is a mapping, and the key that awaits a value.
        opened: list[list[Any]] = [[(), False, None]]
        for event in yaml.parse(self.text, getattr(yaml, "CBaseLoader", yaml.BaseLoader)):
            if isinstance(event, yaml.CollectionEndEvent):
                opened.pop()
            if not isinstance(event, yaml.NodeEvent):
                continue
            keys, in_mapping, key = opened[-1]
            is_key = in_mapping and key is None
            opened[-1][2] = getattr(event, "value", "") if is_key else None
            keys = (*keys[-8:], "-" if key is None else key)
            start, end = event.start_mark, event.end_mark
            if isinstance(event, yaml.CollectionStartEvent):
                opened.append([keys, isinstance(event, yaml.MappingStartEvent), None])
            elif isinstance(event, yaml.ScalarEvent) and not is_key and start and end and start.line == end.line:
                settings.append(Setting(keys, event.value, start.line + 1, start.column, end.column))
        return settings


class PythonSource(Source):
    """A Python file, with its syntax tree and ways to rewrite a node."""

    @cached_property
    def tree(self) -> ast.Module:
        """The file's syntax tree."""
        with parsing():
            return ast.parse(self.text, self.name)

    @cached_property
    def parents(self) -> dict[ast.AST, ast.AST]:
        """The parent of each node of the tree."""
        parents: dict[ast.AST, ast.AST] = {}
        nodes: list[ast.AST] = [self.tree]
        for node in nodes:  # It grows on the way.
            for field in node._fields:  # ast.iter_child_nodes takes twice as long.
                value = getattr(node, field, None)
                for child in value if isinstance(value, list) else (value,):
                    if isinstance(child, ast.AST):
                        parents[child] = node
                        nodes.append(child)
        return parents

    @cached_property
    def imports(self) -> dict[str, str]:
        """What each imported name stands for."""
        aliases = (node for node in self.parents if isinstance(node, ast.alias))
        return {bound_by(alias): meaning_of(alias, self.parents[alias]) for alias in aliases}

    def calls(self, *names: str) -> Iterator[ast.Call]:
        """The calls whose function's dotted name ends in one of these."""
        endings = tuple(f".{name}" for name in names)
        return (call for call, name in self._calls if name.endswith(endings))

    @cached_property
    def _calls(self) -> list[tuple[ast.Call, str]]:
        return [(node, f".{self.name_of(node.func)}") for node in self.parents if isinstance(node, ast.Call)]

    def name_of(self, node: ast.AST) -> str:
        """The dotted name with imports resolved: torch.multiprocessing.spawn for mp.spawn."""
        parts = []
        while isinstance(node, ast.Attribute):
            parts.append(node.attr)
            node = node.value
        parts.append(self.imports.get(node.id, node.id) if isinstance(node, ast.Name) else "")
        return ".".join(reversed(parts))

    def ancestors(self, node: ast.AST) -> Iterator[tuple[ast.AST, ast.AST]]:
        """Each enclosing node from the inside out, with its child on the way there."""
        while node in self.parents:
            yield self.parents[node], node
            node = self.parents[node]

    def function_at(self, line: int) -> str:
        """The name of the innermost function around a line, or "<module>", as a traceback would give it."""
        functions = (node for node in self.parents if isinstance(node, FUNCTIONS))
        around = [node for node in functions if node.lineno <= line <= (node.end_lineno or node.lineno)]
        return max(around, key=lambda node: node.lineno).name if around else "<module>"

    def segment(self, node: ast.expr | ast.stmt) -> str:
        """The node's own source text."""
        return self._around(node)[1]

    def replaced(self, node: ast.expr | ast.stmt, text: str) -> tuple[str, ...]:
        """The node's whole lines, with `text` in its place."""
        before, _, after = self._around(node)
        return tuple(f"{before}{text}{after}".split("\n"))

    def with_arguments(self, call: ast.Call, arguments: str) -> tuple[str, ...]:
        """The call's whole lines, with more arguments after its last."""
        given = [*call.args, *(keyword.value for keyword in call.keywords)]
        text = self.segment(call)
        if not given:
            return self.replaced(call, f"{text[:-1]}{arguments})")
        code = re.sub(r"(?m)\s#[^'\"\n]*$", lambda comment: " " * len(comment[0]), text[:-1]).rstrip().rstrip(",")
        return self.replaced(call, f"{text[: len(code)]}, {arguments}{text[len(code) :]}")

    def _around(self, node: ast.expr | ast.stmt) -> tuple[str, str, str]:
        """The text of the node's lines before it, in it and after it. `ast` counts columns in UTF-8 bytes."""
        whole = "\n".join(self.lines[node.lineno - 1 : node.end_lineno]).encode()
        end = whole.rfind(b"\n") + 1 + (node.end_col_offset or 0)
        return whole[: node.col_offset].decode(), whole[node.col_offset : end].decode(), whole[end:].decode()


def bound_by(alias: ast.alias) -> str:
    """The name that an import gives a value."""
    return alias.asname or alias.name.partition(".")[0]


def meaning_of(alias: ast.alias, statement: ast.AST) -> str:
    """The dotted name of that value."""
    if isinstance(statement, ast.ImportFrom):
        return f"{statement.module or ''}.{alias.name}"
    return alias.name if alias.asname else bound_by(alias)


def argument(call: ast.Call, name: str, position: int | None = None) -> ast.expr | None:
    """What the call gives for that parameter, by name or by position."""
    by_position = call.args[position:][:1] if position is not None else []
    return next(iter([*(keyword.value for keyword in call.keywords if keyword.arg == name), *by_position]), None)


def text_of(node: ast.AST | None) -> str:
    """The value of a string literal, and "" for anything else."""
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""
