"""The Job that flags, or failing those the variables, describe."""

from __future__ import annotations

from dataclasses import replace
from typing import Mapping

from ddpdoctor.errors import UsageError
from ddpdoctor.model.job import NO_LAUNCHER, Job, split_endpoint

STATIC_PORT = 29500
C10D_PORT = 29400


def complete(job: Job, variables: Mapping[str, str]) -> Job:
    """Works out the master that torch would use. A value that makes no sense is left for the checks to name."""
    if not 0 <= job.node_rank < job.nnodes:
        raise UsageError(
            f"node rank {job.node_rank} is not among the ranks of {job.nnodes} node(s), 0 to {job.nnodes - 1}"
        )
    if job.launcher != NO_LAUNCHER:
        return _with_launchers_master(job)
    init_method = job.init_method or "env://"
    if init_method.startswith("tcp://"):
        host, port = split_endpoint(init_method[len("tcp://") :].partition("?")[0].rstrip("/"))
        return replace(job, master_addr=host or None, master_port=port_number(port))
    if init_method.startswith("env://"):
        return replace(
            job,
            master_addr=job.master_addr or variables.get("MASTER_ADDR") or None,
            master_port=job.master_port or port_number(variables.get("MASTER_PORT", "")),
        )
    return job


def _with_launchers_master(job: Job) -> Job:
    """Launchers go by their flags alone, and overwrite MASTER_ADDR and MASTER_PORT."""
    flags = dict(job.launcher_args)
    if job.master_addr:
        flags["--master-addr"] = job.master_addr
    if job.master_port:
        flags["--master-port"] = str(job.master_port)
    job = replace(job, launcher_args=flags, master_addr=flags.get("--master-addr"))
    host, port = split_endpoint(flags.get("--rdzv-endpoint", ""))
    if "--standalone" in flags:
        return replace(job, rendezvous="standalone", master_addr=None, master_port=None)
    if flags.get("--rdzv-backend", "static") == "static":
        named_port = port_number(port or flags.get("--master-port", ""))
        return replace(job, rendezvous="static", master_addr=host or job.master_addr, master_port=named_port)
    if "store_type=file" in flags.get("--rdzv-conf", ""):
        return replace(job, rendezvous="c10d", master_addr=None, master_port=None)
    return replace(job, rendezvous="c10d", master_addr=host or None, master_port=port_number(port or str(C10D_PORT)))


def whole_number(text: str | None) -> int | None:
    """As `int` reads it, which is how torch does."""
    try:
        return int(text or "")
    except ValueError:
        return None


def port_number(text: str) -> int | None:
    number = whole_number(text)
    return number if number is not None and 0 < number < 65536 else None
