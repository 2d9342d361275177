"""Says which ranks the logs show to be at fault. Naming none is better than naming one that only waited."""

from __future__ import annotations

import re
from typing import NamedTuple, Sequence

from ddpdoctor.logs.events import LogEvent
from ddpdoctor.logs.parsed_log import ParsedLog
from ddpdoctor.logs.ranks import RankId, RankKind
from ddpdoctor.model.signature import Tier

ENDED_BY_A_SIGNAL = r"(?i)exit ?code|return code|signal|segmentation fault|bus error|\bkilled\b"
# Those with which a rank that only waited ends: Python's exception, the NCCL watchdog's abort, the launcher's SIGTERM.
EXIT_CODES_OF_WITNESSES = (1, -6, -15)


class Blame(NamedTuple):
    """Who is behind an event."""

    first: RankId | None = None
    """The rank that failed first, by whatever number the log gives it."""
    ranks: tuple[int, ...] = ()
    """The global ranks at fault, or none if the logs don't single any out."""


def is_witness(event: LogEvent) -> bool:
    """Whether the event only reports a timeout, a lost connection or another sign of a failure elsewhere."""
    if event.reports_a_wait:
        return True
    if event.problem is None or event.tier == Tier.CAUSE:
        return False
    if event.tier == Tier.SYMPTOM:
        # A rank that was killed or crashed failed itself. Any other symptom can come from another rank.
        return not any(re.search(ENDED_BY_A_SIGNAL, quote.text) for quote in event.quotes)
    return not event.is_a_sign


def blame_for(event: LogEvent, logs: Sequence[ParsedLog], stated_size: int) -> Blame:
    """Find the ranks behind `event`. `stated_size` is the number of ranks that the logs state, or 0."""
    log = next(log for log in logs if log.name == event.log)
    is_its_own_exit = log.launcher.first_exit_code not in (None, *EXIT_CODES_OF_WITNESSES)
    # If the whole job was ended, some rank had to exit first.
    ended_all = event.ends_the_job and event.rank is None and not is_its_own_exit and not event.is_a_sign
    if ended_all or is_witness(event):
        return Blame()
    witnesses = {rank for other in logs for rank in other.witnesses()}
    # Where a rank reported a wait, the rank that the launcher saw exit first may have been waiting too.
    first_exit = None if witnesses else log.launcher.first_exit
    first_exit = first_exit and log.numbering.resolve(first_exit)
    if event.is_a_sign:
        first, reporters = first_exit, [first_exit] if is_its_own_exit else []
    else:
        first, reporters = _reporters(event, log, logs, witnesses, first_exit)
    guilty = {rank.number for rank in reporters if rank and rank.kind is RankKind.GLOBAL}
    return Blame(first, () if _is_everyone(guilty, logs, stated_size) else tuple(sorted(guilty)))


def _reporters(
    event: LogEvent, log: ParsedLog, logs: Sequence[ParsedLog], witnesses: set[RankId | None], first_exit: RankId | None
) -> tuple[RankId | None, list[RankId | None]]:
    """The first rank to report the error of `event`, which is in `log`, and all that do."""
    survived = log.timeline.trained_on_after(event.line)
    reporters = [rank for other in logs for rank in other.reporters_of(event, survived)]
    if event.tier == Tier.SYMPTOM:  # A witness may be killed, or crash, on its way out.
        reporters = [rank for rank in reporters if rank is None or rank not in witnesses]
    if event.rank:
        writer = log.numbering.resolve(event.rank)
        first = writer if writer in reporters else None
    else:
        first = first_exit or next(filter(None, log.reporters_of(event, survived)), None)
        first = None if first in witnesses else first
    return first, [first_exit] if reporters == [None] else reporters


def _is_everyone(ranks: set[int], logs: Sequence[ParsedLog], stated_size: int) -> bool:
    """Whether the logs show no other rank than these.

    One traceback of rank 0, without the launcher's output, says nothing about how many ranks there were.
    """
    launchers = [log.launcher for log in logs if log.launcher.first_exit]
    seen = max(log.numbering.highest for log in logs) + 1
    size = max(stated_size, seen, *(len(launcher.terminated) + 1 for launcher in launchers))
    is_size_shown = size > 1 or bool(stated_size or launchers)
    return is_size_shown and len(ranks) >= size and ranks == set(range(len(ranks)))
