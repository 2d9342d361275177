"""Fits the report to the caller of `preflight()`, and tells the user of it."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from ddpdoctor.model.frontend import Frontend, Role
from ddpdoctor.model.job import Job
from ddpdoctor.model.remedy import Change
from ddpdoctor.output.files import path_for_node
from ddpdoctor.output.text import one_line, printable
from ddpdoctor.util.sockets import port_is_taken

if TYPE_CHECKING:
    from ddpdoctor.model.problem import Case, Finding
    from ddpdoctor.model.report import Report

GPU_DEVICE_FILES = ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd")


@dataclass
class PreflightFrontend(Frontend):
    """The Frontend of `preflight()`."""

    job: Job
    named: Change
    """The backend and the init method, as far as the caller named them."""
    report_path: str | None

    def is_free_to_choose(self, change: Change) -> bool:
        """Whether the Change is only to what the caller left open, and so will take from the report."""
        backend = None if self.named.backend else change.backend
        init_method = None if self.named.init_method else change.init_method
        return change == Change(backend=backend, init_method=init_method)

    def finalize(self, report: Report) -> Report:
        """Fill in the backend and init method to use. An error that choosing them fixes is only a warning."""
        from ddpdoctor.diagnosis.verdict import downgraded

        change = report.working.change if report.working else None
        if change and (self.is_free_to_choose(change) or self._is_left_to_the_hook(change)):
            report = downgraded(report, lambda error: any(remedy.proof == "passed" for remedy in error.remedies))
            return replace(report, init_method=self.named.init_method or change.init_method or self.job.init_method)
        # What worked only with changes that the caller can't make is not for the caller to use.
        backend = self.job.backend or (None if change else report.backend) or likely_backend()
        return replace(report, backend=backend, init_method=self.job.init_method)

    def _is_left_to_the_hook(self, change: Change) -> bool:
        """Whether the Change only moves the job off a busy port, which `run --fix` does at `init_process_group`."""
        from ddpdoctor.plugins.patches import hook_will_fix

        if self.job.nnodes > 1 or not (hook_will_fix(os.environ) and port_is_taken(self.job.master_port or 0)):
            return False
        if change.init_method:
            return change == Change(init_method=change.init_method) and self.job.init.scheme == "tcp"
        return change == Change(env={"MASTER_PORT": change.env.get("MASTER_PORT")})

    def show_advice(self, findings: list[Finding]) -> None:
        from ddpdoctor.output.terminal import write_findings

        errors = [finding for finding in findings if finding.severity == "error"]
        if errors:
            write_findings(errors, sys.stderr)

    def show(self, report: Report, role: Role, case: Case) -> None:
        path = path_for_node(self.report_path, role, self.job.node_rank)
        if path is not None:
            from ddpdoctor.output.delivery import Destination

            Destination(sys.stderr, path=path).save(report)
        if role is not Role.FOLLOWER:
            self.print_report(report)

    def print_report(self, report: Report) -> None:
        """Print one line for a job that is ready, and otherwise the whole report."""
        if report.ok:
            say(one_line(report))
        else:
            from ddpdoctor.output.terminal import write_report

            write_report(report, sys.stderr)


def say(line: str) -> None:
    """Print a line to the job's standard error, in ASCII, which any log can take."""
    print(printable(line).encode("ascii", "backslashreplace").decode(), file=sys.stderr, flush=True)


def likely_backend() -> str:
    """Guess the best backend without asking CUDA, which would spoil the caller's process for forks."""
    dist = sys.modules.get("torch.distributed")
    has_nccl = dist.is_available() and dist.is_nccl_available() if dist else sys.platform == "linux"
    return "nccl" if has_nccl and any(map(os.path.exists, GPU_DEVICE_FILES)) else "gloo"
