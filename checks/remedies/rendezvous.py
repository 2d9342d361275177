"""Changes to the rendezvous, in the form that the job's launcher listens to."""

from __future__ import annotations

import os
import weakref
from dataclasses import replace
from typing import Any, Callable, TypeVar, cast

from ddpdoctor import LOOPBACK, NO_LAUNCHER, Case, Change, free_port, join_endpoint, port_is_taken, unused_file_url

LASTING_PORTS = range(20000, 29400)
"""Below those that systems hand to outgoing connections, so that one stays free until the user takes it."""
PORT_FOR_ANOTHER_MACHINE = 29517

T = TypeVar("T")


_chosen: dict[tuple[int, str], Any] = {}


def _once(case: Case, what: str, choose: Callable[[], T]) -> T:
    """Choose once for each examination, so that its remedies agree when they are combined.

    Every examination has a Job object of its own, and the choice is forgotten with it.
    """
    key = (id(case.job), what)
    if key not in _chosen:
        _chosen[key] = choose()
        weakref.finalize(case.job, _chosen.pop, key, None)
    return cast(T, _chosen[key])


def unused_port(case: Case) -> int:
    """Return a port to advise for the master: one that is free here, or a likely one for the machine of a log."""
    if not case.live:
        return PORT_FOR_ANOTHER_MACHINE
    return _once(case, "port", lambda: _lasting_port(case.job.master_port))


def _lasting_port(in_place_of: int | None) -> int:
    """Return a free port, if possible one of LASTING_PORTS."""
    ports = (LASTING_PORTS[int.from_bytes(os.urandom(2), "big") % len(LASTING_PORTS)] for _ in range(20))
    return next((port for port in ports if port != in_place_of and not port_is_taken(port)), None) or free_port()


def move_master(case: Case, address: str | None = None, port: int | None = None) -> Change:
    """Return the Change that gives the job another master address or port, wherever it takes them from."""
    job = case.job
    host = address or job.master_addr or LOOPBACK
    endpoint = join_endpoint(host, port or job.master_port or unused_port(case))
    if job.init.scheme == "tcp" and job.launcher == NO_LAUNCHER:
        return Change(init_method=str(replace(job.init, address=endpoint)))
    if job.rendezvous == "c10d" or "--rdzv-endpoint" in job.launcher_args:
        return Change(launcher_args={"--rdzv-endpoint": endpoint})
    moved = {name: str(value) for name, value in (("addr", address), ("port", port)) if value}
    variables = {f"MASTER_{name.upper()}": value for name, value in moved.items()}
    flags = {f"--master-{name}": value for name, value in moved.items()}
    if job.launcher_info.serves_store or job.started_by == "torchrun":
        return Change(launcher_args=flags)
    if job.users_launcher in (None, NO_LAUNCHER, "torchrun"):
        return Change(env=variables)
    # Its ranks read the variables that it sets from its flags, and so do a trial's.
    return Change(env=variables, launcher_args=flags)


def file_store(case: Case) -> str:
    """Return the URL of a file that doesn't exist yet. torch deletes it when the job ends well."""
    if not case.live:
        return "file:///C:/Users/Public/ddp-store" if case.system == "Windows" else "file:///tmp/ddp-store"
    return _once(case, "file", unused_file_url)
