"""Runs trials one at a time, within a budget, and keeps their history."""

from __future__ import annotations

import math
import os
import threading
import time
from typing import Callable, Protocol

from ddpdoctor.model.facts import Unavailable
from ddpdoctor.model.trial import Plan, Trial
from ddpdoctor.plugins.catalog import Catalog
from ddpdoctor.trial.conclude import EndedRanks, conclude


class NotTried(Unavailable):
    """A trial could not be run, or not to its end, and so shows nothing."""


class Starter(Protocol):
    """Starts a trial's ranks, on this node or on all, and follows them to their end."""

    def run_ranks(self, plan: Plan, is_late: Callable[[], bool]) -> EndedRanks:
        """Run the ranks of `plan`, and stop them once `is_late()`."""


def new_trial_id() -> str:
    """A name that the ranks of one trial share, and no other trial or job has."""
    return f"ddpdoctor-{os.urandom(4).hex()}"


class TrialRunner:
    """Runs Plans through a Starter."""

    def __init__(self, starter: Starter, catalog: Catalog) -> None:
        self.history: list[Trial] = []
        self.deadline = math.inf
        """The `time.monotonic()` at which a trial is given up."""
        self._starter = starter
        self._catalog = catalog
        self._one_at_a_time = threading.Lock()

    def run(self, plan: Plan) -> Trial:
        """Run one trial, or raise NotTried."""
        with self._one_at_a_time:
            started = time.monotonic()
            self._stop_if_late()
            ended = self._starter.run_ranks(plan, self._is_late)
            if ended.ranks[0].outcome == "stopped":
                self._stop_if_late()
            trial = conclude(plan, ended, self._catalog, time.monotonic() - started)
            self.history.append(trial)
            return trial

    def run_off_the_clock(self, plan: Plan) -> Trial:
        """Run one trial that the deadline doesn't stop, and that uses none of the time left."""
        seconds_left, self.deadline = self.deadline - time.monotonic(), math.inf
        try:
            return self.run(plan)
        finally:
            self.deadline = time.monotonic() + seconds_left

    def _is_late(self) -> bool:
        return time.monotonic() > self.deadline

    def _stop_if_late(self) -> None:
        if self._is_late():
            raise NotTried("the --budget for trials ran out")
