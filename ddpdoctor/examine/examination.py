"""From a Job to a Report, for this machine."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Callable

from ddpdoctor.advice.shell import Shell
from ddpdoctor.errors import UsageError, unknown_name
from ddpdoctor.examine.round import Round
from ddpdoctor.examine.schedule import Task, is_named
from ddpdoctor.model.facts import Facts, Section
from ddpdoctor.model.job import Job
from ddpdoctor.model.options import Options
from ddpdoctor.model.plain import to_plain
from ddpdoctor.model.problem import Case, Problem
from ddpdoctor.model.report import Report, verdict_of
from ddpdoctor.model.trial import Plan
from ddpdoctor.plugins.catalog import Catalog
from ddpdoctor.plugins.steps import Check, Probe, Scope
from ddpdoctor.process.patient import Patient
from ddpdoctor.trial.runner import TrialRunner

if TYPE_CHECKING:
    from ddpdoctor.cluster.view import Cluster


class Examination:
    """`report()` gives what is known at any time, also after Ctrl-C."""

    def __init__(self, job: Job, patient: Patient, progress: Callable[[str], None]) -> None:
        self.job = job
        self.patient = patient
        self.progress = progress
        self.catalog = Catalog.installed()
        _reject_unknown_names(patient.options, self.catalog)
        self.interpreter = patient.describe()
        self.case = Case(
            shell=Shell(patient.options.shell) if patient.options.shell else Shell.detect(),
            system=self.interpreter.system,
            python=self.interpreter.executable,
            python_version=self.interpreter.version,
            installer=self.interpreter.installer,
            packages=self.interpreter.packages,
            job=job,
            facts=Facts.of(job, self.interpreter),
            live=True,
        )
        self.round = Round("node", TrialRunner(patient, self.interpreter, self.catalog, progress), self.case)

    def run(self) -> Report:
        self.start()
        return self.finish()

    def start(self) -> None:
        """In the background, so that a node whose trials hang can still answer the roll call."""
        self.progress("Importing torch")
        self._task = Task(lambda task: self.round.run(), timeout=math.inf)

    def finish(self) -> Report:
        if self._task.join().status != "done":
            raise RuntimeError(self._task.detail)
        return self.report()

    def run_round(self, scope: Scope, *known: Section, cluster: Cluster | None = None) -> Report:
        """A further round, which can read this node's facts."""
        later = Round(scope, cluster or self.round.runner, self.round.case, known, cluster)
        later.run()
        return later.report()

    def jobs_plan(self) -> Plan | None:
        """This node's share of the job's own trial."""
        trial = self.round.trial
        return trial.plan.meeting_as(self.job) if trial else None

    def report(self) -> Report:
        report = self.round.report()
        return replace(
            report,
            verdict=verdict_of(report.findings, report.verdict != "incomplete" and not self.catalog.failures),
            checks=(*self.catalog.failures, *report.checks),
            headline=tuple(filter(None, (section.headline() for section in self._sections()))),
            untested=(*["an all-reduce"] * (self.round.trial is None), *report.untested, "other machines"),
            key_facts={label: value for section in self._sections() for label, value in section.comparable().items()},
            facts={"job": to_plain(self.job), "python": to_plain(self.interpreter), **report.facts},
        )

    def _sections(self) -> list[Section]:
        return sorted([*self.round.sections(), self.interpreter], key=lambda section: section.section_order)


def _reject_unknown_names(options: Options, catalog: Catalog) -> None:
    """A misspelt name would otherwise examine nothing and call it ready."""
    ids = [each.id for each in catalog.of(Check)] + [each.id for each in catalog.of(Probe)]
    for name in (*options.only, *options.skip):
        if not any(is_named(id, [name]) for id in ids):
            raise UsageError(unknown_name("check", name, ids))
    for code in options.ignore:
        if catalog.problem(code) is None:
            raise UsageError(unknown_name("problem", code, [problem.code for problem in catalog.of(Problem)]))
