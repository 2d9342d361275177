"""Where a trial's ranks meet. It is the job's own place, as far as that can't disturb a job that is running."""

from __future__ import annotations

import os
import socket
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Mapping
from urllib.parse import urlsplit

from ddpdoctor.model.job import NO_LAUNCHER, port_number, split_endpoint
from ddpdoctor.model.trial import Plan
from ddpdoctor.process.workspace import Workspace, changed, temporary_folder

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Meeting:
    init_method: str
    env: Mapping[str, str | None]
    launcher_args: Mapping[str, str]
    port: int | None
    """The port that rank 0 will serve, if the job names one."""

    def is_on_the_master_port(self) -> bool:
        return self.port is not None and self.port == port_number(
            self.env.get("MASTER_PORT") or os.getenv("MASTER_PORT", "")
        )


def free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("", 0))
        return int(listener.getsockname()[1])


def listen(port: int) -> socket.socket:
    """Listens as torch's store does: on every address, and at once after a listener that has just closed."""
    both = socket.has_dualstack_ipv6()
    return socket.create_server(
        ("", port), family=socket.AF_INET6 if both else socket.AF_INET, dualstack_ipv6=both, backlog=4096
    )


def port_is_taken(port: int) -> bool:
    try:
        listen(port).close()
    except (OSError, OverflowError):
        return True
    return False


def arrange(plan: Plan, workspace: Workspace, token: str) -> Meeting:
    """`token` is the same for all ranks of this trial, and for no other."""
    env = dict(plan.env)
    variables = changed(os.environ, env)
    launcher_args = changed({}, plan.launcher_args)
    init_method, port = plan.init_method, ""
    if init_method.startswith("file://"):
        path, mark, query = init_method.partition("?")
        if file_path(path):
            init_method = f"{path}.{token}{mark}{query}"
            workspace.claim(file_path(init_method))
    elif init_method.startswith("tcp://"):
        port = split_endpoint(init_method[len("tcp://") :])[1]
    elif plan.launcher == NO_LAUNCHER:
        port = variables.get("MASTER_PORT", "")
        env["MASTER_ADDR"] = variables.get("MASTER_ADDR", LOOPBACK)
        env["MASTER_PORT"] = variables["MASTER_PORT"] if "MASTER_PORT" in variables else str(free_port())
    if "store_type=file" in launcher_args.get("--rdzv-conf", "") and "--rdzv-endpoint" in launcher_args:
        launcher_args["--rdzv-endpoint"] = workspace.claim(f"{launcher_args['--rdzv-endpoint']}.{token}")
    if launcher_args.get("--rdzv-backend", "static") != "static":
        launcher_args["--rdzv-id"] = token  # Under the job's own id, the trial would join the job.
    return Meeting(init_method, env, launcher_args, int(port) if port.strip().isdecimal() else None)


def file_path(url: str) -> str:
    """The file that torch opens for a file:// URL."""
    parts = urlsplit(url)
    if sys.platform == "win32":
        from urllib.request import url2pathname

        return url2pathname(parts.netloc + parts.path)
    return parts.path


def unused_file_url() -> str:
    return file_url(os.path.join(temporary_folder(), f"ddp-store-{os.urandom(4).hex()}"))


def file_url(path: str) -> str:
    """torch decodes %20 and the like on Windows only."""
    return Path(os.path.abspath(path)).as_uri() if sys.platform == "win32" else f"file://{os.path.abspath(path)}"
