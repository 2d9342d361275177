"""From a Job to a Report."""

from __future__ import annotations

from dataclasses import replace
from typing import Callable

from ddpdoctor.advice.shell import Shell
from ddpdoctor.errors import UsageError, unknown_name
from ddpdoctor.examine.round import Round
from ddpdoctor.examine.schedule import is_named
from ddpdoctor.model.facts import Facts
from ddpdoctor.model.job import Job
from ddpdoctor.model.options import Options
from ddpdoctor.model.plain import to_plain
from ddpdoctor.model.problem import Case, Problem
from ddpdoctor.model.report import SCHEMA_VERSION, Configuration, Report, Tool, verdict_of
from ddpdoctor.model.trial import Trial
from ddpdoctor.plugins.catalog import Catalog
from ddpdoctor.plugins.steps import Check, Probe
from ddpdoctor.process.patient import Patient
from ddpdoctor.trial.runner import TrialRunner


class Examination:
    """The examination of this machine. `report()` gives what is known at any time, also after Ctrl-C."""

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
        runner = TrialRunner(patient, self.interpreter, self.catalog, progress)
        self.round = Round(self.catalog, patient, runner, self.case)
        self._finished = False

    def run(self) -> Report:
        self.progress("Importing torch")
        self.round.run()
        self._finished = True
        return self.report()

    def report(self) -> Report:
        report = report_of(self.round, self.patient.options, self._finished)
        host_first = sorted([*self.round.sections(), self.interpreter], key=lambda section: section.section_order)
        return replace(
            report,
            verdict=verdict_of(report.findings, report.verdict != "incomplete" and not self.catalog.failures),
            checks=(*self.catalog.failures, *report.checks),
            headline=tuple(filter(None, (section.headline() for section in host_first))),
            untested=(*report.untested, "other machines"),
            facts={"job": to_plain(self.job), "python": to_plain(self.interpreter), **report.facts},
        )


def report_of(round: Round, options: Options, finished: bool) -> Report:
    found, checks, sections, subjects = round.findings(), round.checks(), round.sections(), list(round.subjects())
    findings = tuple(finding for finding in found if finding.code not in options.ignore)
    untested = [each for section in sections for each in section.untested()]
    if round.trial is None:
        untested.insert(0, "an all-reduce")
    return Report(
        schema_version=SCHEMA_VERSION,
        tool=Tool.running("check"),
        verdict=verdict_of(findings, finished and all(check.status != "crashed" for check in checks)),
        findings=findings,
        checks=tuple(checks),
        trials=tuple(round.runner.history),
        subjects=tuple(subjects),
        tables=tuple(table for section in sections for table in section.tables()),
        working=_configuration(round.working) if round.working else None,
        tested=tuple(each for section in sections for each in section.tested()),
        untested=tuple(dict.fromkeys(untested)),
        ignored=tuple(sorted({finding.code for finding in found if finding.code in options.ignore})),
        facts={section.section_id: to_plain(section) for section in sections if not isinstance(section, Trial)},
    )


def _configuration(trial: Trial) -> Configuration:
    return Configuration(trial.setup(), trial.backend, trial.init_method, trial.launcher, trial.change)


def _reject_unknown_names(options: Options, catalog: Catalog) -> None:
    """A misspelt name would otherwise examine nothing and call it ready."""
    ids = [each.id for each in catalog.of(Check)] + [each.id for each in catalog.of(Probe)]
    for name in (*options.only, *options.skip):
        if not any(is_named(id, [name]) for id in ids):
            raise UsageError(unknown_name("check", name, ids))
    for code in options.ignore:
        if catalog.problem(code) is None:
            raise UsageError(unknown_name("problem", code, [problem.code for problem in catalog.of(Problem)]))
