"""Says which faults stop a job: those that end its launcher, since the job's own code runs too late to undo them.

A script can set its own variables, port and backend, fall back after an error, or not use torch at all.
"""

from __future__ import annotations

from typing import Sequence

from ddpdoctor.model.job import Job
from ddpdoctor.model.launcher import NO_LAUNCHER
from ddpdoctor.model.problem import Finding
from ddpdoctor.model.report import Report
from ddpdoctor.trial.monitor import LAUNCHER

LAUNCHERS_OWN_STAGES = ("import", "store")


def launcher_would_fail(job: Job, report: Report, errors: Sequence[Finding]) -> bool:
    """Whether these errors end the job's launcher. A trial of that launcher decides; without one, their stage does."""
    if not (errors and job.launcher_info.serves_store):
        return False
    trials = [trial for trial in report.trials if trial.launcher != NO_LAUNCHER and not trial.change]
    if any(rank.rank == LAUNCHER for trial in trials for rank in trial.culprits()):
        return True
    was_tried = any(trial.nnodes >= job.nnodes for trial in trials)
    return not was_tried and any(error.stage in LAUNCHERS_OWN_STAGES for error in errors)
