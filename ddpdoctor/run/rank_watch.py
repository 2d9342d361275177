"""Runs the sampler beside a job under `run`, and hands each round to whatever decides what to say about it."""

from __future__ import annotations

import threading
from typing import Callable, Hashable

from ddpdoctor.inside.hook._ddpdoctor_rank import tick_seconds
from ddpdoctor.ranks.sampler import Pace, Round, Sampler
from ddpdoctor.ranks.sources.hook import HookSource
from ddpdoctor.ranks.sources.py_spy import PySpySource
from ddpdoctor.run.decision import say
from ddpdoctor.run.state import Run


class RankWatcher:
    """Samples the ranks in a thread, while it is entered. A fault in it costs one round."""

    def __init__(self, run: Run) -> None:
        pace = Pace(tick_seconds(run.flags.hang_timeout), overdue_after=run.flags.hang_timeout, is_sparing=True)
        hook = HookSource(run.folder, pace.pause)
        # py-spy reads a rank that has not yet imported torch, and so writes no heartbeat.
        self.sampler = Sampler(hook.jobs, (hook, PySpySource()), pace, run.catalog)
        self.listeners: list[Callable[[Round], None]] = []
        self._run, self._fault = run, ""
        self._being_judged: set[Hashable] = set()
        self._thread = threading.Thread(target=self.sampler.run, args=(self._pass_on, self._on_fault), daemon=True)

    def __enter__(self) -> RankWatcher:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.sampler.stopped.set()
        self._thread.join()

    def judge_aside(self, subject: Hashable, judge: Callable[[], None]) -> None:
        """Call `judge` in a thread, since it may wait for other nodes. One subject is judged once at a time."""

        def guarded() -> None:
            try:
                judge()
            except Exception as error:
                self._on_fault(error)
            finally:
                self._being_judged.discard(subject)

        if subject not in self._being_judged:
            self._being_judged.add(subject)
            threading.Thread(target=guarded, daemon=True).start()

    def _pass_on(self, round: Round) -> None:
        for listener in self.listeners:
            listener(round)

    def _on_fault(self, error: Exception) -> None:
        """Tell of the first fault at once, since a job that hangs has no end at which it could be told."""
        if not self._fault:
            self._fault = f"{type(error).__name__}: {error}"
            self._run.faults.append(self._fault)
            say(f"ddpdoctor: a fault in the doctor may keep it from seeing a hang: {self._fault}")
