"""Reads a log that may hold several runs of a job, or several stages of a script, and picks the one to explain."""

from __future__ import annotations

import re
from typing import Iterable, Iterator, NamedTuple

from ddpdoctor.logs.blocks import Block
from ddpdoctor.logs.diagnosis import diagnose
from ddpdoctor.logs.environment import LogEnvironment
from ddpdoctor.logs.events import Form, LogEvent
from ddpdoctor.logs.lines import lines_of
from ddpdoctor.logs.matching import LogRules
from ddpdoctor.logs.parsed_log import ParsedLog, error_of
from ddpdoctor.logs.passages import Passage
from ddpdoctor.logs.prefilter import Prefilter, excerpts
from ddpdoctor.logs.run_starts import Mark, RunStart, RunStarts
from ddpdoctor.logs.timestamps import seconds_between
from ddpdoctor.model.signature import Tier

SECONDS_BETWEEN_STAGES = 600
LINES_FURTHER = 50
MISSING_CHECKPOINT = (
    r"(?i)(?=.*(?:No such file|not exist|not found|no file named|(?:can'?t|not) find))"
    r".*(?:checkpoint|ckpt|\.pth?\b|\.bin\b|\.safetensors|config\.json)"
)


class Runs(NamedTuple):
    """What one log comes to."""

    log: ParsedLog
    """The last run, with any stages that only followed from its failure."""
    first_line: int = 1
    earlier_failure: LogEvent | None = None
    """The cause of the last run before it that failed."""
    later_failure: LogEvent | None = None
    """The cause with which a later stage of its script failed."""


def read_log(
    name: str, blocks: Iterable[Block], rules: LogRules, environment: LogEnvironment, caught: bool = False
) -> Runs:
    """Read a log once, front to back. With `caught`, the process is known to have survived every Python exception."""
    runs = Runs(ParsedLog(name, rules.inconclusive))
    later: tuple[RunStart, ParsedLog, ParsedLog] | None = None
    for start, passage in _passages(name, blocks, rules, environment, caught):
        if start and later and later[0].mark is Mark.MORE_OUTPUT and not diagnose([later[2]]).failed:
            # That output was only the first of the run whose start is now marked.
            later = start._replace(line=later[0].line), *later[1:]
        elif start:
            runs = _chosen(runs, *later) if later else runs
            later = start, runs.log.copy(), ParsedLog(name, rules.inconclusive)
        # Whether the new start is a run of its own shows only at its end, so it is kept both ways.
        for log in later[1:] if later else [runs.log]:
            log.take(passage)
    return _last_of_one_process(_chosen(runs, *later) if later else runs)


def _passages(
    name: str, blocks: Iterable[Block], rules: LogRules, environment: LogEnvironment, caught: bool
) -> Iterator[tuple[RunStart | None, Passage]]:
    """Yield the log's passages, each with the start that it begins with, if any."""
    starts = RunStarts()
    prefilter = Prefilter(lambda: [*rules.needles(), *starts.needles()])
    for excerpt in excerpts(blocks, prefilter):
        passage = Passage.parse(name, lines_of(excerpt), rules, caught)
        environment.read(passage.text, passage.frames)
        start = None
        for next_start in starts.find(passage):
            before, passage = passage.split(next_start.line)
            yield start, before
            start = next_start
            prefilter.forget()
        yield start, passage


def _chosen(runs: Runs, start: RunStart, together: ParsedLog, later: ParsedLog) -> Runs:
    """Choose between the later part as a run of its own, and both parts `together`."""
    earlier = diagnose([runs.log])
    is_cleaning_up = start.mark is Mark.TRACEBACK and not later.launcher.first_exit
    if is_cleaning_up or _is_another_node(runs.log, start, later):
        return runs._replace(log=together)
    if earlier.failed and not _is_a_new_run(runs.log, start, later):
        cause = diagnose([later]).cause
        ended_a_program = cause is not None and cause.tier == Tier.CAUSE and cause.program_exit is not None
        return runs._replace(log=together, later_failure=cause if ended_a_program else runs.later_failure)
    failure = earlier.cause or next(iter(earlier.support), None)
    return Runs(later, start.line, failure if earlier.failed else runs.earlier_failure)


def _last_of_one_process(runs: Runs) -> Runs:
    """Split a log without a launcher or a second rank at its last fatal traceback, since a process ends only once."""
    log, events = runs.log, runs.log.events()
    exits = [event.program_exit for event in events if event.program_exit]
    ranks = {event.rank.number for event in events if event.rank} | {max(0, log.numbering.highest)}
    if len(exits) < 2 or ranks != {0} or log.launcher.first_exit or any(map(log.is_a_sign, events)):
        return runs
    start = exits[-1].first_line
    last_run = log.between(start)
    earlier, last = diagnose([log.between(0, start)]).cause, diagnose([last_run]).cause
    if not (earlier and last and exits[0] != exits[-1]) or error_of(earlier) == error_of(last):
        return runs
    if earlier.tier != Tier.CAUSE or last.tier != Tier.CAUSE:  # One of several ranks may have waited for the other.
        return runs
    if exits[0].script != exits[-1].script:
        return runs._replace(later_failure=last)
    return Runs(last_run, start - 1, earlier)


def _is_another_node(earlier: ParsedLog, start: RunStart, later: ParsedLog) -> bool:
    """Whether the two ran side by side, as the outputs of two nodes that were pasted one after the other did."""
    one, two = earlier.numbering, later.numbering
    nodes = {earlier.launcher.node, later.launcher.node} - {None}
    hosts = {earlier.launcher.host, later.launcher.host} - {None}
    gap = seconds_between(earlier.timeline.last_time, later.timeline.first_time)
    overlap = gap is not None and gap < -1
    have_other_ranks = min(one.highest, two.highest) >= 0 and (one.highest < two.lowest or two.highest < one.lowest)
    is_elsewhere = len(hosts) > 1 and (have_other_ranks or start.mark in (Mark.MORE_OUTPUT, Mark.TRACEBACK))
    return overlap or len(nodes) > 1 or is_elsewhere


def _is_a_new_run(failed: ParsedLog, start: RunStart, later: ParsedLog) -> bool:
    """Whether what came after a failure stands on its own, and doesn't only follow from it."""
    diagnosis, is_marked = diagnose([later]), start.mark is not Mark.MORE_OUTPUT
    has_trained = later.timeline.trained_on_after(0)
    gap = seconds_between(failed.timeline.last_time, later.timeline.first_time) or 0
    if not (is_marked or start.follows_an_end):
        # Only an exception came before it. A launcher's end would show that to have been one of several ranks'.
        has_a_launcher = later.launcher.first_exit or any(later.is_a_sign(each) for each in later.events())
        if not diagnosis.failed or (has_a_launcher and not has_trained):
            return not diagnosis.failed and later.timeline.ordinary_lines > later.timeline.buffered_lines
        has_trained = has_trained and later.timeline.ordinary_lines > later.timeline.buffered_lines
    if not diagnosis.failed:
        got_further = later.timeline.ordinary_lines > failed.timeline.ordinary_lines + LINES_FURTHER
        has_restarted = start.mark is Mark.OPENING and (got_further or gap > SECONDS_BETWEEN_STAGES)
        return has_trained or later.timeline.has_filled_a_bar or has_restarted
    if is_marked and (gap > SECONDS_BETWEEN_STAGES or (has_trained and start.follows_an_end)):
        return True
    # What a process flushes as it dies has the opening too, but with its old times.
    has_begun_again = start.mark is Mark.EDITED or (start.mark is Mark.OPENING and gap > 0 and not start.follows_an_end)
    if has_begun_again and failed.script and failed.script == later.script:
        return True
    cause = diagnosis.cause
    if cause is None or cause.reports_a_wait or cause.form == Form.WARNING:
        return False
    if has_trained and (start.follows_an_end or not is_marked):
        return True
    if is_marked:
        is_its_own = cause.tier != Tier.ECHO or cause.ends_the_job
    else:
        is_its_own = cause.tier == Tier.CAUSE and bool(cause.signature or cause.user_frame)
    is_another_stage = len({failed.script, later.script} - {""}) > 1
    lacks_a_checkpoint = any(re.match(MISSING_CHECKPOINT, quote.text) for quote in cause.quotes)
    return is_its_own and not (is_another_stage or lacks_a_checkpoint)
