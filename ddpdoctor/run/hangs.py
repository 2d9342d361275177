"""What `ddpdoctor run` says and does about a job that hangs."""

from __future__ import annotations

import contextlib
import sys
import threading
from dataclasses import replace
from typing import Callable, Sequence

from ddpdoctor.diagnosis.parts import ReportPart
from ddpdoctor.model.errors import UsageError
from ddpdoctor.model.options import Options
from ddpdoctor.model.problem import Case
from ddpdoctor.model.ranks import RankStates, SeenRank, named
from ddpdoctor.model.report import Report
from ddpdoctor.model.signature import Tier
from ddpdoctor.output.delivery import Destination
from ddpdoctor.output.terminal import write_findings, write_report
from ddpdoctor.plugins.catalog import Catalog
from ddpdoctor.ranks.report import causes_among, fold_hang_into, hang_report, judge_ranks
from ddpdoctor.run.decision import RunFlags, say
from ddpdoctor.run.end_job import end_job
from ddpdoctor.run.hang_watch import HangWatcher, Standstill
from ddpdoctor.run.rank_watch import RankWatcher

KILLED_EXIT = 124
"""As `timeout` has it."""
MIN_STILL_SECONDS = 10.0
"""A job that is cancelled after less time without progress may only have been in a long step."""


class HangHandler:
    """Reports a hang while the job runs, ends the job if that was asked for, and adds to the last report."""

    def __init__(
        self,
        ranks: RankWatcher,
        flags: RunFlags,
        options: Options,
        catalog: Catalog,
        output: Destination,
        case: Callable[[], Case],
    ) -> None:
        self.watcher = HangWatcher(ranks, flags.hang_timeout, self._judge, self._on_report, self._on_moving_again)
        self.command_pid: int | None = None
        self.killed_for: Report | None = None
        self._flags, self._options, self._catalog, self._output, self._case = flags, options, catalog, output, case
        self._reports: dict[str, Report] = {}
        """The latest one that was printed, by its first finding's code."""
        self._awaits_movement = False
        """The last thing that was said is that the job makes no progress."""
        self._said: set[object] = set()
        """What was printed of each standstill."""
        self._acting = threading.Lock()

    def wait_for_the_kill(self) -> None:
        """Wait until the ranks are gone too, since the command may end before them."""
        with self._acting:
            pass

    def after_cancelling(self) -> Report | None:
        """The report on where the ranks were when the job was told to stop, if any were seen."""
        states = self.watcher.last_seen.now()
        if states is None:
            return None
        part = judge_ranks(states, self._case(), self._options, self._catalog)
        may_be_a_long_step = states.still_seconds < min(MIN_STILL_SECONDS, self._flags.hang_timeout)
        return (replace(part, findings=()) if may_be_a_long_step else part).report("attach")

    def waits_that_ended(self) -> ReportPart:
        """A warning for each kind of wait that was reported, and that the job got over."""
        self._on_moving_again()
        return ReportPart(tuple(replace(report.findings[0], severity="warning") for report in self._reports.values()))

    def behind(self, output: ReportPart) -> ReportPart:
        """The failure in the job's output, with the job's last standstill if that explains it."""
        states, failure = self.watcher.last_seen.before_a_timeout(), output.failure
        if states is None or not states.watched_seconds or failure is None:
            return output
        # A lost connection or a bare exit code says that a rank died, and a pause before that need not be why.
        if failure.tier >= Tier.ECHO and not states.is_overdue:
            return output
        hang = judge_ranks(states, self._case(), self._options, self._catalog)
        if failure.problem and failure.problem.is_a_lost_peer and not hang.has_an_error:
            return output  # However long it has lasted, a wait that may be healthy ends no other rank.
        return fold_hang_into(output, hang) if causes_among(hang.findings, failure) else output

    def _judge(self, states: RankStates, names: Sequence[str] = (), untested: Sequence[str] = ()) -> Report:
        return hang_report(
            states, self._case(), self._options, self._catalog, names, ReportPart(untested=tuple(untested))
        )

    def _on_report(self, standstill: Standstill) -> bool:
        """Print what is new, and end the job if that is due. Return whether this standstill needs no further report."""
        report = standstill.report
        with self._acting:
            first = report.findings[0]
            news = (standstill.since, first.code, first.severity, tuple(first.ranks))
            is_new, was_explained = news not in self._said, first.code in self._reports
            self._said.add(news)
            self._reports[first.code] = report
            if report.shows_a_hang:
                return self._on_hang(standstill, is_new)
            if is_new:
                self._publish(report, in_one_line=was_explained)
            return False

    def _on_hang(self, standstill: Standstill, is_new: bool) -> bool:
        alive = standstill.states.with_signs_of_life()
        if self._flags.kills_on_hang and self.command_pid and not alive:
            self._publish(standstill.report)
            say("ddpdoctor: ending the job, as --on-hang kill asks.")
            self.killed_for = standstill.report
            end_job(standstill.own_pids or [self.command_pid])
            return True
        if is_new:
            self._publish(standstill.report)
            say(f"ddpdoctor: the job is left running. {self._why_it_is_left_running(alive)}")
        return not self._flags.kills_on_hang

    def _why_it_is_left_running(self, alive: Sequence[SeenRank]) -> str:
        if not alive:
            return "`--on-hang kill` would end it."
        who, signs = named([rank.who for rank in alive]), alive[0].state.describe_life() or "work"
        return f"`--on-hang kill` ends no job with signs of life, and there are some on {who}: {signs}."

    def _publish(self, report: Report, in_one_line: bool = False) -> None:
        """Print a report, and save it now, since the scheduler may kill the doctor with the job."""
        self._awaits_movement = True
        if in_one_line:
            say(f"ddpdoctor: another wait ({report.findings[0].code}). {report.findings[0].summary}")
        elif report.verdict == "warnings":
            write_findings(report.findings, sys.stderr, self._output.verbose)
        else:
            write_report(report, sys.stderr, self._output.verbose)
        with contextlib.suppress(UsageError):  # The last report will say so.
            self._output.save(report)

    def _on_moving_again(self) -> None:
        if self._awaits_movement:
            say("ddpdoctor: the job moved again after that wait.")
        self._awaits_movement = False
