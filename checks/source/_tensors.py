"""What the text of a file tells about a tensor: that it holds bools, or that it is not contiguous."""

from __future__ import annotations

import ast
import bisect
import re
from collections import defaultdict
from functools import cached_property
from typing import NamedTuple

from ddpdoctor.scan import PythonSource, argument

from ._rank_tests import last_name

GIVES_BOOLS = ("bool", "BoolTensor", "any", "all", "isnan", "isinf", "isfinite", "eq", "ne", "gt", "ge", "lt", "le")
KEEPS_THE_DTYPE = ("cuda", "cpu", "clone", "detach", "contiguous", "view", "reshape", "flatten", "unsqueeze", "to")
NAMES_A_DTYPE = r"\btorch\.(?:b?float\d*|u?int\d*|long|half|double|short|bool)\b|\bdtype\b"
CHANGES_THE_STRIDES = ("t", "T", "mT", "transpose", "permute")
SPLITS = ("chunk", "split", "unbind")


class Assignments(NamedTuple):
    """Those of one variable, in their order: the line and column where each ends, and its value."""

    ends: list[tuple[int, int]]
    values: list[ast.expr]


class Tensors:
    """Follows a variable back to the last assignment before it in the same function."""

    def __init__(self, source: PythonSource) -> None:
        self.source = source

    def is_bool(self, node: ast.expr) -> bool:
        node = self._value_of(node)
        if not isinstance(node, ast.Call):
            return isinstance(node, ast.Compare) or (isinstance(node, ast.Constant) and isinstance(node.value, bool))
        name = getattr(node.func, "attr", None) or last_name(node.func)
        given = argument(node, "dtype")
        if given or (name in ("to", "type") and re.search(NAMES_A_DTYPE, self._arguments_of(node))):
            return bool(re.search(r"\bbool\b", self.source.segment(given) if given else self._arguments_of(node)))
        if name in ("tensor", "as_tensor") and node.args:
            elements = getattr(node.args[0], "elts", node.args)
            return bool(elements) and all(map(self.is_bool, elements))
        if name in KEEPS_THE_DTYPE and isinstance(node.func, ast.Attribute):
            return self.is_bool(node.func.value)
        return name in GIVES_BOOLS

    def is_strided(self, node: ast.expr) -> bool:
        """Whether it is such a tensor, or a list of them."""
        node = self._value_of(node)
        if isinstance(node, ast.Subscript):
            return bool(re.search(r"\[\s*(?::|\.\.\.)\s*,(?!\s*(?:None|:)\s*\])[^\[\]]*\]$", self.source.segment(node)))
        if not isinstance(node, ast.Call):
            return isinstance(node, ast.Attribute) and node.attr in CHANGES_THE_STRIDES
        name = last_name(node.func)
        if name == "list" and node.args:
            return self.is_strided(node.args[0])
        if name in SPLITS and isinstance(node.func, ast.Attribute):
            is_a_method = not self.source.name_of(node.func).startswith("torch.")
            dim = argument(node, "dim", (name != "unbind") + (not is_a_method))
            is_across_rows = dim is not None and bool(re.fullmatch("[1-9]", self.source.segment(dim)))
            return is_across_rows or self.is_strided(node.func.value)
        return name in CHANGES_THE_STRIDES

    def _arguments_of(self, call: ast.Call) -> str:
        return " ".join(map(self.source.segment, call.args))

    def _value_of(self, node: ast.expr) -> ast.expr:
        if not isinstance(node, ast.Name):
            return node
        ends, values = self._assignments[self._scope_of(node), node.id]
        earlier = bisect.bisect_right(ends, (node.lineno, node.col_offset))
        return values[earlier - 1] if earlier else node

    @cached_property
    def _assignments(self) -> dict[tuple[ast.AST, str], Assignments]:
        """By function and variable."""
        found: dict[tuple[ast.AST, str], Assignments] = defaultdict(lambda: Assignments([], []))
        statements = [node for node in self.source.parents if isinstance(node, ast.Assign)]
        for statement in sorted(statements, key=_end_of):
            if isinstance(statement.targets[0], ast.Name):
                ends, values = found[self._scope_of(statement), statement.targets[0].id]
                ends.append(_end_of(statement))
                values.append(statement.value)
        return found

    def _scope_of(self, node: ast.AST) -> ast.AST:
        scopes = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Module)
        return next(parent for parent, _ in self.source.ancestors(node) if isinstance(parent, scopes))


def _end_of(statement: ast.stmt) -> tuple[int, int]:
    return statement.end_lineno or 0, statement.end_col_offset or 0
