"""Works out a condition for each rank of a job of two, knowing the rank by its customary names."""

from __future__ import annotations

import ast
import operator
import re
from typing import Any, Callable, Mapping, NamedTuple, Sequence

from ddpdoctor.scan import text_of

RANKS = frozenset({0, 1})
SURE_RANKS = ("get_rank", "RANK", "SLURM_PROCID")
RANK = re.compile(r"(?:get_)?(?:(?:global|local|world|ddp|dist|distributed|proc|my)_)*(?:rank|process_index)(?:_id)?")
IS_FIRST = re.compile(
    r"(?:is_)?(?:(?:global|local|world)_)?"
    r"(?:(?:main|master|primary)_(?:process|proc|rank)|rank_?(?:0|zero)|process_zero)"
    r"|is_(?:(?:global|local)_)?(?:main|master|primary|chief)|is_global_zero"
)
WORLD_SIZE = re.compile(r"(?:get_|ddp_)?world_size|num_processes")
IS_DISTRIBUTED = re.compile(
    r"(?:is_|use_|using_)?(?:distributed|ddp|dist)|is_dist_avail_and_initialized|multiprocessing_distributed"
)
MAY_TELL_RANKS_APART = re.compile(
    r"rank|master|main|chief|primary|leader|zero|proc|gpu|device|node|worker|should_save|(?<![a-z])[pr]?id\b",
    re.IGNORECASE,
)
COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Is: operator.eq,
    ast.IsNot: operator.ne,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
}
UNKNOWN: Any = object()
MAX_STEPS_BACK = 3

Bindings = Mapping[str, Sequence[ast.expr]]
"""The values that a file assigns to each variable or attribute, by its last name."""


def last_name(node: ast.AST) -> str:
    """The name that a value goes by: `rank` for args.rank, and `RANK` for int(os.environ["RANK"])."""
    if isinstance(node, ast.Call):
        function = last_name(node.func)
        if function in ("int", "str", "bool") and node.args:
            return last_name(node.args[0])
        if function in ("get", "getenv", "getattr"):
            return next(filter(None, map(text_of, node.args)), "")
        return function
    if isinstance(node, ast.Subscript):
        return text_of(getattr(node.slice, "value", None)) or text_of(node.slice)  # Python 3.8 wraps it in an Index.
    if isinstance(node, ast.Attribute):
        return node.attr
    return node.id if isinstance(node, ast.Name) else ""


def sources_of(node: ast.AST, bindings: Bindings) -> set[str]:
    """The names in an expression, and those in whatever the file assigns to them."""
    names: set[str] = set()
    pending = [node]
    while pending:
        for inner in ast.walk(pending.pop()):
            name = last_name(inner)
            if name and name not in names:
                names.add(name)
                pending += bindings.get(name, ())
    return names


def outcome_of(operation: ast.boolop, operands: list[bool | None]) -> bool | None:
    """The outcome of an `and` or an `or`. None is an outcome that the text doesn't tell."""
    decisive = isinstance(operation, ast.Or)
    if decisive in operands:
        return decisive
    return None if None in operands else not decisive


class Rank(NamedTuple):
    """One rank of the job.

    With `guesses`, it takes names such as `rank`, `is_main_process` and `distributed` for what they usually mean.
    Without, it knows only what comes from torch or the launcher.
    """

    number: int
    bindings: Bindings
    guesses: bool
    steps_back: int = 0
    """How many assignments were followed to get here."""

    def passes(self, test: ast.expr) -> bool | None:
        """Whether the condition holds on this rank, or None if the text doesn't tell."""
        value = self._value(test)
        return None if value is UNKNOWN else bool(value)

    def _value(self, node: ast.expr) -> Any:
        if isinstance(node, ast.Constant):
            return node.value
        if isinstance(node, ast.BoolOp):
            outcome = outcome_of(node.op, [self.passes(operand) for operand in node.values])
            return UNKNOWN if outcome is None else outcome
        if isinstance(node, (ast.Tuple, ast.List, ast.Set)):
            items = [self._value(item) for item in node.elts]
            return UNKNOWN if UNKNOWN in items else items
        if isinstance(node, ast.UnaryOp):
            value = self._value(node.operand)
            if isinstance(node.op, ast.Not) and value is not UNKNOWN:
                return not value
            return -value if isinstance(node.op, ast.USub) and isinstance(value, int) else UNKNOWN
        if isinstance(node, ast.BinOp):
            return self._calculated(node)
        if isinstance(node, ast.Compare):
            return self._compared(node)
        return self._named(node)

    def _calculated(self, node: ast.BinOp) -> Any:
        left, right = self._value(node.left), self._value(node.right)
        if isinstance(node.op, ast.Mod) and self.guesses and RANK.fullmatch(last_name(node.left)):
            return left  # As in `rank % gpus_per_node`.
        is_difference = isinstance(node.op, ast.Sub) and isinstance(left, int) and isinstance(right, int)
        return left - right if is_difference else UNKNOWN

    def _compared(self, node: ast.Compare) -> Any:
        if last_name(node.left) == "__name__":
            return isinstance(node.ops[0], ast.Eq)
        left, right = self._value(node.left), self._value(node.comparators[0])
        if len(node.ops) > 1 or left is UNKNOWN or right is UNKNOWN:
            return UNKNOWN
        if isinstance(right, str) and right.isdecimal():
            right = int(right)  # The environment holds the rank as text.
        try:
            return COMPARISONS[type(node.ops[0])](left, right)
        except TypeError:
            return UNKNOWN

    def _named(self, node: ast.expr) -> Any:
        written = last_name(node)
        name = written.lower().lstrip("_")
        if written in SURE_RANKS and isinstance(node, (ast.Call, ast.Subscript)):
            return self.number
        if self.guesses:
            meanings = (
                (RANK, self.number),
                (IS_FIRST, self.number == 0),
                (WORLD_SIZE, len(RANKS)),
                (IS_DISTRIBUTED, True),
            )
            for pattern, value in meanings:
                if pattern.fullmatch(name):
                    return value
        if name in ("is_initialized", "is_available") and re.search("'(?:dist|distributed)'", ast.dump(node)):
            return True
        assigned = self.bindings.get(written, ())
        if len(assigned) == 1 and self.steps_back < MAX_STEPS_BACK and not isinstance(node, ast.Call):
            # What is the same on every rank may be a default, which the user can change.
            back = self._replace(steps_back=self.steps_back + 1)
            values = {rank: back._replace(number=rank)._value(assigned[0]) for rank in RANKS}
            if values[0] != values[1]:
                return values[self.number]
        return UNKNOWN
