"""Finds the known problems in what a trial's ranks wrote, with the reader and the ranking that `explain` uses."""

from __future__ import annotations

from typing import Sequence

from ddpdoctor.diagnosis.root_causes import explains
from ddpdoctor.logs.blocks import blocks_of
from ddpdoctor.logs.diagnosis import diagnose
from ddpdoctor.logs.environment import LogEnvironment
from ddpdoctor.logs.events import Form
from ddpdoctor.logs.matching import LogRules
from ddpdoctor.logs.runs import read_log
from ddpdoctor.model.problem import Match
from ddpdoctor.plugins.catalog import Catalog


class Recogniser:
    """Reads short texts that are known to come from a process that failed."""

    def __init__(self, catalog: Catalog) -> None:
        # The rules for exceptions are about the user's own code, and none has run.
        self._rules = LogRules.of(catalog)._replace(exception_rules=())

    def recognise(self, errors: Sequence[str], outputs: Sequence[str] = ()) -> list[Match]:
        """The known problems in these texts, the root cause first. Between equals, the earlier text wins.

        `errors` are what ended the processes. `outputs` are what they printed besides, so a Python exception in those
        was caught, and is no cause. Nor is a warning or a notice, unless it is known to bring about an error here.
        """
        logs = []
        for index, text in enumerate([*errors, *outputs]):
            if text.strip():
                rules = self._rules._replace(were_caught=index >= len(errors))
                blocks = blocks_of([text.encode(errors="replace")])
                logs.append(read_log(str(index), blocks, rules, LogEnvironment(())).log)
        diagnosis = diagnose(logs, known_to_have_failed=True)
        errors_shown = [event.problem for event in diagnosis.ranked if event.form != Form.WARNING]
        best: dict[str, Match] = {}
        for event in filter(None, (diagnosis.cause, *diagnosis.ranked)):
            is_harmless = event.form == Form.WARNING and not any(
                explains(event.problem, error) for error in errors_shown
            )
            if event.problem is not None and event.matched and not is_harmless:
                best.setdefault(event.problem.code, Match(event.problem, event.tier, event.matched, event.details))
        return list(best.values())
