"""`ddpdoctor attach` from start to end: find the job, watch it, meet its other nodes and judge."""

from __future__ import annotations

import platform
import sys
import threading
from concurrent.futures import Future
from typing import Callable, NamedTuple

from ddpdoctor.model.job import Job
from ddpdoctor.model.options import Options
from ddpdoctor.model.problem import Case
from ddpdoctor.model.ranks import RankStates
from ddpdoctor.model.report import Report
from ddpdoctor.model.shell import Shell
from ddpdoctor.plugins.catalog import Catalog
from ddpdoctor.process.own_command import own_command
from ddpdoctor.ranks.find.discover import choose_job
from ddpdoctor.ranks.meeting import Meeting, meeting_point_of
from ddpdoctor.ranks.report import hang_report
from ddpdoctor.ranks.watch import OutsideWatch

DEFAULT_JOIN_SECONDS = 120.0
MIN_JOIN_SECONDS = 3.0


class Attached(NamedTuple):
    """What `attach` comes to on one node."""

    report: Report
    has_followed: bool
    """Another node has led the meeting, and has the same report."""


def attach(
    pid: int | None,
    watch_seconds: float,
    join_seconds: float | None,
    given: Job,
    options: Options,
    catalog: Catalog,
    progress: Callable[[str], None],
) -> Attached:
    """Look into a job. Unless `join_seconds` or `given` say that other nodes will come, they have the watch's time."""
    progress("Looking for the job")
    job = choose_job(pid)
    watch, point = OutsideWatch(job, watch_seconds, catalog), meeting_point_of(job, given)

    def look() -> RankStates:
        progress(f"Watching {', '.join(job.names())} for {watch_seconds:g} s")
        return watch.run()

    meeting = None
    if point and (join_seconds or given.nnodes > 1):
        meeting = Meeting(point, look, join_seconds or DEFAULT_JOIN_SECONDS, watch_seconds, progress)
    elif point:
        meeting = Meeting(point, _begun(look), max(MIN_JOIN_SECONDS, watch_seconds), watch_seconds)
    states = meeting.hold() if meeting else look()
    shell = Shell(options.shell) if options.shell else Shell.detect()
    nodes = Job(nnodes=1 if states.is_whole else 2)
    case = Case(shell, platform.system(), sys.executable, job=nodes, live=True, doctor=own_command())
    report = hang_report(states, case, options, catalog, job.names())
    return Attached(meeting.with_its_trouble(report) if meeting else report, bool(meeting and meeting.has_followed))


def _begun(look: Callable[[], RankStates]) -> Callable[[], RankStates]:
    """Start looking now, and give a function that waits for the result, or raises what the look raised."""
    future: Future[RankStates] = Future()

    def run() -> None:
        try:
            future.set_result(look())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future.result
