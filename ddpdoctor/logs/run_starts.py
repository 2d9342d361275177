"""Finds the lines of a log at which a job may start again, or a script may start its next stage."""

from __future__ import annotations

import enum
import re
from typing import Iterator, NamedTuple

from ddpdoctor.logs.endings import says_finished
from ddpdoctor.logs.events import Form, LogEvent, ProgramExit
from ddpdoctor.logs.launcher import failed_process_in
from ddpdoctor.logs.lines import Line
from ddpdoctor.logs.messages import Message
from ddpdoctor.logs.passages import Passage
from ddpdoctor.logs.timeline import is_a_step, is_ordinary
from ddpdoctor.logs.tracebacks import PROGRESS
from ddpdoctor.model.signature import Tier

# What a launcher prints once, before it starts the ranks.
BANNERS = (
    "Setting OMP_NUM_THREADS environment variable for each process",
    "The module torch.distributed.launch is deprecated",
    "The following values were not passed to `accelerate launch`",
    "Unable to find hostfile, will proceed with training with local resources only",
    "will restart worker group",
)
# This many ordinary lines are more than a launcher's summary, or than what stands between chained exceptions.
LINES_AFTER_AN_END, LINES_AFTER_AN_EXCEPTION = 15, 3
OPENING_LINES = 2
MIN_LETTERS = 8
MAX_SHAPE_LENGTH = 60
TRACEBACK_SHAPE = "Tracebackmostrecentcalllast"
NOT_A_WORD = (
    r"(?i)\b(?:mon|tue|wed|thu|fri|sat|sun|jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec|[ap]m)\b|\w*\d\w*|\W|_"
)


class Mark(enum.Enum):
    """What shows a start."""

    OPENING = enum.auto()
    """The log's first lines recur."""
    BANNER = enum.auto()
    EDITED = enum.auto()
    """A traceback shows the script's call on another line than an earlier traceback did."""
    TRACEBACK = enum.auto()
    """A program ends in a traceback, though its launcher has already reported the job's failure."""
    MORE_OUTPUT = enum.auto()
    """Only that output goes on after a failure. It may be that of the job's other ranks, or was only flushed late."""


class RunStart(NamedTuple):
    """A line at which something starts anew."""

    line: int
    mark: Mark
    follows_an_end: bool
    """A launcher, a scheduler or the job itself had said that the job was over."""


class _RunSoFar:
    """What has happened since the last marked start."""

    def __init__(self) -> None:
        self.has_ended = self.has_trained = self.launcher_has_failed = False
        self.exception: LogEvent | None = None
        """The last that ended a process without a rank."""
        self.reopened_at: int | None = None
        """The line at which the log's first line recurred, if nothing else has followed."""
        self.since_the_failure: list[int] | None = None
        """The lines of ordinary output since a process last failed, until they make a start."""
        self._last_line = 0

    def take_event(self, event: LogEvent) -> None:
        ended_a_process = event.form == Form.EXCEPTION and not (event.was_caught or event.rank)
        if ended_a_process:
            self.exception = event
        if ended_a_process or event.ends_the_job:
            self.since_the_failure, self._last_line = [], event.line
        self.has_ended |= event.ends_the_job
        self.launcher_has_failed |= failed_process_in(event.matched) is not None

    def take_output(self, message: Message) -> RunStart | None:
        """Return a start once enough output has followed a failure."""
        self.has_ended = self.has_ended or says_finished(message.text)
        self.has_trained = self.has_trained or is_a_step(message)
        lines = self.since_the_failure
        if lines is None or message.line.number <= self._last_line or not is_ordinary(message):
            return None
        self._last_line = message.line.number
        lines.append(self._last_line)
        if len(lines) < (LINES_AFTER_AN_END if self.has_ended else LINES_AFTER_AN_EXCEPTION):
            return None
        self.since_the_failure = None
        return RunStart(lines[0], Mark.MORE_OUTPUT, self.has_ended)


class RunStarts:
    """Follows the passages of one log."""

    def __init__(self) -> None:
        self._opening: list[str] = []
        """The shapes of the log's first two lines that have one."""
        self._run = _RunSoFar()

    def needles(self) -> list[str]:
        """Texts that mark a start."""
        return [*BANNERS, *self._opening]

    def find(self, passage: Passage) -> Iterator[RunStart]:
        """Yield the starts in the next passage."""
        output = {message.line: message for message in passage.messages if not message.exception}
        exits = {event.program_exit.first_line: event for event in passage.events if event.program_exit}
        events = list(reversed(passage.events))
        for line in passage.lines:
            if not line.is_own:
                continue
            start = self._opening_at(line) or self._banner_at(line) or self._traceback_of(exits.get(line.number))
            if start:
                self._run = _RunSoFar()
            elif line in output:
                start = self._run.take_output(output[line])
            if start:
                yield start
            while events and events[-1].line <= line.number:
                self._run.take_event(events.pop())

    def _opening_at(self, line: Line) -> RunStart | None:
        """Learn the opening, or find it again.

        Ranks print it one after the other, so it is a start only after an end or, if it recurs whole, after an
        exception. An opening that is itself a traceback has to recur whole, and after an end.
        """
        run = self._run
        is_opening = len(self._opening) < OPENING_LINES and not run.has_ended
        shape = _shape_of(line.text) if is_opening or run.has_ended or run.exception else ""
        if not shape:
            return None
        if is_opening and shape not in self._opening:
            self._opening.append(shape)
            return None
        is_a_traceback = self._opening[:1] == [TRACEBACK_SHAPE]
        first, run.reopened_at = run.reopened_at, None
        if self._opening[:1] == [shape]:
            run.reopened_at = first or line.number
            return RunStart(line.number, Mark.OPENING, True) if run.has_ended and not is_a_traceback else None
        may_start = run.has_ended if is_a_traceback else run.exception is not None
        recurs_whole = may_start and self._opening[1:] == [shape]
        return RunStart(first, Mark.OPENING, run.has_ended) if first and recurs_whole else None

    def _banner_at(self, line: Line) -> RunStart | None:
        run = self._run
        is_a_start = (run.has_ended or run.has_trained) and any(banner in line.text for banner in BANNERS)
        return RunStart(line.number, Mark.BANNER, run.has_ended) if is_a_start else None

    def _traceback_of(self, event: LogEvent | None) -> RunStart | None:
        """`event` is the exception whose traceback has its first frame on this line, if it ended a program."""
        run = self._run
        if event is None or event.program_exit is None:
            return None
        if run.exception and not event.rank and _was_edited(run.exception.program_exit, event.program_exit):
            return RunStart(event.program_exit.first_line, Mark.EDITED, run.has_ended)
        if event.tier == Tier.CAUSE and run.launcher_has_failed and run.since_the_failure is not None:
            return RunStart(event.program_exit.first_line - 1, Mark.TRACEBACK, True)
        return None


def _was_edited(earlier: ProgramExit | None, later: ProgramExit) -> bool:
    """Whether one script calls the same function from another line."""
    if earlier is None or not later.called:
        return False
    return (earlier.script, earlier.called) == (later.script, later.called) and earlier.call_line != later.call_line


def _shape_of(text: str) -> str:
    """The line without what changes from run to run, or "" if it is a step or has too little left."""
    shape = re.sub(NOT_A_WORD, "", text[: 4 * MAX_SHAPE_LENGTH])[:MAX_SHAPE_LENGTH]
    return shape if len(shape) >= MIN_LETTERS and not PROGRESS.search(text, 0, 300) else ""
