"""Probes, which do the I/O, and checks, which judge what the probes found."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Callable, Iterable, Literal, Sequence

from ddpdoctor.model.facts import Facts, Section
from ddpdoctor.model.problem import Contribution, Finding

if TYPE_CHECKING:
    from ddpdoctor.examine.context import Context

DEFAULT_TIMEOUT = 10.0

Scope = Literal["node", "cluster", "roll-call"]
"""node: on every node. cluster: on node 0 once the nodes have met. roll-call: last, to judge who came and stayed."""


@dataclass(frozen=True)
class Probe(Contribution):
    section: type[Section]
    function: Callable[[Context], Section]
    timeout: float = DEFAULT_TIMEOUT
    scope: Scope = "node"
    before_meeting: bool = False

    @property
    def id(self) -> str:
        return self.section.section_id


@dataclass(frozen=True)
class Check(Contribution):
    id: str
    function: Callable[[Facts], Iterable[Finding] | None]
    needs: tuple[str, ...] = ()
    scope: Scope = "node"

    def __call__(self, facts: Facts) -> list[Finding]:
        findings = list(self.function(facts) or ())
        for finding in findings:
            if not isinstance(finding, Finding):
                raise TypeError(f"a check yields Findings, not {finding!r}")
        return findings

    @property
    def description(self) -> str:
        return (self.function.__doc__ or self.function.__name__.replace("_", " ")).strip().splitlines()[0]


def probe(
    section: type[Section], *, timeout: float = DEFAULT_TIMEOUT, scope: Scope = "node", before_meeting: bool = False
) -> Callable[[Callable[[Context], Section]], Probe]:
    """Declares the function that fills `section`.

    `timeout` bounds its own work; waiting for other probes, children and trials doesn't count.
    The roll call takes the master port while probes still run, except for those that come `before_meeting`.
    """
    return lambda function: Probe(section, function, timeout, scope, before_meeting)


def check(
    id: str, *, needs: str | Sequence[str] = (), scope: Scope = "node"
) -> Callable[[Callable[[Facts], Iterable[Finding] | None]], Check]:
    """Declares a check. It is skipped if a check that it `needs` found an error, or a section it reads is missing."""
    return lambda function: Check(id, function, (needs,) if isinstance(needs, str) else tuple(needs), scope)
