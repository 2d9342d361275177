"""Has the checks judge what is recorded of a job under `run`: often at first, then twice a minute, and at its end."""

from __future__ import annotations

import time
from dataclasses import replace
from typing import Callable, Sequence

from ddpdoctor.diagnosis.parts import ReportPart
from ddpdoctor.inside.hook._ddpdoctor_recorders import pause_at
from ddpdoctor.model.options import Options
from ddpdoctor.model.problem import Case, Finding
from ddpdoctor.plugins.catalog import Catalog
from ddpdoctor.ranks.job_track import JobTrack
from ddpdoctor.ranks.records import judge_records
from ddpdoctor.ranks.sampler import Round
from ddpdoctor.run.rank_watch import RankWatcher


class RecordWatcher:
    """Listens to the sampler's rounds, and keeps the latest finding of each code."""

    def __init__(
        self,
        ranks: RankWatcher,
        options: Options,
        catalog: Catalog,
        case: Callable[[], Case],
        on_findings: Callable[[Sequence[Finding]], None],
    ) -> None:
        self.part = ReportPart()
        """For the last report."""
        self._ranks, self._options, self._catalog = ranks, options, catalog
        self._case, self._on_findings = case, on_findings
        self._judged_at: dict[JobTrack, float] = {}
        ranks.listeners.append(self._after_round)

    def _after_round(self, round: Round) -> None:
        track, now = round.track, time.monotonic()
        if round.is_last:  # The other nodes may have ended, so nothing waits for them.
            self._judged_at.pop(track, None)
            self._judge(track, with_other_nodes=False)
        elif now - self._judged_at.setdefault(track, now) >= pause_at(now - track.found_at):
            self._ranks.judge_aside(track, lambda: self._judge_while_it_runs(track))

    def _judge_while_it_runs(self, track: JobTrack) -> None:
        try:
            self._judge(track, with_other_nodes=True)
        finally:
            if track in self._judged_at:
                self._judged_at[track] = time.monotonic()

    def _judge(self, track: JobTrack, with_other_nodes: bool) -> None:
        latest = judge_records(track, self._case(), self._options, self._catalog, with_other_nodes)
        both = self.part + latest
        findings = {finding.code: finding for finding in both.findings}
        # A check that has found something, or has crashed, doesn't pass later.
        faults = [check for check in self.part.checks if check.status not in ("passed", "skipped")]
        checks = {check.id: check for check in (*self.part.checks, *latest.checks, *faults)}
        ignored = tuple(set(both.ignored))
        self.part = replace(both, findings=(*findings.values(),), checks=(*checks.values(),), ignored=ignored)
        self._on_findings(latest.findings)
