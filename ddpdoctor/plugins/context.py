"""What a probe is given to work with. `ddpdoctor.examine` and `ddpdoctor.cluster` implement it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Callable, Mapping, Sequence, TypeVar

from ddpdoctor.model.facts import Facts, Section
from ddpdoctor.model.job import Job
from ddpdoctor.model.nodes import Dial
from ddpdoctor.model.options import Options
from ddpdoctor.model.outcome import Outcome
from ddpdoctor.model.problem import Match
from ddpdoctor.model.report import Report
from ddpdoctor.model.serialize import from_json
from ddpdoctor.model.trial import Call, Plan, Trial

S = TypeVar("S", bound=Section)


@dataclass(frozen=True)
class Node:
    """One node of the job, as node 0 sees it."""

    rank: int
    report: Report
    """Of its examination of itself."""
    ranks: int
    """How many ranks it brings to a trial: none if they didn't pass on their own."""

    def section(self, section: type[S]) -> S | None:
        """That section of this node's facts, or None if the node doesn't have it."""
        found = self.report.facts.get(section.section_id)
        return None if found is None else from_json(section, found)


class ClusterView(ABC):
    """The nodes that joined the roll call, for a probe with `scope="cluster"`."""

    nodes: list[Node]
    """In the order of their ranks."""

    @abstractmethod
    def plan(self) -> Plan:
        """The job's trial, as node 0 would run its share. It raises `Unavailable` if the nodes can't run one."""


@dataclass(frozen=True)
class Context(ABC):
    """A probe's way to other facts, to child processes and to trials. Waiting in it doesn't use up the probe's time.

    A function given to `in_child` or `in_target` is called as `function(tell, *arguments)`. Its file must stand alone,
    and its arguments and result travel as JSON. `tell(name=value)` reports a partial result and restarts the timeout.
    """

    facts: Facts
    """Reading a section waits for its probe."""
    options: Options

    @property
    def job(self) -> Job:
        """The job that is being examined."""
        return self.facts.job

    @property
    @abstractmethod
    def cluster(self) -> ClusterView:
        """The job's nodes. Outside the `cluster` scope it raises `Unavailable`."""

    @abstractmethod
    def in_child(self, function: Callable[..., Any], *arguments: Any, timeout: float = 10.0) -> Outcome:
        """Call a function that can hang or crash, in a new process of the doctor's own Python."""

    @abstractmethod
    def import_torch(self) -> Outcome:
        """Wait for the examined Python's one `import torch`, and say how it went."""

    @abstractmethod
    def in_target(
        self,
        function: Callable[..., Any],
        *arguments: Any,
        env: Mapping[str, str | None] | None = None,
        timeout: float | None = None,
        fresh: bool = False,
    ) -> Outcome:
        """Call a function in a throwaway process of the examined Python, with torch imported.

        `env` changes its variables. With `fresh` it is a new interpreter, even where a fork would do.
        """

    def read_in_target(self, function: Callable[..., Any], *arguments: Any, timeout: float | None = None) -> Outcome:
        """Like `in_target`, for a function that leaves its process as it was. Without forks, that saves an import."""
        return self.in_target(function, *arguments, timeout=timeout)

    @abstractmethod
    def run_trial(self, plan: Plan) -> Trial:
        """Run real ranks: on this node, or in the `cluster` scope on all nodes."""

    @abstractmethod
    def extra_stages(self) -> tuple[Call, ...]:
        """The `TrialStage`s that apply here, in order, as a Plan's `extras`."""

    @abstractmethod
    def failure_predicted(self, stage: str) -> bool:
        """Wait for the checks that predict this stage of the trial, and say whether one found an error."""

    @abstractmethod
    def dial(self, dials: Sequence[Dial]) -> list[Dial]:
        """Have nodes connect to each other's ephemeral ports, and return each `Dial` with its result."""

    @abstractmethod
    def run_trials_among(self, groups: Sequence[Sequence[int]], masters: Mapping[int, str]) -> list[Trial]:
        """Run a trial in each group of nodes, side by side. `masters` has the address of each group's first node."""

    @abstractmethod
    def recognise(self, text: str, output: str = "") -> list[Match]:
        """The known problems in an error message, and in what its process printed besides, the root cause first."""

    @abstractmethod
    def reported_variables(self) -> dict[str, str]:
        """The environment variables that an `EnvVar` lets into the report."""
