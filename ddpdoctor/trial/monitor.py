"""Follows running ranks to their end."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass
from typing import Any, Callable, Mapping, Sequence

from ddpdoctor.model.trial import Rank, stage_order
from ddpdoctor.process.child import POLL_SECONDS, ChildProcess, Timeouts
from ddpdoctor.trial.ranks_at_fault import SOLITARY_STAGES, culprit_first

LAUNCHER = -1
GRACE_SECONDS = 0.2
"""After one rank fails, how long the others get to tell their side."""
BEFORE_THE_STAGES = ("start", "call")
NOT_NOTES = ("stage", "origin", "folder", "imported", "wrong_sum", "rank")


@dataclass
class PeerSignals:
    """How a trial's ranks on this node hear of, and are heard by, the rest."""

    called_off: Callable[[], bool]
    tell_still_starting: Callable[[], None] = lambda: None
    others_last_starting: Callable[[], float] = lambda: 0.0
    """When a rank on another node was last known to be starting. Waiting for one is no hang."""


class RankMonitor:
    """Watches this node's ranks of one trial, by rank, with their launcher under LAUNCHER."""

    def __init__(self, children: Mapping[int, ChildProcess], extra_stages: Sequence[str]) -> None:
        self._extra_stages = extra_stages
        self._children = children
        self._hung = False
        self._longest_wait = 0.0

    def follow(self, timeouts: Timeouts, on_stage: Callable[[str], None], signals: PeerSignals) -> None:
        """Wait until all have ended, one has failed, or none makes progress in time."""
        children = self._children.values()
        give_up = math.inf
        while True:
            for child in children:
                child.poll()
            working = [child for child in self._present().values() if not child.ending]
            now = time.monotonic()
            if not working or now > give_up:
                return
            if signals.called_off() or any(map(_has_failed, children)):
                give_up = min(give_up, now + GRACE_SECONDS)
            # Ranks wait for the slowest, so its stage sets the deadline.
            slowest = min(working, key=lambda child: stage_order(_stage(child), self._extra_stages))
            on_stage(_stage(slowest))
            waited = now - max(child.last_progress for child in children)
            if _stage(slowest) in SOLITARY_STAGES:
                signals.tell_still_starting()
            else:
                waited = min(waited, now - signals.others_last_starting())
                self._longest_wait = max(self._longest_wait, waited)
            allowed = slowest.timeout(timeouts)
            if waited > allowed and not (waited < 2 * allowed and self._is_starting_nccl(slowest, now - allowed)):
                self._hung = give_up == math.inf
                return
            time.sleep(POLL_SECONDS)

    def _is_starting_nccl(self, slowest: ChildProcess, since: float) -> bool:
        """Whether the ranks' logs still grow in the first all-reduce, where NCCL does all of its start-up."""
        is_in_the_first = _stage(slowest) == "all-reduce" and "all_reduce_seconds" not in slowest.told
        return is_in_the_first and any(child.last_output() > since for child in self._children.values())

    def ranks(self, node: int) -> list[Rank]:
        """How each rank ended, those most to blame first."""
        present = self._present()
        first_to_fail = sorted(present, key=lambda number: present[number].told.get("at", math.inf))
        return culprit_first((self._rank(each, present[each], node) for each in first_to_fail), self._extra_stages)

    def _present(self) -> Mapping[int, ChildProcess]:
        """The processes to judge: the launcher until it has started a rank, and again if it fails first."""
        children = self._children
        if LAUNCHER not in children:
            return children
        launcher = {LAUNCHER: children[LAUNCHER]}
        ranks = {number: child for number, child in children.items() if number != LAUNCHER}
        if all(child.told["stage"] == "start" for child in ranks.values()):
            return launcher
        if _has_failed(children[LAUNCHER]) and not any(map(_has_failed, ranks.values())):
            return {**launcher, **ranks}
        return ranks

    def _rank(self, number: int, child: ChildProcess, node: int) -> Rank:
        outcome = child.outcome()
        endings = {"returned": "passed", "hung": "hung" if self._hung else "stopped"}
        how: Any = endings.get(outcome.ending, outcome.ending)
        if number == LAUNCHER and how == "passed":
            how = "raised"  # It ended without starting a rank.
        wrong_sum = outcome.told.get("wrong_sum")
        return Rank(
            rank=outcome.told.get("rank", number),
            stage=_stage(child),
            outcome="wrong-sum" if wrong_sum else how,
            error=wrong_sum or ("" if how == "stopped" else outcome.error),
            stack=outcome.stack,
            node=node,
            longest_wait=round(self._longest_wait, 3),
            notes={key: value for key, value in outcome.told.items() if key not in NOT_NOTES},
            output=outcome.output,
        )


def _has_failed(child: ChildProcess) -> bool:
    return child.ending in ("raised", "crashed") or "wrong_sum" in child.told


def _stage(child: ChildProcess) -> str:
    return "import" if child.told["stage"] in BEFORE_THE_STAGES else str(child.told["stage"])
