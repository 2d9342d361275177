"""Everything that the installed plug-ins contribute."""

from __future__ import annotations

import importlib
import pkgutil
from types import ModuleType
from typing import Any, Callable, Iterable, TypeVar

from ddpdoctor.model.problem import Contribution, Match, Problem
from ddpdoctor.model.report import CheckResult
from ddpdoctor.model.signature import groups, squash
from ddpdoctor.plugins.steps import Check, Probe

GROUP = "ddpdoctor.checks"

C = TypeVar("C", bound=Contribution)


class Catalog:
    def __init__(self) -> None:
        self._contributions: dict[object, Contribution] = {}
        self.failures: list[CheckResult] = []
        """A `crashed` entry for each plug-in that would not load."""

    @classmethod
    def installed(cls) -> Catalog:
        catalog = cls()
        for entry in _entry_points():
            catalog._load(entry.name, entry.load)
        return catalog

    def add(self, candidates: Iterable[object]) -> None:
        for each in candidates:
            if isinstance(each, Contribution) and self._contributions.setdefault(_key(each), each) is not each:
                raise ValueError(f"{_key(each)} is already defined")

    def of(self, kind: type[C]) -> list[C]:
        return [each for each in self._contributions.values() if isinstance(each, kind)]

    def problem(self, code: str) -> Problem | None:
        found = self._contributions.get(f"problem {code}")
        return found if isinstance(found, Problem) else None

    def recognise(self, text: str) -> list[Match]:
        """The known problems that a short text shows, closest to the root cause first."""
        squashed = squash(text)
        matches = [
            Match(
                problem,
                problem.tier if signature.tier is None else signature.tier,
                _line_at(text, found.start()),
                groups(found),
            )
            for problem in self.of(Problem)
            for signature in problem.all_signatures()
            for found in [signature.search(squashed)]
            if found
        ]
        best: dict[str, Match] = {}
        for match in sorted(matches, key=lambda match: match.tier):
            best.setdefault(match.problem.code, match)
        return list(best.values())

    def _load(self, name: str, load: Callable[..., object], *arguments: str) -> None:
        """A module gives what is at its top level, and a package that of its modules too."""
        try:
            loaded = load(*arguments)
            if not isinstance(loaded, (ModuleType, Contribution)):
                raise TypeError(f"its entry point names {loaded!r}, not a module or a check")
            self.add(list(vars(loaded).values()) if isinstance(loaded, ModuleType) else [loaded])
        except (Exception, SystemExit) as error:
            self.failures.append(CheckResult(f"plugin.{name}", "crashed", f"{type(error).__name__}: {error}"))
            return
        if isinstance(loaded, ModuleType):
            for module in pkgutil.iter_modules(getattr(loaded, "__path__", [])):
                if not module.ispkg and not module.name.startswith("_"):
                    self._load(f"{name}.{module.name}", importlib.import_module, f"{loaded.__name__}.{module.name}")


def _key(contribution: Contribution) -> object:
    if isinstance(contribution, Problem):
        return f"problem {contribution.code}"
    if isinstance(contribution, (Check, Probe)):
        return f"{type(contribution).__name__.lower()} {contribution.id}"
    return id(contribution)


def _entry_points() -> list[Any]:
    from importlib import metadata

    everything: Any = metadata.entry_points()
    entries = everything.select(group=GROUP) if hasattr(everything, "select") else everything.get(GROUP, ())
    # The built-in checks go first, so that a clash of ids is the newcomer's failure.
    return sorted(set(entries), key=lambda entry: (entry.name != "builtin", entry.name))


def _line_at(text: str, squashed_offset: int) -> str:
    for line in text.splitlines():
        squashed_offset -= len(squash(line))
        if squashed_offset < 0:
            return line.strip()
    return ""
