"""Declares probes, which do the I/O, checks, which judge what the probes found, and further stages of the trial."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Callable, Iterable, Literal, Sequence, get_args

from ddpdoctor.model.facts import Facts, Section
from ddpdoctor.model.problem import SEVERITIES, Contribution, Finding
from ddpdoctor.plugins.context import Context

DEFAULT_TIMEOUT = 10.0

Scope = Literal["node", "cluster", "roll-call", "run", "ranks", "records"]
"""node: on every node. cluster: on node 0 once the nodes have met. roll-call: last, to judge who came and stayed.
run: checks only, under `ddpdoctor run`, to judge the running job.
ranks: checks only, to judge where a job's ranks stand, under `attach`, `run` and `explain`.
records: checks only, to judge what Recorders and Reducers give, while a job runs."""


@dataclass(frozen=True)
class Probe(Contribution):
    """A function that fills one section. `@probe` makes it."""

    section: type[Section]
    function: Callable[[Context], Section]
    timeout: float = DEFAULT_TIMEOUT
    scope: Scope = "node"
    before_rendezvous: bool = False

    @property
    def id(self) -> str:
        return self.section.section_id

    @property
    def key(self) -> str:
        return f"probe {self.id}"

    def validate(self) -> None:
        if self.scope in ("run", "ranks", "records"):
            raise ValueError(f"the probe {self.id} would never run: the scope {self.scope!r} takes only checks")


@dataclass(frozen=True)
class Check(Contribution):
    """A function from facts to findings. `@check` makes it, and calling it gives the findings as a list."""

    id: str
    function: Callable[[Facts], Iterable[Finding] | None]
    needs: tuple[str, ...] = ()
    scope: Scope = "node"
    predicts: str | None = None

    def __call__(self, facts: Facts) -> list[Finding]:
        findings = list(self.function(facts) or ())
        for finding in findings:
            if not isinstance(finding, Finding):
                raise TypeError(f"a check yields Findings, not {finding!r}")
            if finding.severity not in SEVERITIES:
                raise ValueError(f"a finding's severity is one of {', '.join(SEVERITIES)}, not {finding.severity!r}")
        return findings

    @property
    def key(self) -> str:
        return f"check {self.id}"

    @property
    def description(self) -> str:
        """The first line of the function's docstring."""
        return (self.function.__doc__ or self.function.__name__.replace("_", " ")).strip().splitlines()[0]


@dataclass(frozen=True)
class TrialStage(Contribution):
    """A further stage that every rank of the trial runs after the all-reduce, as `function(tell, device, *arguments)`.

    The function's file must stand alone, on Python 3.7+.
    """

    name: str
    function: Callable[..., None]
    order: int = 50
    """Lower ones run first."""
    when: Callable[[Context], Sequence[Any] | None] = lambda context: ()
    """Gives the function's arguments, or None to leave the stage out."""

    @property
    def key(self) -> str:
        return f"trial stage {self.name}"


def probe(
    section: type[Section],
    *,
    timeout: float = DEFAULT_TIMEOUT,
    scope: Scope = "node",
    before_rendezvous: bool = False,
) -> Callable[[Callable[[Context], Section]], Probe]:
    """Declare the function that fills `section`.

    `timeout` bounds its own work; waiting for other probes, children and trials doesn't count. The roll call takes
    the master port while probes still run, except for those that run `before_rendezvous`.
    """
    if not (isinstance(section, type) and issubclass(section, Section)):
        raise TypeError(f"@probe takes the Section class that it fills, not {section!r}")
    _require_scope(scope)
    return lambda function: Probe(section, function, timeout, scope, before_rendezvous)


def check(
    id: str, *, needs: str | Sequence[str] = (), scope: Scope = "node", predicts: str | None = None
) -> Callable[[Callable[[Facts], Iterable[Finding] | None]], Check]:
    """Declare a check. It is skipped if a check that it `needs` found an error, or a section it reads is missing.

    `predicts` names the stage of the trial that will fail if this check finds an error. The trial then only has to
    confirm that, under a shorter deadline, so such a check must not read the trial.
    """
    if not isinstance(id, str):
        raise TypeError(f'@check takes an id, as in @check("site.disk"), not {id!r}')
    _require_scope(scope)
    needed = (needs,) if isinstance(needs, str) else tuple(needs)
    return lambda function: Check(id, function, needed, scope, predicts)


def _require_scope(scope: str) -> None:
    if scope not in get_args(Scope):
        raise ValueError(f"a scope is one of {', '.join(get_args(Scope))}, not {scope!r}")
