"""Completes a Job from its flags and, where those are silent, from the environment."""

from __future__ import annotations

from dataclasses import replace
from typing import Mapping

from ddpdoctor.launchers.environment import job_from_env
from ddpdoctor.launchers.rank_variables import DEEPSPEED, OPEN_MPI
from ddpdoctor.model.errors import UsageError
from ddpdoctor.model.init_method import port_number, split_endpoint
from ddpdoctor.model.job import STATIC_PORT, Job, RankInfo
from ddpdoctor.model.launcher import NO_LAUNCHER, rendezvous_of
from ddpdoctor.model.words import count

C10D_PORT = 29400


def resolve_job(job: Job, variables: Mapping[str, str], join: bool = True) -> Job:
    """Work out the master that torch would use and, if it is to `join` them, the job's other processes.

    A variable that makes no sense is left for the checks to name.
    """
    if job.others_take_part and not 0 <= (job.node_rank or 0) < job.nnodes:
        raise UsageError(f"with {count(job.nnodes, 'node')}, the node rank can't be {job.node_rank}")
    job = _with_master(job, variables)
    if job.node_rank is None and (job.nnodes == 1 or job.rendezvous != "c10d"):
        job = replace(job, node_rank=0)
    if job.uses_file_store:  # Its nodes share a file and no port, so there is nowhere to call the roll.
        job = replace(job, others_take_part=job.nnodes == 1)
    if job.nnodes > 1 and job.others_take_part:
        if job.rendezvous == "standalone" or not job.master_addr:
            raise UsageError("a job on several nodes needs node 0's address: add --master-addr HOST")
        place = RankInfo(job.node_rank or 0, job.nnodes, 0, 1, job.node_rank, "flags")
        job = replace(job, place=place, over_ssh=None)  # The user starts each node.
    elif join and job.launcher == NO_LAUNCHER:
        job = job_from_env(job, variables)
    return with_a_master_port(with_outer_launcher(job, variables, is_a_rank=job.started_by is not None))


def with_outer_launcher(job: Job, variables: Mapping[str, str], is_a_rank: bool) -> Job:
    """Note which launcher has started this process, from the variables that it sets, so that advice fits it."""
    by_accelerate = "ACCELERATE_MIXED_PRECISION" in variables
    by_deepspeed = is_a_rank and {DEEPSPEED.node, DEEPSPEED.local_size} <= set(variables)
    if by_deepspeed or job.launcher == "deepspeed":
        over_ssh = "deepspeed" if by_deepspeed and variables.get("CROSS_SIZE", "1") != "1" else job.over_ssh
        typed = "accelerate-deepspeed" if by_accelerate else "deepspeed" if by_deepspeed else None
        return replace(job, typed_launcher=typed, over_ssh=over_ssh)
    if by_accelerate and job.started_by == "torchrun":
        job = replace(job, typed_launcher="accelerate")
    if variables.get(OPEN_MPI.local_size) != variables.get(OPEN_MPI.world_size):
        job = replace(job, over_ssh="mpirun")
    return job


def with_a_master_port(job: Job) -> Job:
    """Give a job on several nodes torchrun's default port, if it names none."""
    return replace(job, master_port=job.master_port or STATIC_PORT) if job.nnodes > 1 and job.master_addr else job


def _with_master(job: Job, variables: Mapping[str, str]) -> Job:
    """Set the master's address and port from wherever this job's ranks would read them."""
    if job.launcher != NO_LAUNCHER:
        return _with_launchers_master(job)
    if job.init.scheme == "tcp":
        return replace(job, master_addr=job.init.host or None, master_port=port_number(job.init.port))
    if job.init.scheme == "env":
        return replace(
            job,
            master_addr=job.master_addr or variables.get("MASTER_ADDR") or None,
            master_port=job.master_port or port_number(variables.get("MASTER_PORT", "")),
        )
    return job


def _with_launchers_master(job: Job) -> Job:
    """Set the master from the launcher's flags. Launchers overwrite MASTER_ADDR and MASTER_PORT."""
    flags = dict(job.launcher_args)
    if job.master_addr:
        flags["--master-addr"] = job.master_addr
    if job.master_port:
        flags["--master-port"] = str(job.master_port)
    job = replace(job, launcher_args=flags, master_addr=flags.get("--master-addr"), rendezvous=rendezvous_of(flags))
    host, port = split_endpoint(flags.get("--rdzv-endpoint", ""))
    if job.rendezvous == "standalone":
        return replace(job, master_addr=None, master_port=None)
    if job.rendezvous == "static":
        named_port = port_number(port or flags.get("--master-port", ""))
        return replace(job, master_addr=host or job.master_addr, master_port=named_port)
    if job.uses_file_store:
        return replace(job, master_addr=None, master_port=None)
    return replace(job, master_addr=host or None, master_port=port_number(port or str(C10D_PORT)))
