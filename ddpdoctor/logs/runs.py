"""Reads a log that may hold several runs of a job, or several stages of a script, and picks the one to explain."""

from __future__ import annotations

from typing import Iterable, Iterator, NamedTuple

from ddpdoctor.logs.blocks import Block
from ddpdoctor.logs.diagnosis import diagnose
from ddpdoctor.logs.environment import LogEnvironment
from ddpdoctor.logs.events import LogEvent
from ddpdoctor.logs.lines import lines_of
from ddpdoctor.logs.matching import LogRules
from ddpdoctor.logs.parsed_log import ParsedLog, error_of
from ddpdoctor.logs.passages import Passage
from ddpdoctor.logs.prefilter import Prefilter, excerpts
from ddpdoctor.logs.run_rules import Earlier, Relation, Sequel
from ddpdoctor.logs.run_starts import RunStart, RunStarts
from ddpdoctor.model.signature import Tier


class Runs(NamedTuple):
    """What one log comes to."""

    log: ParsedLog
    """The last run, with any stages that only followed from its failure."""
    first_line: int = 1
    earlier_failure: LogEvent | None = None
    """The cause of the last run before it that failed."""
    later_failure: LogEvent | None = None
    """The cause with which a later stage of its script failed."""


def read_log(name: str, blocks: Iterable[Block], rules: LogRules, environment: LogEnvironment) -> Runs:
    """Read a log once, front to back."""
    runs = Runs(ParsedLog(name))
    later: tuple[Earlier, RunStart, ParsedLog] | None = None
    for start, passage in _passages(name, blocks, rules, environment):
        sequel = Sequel(*later) if start and later else None
        if start and sequel and not (sequel.is_marked or sequel.failed):
            # That output was only the first of the run whose start is now marked.
            later = sequel.earlier, start._replace(line=sequel.start.line), sequel.log
        elif start:
            runs = _chosen(runs, sequel) if sequel else runs
            later = Earlier.of(runs.log), start, ParsedLog(name)
        # Whether a start begins a run of its own shows only at its end, so what follows is read both ways.
        runs.log.take(passage)
        if later:
            later[2].take(passage)
    return _last_of_one_process(_chosen(runs, Sequel(*later)) if later else runs)


def _passages(
    name: str, blocks: Iterable[Block], rules: LogRules, environment: LogEnvironment
) -> Iterator[tuple[RunStart | None, Passage]]:
    """Yield the log's passages, each with the start that it begins with, if any."""
    starts = RunStarts()
    prefilter = Prefilter(lambda: [*rules.needles(), *starts.needles()])
    for excerpt in excerpts(blocks, prefilter):
        passage = Passage.parse(name, lines_of(excerpt), rules)
        environment.read(passage.text, passage.frames)
        start = None
        for next_start in starts.find(passage):
            before, passage = passage.split(next_start.line)
            yield start, before
            start = next_start
            prefilter.forget()
        yield start, passage


def _chosen(runs: Runs, sequel: Sequel) -> Runs:
    """Choose between the sequel as a run of its own, and `runs`, which has read the sequel too."""
    earlier, relation = sequel.earlier, sequel.relation()
    if relation is Relation.NEW_RUN:
        return Runs(sequel.log, sequel.start.line, earlier.failure if earlier.failed else runs.earlier_failure)
    return runs._replace(later_failure=sequel.cause) if relation is Relation.LATER_STAGE else runs


def _last_of_one_process(runs: Runs) -> Runs:
    """Split a log without a launcher or a second rank at its last fatal traceback, since a process ends only once."""
    log = runs.log
    fatal = [(event, event.program_exit) for event in log.events() if event.program_exit and event.tier == Tier.CAUSE]
    if not fatal or log.has_a_second_rank() or log.has_a_launchers_end():
        return runs
    (first, first_exit), (last, last_exit) = fatal[0], fatal[-1]
    if first_exit == last_exit or error_of(first) == error_of(last):
        return runs
    if first_exit.script != last_exit.script:
        return runs._replace(later_failure=last)
    earlier_failure = diagnose([log]).cause
    log.forget_before(last_exit.first_line)
    return Runs(log, last_exit.first_line - 1, earlier_failure)
