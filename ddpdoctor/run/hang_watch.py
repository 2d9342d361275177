"""Watches the job's ranks through the hook, and says once when they have made no progress for --hang-timeout."""

from __future__ import annotations

import math
import os
import threading
import time
from dataclasses import dataclass, replace
from typing import Callable, NamedTuple, Sequence

from ddpdoctor.inside.hook._ddpdoctor_rank import FRAMES_WANTED, tick_seconds
from ddpdoctor.model.job import Job
from ddpdoctor.model.ranks import RankStates, SeenRank, by_state
from ddpdoctor.model.report import Report
from ddpdoctor.plugins.catalog import Catalog
from ddpdoctor.ranks.find.early_ranks import early_ranks
from ddpdoctor.ranks.find.jobs import RunningJob, jobs_among
from ddpdoctor.ranks.job_track import JobTrack
from ddpdoctor.ranks.meeting import Meeting, meeting_point_of
from ddpdoctor.ranks.sources import py_spy
from ddpdoctor.ranks.sources.gpus import gpus_by_pid
from ddpdoctor.run.decision import say
from ddpdoctor.run.hook_records import HookRecords
from ddpdoctor.run.last_seen import SECONDS_TO_DIE, SECONDS_TO_RAISE, LastSeen

SECONDS_TO_SHARE_A_VERDICT = 10.0
"""How long a node that has the rank at fault waits for the others. One that hasn't waits for --hang-timeout."""
MAX_SECONDS_LATE = 2.0
"""If a look is later than that, the doctor itself was suspended, and presumably the job with it."""
MIN_SECONDS_FOR_LAUNCHERS = 15.0
"""torchrun's rendezvous polls, and takes seconds even on one machine."""
SECONDS_BETWEEN_CLOSE_LOOKS = 10.0
SECONDS_FOR_FRAMES = 15.0
TICKS_OF_A_STANDSTILL = 3


class Standstill(NamedTuple):
    """A job that has finished no collective for --hang-timeout."""

    report: Report
    states: RankStates
    """Those that the report was made from, of all nodes that took part."""
    own_pids: Sequence[int]
    """The job's processes, if the command runs other jobs too."""
    since: float
    """When it began, which tells it from other standstills."""


@dataclass
class Watched:
    """One job among the command's processes. A script can start several."""

    track: JobTrack
    judged_at: float = -math.inf
    measured_at: float = -math.inf
    settled_since: float | None = None
    """The start of the standstill that needs no further report."""
    reported_at: float | None = None
    """When a standstill was reported, until the job moves again."""
    moved_again_at: float | None = None
    is_being_judged: bool = False
    counts: Sequence[object] = ()
    """Each rank's counts of collectives, at the last look."""


class HangWatcher:
    """Looks at the ranks in a thread, while it is entered. A fault in it costs one look."""

    def __init__(
        self,
        folder: str,
        timeout: float,
        catalog: Catalog,
        judge: Callable[[RankStates, Sequence[str]], Report],
        on_report: Callable[[Standstill], bool],
        on_moving_again: Callable[[], None],
    ) -> None:
        """`on_report` gets each report on a standstill, until it returns that it needs no more."""
        self.faults: list[str] = []
        self._folder, self._timeout, self._tick = folder, timeout, tick_seconds(timeout)
        self._catalog, self._judge, self._on_report = catalog, judge, on_report
        self._on_moving_again = on_moving_again
        self._records = HookRecords(folder, self._tick)
        self._jobs: list[Watched] = []
        self.last_seen = LastSeen()
        self._had_left = 0
        self._lock = threading.RLock()
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._follow, daemon=True)

    def __enter__(self) -> HangWatcher:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join()

    def _guarded(self, function: Callable[..., None], *arguments: object) -> None:
        """Tell of the first fault at once, since a job that hangs has no end at which it could be told."""
        try:
            function(*arguments)
        except Exception as error:
            if not self.faults:
                self.faults.append(f"{type(error).__name__}: {error}")
                say(f"ddpdoctor: a fault in the doctor may keep it from seeing a hang: {self.faults[0]}")

    def _follow(self) -> None:
        last_look = time.monotonic()
        while not self._stop.wait(self._tick):
            with self._lock:
                self._guarded(self._look, time.monotonic() - last_look > self._tick + MAX_SECONDS_LATE)
            last_look = time.monotonic()

    def _look(self, is_after_a_gap: bool) -> None:
        self._find_jobs()
        if is_after_a_gap:
            self._records.after_a_gap()
        for job in self._jobs:
            if is_after_a_gap or any(map(self._records.shows_nothing, job.track.ranks)):
                job.track.start_afresh()
            if not self._is_seen_to_advance(job):
                self._look_at(job)
            self._tell_if_it_moves_again(job)

    def _find_jobs(self) -> None:
        self._records.refresh()
        known, self._jobs = self._jobs, []
        for job in self._running_jobs():
            pids = {each.pid for each, _ in job.ranks}
            watched = next((each for each in known if pids & each.track.ranks.keys() and each not in self._jobs), None)
            if job.world_size != 1:
                self._jobs.append(watched or Watched(JobTrack(job)))
                self._jobs[-1].track.update(job)

    def _running_jobs(self) -> list[RunningJob]:
        candidates = list(self._records.candidates())
        jobs, known_pids = jobs_among(candidates), {candidate.pid for candidate in candidates}
        early = [rank for job in jobs for rank in early_ranks(job, known_pids)]
        return jobs_among([*candidates, *early]) if early else jobs

    def _is_seen_to_advance(self, job: Watched) -> bool:
        """Whether its counts have moved, which spares it most of the closer looks. Those take the ranks' CPUs."""
        before, job.counts = job.counts, [self._records.value(pid, "counts") for pid in job.track.ranks]
        has_moved = any(old and new and old != new for old, new in zip(before, job.counts))
        if not has_moved:
            return False
        job.track.note_that_counts_moved()
        self.last_seen.forget_the_standstill()
        latest = self.last_seen.latest
        return latest is not None and latest.age < SECONDS_BETWEEN_CLOSE_LOOKS

    def _look_at(self, job: Watched) -> None:
        track, now = job.track, time.monotonic()
        for pid, rank in track.ranks.items():
            counts = self._records.value(pid, "counts")
            rank.uses_nccl = bool(self._records.value(pid, "uses_nccl"))
            has_the_hook = self._records.value(pid, "program") is not None
            rank.look(self._records.dump if has_the_hook else py_spy.dump, counts and tuple(counts))
        if not _is_a_job(track):
            track.start_afresh()
            return
        still = now - track.still_since
        patience = max(self._timeout, MIN_SECONDS_FOR_LAUNCHERS if track.job.is_only_a_launcher else 0)
        is_due = still >= patience and now - job.judged_at >= self._timeout / 4
        is_due = is_due and job.settled_since != track.still_since and not job.is_being_judged
        is_still = still >= TICKS_OF_A_STANDSTILL * self._tick
        # Measuring costs more than a look, so it gets rarer as the standstill lasts.
        if is_due or (is_still and now - job.measured_at >= min(still / 3, self._timeout / 6)):
            job.measured_at = now
            track.measure_work()
        self._remember(track, is_still)
        if is_due:
            job.is_being_judged = True
            threading.Thread(target=self._guarded, args=(self._judge_standstill, job), daemon=True).start()

    def _leaving(self, track: JobTrack) -> int:
        """How many ranks have ended or are exiting."""
        return sum(bool(rank.has_ended or self._records.value(pid, "is_exiting")) for pid, rank in track.ranks.items())

    def _remember(self, track: JobTrack, is_still: bool) -> None:
        """Keep the ranks' states for the case that the job dies. They are of no use once it has begun to."""
        leaving, latest = self._leaving(track), self.last_seen.latest
        has_just_lost_a_rank = latest is not None and leaving > self._had_left and latest.age < SECONDS_TO_DIE
        if has_just_lost_a_rank or (leaving and not is_still):
            return
        self._had_left = leaving
        self.last_seen.remember(self._states(track) if is_still else track.states(time.monotonic()), is_still)

    def _tell_if_it_moves_again(self, job: Watched) -> None:
        """A timeout also takes a rank out of its collective, so this waits to see that none exits."""
        if job.reported_at is None or job.track.advanced_at <= job.reported_at:
            return
        job.moved_again_at = job.moved_again_at or time.monotonic()
        if time.monotonic() - job.moved_again_at >= SECONDS_TO_RAISE and not self._leaving(job.track):
            job.reported_at = job.moved_again_at = None
            self._on_moving_again()

    def _states(self, track: JobTrack, with_gpus: bool = False) -> RankStates:
        gpus = gpus_by_pid(self._catalog) if with_gpus else None
        with self._lock:
            for pid, rank in track.ranks.items():
                rank.groups, members = self._records.flight_records(pid)
                track.members = {**track.members, **members}
            states = track.states(max(track.still_since, time.monotonic() - self._timeout - 2 * self._tick), gpus)
        return replace(states, is_overdue=time.monotonic() - track.still_since >= self._timeout)

    def _judge_standstill(self, job: Watched) -> None:
        """Judge a job that has stood still for too long, and pass the report on unless it has moved meanwhile."""
        track, since = job.track, job.track.still_since
        try:
            report, states = self._report_on(track)
            if report.findings and track.still_since == since and not track.has_ended and not self._stop.is_set():
                own_pids = [track.job.pid, *track.ranks] if len(self._jobs) > 1 else []
                job.reported_at, job.moved_again_at = time.monotonic(), None
                is_settled = self._on_report(Standstill(report, states, own_pids, since))
                job.settled_since = since if is_settled else None
        finally:
            job.judged_at, job.is_being_judged = time.monotonic(), False

    def _report_on(self, track: JobTrack) -> tuple[Report, RankStates]:
        """Judge a job, together with its other nodes if it has any."""
        states = self._with_lines_of_collectives(self._states(track, with_gpus=True), track)
        report = self._judge(states, track.job.names())
        point = None if states.is_whole else meeting_point_of(track.job, Job())
        if point is None:
            return report, states
        has_the_rank = any(finding.severity == "error" and finding.ranks for finding in report.findings)
        seconds = min(SECONDS_TO_SHARE_A_VERDICT, self._timeout) if has_the_rank else self._timeout
        meeting = Meeting(point, lambda: self._latest_of(states, track), seconds, 0)
        all_nodes = meeting.hold()
        return meeting.with_its_trouble(self._judge(all_nodes, track.job.names())), all_nodes

    def _latest_of(self, judged: RankStates, track: JobTrack) -> RankStates:
        """The states for other nodes, which may come much later. Those that were judged hold until a rank stirs."""
        latest = self._states(track)
        has_stirred = len(latest.with_signs_of_life()) > len(judged.with_signs_of_life())
        return judged if latest.is_overdue and not has_stirred else latest

    def _with_lines_of_collectives(self, states: RankStates, track: JobTrack) -> RankStates:
        """Have ranks on NCCL say where they called each collective, since they stand elsewhere, unless one works."""
        on_nccl = [pid for pid, rank in track.ranks.items() if rank.uses_nccl and rank.groups]
        if not on_nccl or states.shows_progress:
            return states
        wanted, give_up = os.path.join(self._folder, FRAMES_WANTED), time.monotonic() + SECONDS_FOR_FRAMES
        open(wanted, "w").close()
        while not all(self._records.value(pid, "has_given_frames") for pid in on_nccl) and time.monotonic() < give_up:
            time.sleep(self._tick)
        with self._lock:
            groups = {pid: self._records.flight_records(pid)[0] for pid in on_nccl}
        os.remove(wanted)
        seen = (
            SeenRank(who, replace(state, groups=groups.get(who.pid or 0) or state.groups))
            for who, state in states.each()
        )
        return replace(states, states=by_state(seen))


def _is_a_job(track: JobTrack) -> bool:
    """Whether it is a distributed job, or a launcher that waits for the other nodes. Any other launcher is only idle.

    `mp.spawn` also starts plain workers, which make no process group.
    """
    if not track.job.is_only_a_launcher:
        return track.job.world_size is not None
    launcher = track.ranks.get(track.job.pid)
    place = launcher.state(time.monotonic() - MAX_SECONDS_LATE).place if launcher else None
    return place is not None and place.activity == "rendezvous"
