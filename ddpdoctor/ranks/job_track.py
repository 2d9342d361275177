"""The tracks of one job's ranks on this node, and the section `ranks` that they come to."""

from __future__ import annotations

import contextlib
import time
from typing import Mapping, Sequence

import psutil

from ddpdoctor.model.init_method import whole_number
from ddpdoctor.model.ranks import GpuView, RankProcess, RankState, RankStates, SeenRank, by_state
from ddpdoctor.ranks.find.jobs import RunningJob
from ddpdoctor.ranks.sources.process_table import read_process
from ddpdoctor.ranks.sources.work import Machine
from ddpdoctor.ranks.track import RankTrack


class JobTrack:
    """Follows the ranks of one job, also after they have ended."""

    def __init__(self, job: RunningJob, gone: Sequence[RankProcess] = ()) -> None:
        """`gone` are ranks that ended before the first sample."""
        self.ranks: dict[int, RankTrack] = {}
        self.members: Mapping[str, tuple[int, ...]] = {}
        self._gone = list(gone)
        self._last_change = time.monotonic()
        self._counts_moved_at = 0.0
        self.update(job)

    def update(self, job: RunningJob) -> None:
        """Take in what is now known of the job. A new rank is progress."""
        self.job = job
        present = {candidate.pid for candidate, _ in job.ranks}
        for pid, rank in list(self.ranks.items()):
            if pid not in present and read_process(rank.process):  # It has turned out to be a rank's wrapper.
                del self.ranks[pid]
        for (candidate, _), who in zip(job.ranks, job.processes()):
            if candidate.pid not in self.ranks:
                try:
                    self.ranks[candidate.pid] = RankTrack(psutil.Process(candidate.pid), who)
                except psutil.Error:
                    self._gone.append(who)
                self.start_afresh()
            with contextlib.suppress(KeyError):
                self.ranks[candidate.pid].who = who

    def measure_work(self) -> None:
        """Read the counters of every rank and its descendants. That costs more than a sample."""
        machine = Machine()
        for pid, rank in self.ranks.items():
            rank.measure_work(machine, machine.descendants(pid, other_ranks=self.ranks))

    def start_afresh(self) -> None:
        """Count the time without progress from now."""
        self._last_change = time.monotonic()

    def note_that_counts_moved(self) -> None:
        """Take in that a rank has called a collective, which needs no sample at it."""
        self._counts_moved_at = time.monotonic()

    @property
    def advanced_at(self) -> float:
        """When a rank last advanced, or 0."""
        return max([self._counts_moved_at, *(rank.last_advance or 0.0 for rank in self.ranks.values())])

    @property
    def still_since(self) -> float:
        """When a rank last advanced or left, or else when the watching began. The others may be about to leave too."""
        return max([self._last_change, self.advanced_at, *(rank.left_at or 0.0 for rank in self.ranks.values())])

    @property
    def has_advanced(self) -> bool:
        return self.advanced_at > 0

    @property
    def has_ended(self) -> bool:
        return all(rank.has_ended for rank in self.ranks.values())

    def states(self, start: float, gpus: Mapping[int, GpuView] | None = None) -> RankStates:
        """What the ranks did from `start` on. `gpus` has the GPU of each process that uses one."""
        now = max((rank.samples[-1].time for rank in self.ranks.values() if rank.samples), default=start)
        seen = [SeenRank(rank.who, rank.state(start, (gpus or {}).get(pid))) for pid, rank in self.ranks.items()]
        seen += [SeenRank(who, RankState("gone")) for who in self._gone]
        living = {who.rank for who, state in seen if state.process != "gone"} - {None}
        seen = [each for each in seen if each.state.process != "gone" or each.who.rank not in living]
        asleep = [each for rank in self.ranks.values() if (each := rank.seconds_in_its_wait(start)) is not None]
        watched_still = max(0.0, now - self.still_since)
        variables = self.job.ranks[0][0].variables
        allocated = whole_number(variables.get("SLURM_JOB_NUM_NODES")) or 1
        return RankStates(
            by_state(seen),
            self.job.world_size,
            self.job.has_other_nodes,
            self.members,
            watched_seconds=round(now - start, 1),
            still_seconds=round(watched_still if self.has_advanced else max(watched_still, min(asleep, default=0)), 1),
            pid=self.job.pid,
            slurm_job=whole_number(variables.get("SLURM_JOB_ID")) if allocated > 1 else None,
            nnodes=allocated if allocated > 1 else whole_number(variables.get("GROUP_WORLD_SIZE")),
        )
