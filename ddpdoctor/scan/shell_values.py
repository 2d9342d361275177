"""Works out the values of a shell's variables and words, as far as a script's text decides them."""

from __future__ import annotations

import ast
import operator
import re
from dataclasses import dataclass, field, replace
from typing import Callable, Mapping

from ddpdoctor.scan.shell_syntax import Part, Word, statements

UNKNOWN = re.compile("[\ue000-\ue002]")
"""The characters that stand for text which is not known. Each simulated task has its own."""
BETWEEN_ITEMS = "\ue010"
BETWEEN_WORDS = "\ue011"
MAX_VALUE_LENGTH = 20_000
MAX_ARITHMETIC_LENGTH = 100
ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.DOTALL)
OWN_NAME = re.compile(r"(?:/\S*/)?(?:hostname(?: +-[\w-]+)*|uname -n)(?: *\| *(?:awk|cut|head) [^|;&]*)?")
NODE_LIST = r"scontrol show hostnames?(?: +\"?\$\{?SLURM_(?:JOB_)?NODELIST\}?\"?)? *\| *"
OPERATIONS: Mapping[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
}


def host_name(node: int) -> str:
    """What stands for the name or address of one of the job's nodes. A shell that reads it again keeps it whole."""
    return f"@node{node}"


def is_known(value: str) -> bool:
    """Whether the script's text decides all of a value."""
    return not UNKNOWN.search(value)


@dataclass
class ShellState:
    """The variables of one shell. One that the script doesn't set is unknown, since it may be inherited."""

    variables: dict[str, str] = field(default_factory=dict)
    exported: set[str] = field(default_factory=set)
    node: int = 0
    unknown: str = "\ue000"
    """Two tasks' values are equal only if they are known, or were worked out before the tasks started."""

    @property
    def environment(self) -> dict[str, str]:
        """The variables that a command gets."""
        return {name: value for name, value in self.variables.items() if name in self.exported}

    def child(self, added: Mapping[str, str]) -> ShellState:
        """The state in which a command starts, with these variables added."""
        variables = {**self.environment, **added}
        return replace(self, variables=variables, exported=set(variables))

    def assign(self, assignment: str, is_certain: bool) -> str:
        """Carry out NAME=VALUE or NAME+=VALUE, and return the name. Anything else is taken for a bare name."""
        found = ASSIGNMENT.fullmatch(assignment)
        if not found:
            return assignment
        name, appends, value = found.groups()
        if appends:
            value = self.variables.get(name, self.unknown) + value
        if len(value) > MAX_VALUE_LENGTH or not (is_certain or value == self.variables.get(name)):
            value = self.unknown
        self.variables[name] = value
        return name

    def expand(self, word: Word) -> list[str]:
        """The arguments that a word becomes. An assignment stays whole."""
        if word and word[0].kind == "text" and not word[0].is_quoted and ASSIGNMENT.match(word[0].text):
            return ["".join(map(self._value, word))]
        pieces = [
            self._value(part) if part.is_quoted else re.sub(r"\s+", BETWEEN_WORDS, self._value(part)) for part in word
        ]
        fields = re.split(f"[{BETWEEN_ITEMS}{BETWEEN_WORDS}]", "".join(pieces))
        if fields == [""] and any(part.is_quoted for part in word):
            return fields
        return [text for text in fields if text]

    def _value(self, part: Part) -> str:
        if part.kind == "text":
            return part.text
        if part.kind == "parameter":
            return self._parameter(part.text)
        if part.kind == "command":
            return self._output(part.text.strip())
        if part.kind == "arithmetic":
            return self._arithmetic(part.text)
        words = (word for statement in statements(part.text) for word in statement.words)
        flat = (word for word in words if all(piece.kind != "array" for piece in word))
        return BETWEEN_ITEMS + BETWEEN_ITEMS.join(item for word in flat for item in self.expand(word))

    def _parameter(self, text: str) -> str:
        """The value of $NAME, ${NAME[@]} or, where NAME is set, ${NAME:-default}."""
        found = re.fullmatch(r"(\w+)(\[[@*]\])?(:?[-=?].*)?", text, re.DOTALL)
        if not found:
            return self.unknown
        value = self.variables.get(found[1], self.unknown)
        if (found[3] and not value) or (BETWEEN_ITEMS in value and not found[2]):
            return self.unknown
        return value.replace(BETWEEN_ITEMS, " ") if found[2] == "[*]" else value

    def _output(self, command: str) -> str:
        """What a command prints, if it is one of the usual ways to name or count nodes."""
        if OWN_NAME.fullmatch(command):
            return host_name(self.node)
        if re.fullmatch(rf"{NODE_LIST}head +-(?:n *)?1", command):
            return host_name(0)
        if re.fullmatch(rf"{NODE_LIST}wc +-l", command):
            return self.variables.get("SLURM_JOB_NUM_NODES", self.unknown)
        return self.unknown

    def _arithmetic(self, text: str) -> str:
        numbers = re.sub(r"\$?\{?([A-Za-z_]\w*)\}?", lambda name: self._parameter(name[1]), text)
        if len(numbers) > MAX_ARITHMETIC_LENGTH or not re.fullmatch(r"[\d +*/()-]+", numbers):
            return self.unknown
        try:
            return str(_calculate(ast.parse(numbers, mode="eval").body))
        except (SyntaxError, ValueError, ZeroDivisionError, MemoryError):
            return self.unknown


def _calculate(node: ast.expr) -> int:
    if isinstance(node, ast.Constant) and isinstance(node.value, int):
        return node.value
    if isinstance(node, ast.BinOp) and type(node.op) in OPERATIONS:
        return OPERATIONS[type(node.op)](_calculate(node.left), _calculate(node.right))
    raise ValueError("not plain arithmetic")
