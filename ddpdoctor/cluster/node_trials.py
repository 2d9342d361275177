"""Runs this node's ranks of the trials that node 0 asks for."""

from __future__ import annotations

import ipaddress
import time
from dataclasses import replace
from typing import Callable, Iterable

from ddpdoctor.cluster.transport.deadlines import Deadlines
from ddpdoctor.cluster.transport.messages import Try, may_be_asked
from ddpdoctor.examine.examination import Examination
from ddpdoctor.model.launcher import NO_LAUNCHER
from ddpdoctor.model.signature import Tier
from ddpdoctor.model.trial import Plan, Rank
from ddpdoctor.trial.conclude import matches_in
from ddpdoctor.trial.local import NodeSlice
from ddpdoctor.trial.monitor import PeerSignals

STARTING_SECONDS = 0.5
MAX_TEXT_LENGTH = 4000


class NodeTrials:
    """Builds each trial from this node's own job. Node 0 adds only what `may_be_asked` allows."""

    def __init__(self, examination: Examination, deadlines: Deadlines) -> None:
        self._examination, self._deadlines = examination, deadlines
        self.called_off: set[str] = set()
        """The ids of the trials whose ranks are to stop."""
        self.others_last_starting = 0.0
        """When a rank elsewhere was last known to be starting. Waiting for it counts as no hang."""
        self._last_told_starting = 0.0

    def run(self, asked: Try, node: int, tell_starting: Callable[[], None]) -> tuple[Rank, ...]:
        """Run the ranks to their end, and return them as they go on the wire."""
        plan = self._plan_for(asked)
        if plan is None:
            return (Rank(asked.first_rank, "import", "raised", "this node refuses the trial that it was asked for"),)
        must_have_started = time.monotonic() + self._deadlines.starting

        def tell_still_starting() -> None:
            if time.monotonic() > self._last_told_starting + STARTING_SECONDS:
                self._last_told_starting = time.monotonic()
                tell_starting()

        signals = PeerSignals(
            lambda: asked.trial_id in self.called_off,
            tell_still_starting,
            lambda: min(self.others_last_starting, must_have_started),
        )
        node_slice = NodeSlice(asked.trial_id, asked.world_size, asked.first_rank, node, asked.nnodes)
        return self.shortened(self._examination.starter.run_local_ranks(plan, node_slice, signals))

    def shortened(self, ranks: Iterable[Rank]) -> tuple[Rank, ...]:
        """The ranks without their output, which stays here. The lines of it that show a problem go with the error."""
        return tuple(rank if rank.outcome == "passed" else self._with_telling_lines(rank) for rank in ranks)

    def _with_telling_lines(self, rank: Rank) -> Rank:
        lines = [match.line for match in matches_in([rank], self._examination.catalog) if match.tier < Tier.NOISE]
        if rank.outcome in ("hung", "crashed"):
            lines += rank.output.strip().splitlines()[-3:]
        further = [line for line in dict.fromkeys(lines) if line not in rank.error]
        error = "\n".join(filter(None, (rank.error[:MAX_TEXT_LENGTH], *further)))
        return replace(rank, error=error[: 2 * MAX_TEXT_LENGTH], stack=rank.stack[-MAX_TEXT_LENGTH:])

    def _plan_for(self, asked: Try) -> Plan | None:
        """The plan of this node's ranks, or None if it refuses the trial."""
        plan, rules = self._examination.local_plan(), self._examination.catalog.env_rules()
        if plan is None or not may_be_asked(asked.change, rules) or not asked.trial_id.replace("-", "").isalnum():
            return None
        plan = replace(
            plan + asked.change,
            stage_timeouts={stage: max(1, seconds) for stage, seconds in asked.stage_timeouts.items()},
        )
        job = self._examination.job
        is_a_single_rank = job.started_by and job.launcher == NO_LAUNCHER  # A launcher numbers its own ranks from 0.
        if plan.device != "cpu" and is_a_single_rank and asked.device_offset > 0:
            plan = replace(plan, device_indexes=(asked.device_offset,))
        if asked.master_addr is None or plan.launchers_store:
            return plan
        try:
            master = {
                "MASTER_ADDR": str(ipaddress.ip_address(asked.master_addr)),
                "MASTER_PORT": str(asked.master_port),
            }
        except ValueError:
            return None
        return replace(plan, init_method="env://", launcher=NO_LAUNCHER, env={**plan.env, **master})
