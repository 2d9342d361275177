"""Works out the job that this process is a rank of, from the variables of whatever started it."""

from __future__ import annotations

import re
import socket
import zlib
from dataclasses import replace

from ddpdoctor.launchers import mpi
from ddpdoctor.launchers.rank_variables import OPEN_MPI, PLAIN, TORCHRUN, Variables, mpirun_slot, number_in, srun_slot
from ddpdoctor.model.errors import UsageError
from ddpdoctor.model.init_method import port_number
from ddpdoctor.model.job import STATIC_PORT, Job, RankInfo, Slot
from ddpdoctor.model.launcher import NO_LAUNCHER
from ddpdoctor.util.sockets import loopback_address

JOB_PORTS = range(15000, 29000)
"""Under srun and mpirun a job takes one by its id, so that jobs on one node don't collide."""


def job_from_env(job: Job, variables: Variables) -> Job:
    """The job with this process's place in it. The innermost launcher counts: torchrun often runs under srun."""
    for read in (_torchrun, _kubeflow, _plain_variables, _mpirun, _slurm, _lightning):
        found = read(job, variables)
        if found:
            return found
    return job


def as_rank(job: Job, source: str, rank: int, world_size: int, local_rank: int | None, local_size: int | None) -> Job:
    """The job of a rank that was told little. What is missing follows from the rendezvous."""
    if job.master_addr is None and job.init.scheme == "file" and world_size not in (1, local_size):
        # The file may be shared by several machines, whose doctors have no port to connect to.
        job = replace(job, others_take_part=False)
        if local_rank is None or local_size is None:
            return _at(job, RankInfo(rank, world_size, 0, 1, 0, source), 1, None)
    elif job.master_addr is None or loopback_address(job.master_addr):
        # With a loopback master, a local rank that is not the rank only chooses a GPU.
        is_here = job.master_addr is not None or local_rank in (None, rank)
        if is_here and local_size in (None, world_size):
            place = RankInfo(rank, world_size, rank, world_size, 0, source, local_size_is_assumed=local_size is None)
            return _at(job, place, 1, world_size)
    if local_rank is None:
        return _at(job, RankInfo(rank, world_size, 0, 1, rank, source), world_size, 1)
    nnodes = -(-world_size // local_size) if local_size else min(2, world_size)
    return _at(job, RankInfo(rank, world_size, local_rank, local_size, source=source), nnodes, local_size)


def _at(job: Job, place: RankInfo, nnodes: int, ranks_here: int | None) -> Job:
    first_rank = place.rank - place.local_rank
    node_rank = place.node if place.node is not None else -(-first_rank // (place.local_size or first_rank or 1))
    nproc = job.nproc_per_node or ranks_here
    return replace(job, place=place, nnodes=nnodes, node_rank=node_rank, nproc_per_node=nproc)


def _complete(slot: Slot | None, source: str) -> RankInfo | None:
    if slot is None or slot.rank is None or slot.world_size is None or slot.local_rank is None:
        return None
    return RankInfo(slot.rank, slot.world_size, slot.local_rank, slot.local_size, slot.node, source)


def _torchrun(job: Job, variables: Variables) -> Job | None:
    place, nnodes = _complete(TORCHRUN.read(variables), "torchrun"), number_in(variables, "GROUP_WORLD_SIZE")
    if place is None or nnodes is None or not TORCHRUN.are_set(variables) or "TORCHELASTIC_RUN_ID" not in variables:
        return None
    # The ranks connect to the launcher's store, whatever address their init method holds.
    serves = variables.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    if serves or job.master_addr is None:
        job = replace(
            job, master_addr=variables.get("MASTER_ADDR"), master_port=port_number(variables.get("MASTER_PORT", ""))
        )
    return _at(replace(job, launcher_serves_store=serves), place, nnodes, place.local_size)


def _kubeflow(job: Job, variables: Variables) -> Job | None:
    """Read the PET_ variables in which Kubeflow describes the job to the one process of a pod."""
    node, nnodes = number_in(variables, "PET_NODE_RANK"), number_in(variables, "PET_NNODES")
    if node is None or nnodes is None or node >= nnodes or TORCHRUN.local_rank in variables:
        return None
    job = replace(
        job,
        master_addr=job.master_addr or variables.get("PET_MASTER_ADDR"),
        master_port=job.master_port or port_number(variables.get("PET_MASTER_PORT", "")),
    )
    place = RankInfo(node, nnodes, 0, 1, node, "kubeflow")
    return _at(job, place, nnodes, number_in(variables, "PET_NPROC_PER_NODE"))


def _plain_variables(job: Job, variables: Variables) -> Job | None:
    slot = PLAIN.read(variables)
    has_a_rendezvous = (job.master_addr and job.master_port) or job.init.scheme == "file"
    if slot.rank is None or slot.world_size is None or slot.rank >= slot.world_size or not has_a_rendezvous:
        return None
    return as_rank(job, "variables", slot.rank, slot.world_size, slot.local_rank, slot.local_size)


def _mpirun(job: Job, variables: Variables) -> Job | None:
    """Read mpirun's variables. Inside a Slurm job, those of the step describe mpirun's daemons and not the ranks."""
    place = _complete(mpirun_slot(variables), "mpi")
    if place is None or place.local_size is None or not place.local_rank < place.local_size <= place.world_size:
        return None
    nnodes = -(-place.world_size // place.local_size)
    if not job.master_addr:
        mpirun = mpi.open_mpi(variables) if OPEN_MPI.are_set(variables) else mpi.hydra(variables)
        job_id = mpirun.id or variables.get("SLURM_JOB_ID")
        if job_id and not job.master_port:
            job = replace(job, master_port=JOB_PORTS[zlib.crc32(ascii(job_id).encode()) % len(JOB_PORTS)])
        if nnodes > 1 and job.init.scheme == "file":
            job = replace(job, others_take_part=False)  # The job needs no master, so a wrong guess must not stop it.
        elif nnodes > 1:
            job = replace(job, master_addr=_host_of_rank_0(place.rank, mpirun, variables))
    job = replace(job, master_port=job.master_port or STATIC_PORT)
    return _at(job, place, nnodes, place.local_size if place.local_size > 1 else None)


def _host_of_rank_0(rank: int, mpirun: mpi.Mpirun, variables: Variables) -> str:
    """The host on which mpirun puts rank 0 by default. A rank 0 that is elsewhere raises, and names its host."""
    host = first_slurm_host(variables.get("SLURM_JOB_NODELIST", "")) or mpirun.host
    if host and (rank > 0 or host == variables.get("SLURMD_NODENAME") or mpi.names_this_machine(host)):
        return host
    master = socket.gethostname() if rank == 0 else "HOST"
    raise UsageError(
        f"mpirun doesn't tell the other nodes where rank 0 is: give every rank MASTER_ADDR={master} "
        "(Open MPI: -x NAME=VALUE; MPICH and Intel MPI: -genv NAME VALUE), or the doctor --master-addr"
    )


def _slurm(job: Job, variables: Variables) -> Job | None:
    place = _complete(srun_slot(variables), "slurm")
    nnodes, job_id, step = (number_in(variables, f"SLURM_{name}") for name in ("STEP_NUM_NODES", "JOB_ID", "STEP_ID"))
    if place is None or place.node is None or nnodes is None or job_id is None or step is None:
        return None
    first_host = first_slurm_host(variables.get("SLURM_STEP_NODELIST", "")) if nnodes > 1 else None
    port = job.master_port or JOB_PORTS[(job_id * 16 + step) % len(JOB_PORTS)]
    job = replace(job, master_addr=job.master_addr or first_host, master_port=port)
    # With a GPU bound to each task, this one can't see the others' GPUs.
    sees_all = {"SLURM_GPUS_PER_TASK", "SLURM_GPU_BIND", "SLURM_TRES_BIND"}.isdisjoint(variables)
    return _at(job, place, nnodes, place.local_size if (place.local_size or 0) > 1 and sees_all else None)


def _lightning(job: Job, variables: Variables) -> Job | None:
    """Read Lightning's NODE_RANK. It is not told the number of nodes, and starts a node's other ranks itself."""
    node = PLAIN.read(variables).node
    if node is None or PLAIN.rank in variables or job.master_addr is None:
        return None
    return replace(job, nnodes=max(2, node + 1), node_rank=node, others_take_part=False, typed_launcher=NO_LAUNCHER)


def first_slurm_host(nodelist: str) -> str | None:
    """The first host of a node list: `gpu01` of `gpu[01-04,07],cpu1`."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", nodelist).partition(",")[0] or None
