"""The Context that probes get during an examination. `ddpdoctor.plugins.context` describes each method."""

from __future__ import annotations

import os
from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Any, Callable, Mapping, Sequence

from ddpdoctor.examine.schedule import Schedule, Task
from ddpdoctor.model.facts import Unavailable
from ddpdoctor.model.nodes import Dial
from ddpdoctor.model.outcome import Outcome
from ddpdoctor.model.problem import Match
from ddpdoctor.model.trial import Call, Plan, Trial
from ddpdoctor.plugins.catalog import Catalog
from ddpdoctor.plugins.context import ClusterView, Context
from ddpdoctor.plugins.declare import TrialStage
from ddpdoctor.process.target import TargetPython
from ddpdoctor.trial.conclude import recognise
from ddpdoctor.trial.runner import TrialRunner


class ConnectedCluster(ClusterView):
    """What `ddpdoctor.cluster` does for `Context.dial` and `Context.run_trials_among`."""

    @abstractmethod
    def dial(self, dials: Sequence[Dial]) -> list[Dial]: ...

    @abstractmethod
    def run_among(self, groups: Sequence[Sequence[int]], masters: Mapping[int, str]) -> list[Trial]: ...


@dataclass(frozen=True)
class Resources:
    """What the probes of one scope share."""

    catalog: Catalog
    target: TargetPython
    runner: TrialRunner
    cluster: ConnectedCluster | None = None


@dataclass(frozen=True)
class ProbeContext(Context):
    """One probe's Context. It stops that probe's clock while something with a deadline of its own runs."""

    _resources: Resources
    _schedule: Schedule
    _task: Task

    @property
    def cluster(self) -> ConnectedCluster:
        if self._resources.cluster is None:
            raise Unavailable("the job has one node")
        return self._resources.cluster

    def in_child(self, function: Callable[..., Any], *arguments: Any, timeout: float = 10.0) -> Outcome:
        with self._task.waiting():
            return self._resources.target.call_in_doctors_python(Call.to(function, *arguments), timeout)

    def import_torch(self) -> Outcome:
        if not self.options.import_torch:
            raise Unavailable("torch was not imported")
        with self._task.waiting():
            return self._resources.target.import_torch()

    def in_target(
        self,
        function: Callable[..., Any],
        *arguments: Any,
        env: Mapping[str, str | None] | None = None,
        timeout: float | None = None,
        fresh: bool = False,
    ) -> Outcome:
        self._require_torch()
        seconds = timeout or self.options.stage_timeout("probe", on_gpu=True)
        fresh = fresh or self._resources.catalog.env_rules().need_new_interpreter(env or {})
        with self._task.waiting():
            return self._resources.target.call(Call.to(function, *arguments), env or {}, seconds, fresh)

    def read_in_target(self, function: Callable[..., Any], *arguments: Any, timeout: float | None = None) -> Outcome:
        self._require_torch()
        seconds = timeout or self.options.stage_timeout("probe", on_gpu=True)
        with self._task.waiting():
            return self._resources.target.call_and_keep(Call.to(function, *arguments), seconds)

    def run_trial(self, plan: Plan) -> Trial:
        if self.options.passive:
            raise Unavailable("no trials in a passive examination")
        self._require_torch()
        with self._task.waiting():
            return self._resources.runner.run(plan)

    def extra_stages(self) -> tuple[Call, ...]:
        stages = sorted(self._resources.catalog.of(TrialStage), key=lambda stage: stage.order)
        wanted = [(stage, stage.when(self)) for stage in stages]
        return tuple(
            replace(Call.to(stage.function, *arguments), stage=stage.name)
            for stage, arguments in wanted
            if arguments is not None
        )

    def failure_predicted(self, stage: str) -> bool:
        return self._schedule.failure_predicted(self._task, stage)

    def dial(self, dials: Sequence[Dial]) -> list[Dial]:
        with self._task.waiting():
            return self.cluster.dial(dials)

    def run_trials_among(self, groups: Sequence[Sequence[int]], masters: Mapping[int, str]) -> list[Trial]:
        with self._task.waiting():
            return self.cluster.run_among(groups, masters)

    def recognise(self, text: str, output: str = "") -> list[Match]:
        return recognise(self._resources.catalog, [text], [output])

    def reported_variables(self) -> dict[str, str]:
        rules = self._resources.catalog.env_rules()
        return {name: os.environ[name] for name in sorted(os.environ) if rules.in_report(name)}

    def _require_torch(self) -> None:
        if self.import_torch().ending != "returned":
            raise Unavailable("torch doesn't import")
