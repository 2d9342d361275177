"""Loads the installed plug-ins, and holds what they contribute."""

from __future__ import annotations

import importlib
import pkgutil
import threading
from types import ModuleType
from typing import Any, Callable, Iterable, Iterator, TypeVar

from ddpdoctor.model.problem import Contribution, Problem
from ddpdoctor.model.report import CheckResult
from ddpdoctor.plugins.declare import Probe
from ddpdoctor.plugins.variables import EnvRules, EnvVar

GROUP = "ddpdoctor.checks"
BUILT_IN = "builtin"
SCAN_RULES = "source"
"""The built-in plug-in's package of scan rules."""
LOAD_TIMEOUT = 30.0
ENGINE_SECTIONS = ("job", "python", "roll-call", "activity", "ranks", "records")
NOT_INSTALLED = "the built-in checks are not installed here, so nothing was examined; install ddpdoctor with pip"

C = TypeVar("C", bound=Contribution)
Loaded = Iterator["tuple[str, list[Contribution] | BaseException]"]
"""Each module's name, with what it contributes or with the error that kept it from loading."""


class Catalog:
    """The problems, probes, checks and other contributions of the plug-ins."""

    def __init__(self) -> None:
        self._contributions: dict[object, Contribution] = {}
        self.failures: list[CheckResult] = []
        """A `crashed` entry for each plug-in that would not load, and a `skipped` one for a part that has no effect."""

    @classmethod
    def installed(cls, timeout: float | None = None, *, with_scan_rules: bool = False) -> Catalog:
        """Load every plug-in of the entry-point group. Each but the built-in one gets `timeout` seconds.

        The built-in scan rules are slow to import and only `scan` needs them, so they are loaded only on request.
        """
        catalog, entries = cls(), _entry_points()
        skip = "" if with_scan_rules else SCAN_RULES
        if all(entry.name != BUILT_IN for entry in entries):
            catalog.failures.append(CheckResult(f"plugin.{BUILT_IN}", "crashed", NOT_INSTALLED))
        for entry in entries:
            # The built-in plug-in is validated by its tests: compiling its signatures would slow every start.
            if entry.name == BUILT_IN:
                catalog._collect(_load(entry.name, entry.load, validate=False, skip=skip))
            else:
                loading = _load(entry.name, entry.load, validate=True)
                catalog._collect(_with_deadline(entry.name, loading, timeout or LOAD_TIMEOUT))
        catalog.failures += catalog._unknown_effects()
        return catalog

    def add(self, contributions: Iterable[Contribution]) -> None:
        """Take these in. A second one with a key that is taken raises ValueError."""
        for each in contributions:
            if self._contributions.setdefault(each.key or id(each), each) is not each:
                raise ValueError(f"{each.key} is already defined")

    def of(self, kind: type[C]) -> list[C]:
        """The contributions of one kind, sorted by key, so that no result depends on the order of loading."""
        found = [each for each in self._contributions.values() if isinstance(each, kind)]
        return sorted(found, key=lambda each: each.key)

    def problem(self, code: str) -> Problem | None:
        """The problem with this code."""
        found = self._contributions.get(f"problem {code}")
        return found if isinstance(found, Problem) else None

    def section_ids(self) -> set[str]:
        """The ids of all sections that the engine or an installed probe provides."""
        return {*ENGINE_SECTIONS, *(probe.id for probe in self.of(Probe))}

    def env_rules(self) -> EnvRules:
        """What the plug-ins say of environment variables."""
        return EnvRules(self.of(EnvVar))

    def _collect(self, loaded: Loaded) -> None:
        for name, result in loaded:
            if not isinstance(result, BaseException):
                try:
                    self.add(result)
                    continue
                except ValueError as clash:
                    result = clash
            self.failures.append(CheckResult(f"plugin.{name}", "crashed", f"{type(result).__name__}: {result}"))

    def _unknown_effects(self) -> Iterator[CheckResult]:
        """Name each `explains` that no problem answers to. It may be an optional plug-in's, so it is no crash."""
        for problem in self.of(Problem):
            unknown = [code for code in problem.explains if self.problem(code) is None]
            if unknown:
                yield CheckResult(f"explains.{problem.code}", "skipped", f"there is no problem {', '.join(unknown)}")


def _load(name: str, load: Callable[..., object], *arguments: str, validate: bool, skip: str = "") -> Loaded:
    """Import a module and, if it is a package, every module below it but `inside`, `skip` and private ones."""
    try:
        loaded = load(*arguments)
        if not isinstance(loaded, (ModuleType, Contribution)):
            raise TypeError(f"its entry point names {loaded!r}, not a module or a check")
        candidates = list(vars(loaded).values()) if isinstance(loaded, ModuleType) else [loaded]
        contributions = [each for each in candidates if isinstance(each, Contribution)]
        for each in contributions if validate else ():
            each.validate()
    except (Exception, SystemExit) as error:
        yield name, error
        return
    yield name, contributions
    for module in pkgutil.iter_modules(getattr(loaded, "__path__", [])):
        if isinstance(loaded, ModuleType) and module.name not in ("inside", skip) and not module.name.startswith("_"):
            full_name = f"{loaded.__name__}.{module.name}"
            yield from _load(f"{name}.{module.name}", importlib.import_module, full_name, validate=validate)


def _with_deadline(name: str, loading: Loaded, timeout: float) -> Loaded:
    """Run `loading` in a thread, and give up on what it has not loaded after `timeout` seconds."""
    results: list[tuple[str, list[Contribution] | BaseException]] = []
    finished = threading.Event()

    def load_all() -> None:
        for result in loading:
            results.append(result)
        finished.set()

    thread = threading.Thread(target=load_all, daemon=True)
    thread.start()
    thread.join(timeout)
    is_whole = finished.is_set()
    yield from list(results)
    if not is_whole:
        yield name, TimeoutError(f"it did not finish loading within {timeout:g} s")


def _entry_points() -> list[Any]:
    from importlib import metadata

    everything: Any = metadata.entry_points()
    entries = everything.select(group=GROUP) if hasattr(everything, "select") else everything.get(GROUP, ())
    # The built-in checks go first, so that a clash of ids is the newcomer's failure.
    return sorted(set(entries), key=lambda entry: (entry.name != BUILT_IN, entry.name))
