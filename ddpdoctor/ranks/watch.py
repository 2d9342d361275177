"""Watches a job's ranks on this node from outside, until it is clear whether they make progress."""

from __future__ import annotations

import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import psutil

from ddpdoctor.model.errors import UsageError
from ddpdoctor.model.ranks import GroupProgress, RankProcess, RankState, RankStates, SeenRank, UnreadBecause, by_state
from ddpdoctor.plugins.catalog import Catalog
from ddpdoctor.ranks.find.jobs import RunningJob
from ddpdoctor.ranks.job_track import JobTrack
from ddpdoctor.ranks.sources import py_spy
from ddpdoctor.ranks.sources.gpus import gpus_by_pid
from ddpdoctor.ranks.sources.ras import RasCounts, ask_ras, ras_address
from ddpdoctor.ranks.track import RankTrack

LOOKS = 20
MIN_PAUSE_SECONDS, MAX_PAUSE_SECONDS = 0.1, 1.0
RAS_PAUSE_SECONDS = 2.0
READERS = 4
OVERDUE_SECONDS = 120.0


class OutsideWatch:
    """One watch of one job. It reads, and sends the job nothing but a question to its NCCL's RAS."""

    def __init__(self, job: RunningJob, seconds: float, catalog: Catalog) -> None:
        self._job, self._seconds, self._catalog = job, seconds, catalog
        self._ras_counts: dict[int, tuple[GroupProgress, ...]] = {}
        """The last counts that RAS gave for each process. A change in them is progress."""
        self._ras: RasCounts | None = None
        """Its last answer, unless the one before said otherwise: in a healthy job, counts often differ for a moment."""
        self._is_over = threading.Event()

    def run(self) -> RankStates:
        """Watch for the given time, or up to twice that if the job was last seen to move early on."""
        track, started = JobTrack(self._job, self._job.missing()), time.monotonic()
        threading.Thread(target=self._follow_ras, daemon=True).start()
        with ThreadPoolExecutor(READERS) as pool:
            try:
                self._look(track, pool, started)
            finally:
                self._is_over.set()
        if track.has_ended:
            raise UsageError("the job ended while it was being watched; give its output to `ddpdoctor explain`")
        is_still = time.monotonic() - track.still_since >= self._seconds
        start = track.still_since if is_still else started
        states = track.states(start, gpus_by_pid(self._catalog) if is_still else None)
        return replace(
            self._with_ras(states) if is_still else states,
            is_overdue=states.still_seconds >= OVERDUE_SECONDS,
            unread_because=None if any(same.state.place for same in states.states) else self._why_unread(),
        )

    def _look(self, track: JobTrack, pool: ThreadPoolExecutor, started: float) -> None:
        pause = min(MAX_PAUSE_SECONDS, max(MIN_PAUSE_SECONDS, self._seconds / LOOKS))

        def look_at(rank: RankTrack) -> None:
            rank.look(py_spy.dump, self._ras_counts.get(rank.process.pid))

        while not track.has_ended:
            began = time.monotonic()
            track.measure_work()
            list(pool.map(look_at, track.ranks.values()))
            still = began - track.still_since
            if still >= self._seconds or (began - started >= self._seconds and still < self._seconds / 2):
                return
            # An even pace could keep in step with the job, and find it on the same line each time.
            due = min(began + pause * random.uniform(0.5, 1.5), track.still_since + self._seconds)
            time.sleep(max(0.0, due - time.monotonic()))

    def _follow_ras(self) -> None:
        ranks = {who.pid: who.rank for who in self._job.processes() if who.pid}
        address, previous = None, None
        while not self._is_over.is_set():
            # NCCL starts to listen at the job's first collective.
            address = address or ras_address(ranks, self._job.ranks[0][0].variables)
            if address and (answer := ask_ras(address, ranks, self._job.world_size)):
                self._ras_counts.update(answer.by_pid)
                self._ras = answer if previous in (None, answer) else None
                previous = answer
            self._is_over.wait(min(RAS_PAUSE_SECONDS, self._seconds / 4))

    def _with_ras(self, states: RankStates) -> RankStates:
        """Add the counts of the ranks here, and a record for each rank elsewhere if the counts differ or lack one."""
        if self._ras is None:
            return states
        here, elsewhere = self._ras.by_pid, self._ras.by_rank
        seen = [
            SeenRank(who, replace(state, groups=here.get(who.pid or 0, ()), on_gpu=True))
            for who, state in states.each()
        ]
        counts_differ = any(group.waits_in for groups in (*here.values(), *elsewhere.values()) for group in groups)
        if counts_differ or self._ras.is_incomplete:
            seen += [
                SeenRank(RankProcess(rank), RankState(groups=each, on_gpu=True)) for rank, each in elsewhere.items()
            ]
        seen += [SeenRank(RankProcess(rank), RankState("gone")) for rank in sorted(self._ras.dead)]
        return replace(states, states=by_state(seen))

    def _why_unread(self) -> UnreadBecause:
        first = self._job.ranks[0][0]
        if py_spy.program() is None:
            return "no-py-spy"
        is_root = hasattr(os, "geteuid") and os.geteuid() == 0
        if not is_root and first.user != psutil.Process().as_dict(["username"])["username"]:
            return "another-user"
        try:
            open(f"/proc/{first.pid}/mem", "rb").close()  # That takes the same permission as py-spy's way.
        except PermissionError:
            return "no-capability" if is_root else "not-permitted"
        except OSError:
            return "not-permitted" if psutil.MACOS and not is_root else "failed"
        return "failed"
