"""What the text of a file tells about a tensor: that it holds bools, or that it is not contiguous."""

from __future__ import annotations

import ast
import bisect
import re
from collections import defaultdict
from functools import cached_property

from ddpdoctor.scan import PythonSource, argument

from ..remedies.edits import scope_of
from ._rank_tests import last_name

GIVES_BOOLS = ("bool", "BoolTensor", "any", "all", "isnan", "isinf", "isfinite", "eq", "ne", "gt", "ge", "lt", "le")
KEEPS_THE_DTYPE = ("cuda", "cpu", "clone", "detach", "contiguous", "view", "reshape", "flatten", "unsqueeze", "to")
NAMES_A_DTYPE = r"\btorch\.(?:b?float\d*|u?int\d*|long|half|double|short|bool)\b|\bdtype\b"
CHANGES_THE_STRIDES = ("t", "T", "mT", "transpose", "permute")
SPLITS = ("chunk", "split", "unbind")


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
        written = " ".join(map(self.source.segment, [given] if given else node.args))
        if given or (name in ("to", "type") and re.search(NAMES_A_DTYPE, written)):
            return bool(re.search(r"\bbool\b", written))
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

    def _value_of(self, node: ast.expr) -> ast.expr:
        if not isinstance(node, ast.Name):
            return node
        assignments = self._assignments[scope_of(self.source, node), node.id]
        earlier = bisect.bisect_left(assignments, (node.lineno, node.col_offset + 1))
        return assignments[earlier - 1][2] if earlier else node

    @cached_property
    def _assignments(self) -> dict[tuple[ast.AST, str], list[tuple[int, int, ast.expr]]]:
        """By function and variable, in their order: the line and the column where each ends, and its value."""
        found: dict[tuple[ast.AST, str], list[tuple[int, int, ast.expr]]] = defaultdict(list)
        for node in self.source.parents:
            if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
                assignment = (node.end_lineno or 0, node.end_col_offset or 0, node.value)
                bisect.insort(found[scope_of(self.source, node), node.targets[0].id], assignment)
        return found
