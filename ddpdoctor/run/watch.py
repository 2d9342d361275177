"""Follows the job while it runs: it gathers what the hook tells, and has the checks of the `run` scope judge that."""

from __future__ import annotations

import os
import threading
import time
from dataclasses import replace
from typing import Callable, Sequence

from ddpdoctor.model.activity import Firing, JobActivity, OneProcess
from ddpdoctor.model.hook_messages import Decided, Examining, Fault, Joined, Joining, TorchImported
from ddpdoctor.model.serialize import from_json
from ddpdoctor.ranks.sources.hook_channel import HookChannel
from ddpdoctor.run.decision import Decision
from ddpdoctor.run.job_folder import JobFolder
from ddpdoctor.run.processes import ProcessSurvey
from ddpdoctor.run.pythonpath import uses_of_pythonpath

FASTEST_POLL_SECONDS = 0.05
SLOWEST_POLL_SECONDS = 2.0
TIDY_SECONDS = 2.0
SURVEY_SECONDS = 0.5
SURVEY_SECONDS_IN_TRAINING = 10.0
SLOWEST_SURVEY_SECONDS = 30.0
JUDGED_AT_ONCE = ("unhooked", "one_process", "pythonpath_uses")
SLOWING = 0.02
"""Looking gets rarer as the job gets older: the pause is this share of the time since anything happened."""


class JobWatcher:
    """Reads the job's events in a thread, while it is entered. A fault in it ends only the watching."""

    def __init__(
        self,
        folder: str,
        words: Sequence[str],
        activity: JobActivity,
        on_decision: Callable[[Decision], None],
        on_progress: Callable[[str], None],
        on_change: Callable[[JobActivity], None],
    ) -> None:
        self.activity = activity
        self.faults: list[str] = []
        """What went wrong in the hook, in a doctor that it started, or here."""
        self.has_joined = False
        """Whether a call of `init_process_group` has returned."""
        self._folder, self._words = JobFolder(folder), words
        self._on_decision, self._on_progress, self._on_change = on_decision, on_progress, on_change
        self._events = HookChannel(folder)
        self._survey = ProcessSurvey(self._events.has_loaded_the_hook)
        self._last_event = self._last_survey = self._last_tidy = time.monotonic()
        self._has_a_group = False
        self._scripts_searched = 0
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._follow, daemon=True)

    def __enter__(self) -> JobWatcher:
        self._folder.tidy()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join()

    def _follow(self) -> None:
        try:
            self._survey.read_scripts(self._words, os.getcwd())
            while not self._stop.wait(self._pause(FASTEST_POLL_SECONDS, SLOWEST_POLL_SECONDS)):
                if time.monotonic() - self._last_survey > self._survey_pause():
                    self._last_survey = time.monotonic()
                    self._survey.look()
                if time.monotonic() - self._last_tidy > TIDY_SECONDS:
                    self._last_tidy = time.monotonic()
                    self._folder.tidy()
                self._catch_up()
            self._folder.stop_watching()
            self._catch_up()
        except Exception as error:
            self.faults.append(f"{type(error).__name__}: {error}")

    def _survey_pause(self) -> float:
        """Once the ranks have made their group, there is little left to find, and a survey takes their CPUs."""
        return self._pause(SURVEY_SECONDS_IN_TRAINING if self._has_a_group else SURVEY_SECONDS, SLOWEST_SURVEY_SECONDS)

    def _pause(self, shortest: float, longest: float) -> float:
        return min(longest, max(shortest, SLOWING * (time.monotonic() - self._last_event)))

    def _catch_up(self) -> None:
        before = self.activity
        for _, event in self._events.new_events():
            self._last_event = time.monotonic()
            self._take(event)
        self.activity = replace(self.activity, unhooked=tuple(self._survey.unhooked), scripts=self._survey.scripts)
        if before.hook_is_on_pythonpath and len(self._survey.scripts) != self._scripts_searched:
            self._scripts_searched = len(self._survey.scripts)
            self.activity = replace(self.activity, pythonpath_uses=uses_of_pythonpath(self._survey.scripts, os.environ))
        if any(getattr(self.activity, field) != getattr(before, field) for field in JUDGED_AT_ONCE):
            self._on_change(self.activity)

    def _take(self, event: object) -> None:
        if isinstance(event, Examining):
            self._on_progress(event.activity)
        elif isinstance(event, Fault) and event.error not in self.faults:
            self.faults.append(event.error)
        self._has_a_group |= isinstance(event, Joining)
        self.has_joined |= isinstance(event, Joined)
        self.activity = _after(event, self.activity)
        if isinstance(event, Decided):
            self._on_decision(from_json(Decision, event.decision))


def _after(event: object, activity: JobActivity) -> JobActivity:
    """The job's activity with one more event."""
    if isinstance(event, TorchImported):
        return replace(activity, hook_saw_torch=True)
    if isinstance(event, Firing) and event not in activity.fired:
        return replace(activity, fired=(*activity.fired, event))
    if isinstance(event, Joining):
        return replace(activity, group_made_through=tuple(sorted({*activity.group_made_through, *event.through})))
    if isinstance(event, OneProcess) and event.asked > 1:
        return replace(activity, one_process=activity.one_process or event)
    return replace(activity, examined=True) if isinstance(event, Decided) else activity
