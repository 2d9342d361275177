"""What is kept of one run in one log, in memory that doesn't grow with its length."""

from __future__ import annotations

import re
from typing import Hashable, Iterator

from ddpdoctor.logs.events import Form, LogEvent
from ddpdoctor.logs.hang_traces import HangTraces
from ddpdoctor.logs.launcher import LauncherRecord
from ddpdoctor.logs.passages import Passage
from ddpdoctor.logs.ranks import RankId, RankKind, RankNumbering
from ddpdoctor.logs.timeline import Timeline
from ddpdoctor.model.signature import Tier

MAX_REPORTS = 50_000


class ParsedLog:
    """Takes in passages. Of each kind of event it keeps a few, and which ranks reported it."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.numbering = RankNumbering()
        self.launcher = LauncherRecord(self.numbering)
        self.hang_traces = HangTraces()
        self.timeline = Timeline()
        self.script = ""
        """The name of the user's script, if a traceback shows it."""
        self._events: dict[Hashable, tuple[LogEvent, LogEvent, LogEvent]] = {}
        """For each kind: the first, the first since the job last trained, and the last."""
        self._reports: dict[tuple[Hashable, RankId | None], tuple[int, int]] = {}
        """For each error and rank: the last line on which it reported that error, and how often it did."""
        self._witnesses: set[RankId | None] = set()
        self._last_words: LogEvent | None = None

    def take(self, passage: Passage) -> None:
        """Take in the next passage."""
        self.launcher.read(passage.text)
        self.hang_traces.read(passage)
        for ranks in {line.ranks for line in passage.lines}:
            if ranks and ranks[0].kind is RankKind.GLOBAL:
                for rank in ranks:
                    self.numbering.learn(ranks[0].number, rank)
        self.script = self.script or next(_scripts_in(passage), "")
        for event in self.timeline.read(passage):
            # How a rank ended says nothing if it was the launcher that ended it.
            if event.is_a_sign or not self.launcher.has_terminated(event.matched):
                self._keep(event)
        self._last_words = passage.last_words and passage.last_words._replace(
            ordinary_before=self.timeline.ordinary_lines
        )

    def forget_before(self, line: int) -> None:
        """Drop the events before this line, which are an earlier run's."""
        self._reports = {key: report for key, report in self._reports.items() if report[0] >= line}
        self._events = {
            kind: (first if first.line >= line else last, live if live.line >= line else last, last)
            for kind, (first, live, last) in self._events.items()
            if last.line >= line
        }

    def has_a_launchers_end(self) -> bool:
        """Whether a launcher or a scheduler reports a failure."""
        return self.launcher.first_exit is not None or any(event.is_a_sign for event in self.events())

    def has_a_second_rank(self) -> bool:
        return self.numbering.highest > 0 or any(rank and rank.number for _, rank in self._reports)

    def events(self) -> list[LogEvent]:
        """The events that were kept, in the order of the log."""
        kept = {id(event): event for events in self._events.values() for event in events}
        return sorted(filter(None, [*kept.values(), self._last_words]), key=lambda event: event.line)

    def reporters_of(self, event: LogEvent, survived: bool) -> list[RankId | None]:
        """The ranks that reported the same error as `event`, with None for a report that names no rank.

        None comes twice if there are several of those. A rank that trained on afterwards counts only with `survived`.
        """
        error, reporters = error_of(event), []
        for (reported, rank), (line, times) in self._reports.items():
            if reported == error and (survived or not self.timeline.trained_on_after(line)):
                reporters.append(rank and self.numbering.resolve(rank))
                if rank is None and times > 1:
                    reporters.append(None)
        return reporters

    def witnesses(self) -> set[RankId | None]:
        """The ranks that reported a timeout or a lost connection, with None for a report that names no rank."""
        return {rank and self.numbering.resolve(rank) for rank in self._witnesses}

    def _keep(self, event: LogEvent) -> None:
        """Make `event` the last of its kind, and record who reported it."""
        kind = (event.problem, event.signature, event.tier, event.form, event.was_caught, bool(event.user_frame))
        first, live, _ = self._events.get((*kind, *event.details), (event, event, event))
        if self.timeline.trained_on_after(live.line):
            live = event
        self._events[(*kind, *event.details)] = first, live, event
        if event.reports_a_wait and event.tier != Tier.NOISE and len(self._witnesses) < MAX_REPORTS:
            self._witnesses.add(event.rank)
        report = (error_of(event), event.rank)
        if report in self._reports or len(self._reports) < MAX_REPORTS:
            _, times = self._reports.get(report, (0, 0))
            self._reports[report] = (event.line, times + 1)


def _scripts_in(passage: Passage) -> Iterator[str]:
    for exception in passage.exceptions:
        for frame, _ in exception.frames[:3]:
            if frame.function == "<module>" and frame.is_users:
                yield frame.posix_path.rpartition("/")[2]


def error_of(event: LogEvent) -> Hashable:
    """What is equal between the reports of one error by several ranks, whose numbers differ."""
    text = event.details["type"] + event.details["error"].partition("\n")[0] if event.is_catch_all else ""
    return event.problem, event.tier, event.form is Form.WARNING, event.reports_a_wait, re.sub(r"\d+", "", text)
