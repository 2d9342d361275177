"""A trial's rendezvous. It is the job's own, as far as that can't disturb a job that is running."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from typing import Mapping

from ddpdoctor.model.init_method import InitMethod, file_url, port_number
from ddpdoctor.model.launcher import NO_LAUNCHER, uses_file_store
from ddpdoctor.model.trial import Plan
from ddpdoctor.process.workspace import Workspace, changed, temporary_folder
from ddpdoctor.util.sockets import LOOPBACK, free_port


@dataclass(frozen=True)
class Rendezvous:
    """The init method, variables and launcher flags with which a trial's ranks find each other."""

    init_method: str
    env: Mapping[str, str | None]
    launcher_args: Mapping[str, str]
    port: int | None
    """The port that rank 0 will serve, if the job names one."""

    def is_on_the_master_port(self) -> bool:
        """Whether the ranks connect to the port that MASTER_PORT names."""
        return self.port is not None and self.port == port_number(
            self.env.get("MASTER_PORT") or os.getenv("MASTER_PORT", "")
        )


def prepare_rendezvous(plan: Plan, workspace: Workspace, trial_id: str) -> Rendezvous:
    """Work out a trial's rendezvous. `trial_id` keeps its files and ids apart from the job's own."""
    env = dict(plan.env)
    variables = changed(os.environ, env)
    launcher_args = changed({}, plan.launcher_args)
    init_method, init = plan.init_method, InitMethod.parse(plan.init_method)
    port = init.port
    if init.path:
        beside = replace(init, address=f"{init.address}.{trial_id}")
        init_method = str(beside)
        workspace.claim(beside.path)
    elif init.scheme not in ("file", "tcp") and plan.launcher == NO_LAUNCHER:
        port = variables.get("MASTER_PORT", "")
        env["MASTER_ADDR"] = variables.get("MASTER_ADDR", LOOPBACK)
        env["MASTER_PORT"] = variables["MASTER_PORT"] if "MASTER_PORT" in variables else str(free_port())
    if uses_file_store(launcher_args) and "--rdzv-endpoint" in launcher_args:
        launcher_args["--rdzv-endpoint"] = workspace.claim(f"{launcher_args['--rdzv-endpoint']}.{trial_id}")
    if launcher_args.get("--rdzv-backend", "static") != "static":
        launcher_args["--rdzv-id"] = trial_id  # Under the job's own id, the trial would join the job.
    return Rendezvous(init_method, env, launcher_args, int(port) if port.strip().isdecimal() else None)


def unused_file_url() -> str:
    """The file:// URL of a temporary file that doesn't exist yet."""
    return file_url(os.path.join(temporary_folder(), f"ddp-store-{os.urandom(4).hex()}"))
