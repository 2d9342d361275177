"""Follows running ranks to their end, and says who is to blame."""

from __future__ import annotations

import math
import time
from typing import Any, Callable, Iterable, Mapping

from ddpdoctor.model.trial import Rank, stage_order
from ddpdoctor.process.patient import Timeouts, timeout_by_stage
from ddpdoctor.process.worker import POLL_SECONDS, Worker

LAUNCHER = -1
GRACE_SECONDS = 0.2
"""After one rank fails, how long the others get to tell their side."""
BLAME = ("wrong-sum", "crashed", "raised", "hung", "stopped", "passed")
BEFORE_THE_STAGES = ("start", "call")
NOT_NOTES = ("stage", "origin", "folder", "imported", "wrong_sum", "rank")


def watch(
    workers: Mapping[int, Worker],
    timeouts: Timeouts,
    on_stage: Callable[[str], None],
    called_off: Callable[[], bool],
) -> bool:
    """Returns whether the trial hung."""
    timeout = timeout_by_stage(timeouts)
    give_up, shown = math.inf, ""
    while True:
        for worker in workers.values():
            worker.poll()
        working = [worker for worker in _present(workers).values() if not worker.ending]
        now = time.monotonic()
        if not working or now > give_up:
            return False
        if called_off() or any(_has_failed(worker) for worker in workers.values()):
            give_up = min(give_up, now + GRACE_SECONDS)
        # Ranks wait for the slowest, so its stage sets the deadline.
        slowest = min(working, key=lambda worker: stage_order(_stage(worker)))
        if _stage(slowest) != shown:
            shown = _stage(slowest)
            on_stage(shown)
        if now - max(worker.last_progress for worker in workers.values()) > timeout(slowest.told["stage"]):
            return give_up == math.inf
        time.sleep(POLL_SECONDS)


def judge(workers: Mapping[int, Worker], hung: bool, node: int) -> list[Rank]:
    present = _present(workers)
    in_order = sorted(present, key=lambda number: present[number].told.get("at", math.inf))
    return by_blame(_rank(number, present[number], hung, node) for number in in_order)


def by_blame(ranks: Iterable[Rank]) -> list[Rank]:
    return sorted(ranks, key=lambda rank: (BLAME.index(rank.outcome), stage_order(rank.stage)))


def _present(workers: Mapping[int, Worker]) -> Mapping[int, Worker]:
    """A launcher stands for the trial until it has started a rank, and again if it fails before its ranks do."""
    if LAUNCHER not in workers:
        return workers
    launcher = {LAUNCHER: workers[LAUNCHER]}
    ranks = {number: worker for number, worker in workers.items() if number != LAUNCHER}
    if all(worker.told["stage"] == "start" for worker in ranks.values()):
        return launcher
    if _has_failed(workers[LAUNCHER]) and not any(map(_has_failed, ranks.values())):
        return {**launcher, **ranks}
    return ranks


def _has_failed(worker: Worker) -> bool:
    return worker.ending in ("raised", "crashed") or "wrong_sum" in worker.told


def _stage(worker: Worker) -> str:
    return "import" if worker.told["stage"] in BEFORE_THE_STAGES else str(worker.told["stage"])


def _rank(number: int, worker: Worker, hung: bool, node: int) -> Rank:
    outcome = worker.outcome()
    how: Any = {"returned": "passed", "hung": "hung" if hung else "stopped"}.get(outcome.ending, outcome.ending)
    if number == LAUNCHER and how == "passed":
        how = "raised"  # It ended without starting a rank.
    wrong_sum = outcome.told.get("wrong_sum")
    return Rank(
        rank=outcome.told.get("rank", number),
        stage=_stage(worker),
        outcome="wrong-sum" if wrong_sum else how,
        error=wrong_sum or ("" if how == "stopped" else outcome.error),
        stack=outcome.stack,
        node=node,
        notes={key: value for key, value in outcome.told.items() if key not in NOT_NOTES},
        output=outcome.output,
    )
