"""The ids by which the ranks and nodes of one job are told from those of another."""

from __future__ import annotations

from typing import Mapping

from ddpdoctor.launchers.rank_variables import is_srun_task
from ddpdoctor.model.init_method import whole_number
from ddpdoctor.model.job import Job
from ddpdoctor.util.sockets import loopback_address

NO_RUN_ID = "none"
"""What torchrun calls a run without --rdzv-id."""
LOCAL_ID_VARIABLES = (
    *("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"),
    *("SLURM_JOB_ID", "SLURM_STEP_ID", "PMIX_NAMESPACE"),
)


def local_job_id(variables: Mapping[str, str]) -> tuple[str | None, ...]:
    """What is equal for the ranks of one job on one node. Another node may have another address for the master."""
    return tuple(map(variables.get, LOCAL_ID_VARIABLES))


def job_ids(job: Job, variables: Mapping[str, str]) -> dict[str, str]:
    """The ids that every node of this job must share, under the names by which the user knows them.

    An id counts only if what gave it spans the whole job: a job can be made of one allocation, or one step, a node.
    """
    if job.launcher_serves_store:
        return {}  # Whoever is in that store has passed the launcher's own rendezvous.
    machines = 1 if loopback_address(job.master_addr or "") else job.nnodes

    def nodes_in(variable: str) -> int:
        number = whole_number(variables.get(variable))
        return job.nnodes if number is None else number

    ids = {}
    if nodes_in("SLURM_JOB_NUM_NODES") >= machines or job.started_by == "slurm":
        # Each component of a heterogeneous job has an id of its own.
        ids["SLURM_JOB_ID"] = variables.get("SLURM_JOB_ID_HET_GROUP_0") or variables.get("SLURM_JOB_ID")
    if is_srun_task(variables) and nodes_in("SLURM_STEP_NUM_NODES") >= job.nnodes:
        ids["SLURM_STEP_ID"] = variables.get("SLURM_STEP_ID")
    if job.started_by == "mpi":
        ids["PMIX_NAMESPACE"] = variables.get("PMIX_NAMESPACE")
    # Static rendezvous too puts the run id before its keys, so launchers with different ones never join.
    is_in_the_run = nodes_in("GROUP_WORLD_SIZE") >= job.nnodes
    run_id = job.rdzv_id or (variables.get("TORCHELASTIC_RUN_ID") if is_in_the_run else None)
    if run_id != NO_RUN_ID:
        ids["--rdzv-id"] = run_id
    return {name: value for name, value in ids.items() if value}
