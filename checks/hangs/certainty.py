"""When a rule's finding is an error: no long step, call that returns by itself or unseen rank would look the same."""

from __future__ import annotations

from typing import Sequence

from ddpdoctor.model.ranks import AT_WORK, SeenRank

from .measurements import (
    Measurements,
    is_at_a_prompt,
    is_blocked_by_itself,
    is_known_to_wait,
    is_measured_to_wait,
    may_go_on,
)

Ranks = Sequence[SeenRank]


def always(seen: Measurements, ranks: Ranks) -> bool:
    return True


def never(seen: Measurements, ranks: Ranks) -> bool:
    return False


def if_the_wait_is_real(seen: Measurements, ranks: Ranks) -> bool:
    """Some rank waits for another, and not for a key or a future from outside the job. A prompt needs no witness."""
    if not seen.shows_a_wait:
        return any(map(is_at_a_prompt, ranks))
    return not all(map(_may_wait_for_something_else, seen.waiting))


def if_nothing_can_unblock_it(seen: Measurements, ranks: Ranks) -> bool:
    # What a rank polls for, or waits for in a call that the doctor doesn't know, may be at work on another node.
    needs_no_other_node = all(is_blocked_by_itself(rank) and rank.state.activity != "code" for rank in ranks)
    if not (seen.job.is_whole or needs_no_other_node) or any(map(may_go_on, seen.still)):
        return False
    # Another process may yet open a named pipe.
    is_on_a_file = any(rank.state.blocked_at and rank.state.blocked_at.activity == "file" for rank in ranks)
    has_waited_enough = seen.job.is_overdue or not seen.job.watched_seconds or not is_on_a_file
    return has_waited_enough and if_the_wait_is_real(seen, ranks)


def if_it_is_idle(seen: Measurements, ranks: Ranks) -> bool:
    is_idle = all(rank.state.motion == "still" and not may_go_on(rank) for rank in ranks)
    return (is_idle or seen.job.has_failed) and if_the_wait_is_real(seen, ranks)


def if_nobody_can_answer(seen: Measurements, ranks: Ranks) -> bool:
    return not any(rank.state.may_return or rank.state.motion in AT_WORK for rank in ranks)


def if_nothing_is_alive(seen: Measurements, ranks: Ranks) -> bool:
    """The ranks may be waiting for whatever is alive: a thread, a child or a slow transfer."""
    return not seen.job.with_signs_of_life() and not any(map(_may_wait_for_something_else, seen.ranks))


def if_some_rank_surely_waits(seen: Measurements, ranks: Ranks) -> bool:
    """Ranks that keep a CPU busy while they wait for their GPUs may all be in a long step."""
    return not all(map(seen.may_be_computing, seen.waiting)) and if_nothing_is_alive(seen, ranks)


def if_it_is_over(seen: Measurements, ranks: Ranks) -> bool:
    """While the job runs, a node may be starting late, and the store can take seconds to look up each client's name."""
    return not seen.job.watched_seconds and if_nothing_is_alive(seen, ranks)


def if_it_is_no_long_step(seen: Measurements, ranks: Ranks) -> bool:
    """A rank that is out of sight may be at work, and on GPUs a long step looks the same unless counts tell."""
    if not seen.sees_every_rank or any(map(seen.may_be_computing, ranks)):
        return False
    counts_tell = bool(seen.pending) and all(is_known_to_wait(rank.state) for rank in ranks)
    is_on_cpus = not any(rank.state.on_gpu for rank in ranks)
    return (seen.job.is_overdue or counts_tell or is_on_cpus) and if_nothing_is_alive(seen, ranks)


def _may_wait_for_something_else(rank: SeenRank) -> bool:
    return rank.state.may_return and not is_measured_to_wait(rank.state)
