"""Whether Python code already makes a choice depend on the machine, and which way that goes here."""

from __future__ import annotations

import ast
import functools
import re
from typing import Iterable, Sequence

from ddpdoctor import Case
from ddpdoctor.scan import PythonSource, text_of

from ..facts.torch_build import TorchBuild
from ..remedies.edits import scope_of
from ._rank_tests import outcome_of

ABOUT_THE_MACHINE = re.compile(
    r"(?i)nccl_available|backend_available|(?:has|have|use|is)_nccl|platform|os\.name|win32|windows|darwin|mac_?os"
    r"|is_?(?:win|mac|linux)|__version__|torch_version"
)
SYSTEM_NAMES = {
    "Windows": {"sys.platform": "win32", "os.name": "nt", "platform.system": "Windows"},
    "Darwin": {"sys.platform": "darwin", "os.name": "posix", "platform.system": "Darwin"},
}


def is_guarded(source: PythonSource, node: ast.expr, case: Case, alternative: str = "gloo") -> bool:
    """Whether the code would not use this node's value on this machine, or falls back from it.

    `alternative` is a pattern for the value that the code would choose in place of the node's.
    """
    for parent, child in source.ancestors(node):
        if isinstance(parent, ast.Try) and child in parent.body and _mentions(parent.handlers, alternative):
            return True
        if isinstance(parent, (ast.If, ast.IfExp)) and child is not parent.test:
            branches, outcome = _branches(parent), _outcome(source, parent.test, case)
            needed = child in branches[True]
            if outcome is not None:
                if outcome != needed:
                    return True
            elif _is_a_choice(source, parent.test) or _mentions(branches[not needed], alternative):
                return True
    return _is_overruled(source, node, case, alternative)


def _is_overruled(source: PythonSource, node: ast.expr, case: Case, alternative: str) -> bool:
    """Whether a branch on the machine may run here, and then chooses the alternative or leaves first."""
    enclosing = [parent for parent, _ in source.ancestors(node)]
    is_passed_on = isinstance(enclosing[0], ast.keyword) and enclosing[0].arg == "default"
    is_final = any(isinstance(outer, ast.Call) and "init" in source.name_of(outer.func) for outer in enclosing[:2])
    for choice in _choices_by_machine(source, source.tree if is_passed_on else scope_of(source, node)):
        for needed, branch in _branches(choice).items():
            may_run = choice not in enclosing and _outcome(source, choice.test, case) in (needed, None)
            counts = not is_final or any(isinstance(statement, ast.Return) for statement in branch)
            if may_run and counts and _mentions(branch, alternative):
                return True
    return False


def _branches(choice: ast.If | ast.IfExp) -> dict[bool, Sequence[ast.AST]]:
    """What runs, by the outcome of the test."""
    if isinstance(choice, ast.If):
        return {True: choice.body, False: choice.orelse}
    return {True: [choice.body], False: [choice.orelse]}


@functools.lru_cache(maxsize=2)
def _choices_by_machine(source: PythonSource, scope: ast.AST) -> list[ast.If | ast.IfExp]:
    choices = (node for node in ast.walk(scope) if isinstance(node, (ast.If, ast.IfExp)))
    return [choice for choice in choices if _asks_the_machine(source, choice.test)]


def _outcome(source: PythonSource, test: ast.expr, case: Case) -> bool | None:
    """Return which way a test goes on this machine, or None if that can't be told.

    A test of the system gives None on Linux, where the fault is the build's, not the code's.
    """
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        inner = _outcome(source, test.operand, case)
        return None if inner is None else not inner
    if isinstance(test, ast.BoolOp):
        return outcome_of(test.op, [_outcome(source, operand, case) for operand in test.values])
    if isinstance(test, ast.Call) and source.name_of(test.func).endswith("cuda.is_available"):
        build = case.facts.get(TorchBuild)
        return build.kind != "CPU" if build else case.system == "Windows" or None
    if isinstance(test, ast.Compare) and isinstance(test.ops[0], (ast.Eq, ast.NotEq)):
        subject = test.left.func if isinstance(test.left, ast.Call) else test.left
        value, wanted = SYSTEM_NAMES.get(case.system, {}).get(source.name_of(subject)), text_of(test.comparators[0])
        if value and wanted:
            return (value == wanted) == isinstance(test.ops[0], ast.Eq)
    return None


def _is_a_choice(source: PythonSource, test: ast.expr) -> bool:
    """Whether a test chooses by machine or by backend. Under `if backend == "nccl":` that was done elsewhere."""
    return _asks_the_machine(source, test) or _mentions([test], "nccl|gloo")


def _asks_the_machine(source: PythonSource, test: ast.expr) -> bool:
    """Whether a test asks about the machine, itself or where a name that it uses was given its value."""
    names = {node.id for node in ast.walk(test) if isinstance(node, ast.Name)}
    return bool(ABOUT_THE_MACHINE.search(source.segment(test)) or names & _variables_about_the_machine(source))


@functools.lru_cache(maxsize=1)
def _variables_about_the_machine(source: PythonSource) -> set[str]:
    assignments = (node for node in source.parents if isinstance(node, ast.Assign))
    about_it = (node for node in assignments if ABOUT_THE_MACHINE.search(source.segment(node.value)))
    return {target.id for node in about_it for target in node.targets if isinstance(target, ast.Name)}


def _mentions(nodes: Iterable[ast.AST], pattern: str) -> bool:
    words = (text_of(inner) or getattr(inner, "attr", "") for node in nodes for inner in ast.walk(node))
    return any(re.fullmatch(pattern, word, re.IGNORECASE) for word in words)
