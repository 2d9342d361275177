"""What to do about a finding."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, fields
from typing import Any, Literal, Mapping, Optional, Tuple

from ddpdoctor.model.serialize import UNSAVED
from ddpdoctor.model.words import count


@dataclass(frozen=True)
class Change:
    """The part of a remedy that is data, which is tried, printed and applied. None in a mapping removes an entry."""

    env: Mapping[str, Optional[str]] = field(default_factory=dict)
    backend: Optional[str] = None
    init_method: Optional[str] = None
    nproc_per_node: Optional[int] = None
    launcher: Optional[str] = None
    launcher_args: Mapping[str, Optional[str]] = field(default_factory=dict)
    patches: Tuple[str, ...] = ()
    """The names of start-up patches, which only `ddpdoctor run --fix` can apply."""
    per_node: Mapping[str, Change] = field(default_factory=dict)
    """Further changes for single nodes, by node rank."""

    def __bool__(self) -> bool:
        return any(self._parts().values())

    def __add__(self, later: Change) -> Change:
        """Both Changes. Where they set the same thing, `later` wins."""
        parts = self._parts()
        for name, value in later._parts().items():
            parts[name] = {**parts[name], **value} if isinstance(value, Mapping) else value or parts[name]
        parts["patches"] = tuple(sorted({*self.patches, *later.patches}))
        parts["per_node"] = {node: self.on_node(node) + later.on_node(node) for node in parts["per_node"]}
        return Change(**parts)

    def __sub__(self, other: Change) -> Change:
        """What is left when everything that `other` touches is taken out."""
        parts = self._parts()
        for name, value in other._parts().items():
            if isinstance(value, Mapping):
                parts[name] = {key: kept for key, kept in parts[name].items() if key not in value}
            elif value:
                parts[name] = None
        parts["patches"] = tuple(name for name in self.patches if name not in other.patches)
        left = {node: self.on_node(node) - other.on_node(node) for node in self.per_node}
        return Change(**{**parts, "per_node": {node: change for node, change in left.items() if change}})

    def on_node(self, node: int | str) -> Change:
        """The further Change for one node."""
        return self.per_node.get(str(node), Change())

    def _parts(self) -> dict[str, Any]:
        return {part.name: getattr(self, part.name) for part in fields(self)}

    def describe(self) -> str:
        """The Change in a few words, such as "gloo, USE_LIBUV=0"."""
        words = [self.backend, self.init_method, self.nproc_per_node and f"{count(self.nproc_per_node, 'rank')} a node"]
        words += [f"no {name}" if value is None else f"{name}={_quoted(value)}" for name, value in self.env.items()]
        words += [
            f"no {flag}" if value is None else f"{flag} {_quoted(value)}" for flag, value in self.launcher_args.items()
        ]
        words += [f"the patch {name}" for name in self.patches]
        words += [f"{change.describe()} on node {node}" for node, change in list(self.per_node.items())[:3]]
        words.append("and so on" if len(self.per_node) > 3 else None)
        words.append(self.launcher and f"under {self.launcher}")
        return ", ".join(word.strip() for word in words if word)


def _quoted(value: str) -> str:
    """A value with a space goes in quotes, so that it can't be read as more of the sentence."""
    return f'"{value}"' if " " in value else value


@dataclass(frozen=True)
class Step:
    """A sentence, then what to paste: commands for the shell, or lines for a source file."""

    text: str
    commands: Tuple[str, ...] = ()
    code: Tuple[str, ...] = ()
    _is_the_init_call: bool = field(default=False, metadata=UNSAVED, repr=False, compare=False)
    """Its code is the call of `init_process_group` that applies the remedy's Change."""


@dataclass(frozen=True)
class Caveat:
    """Why a warning keeps a report from ending on a plain "Ready"."""

    verdict: str
    """It replaces that word, as "Ready for Gloo" does."""
    next_step: Optional[Step] = None
    """The report ends on it."""


class SharedFix(ABC):
    """What one finding needs of a fix that several can ask for, such as another torch, so that they can agree."""

    @abstractmethod
    def remedy(self, code: str, asked: Mapping[str, Any]) -> Remedy | None:
        """The remedy for the finding `code`, or None to show none there.

        `asked` has every instance of this class in the report, by its finding's code and in the report's order.
        """


@dataclass(frozen=True)
class Remedy:
    """One thing to do about a finding. With a `change` it is tried, and `proof` says how that went."""

    summary: str
    kind: Literal["cure", "workaround"] = "cure"
    change: Optional[Change] = None
    steps: Tuple[Step, ...] = ()
    """Steps that apply `change` are added for you."""
    proof: Literal["passed", "failed", "not-tried"] = "not-tried"
    proof_detail: str = ""
    commands: Tuple[str, ...] = ()
    """Every command of the steps, in order. Given without steps, they make one."""
    when: Change = field(default_factory=Change, metadata=UNSAVED)
    """What the job would need in order to meet the fault, such as another launcher. Both trials get it."""
    guess: bool = field(default=False, metadata=UNSAVED)
    """One of several things worth a try. It is shown only if it was tried."""
    shared: Optional[SharedFix] = field(default=None, metadata=UNSAVED, repr=False, compare=False)
    """If set, it writes this remedy anew once all the report's findings are known."""
    nodes: Tuple[int, ...] = field(default=(), metadata=UNSAVED, compare=False)
    """In the report of several nodes, the nodes that found the fault on themselves and gave this advice."""
