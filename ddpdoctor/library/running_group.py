"""`preflight()` in a process whose group exists already, as in a Ray Train loop.

The job holds its port and its GPUs by then, and its other ranks may not make this call. So the process examines its own
machine passively, and sends nothing through the group or to its store.
"""

from __future__ import annotations

import sys
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from ddpdoctor.library.caller import has_master_variables
from ddpdoctor.library.frontend import PreflightFrontend, likely_backend
from ddpdoctor.model.frontend import Role
from ddpdoctor.model.job import Job, RankInfo
from ddpdoctor.model.report import Caller
from ddpdoctor.trial.rendezvous import unused_file_url

if TYPE_CHECKING:
    from ddpdoctor.model.problem import Case
    from ddpdoctor.model.report import Report

STAGES_PASSED = ("import", "store", "process-group")


def find(job: Job) -> tuple[Job, Caller] | None:
    """The job to examine and this process's place in its group, if it has one."""
    dist = sys.modules.get("torch.distributed")
    if not (dist and dist.is_available() and dist.is_initialized()):
        return None
    backend = str(dist.get_backend())
    job = replace(
        job,
        backend=None if backend == "undefined" else backend,  # That is a group which was made with none named.
        init_method=unused_file_url(),
        place=RankInfo(source="process-group"),
        launcher_serves_store=True,
    )
    return job, Caller(dist.get_rank(), dist.get_world_size())


def init_method(named: str | None) -> str | None:
    """How the group met, as far as that can be known."""
    return named or ("env://" if has_master_variables() else None)


@dataclass
class RunningGroupFrontend(PreflightFrontend):
    """The Frontend of one rank of that group."""

    rank: int

    def finalize(self, report: Report) -> Report:
        """Turn an error that predicts a failure in what the job has already done into a warning."""
        from ddpdoctor.diagnosis.verdict import downgraded

        return replace(
            downgraded(report, lambda error: error.stage in STAGES_PASSED),
            backend=self.job.backend or likely_backend(),
            init_method=init_method(self.named.init_method),
            tested=(*report.tested, "this machine only, since the process group exists already"),
        )

    def show(self, report: Report, role: Role, case: Case) -> None:
        if self.rank == 0:
            super().show(report, role, case)
        elif not report.ok:
            self.print_report(report)
