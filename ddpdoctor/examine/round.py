"""One round of an examination: probes, checks, then proof. A job on several nodes has further rounds."""

from __future__ import annotations

import contextlib
import math
import time
from dataclasses import replace
from typing import TYPE_CHECKING, Iterator, Sequence

from ddpdoctor.advice.steps import advise_safely, best_remedies_first
from ddpdoctor.examine.context import Context
from ddpdoctor.examine.schedule import Schedule, Task, Waiting, is_named
from ddpdoctor.examine.weigh import overruled, root_causes
from ddpdoctor.model.facts import Facts, Section
from ddpdoctor.model.plain import to_plain
from ddpdoctor.model.problem import Case, Finding
from ddpdoctor.model.report import SCHEMA_VERSION, CheckResult, Configuration, Report, Status, Subject, Tool, verdict_of
from ddpdoctor.model.trial import Trial
from ddpdoctor.plugins.steps import Check, Probe, Scope
from ddpdoctor.proof.prover import Prover
from ddpdoctor.trial.runner import NotTried, TrialRunner

if TYPE_CHECKING:
    from ddpdoctor.cluster.view import Cluster

WORST_FIRST: tuple[Status, ...] = ("failed", "crashed", "warned", "passed", "skipped")
INTERRUPTED = "interrupted"


class Round:
    def __init__(
        self,
        scope: Scope,
        runner: TrialRunner,
        case: Case,
        known: Sequence[Section] = (),
        cluster: Cluster | None = None,
    ) -> None:
        self.runner = runner
        self._options = runner.patient.options
        self._case = replace(case, facts=case.facts.replacing(*known), of_one_node=scope == "node")
        self._known = known
        self._earlier_trials = len(runner.history)
        self._prover: Prover | None = None
        self._advice_failures: list[CheckResult] = []
        self._finished = False

        def run_probe(probe: Probe, facts: Facts, waiting: Waiting) -> Section:
            return probe.function(Context(facts, self._options, runner, waiting, cluster))

        probes = [probe for probe in runner.catalog.of(Probe) if probe.scope == scope]
        checks = [check for check in runner.catalog.of(Check) if check.scope == scope]
        self._schedule = Schedule(probes, checks, self._case.facts, self._options, run_probe)

    def run(self) -> None:
        self._schedule.run()
        self._prove()
        if self._was_too_hasty():
            assert self.trial is not None
            with contextlib.suppress(NotTried):
                unhurried = self.runner.run(replace(self.trial.plan, stage_timeouts={}))
                if unhurried.passed:
                    self._schedule.judge_again(type(self.trial)(**vars(unhurried)))
                    self._prove()
        self._finished = True

    def _prove(self) -> None:
        if self.trial is not None and self.trial.is_the_real_thing:
            self.runner.deadline = time.monotonic() + self._options.budget
            self._prover = Prover(self.trial, self._found(), self.runner.run, self._diagnose, self._options.prefer)
            self._prover.prove()
            self.runner.deadline = math.inf

    def _was_too_hasty(self) -> bool:
        """The job's trial hung under a shortened deadline, and one that passed came close to needing as long."""
        trial, working = self.trial, self._prover.working if self._prover else None
        if not (trial and working and trial.plan.stage_timeouts and trial.ranks[0].outcome == "hung"):
            return False
        return bool(2 * max(rank.longest_wait for rank in working.ranks) > min(trial.plan.stage_timeouts.values()))

    def wait_until_ready_to_meet(self) -> None:
        self._schedule.finish_probes(lambda probe: probe.before_meeting)

    def report(self) -> Report:
        found, checks, sections = self._findings(), self._checks(), self.sections()
        findings = tuple(finding for finding in found if finding.code not in self._options.ignore)
        working = self._prover.working if self._prover else None
        return Report(
            schema_version=SCHEMA_VERSION,
            tool=Tool.running("check"),
            verdict=verdict_of(findings, self._finished and all(check.status != "crashed" for check in checks)),
            findings=findings,
            checks=tuple(checks),
            trials=tuple(self.runner.history[self._earlier_trials :]),
            subjects=tuple(self._subjects(checks)),
            tables=tuple(table for section in sections for table in section.tables()),
            working=Configuration(working.setup(), working.launcher, working.change) if working else None,
            backend=working.backend if working else self.trial.plan.stands_in_for if self.trial else None,
            init_method=working.init_method if working else None,
            tested=tuple(each for section in sections for each in section.tested()),
            untested=tuple(dict.fromkeys(each for section in sections for each in section.untested())),
            ignored=tuple(sorted({finding.code for finding in found} - {finding.code for finding in findings})),
            facts={section.section_id: to_plain(section) for section in sections if not isinstance(section, Trial)},
        )

    @property
    def case(self) -> Case:
        return replace(self._case, facts=self._case.facts.replacing(*self.sections()))

    @property
    def trial(self) -> Trial | None:
        """The trial of the job as it is."""
        return next((section for section in self.sections() if isinstance(section, Trial)), None)

    def sections(self) -> list[Section]:
        return sorted(
            [*self._known, *self._schedule.sections()], key=lambda section: (section.section_order, section.section_id)
        )

    def _findings(self) -> list[Finding]:
        found = root_causes(self._prover.findings) if self._prover else self._found()
        return [best_remedies_first(finding) for finding in found]

    def _checks(self) -> list[CheckResult]:
        probes = [
            CheckResult(probe_id, "crashed", task.detail)
            for probe_id, task in list(self._schedule.probe_tasks.items())
            if task.status == "crashed"
        ]
        return [*probes, *map(self._check_result, sorted(self._schedule.checks)), *dict.fromkeys(self._advice_failures)]

    def _subjects(self, checks: Sequence[CheckResult]) -> Iterator[Subject]:
        done = {section.section_id: section for section in self.sections()}
        tasks = dict(self._schedule.probe_tasks)
        kinds = [type(section) for section in self._known] + [self._schedule.probes[id].section for id in tasks]
        for kind in sorted(kinds, key=lambda kind: (kind.section_order, kind.section_id)):
            statuses = {check.status for check in checks if is_named(check.id, [kind.section_id])}
            if kind.section_id in done:
                statuses, detail = statuses | {"passed"}, done[kind.section_id].summary()
            else:
                statuses, detail = statuses - {"passed"} | {"skipped"}, tasks[kind.section_id].detail or INTERRUPTED
            if kind.section_title:
                yield Subject(kind.section_title, min(statuses, key=WORST_FIRST.index), detail)

    def _findings_of(self, task: Task | None) -> list[Finding]:
        found = task.value if task and task.status == "done" else []
        trial = self.trial
        # One node's ranks meet among themselves, which says nothing about the job's own master.
        untried = "store" if trial and trial.nnodes < self._case.job.nnodes else None
        return [finding if finding.stage == untried else overruled(finding, trial) for finding in found]

    def _found(self) -> list[Finding]:
        tasks = self._schedule.check_tasks
        # What the other checks saw is more exact than what a trial's failure suggests, so it goes first.
        check_ids = sorted(self._schedule.checks, key=self._judges_the_trial)
        found = root_causes(finding for id in check_ids for finding in self._findings_of(tasks.get(id)))
        return [self._advised(finding) for finding in found]

    def _judges_the_trial(self, check_id: str) -> bool:
        return self.trial is not None and is_named(check_id, [self.trial.section_id])

    def _diagnose(self, trial: Trial) -> list[Finding]:
        assert self.trial is not None
        facts = self.case.facts.replacing(type(self.trial)(**vars(trial)))
        judges = [id for id, task in self._schedule.check_tasks.items() if task.status == "done"]
        found = [each for id in filter(self._judges_the_trial, judges) for each in self._schedule.checks[id](facts)]
        return [self._advised(finding) for finding in found if finding.severity == "error"]

    def _advised(self, finding: Finding) -> Finding:
        return advise_safely(finding, self.case, self._advice_failures)

    def _check_result(self, check_id: str) -> CheckResult:
        task = self._schedule.check_tasks.get(check_id)
        if task is None or task.status == "running":
            return CheckResult(check_id, "skipped", INTERRUPTED if task else "not selected")
        if task.status != "done":
            return CheckResult(check_id, "skipped" if task.status == "skipped" else "crashed", task.detail)
        lapsed = {each.code for each in self._prover.findings if each.severity == "info"} if self._prover else set()
        return result_of(check_id, self._findings_of(task), [*self._options.ignore, *lapsed])


def result_of(check_id: str, findings: Sequence[Finding], left_out: Sequence[str] = ()) -> CheckResult:
    counted = [finding for finding in findings if finding.code not in left_out]
    severities = {finding.severity for finding in counted}
    status: Status = "failed" if "error" in severities else "warned" if "warning" in severities else "passed"
    return CheckResult(check_id, status, ", ".join(dict.fromkeys(finding.code for finding in counted)))
