"""Starts a Plan's ranks on this machine, directly or through the real launcher."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from typing import Callable, Iterator

from ddpdoctor.model.launcher import NO_LAUNCHER, launcher_info
from ddpdoctor.model.options import Options
from ddpdoctor.model.remedy import Change
from ddpdoctor.model.serialize import to_json
from ddpdoctor.model.trial import STAGE_ACTIVITY, Call, Plan, Rank
from ddpdoctor.plugins.catalog import Catalog
from ddpdoctor.plugins.patches import Patch, hook_variables
from ddpdoctor.process.child import ChildProcess, LaunchedProcess, Timeouts
from ddpdoctor.process.target import AGENT, START_TIMEOUT, Env, TargetPython, inside_file
from ddpdoctor.trial.conclude import EndedRanks
from ddpdoctor.trial.monitor import LAUNCHER, PeerSignals, RankMonitor
from ddpdoctor.trial.rendezvous import Rendezvous, prepare_rendezvous
from ddpdoctor.trial.runner import new_trial_id
from ddpdoctor.util.sockets import port_is_taken


@dataclass(frozen=True)
class NodeSlice:
    """This node's share of a trial."""

    trial_id: str
    world_size: int
    first_rank: int = 0
    node: int = 0
    nnodes: int = 1


@dataclass(frozen=True)
class LocalStarter:
    """Runs ranks in the examined Python."""

    target: TargetPython
    torch: tuple[int, ...] | None
    """The release of its torch, which decides how a launcher's flags are spelt."""
    catalog: Catalog
    options: Options
    progress: Callable[[str], None]

    def run_ranks(self, plan: Plan, is_late: Callable[[], bool]) -> EndedRanks:
        """Run a trial all of whose ranks are on this machine."""
        trial_id, signals, world_size = new_trial_id(), PeerSignals(is_late), len(plan.device_indexes)
        port = prepare_rendezvous(plan, self.target.workspace, trial_id).port
        if port and not plan.launchers_store and port_is_taken(port):
            # Other ranks would connect to whatever listens there, and that may be someone's training job.
            rank_0 = replace(plan, device_indexes=plan.device_indexes[:1])
            alone = self.run_local_ranks(rank_0, NodeSlice(trial_id, 1), signals)
            if alone[0].outcome != "passed":
                return EndedRanks(alone, world_size, 1)
        return EndedRanks(self.run_local_ranks(plan, NodeSlice(trial_id, world_size), signals), world_size, 1)

    def run_local_ranks(self, plan: Plan, node_slice: NodeSlice, signals: PeerSignals) -> list[Rank]:
        """Run this node's ranks of a trial, and return them with those most to blame first."""
        plan = self._for_node(plan, node_slice.node)
        rendezvous = prepare_rendezvous(plan, self.target.workspace, node_slice.trial_id)
        shares_launchers_store = plan.launchers_store and rendezvous.is_on_the_master_port()
        for_each_rank = {
            "backend": plan.backend,
            "device": plan.device,
            "device_indexes": plan.device_indexes,
            "init_method": rendezvous.init_method,
            "extras": [{**to_json(call), "stage": call.stage} for call in plan.extras],
            "store_prefix": node_slice.trial_id if shares_launchers_store else "",
        }
        call = Call(inside_file("rank.py"), "run", (for_each_rank,))
        start = self._start_directly if plan.launcher == NO_LAUNCHER else self._start_through_launcher
        activity = f"Trying {plan.change.describe()}" if plan.change else "All-reduce"

        def show_stage(stage: str) -> None:
            self.progress(f"{activity}: {STAGE_ACTIVITY.get(stage, stage)}")

        children: dict[int, ChildProcess] = {}
        try:
            children.update(start(plan, node_slice, rendezvous, call))  # Each is in the dict once it has started.
            monitor = RankMonitor(children, plan.extra_stages)
            monitor.follow(self._timeouts(plan), show_stage, signals)
            return monitor.ranks(node_slice.node)
        finally:
            for child in children.values():
                child.kill()

    def _for_node(self, plan: Plan, node: int) -> Plan:
        """The plan with this node's own Change, and with the variables that load its patches."""
        plan = replace(plan + plan.per_node.get(str(node), Change()), stage_timeouts=plan.stage_timeouts)
        if not plan.patches:
            return plan
        patches = [patch for patch in self.catalog.of(Patch) if patch.name in plan.patches]
        return replace(
            plan, env={**plan.env, **hook_variables(patches, self.target.workspace.new_prefix(), os.environ)}
        )

    def _start_directly(
        self, plan: Plan, node_slice: NodeSlice, rendezvous: Rendezvous, call: Call
    ) -> Iterator[tuple[int, ChildProcess]]:
        for local_rank in range(len(plan.device_indexes)):
            rank_variables = {
                "RANK": str(node_slice.first_rank + local_rank),
                "WORLD_SIZE": str(node_slice.world_size),
                "LOCAL_RANK": str(local_rank),
                "LOCAL_WORLD_SIZE": str(len(plan.device_indexes)),
                "TORCHELASTIC_USE_AGENT_STORE": "True" if plan.launchers_store else None,
            }
            yield node_slice.first_rank + local_rank, self._start(plan, call, {**rendezvous.env, **rank_variables})

    def _start_through_launcher(
        self, plan: Plan, node_slice: NodeSlice, rendezvous: Rendezvous, call: Call
    ) -> Iterator[tuple[int, ChildProcess]]:
        """Start the real launcher. Where they can, its ranks pass their variables to a Python that has torch loaded."""
        workspace, launcher = self.target.workspace, launcher_info(plan.launcher)
        file_prefix = workspace.new_prefix()
        flags = {**rendezvous.launcher_args, "--nproc-per-node": str(len(plan.device_indexes))}
        if node_slice.nnodes > 1:
            flags.update({"--nnodes": str(node_slice.nnodes), "--node-rank": str(node_slice.node)})
        timeouts, hands_over = self._timeouts(plan), not self._needs_new_python(plan, rendezvous.env)
        ranks_call = Call(inside_file("rank.py"), "hand_over") if hands_over else call
        script = [AGENT, self.target.request_file(file_prefix, ranks_call, timeouts, torch=not hands_over)]
        arguments = [*launcher.words(flags, self.torch), *script]
        launch = Call(inside_file("rank.py"), "launch", (launcher.module, arguments))
        yield LAUNCHER, self._start(plan, launch, rendezvous.env)
        for local_rank in range(len(plan.device_indexes)):

            def take_over(child: ChildProcess, variables: Env, local_rank: int = local_rank) -> None:
                env = {**dict.fromkeys(os.environ), "LOCAL_RANK": str(local_rank), **variables}
                changes = {name: value for name, value in env.items() if value != os.environ.get(name)}
                self.target.start(call, changes, timeouts, child=child)

            yield local_rank, LaunchedProcess(workspace, f"{file_prefix}{local_rank}", take_over)

    def _start(self, plan: Plan, call: Call, env: Env) -> ChildProcess:
        return self.target.start(call, env, self._timeouts(plan), self._needs_new_python(plan, env))

    def _needs_new_python(self, plan: Plan, env: Env) -> bool:
        return plan.fresh or self.catalog.env_rules().need_new_interpreter(env)

    def _timeouts(self, plan: Plan) -> Timeouts:
        on_gpu = plan.device != "cpu"
        timeouts = {stage: self.options.stage_timeout(stage, on_gpu) for stage in ("", "import", "store")}
        timeouts["start"] = max(START_TIMEOUT, timeouts["import"])
        timeouts.update({stage: min(short, timeouts[""]) for stage, short in plan.stage_timeouts.items()})
        return timeouts
