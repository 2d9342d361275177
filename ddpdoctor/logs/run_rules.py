"""Decides whether what follows a start in a log is a new run, or more of the job before it."""

from __future__ import annotations

import enum
import re
from typing import Callable, NamedTuple

from ddpdoctor.logs.diagnosis import diagnose
from ddpdoctor.logs.events import Form, LogEvent
from ddpdoctor.logs.parsed_log import ParsedLog
from ddpdoctor.logs.run_starts import Mark, RunStart
from ddpdoctor.logs.timestamps import Timestamp, seconds_between
from ddpdoctor.model.signature import Tier

SECONDS_BETWEEN_STAGES = 600
MISSING_CHECKPOINT = (
    r"(?i)(?=.*(?:No such file|not exist|not found|no file named|(?:can'?t|not) find))"
    r".*(?:checkpoint|ckpt|\.pth?\b|\.bin\b|\.safetensors|config\.json)"
)


class Relation(enum.Enum):
    """What the part of a log after a start is to the part before."""

    NEW_RUN = enum.auto()
    SAME_JOB = enum.auto()
    LATER_STAGE = enum.auto()
    """Another command of the same shell script, whose error may only follow from the first."""


class Earlier(NamedTuple):
    """What a log had shown when the start came."""

    failed: bool
    failure: LogEvent | None
    last_time: Timestamp | None
    script: str
    node: int | None
    host: str | None
    ranks: range

    @classmethod
    def of(cls, log: ParsedLog) -> Earlier:
        diagnosis, launcher = diagnose([log]), log.launcher
        place = launcher.node, launcher.host, log.numbering.seen
        return cls(diagnosis.failed, diagnosis.lead, log.timeline.last_time, log.script, *place)


class Sequel:
    """The part of a log from one start to the next, measured against what came before it."""

    def __init__(self, earlier: Earlier, start: RunStart, log: ParsedLog) -> None:
        diagnosis = diagnose([log])
        self.earlier, self.start, self.log = earlier, start, log
        self.failed, self.cause = diagnosis.failed, diagnosis.cause
        self.is_marked = start.mark is not Mark.MORE_OUTPUT
        self.seconds_later = seconds_between(earlier.last_time, log.timeline.first_time)
        self.has_trained = log.timeline.trained_on_after(0)

    def relation(self) -> Relation:
        """The first rule that applies decides."""
        return next((relation for applies, relation in RULES if applies(self)), Relation.NEW_RUN)


def _is_another_nodes_output(sequel: Sequel) -> bool:
    """The outputs of two nodes may have been pasted one after the other. A job may also be run again elsewhere."""
    nodes = {sequel.earlier.node, sequel.log.launcher.node} - {None}
    hosts = {sequel.earlier.host, sequel.log.launcher.host} - {None}
    has_no_opening = sequel.start.mark in (Mark.MORE_OUTPUT, Mark.TRACEBACK)
    one, two = sequel.earlier.ranks, sequel.log.numbering.seen
    has_other_ranks = bool(one and two) and (one.stop <= two.start or two.stop <= one.start)
    return sequel.seconds_later < -1 or len(nodes) > 1 or (len(hosts) > 1 and (has_no_opening or has_other_ranks))


def _is_a_wrappers_traceback(sequel: Sequel) -> bool:
    return sequel.start.mark is Mark.TRACEBACK and not sequel.log.launcher.first_exit


def _follows_no_failure(sequel: Sequel) -> bool:
    return not sequel.earlier.failed


def _starts_much_later(sequel: Sequel) -> bool:
    return sequel.is_marked and sequel.seconds_later > SECONDS_BETWEEN_STAGES


def _starts_the_script_again(sequel: Sequel) -> bool:
    """What a process flushes as it dies has the opening too, but with its old times."""
    start = sequel.start
    has_a_new_opening = start.mark is Mark.OPENING and sequel.seconds_later > 0 and not start.follows_an_end
    return (start.mark is Mark.EDITED or has_a_new_opening) and sequel.earlier.script == sequel.log.script != ""


def _was_flushed_as_the_job_died(sequel: Sequel) -> bool:
    """After one process's exception come the output that the job had buffered, and its launcher's last words."""
    log = sequel.log
    if sequel.start.follows_an_end or log.timeline.ordinary_lines > log.timeline.buffered_lines:
        return False
    return log.has_a_launchers_end() or not (sequel.is_marked or sequel.failed)


def _works_and_does_not_fail(sequel: Sequel) -> bool:
    timeline = sequel.log.timeline
    may_be_work = sequel.start.mark is Mark.OPENING or not sequel.start.follows_an_end
    has_printed_much = may_be_work and timeline.ordinary_lines > timeline.buffered_lines
    return not sequel.failed and (sequel.has_trained or timeline.has_filled_a_bar or has_printed_much)


def _trains_after_an_end(sequel: Sequel) -> bool:
    return sequel.has_trained and sequel.is_marked and sequel.start.follows_an_end


def _has_no_error_of_its_own(sequel: Sequel) -> bool:
    cause = sequel.cause
    if cause is None or cause.reports_a_wait or cause.form == Form.WARNING:
        return True
    if sequel.has_trained:
        return False
    if sequel.is_marked:
        return cause.tier == Tier.ECHO and not cause.ends_the_job
    return cause.tier != Tier.CAUSE or not (cause.signature or cause.user_frame)


def _is_a_later_stage(sequel: Sequel) -> bool:
    """A shell script goes on after a failure: it runs another script, or misses the checkpoint of the first."""
    runs_another_script = len({sequel.earlier.script, sequel.log.script} - {""}) > 1
    quotes = sequel.cause.quotes if sequel.cause else ()
    misses_a_checkpoint = any(re.match(MISSING_CHECKPOINT, quote.text) for quote in quotes)
    return not sequel.has_trained and (runs_another_script or misses_a_checkpoint)


RULES: tuple[tuple[Callable[[Sequel], bool], Relation], ...] = (
    (_is_another_nodes_output, Relation.SAME_JOB),
    (_is_a_wrappers_traceback, Relation.SAME_JOB),
    (_follows_no_failure, Relation.NEW_RUN),
    (_starts_much_later, Relation.NEW_RUN),
    (_starts_the_script_again, Relation.NEW_RUN),
    (_was_flushed_as_the_job_died, Relation.SAME_JOB),
    (_works_and_does_not_fail, Relation.NEW_RUN),
    (_trains_after_an_end, Relation.NEW_RUN),
    (_has_no_error_of_its_own, Relation.SAME_JOB),
    (_is_a_later_stage, Relation.LATER_STAGE),
)
