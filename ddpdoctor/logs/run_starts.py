"""Finds the lines of a log at which a job starts again, or a script starts its next stage."""

from __future__ import annotations

import enum
import re
from typing import Iterator, NamedTuple

from ddpdoctor.logs.endings import says_finished
from ddpdoctor.logs.events import Form
from ddpdoctor.logs.launcher import failed_process_in
from ddpdoctor.logs.lines import Line
from ddpdoctor.logs.passages import Passage
from ddpdoctor.logs.timeline import is_a_step, is_ordinary
from ddpdoctor.logs.tracebacks import HEADER, PROGRESS
from ddpdoctor.model.signature import Tier

# What a launcher prints once, before it starts the ranks.
BANNERS = (
    "Setting OMP_NUM_THREADS environment variable for each process",
    "The module torch.distributed.launch is deprecated",
    "The following values were not passed to `accelerate launch`",
    "Unable to find hostfile, will proceed with training with local resources only",
    "will restart worker group",
)
OPENING_LINES = 2
# This many ordinary lines are more than a launcher's summary, or than what stands between chained exceptions.
LINES_AFTER_AN_END, LINES_AFTER_AN_EXCEPTION = 15, 3
MIN_LETTERS = 8
MAX_SHAPE_LENGTH = 60
NOT_A_WORD = (
    r"(?i)\b(?:mon|tue|wed|thu|fri|sat|sun|jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec|[ap]m)\b|\w*\d\w*|\W|_"
)


class Mark(enum.Enum):
    """What shows a start."""

    OPENING = enum.auto()
    """The log's first lines recur."""
    BANNER = enum.auto()
    EDITED = enum.auto()
    """A traceback shows the script's call on another line than an earlier one did."""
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


class RunStarts:
    """Follows the passages of one log.

    Ranks print the same opening one after the other, and a process flushes it as it dies. So it counts as a start only
    after a stated end or, if it recurs whole, after an exception that ended a process without a rank.
    """

    def __init__(self) -> None:
        self._opening: list[str] = []
        self._has_ended = self._has_raised = self._has_trained = self._launcher_has_failed = False
        self._entry_point: tuple[str, str, int] | None = None
        """The file, the source and the line with which the last traceback of a whole process began."""
        self._repeated_at: int | None = None
        """The line at which the opening's first line recurred, if nothing else has followed."""
        self._since_the_failure: list[int] | None = None
        """The lines of ordinary output since a process last failed, until they make a start."""

    def needles(self) -> list[str]:
        """Texts that mark a start."""
        return [*BANNERS, *self._opening]

    def find(self, passage: Passage) -> Iterator[RunStart]:
        """Yield the starts in the next passage."""
        plain = [each for each in passage.messages if each.line.is_own and not each.exception]
        failures = {each.line for each in passage.events if each.ends_the_job}
        ends = failures | {each.line.number for each in plain if says_finished(each.text)}
        exceptions = (each for each in passage.events if each.form == Form.EXCEPTION)
        raised = {each.line for each in exceptions if not (each.was_caught or each.rank)}
        steps = {each.line.number for each in plain if is_a_step(each)}
        is_after_a_failure = failures or raised or self._since_the_failure is not None
        ordinary = {each.line.number for each in plain if is_ordinary(each)} if is_after_a_failure else ()
        edited = set(self._tracebacks_of_an_edited_script(passage))
        causes = (event for event in passage.events if event.tier == Tier.CAUSE)
        exits = {event.program_exit.first_line for event in causes if event.program_exit}
        reports = {event.line for event in passage.events if failed_process_in(event.matched)}
        for line in (each for each in passage.lines if each.is_own):
            start = self._start_at(line) or self._start_at_a_frame(line.number, edited, exits)
            if start:
                self._has_ended = self._has_raised = self._has_trained = self._launcher_has_failed = False
                self._repeated_at = self._since_the_failure = None
                yield start
            elif line.number in failures or line.number in raised:
                self._since_the_failure = []
            elif self._since_the_failure is not None and line.number in ordinary:
                self._since_the_failure.append(line.number)
                if len(self._since_the_failure) >= (
                    LINES_AFTER_AN_END if self._has_ended else LINES_AFTER_AN_EXCEPTION
                ):
                    yield RunStart(self._since_the_failure[0], Mark.MORE_OUTPUT, self._has_ended)
                    self._since_the_failure = None
            self._has_ended |= line.number in ends
            self._has_raised |= line.number in raised
            self._has_trained |= line.number in steps
            self._launcher_has_failed |= line.number in reports

    def _start_at_a_frame(self, number: int, edited: set[int], exits: set[int]) -> RunStart | None:
        """`edited` and `exits` have the first lines of tracebacks: of an edited script, and of any program's end."""
        if number in edited and self._has_raised:
            return RunStart(number, Mark.EDITED, self._has_ended)
        if number in exits and self._launcher_has_failed and self._since_the_failure is not None:
            return RunStart(number - 1, Mark.TRACEBACK, True)
        return None

    def _tracebacks_of_an_edited_script(self, passage: Passage) -> Iterator[int]:
        """Yield the lines of their first frames."""
        for exception in passage.exceptions:
            for frame, line in exception.frames[:1]:
                if frame.function == "<module>" and exception.first_source and line.is_own and not line.rank:
                    earlier, self._entry_point = self._entry_point, (frame.path, exception.first_source, frame.line)
                    if earlier and earlier[:2] == self._entry_point[:2] and earlier != self._entry_point:
                        yield line.number

    def _start_at(self, line: Line) -> RunStart | None:
        is_opening = len(self._opening) < OPENING_LINES and not self._has_ended
        shape = _shape_of(line) if is_opening or self._has_ended or self._has_raised else ""
        if is_opening and shape and shape not in self._opening:
            self._opening.append(shape)
            return None
        repeats = self._opening[:1] == [shape]
        opens_with_a_traceback = self._opening[:1] == [_letters(HEADER)]
        if repeats and self._has_ended and not opens_with_a_traceback:
            return RunStart(line.number, Mark.OPENING, True)
        if (self._has_ended or self._has_trained) and any(banner in line.text for banner in BANNERS):
            return RunStart(line.number, Mark.BANNER, self._has_ended)
        if not shape:
            return None
        first, self._repeated_at = self._repeated_at, (self._repeated_at or line.number) if repeats else None
        if first and self._opening[1:] == [shape] and (self._has_ended or not opens_with_a_traceback):
            return RunStart(first, Mark.OPENING, self._has_ended)
        return None


def _shape_of(line: Line) -> str:
    """The line without what changes from run to run, or "" if it is a step or has too little left."""
    shape = _letters(line.text)
    return shape if len(shape) >= MIN_LETTERS and not PROGRESS.search(line.text, 0, 300) else ""


def _letters(text: str) -> str:
    return re.sub(NOT_A_WORD, "", text[: 4 * MAX_SHAPE_LENGTH])[:MAX_SHAPE_LENGTH]
