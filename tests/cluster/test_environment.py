"""The job, and the ids of the job, that a scheduler's or a launcher's variables describe."""

import sys

import pytest

from ddpdoctor import Job, UsageError
from ddpdoctor.inside.hook import _ddpdoctor_rank
from ddpdoctor.launchers.command import read_command
from ddpdoctor.launchers.job_ids import LOCAL_ID_VARIABLES, job_ids
from ddpdoctor.launchers.rank_variables import INNERMOST_FIRST, slot_in
from ddpdoctor.launchers.resolve import resolve_job
from ddpdoctor.model.job import Slot

SRUN = {
    "SLURM_PROCID": "5",
    "SLURM_STEP_NUM_TASKS": "7",
    "SLURM_LOCALID": "1",
    "SLURM_NODEID": "2",
    "SLURM_STEP_NUM_NODES": "4",
}
SRUN.update(
    SLURM_JOB_ID="9", SLURM_STEP_ID="0", SLURM_STEP_TASKS_PER_NODE="2(x3),1", SLURM_STEP_NODELIST="gpu[07-09,11],cpu1"
)
MPI = {
    f"OMPI_COMM_WORLD_{name}": value
    for name, value in {"RANK": "5", "SIZE": "8", "LOCAL_RANK": "1", "LOCAL_SIZE": "4"}.items()
}
HYDRA = {"PMI_RANK": "5", "PMI_SIZE": "8", "MPI_LOCALRANKID": "1", "MPI_LOCALNRANKS": "4"}
KUBEFLOW = {
    "PET_NNODES": "3",
    "PET_NODE_RANK": "2",
    "PET_NPROC_PER_NODE": "8",
    "PET_MASTER_ADDR": "head",
    "RANK": "2",
    "WORLD_SIZE": "24",
}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (SRUN, ("slurm", 4, 2, 2, "gpu07")),
        ({**SRUN, "SLURM_GPUS_PER_TASK": "1", "MASTER_ADDR": "head"}, ("slurm", 4, 2, None, "head")),
        ({**SRUN, "SLURM_STEP_ID": "4294967290"}, (None, 1, 0, None, None)),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "8", "SLURM_JOB_ID": "9"}, (None, 1, 0, None, None)),
        ({**MPI, "MASTER_ADDR": "head"}, ("mpi", 2, 1, 4, "head")),
        ({**MPI, "OMPI_MCA_orte_node_regex": "gpu[2:7-9,11],cpu1@0(5)"}, ("mpi", 2, 1, 4, "gpu07")),
        ({**MPI, "PMIX_NAMESPACE": "prterun-gpu-07-4120@1"}, ("mpi", 2, 1, 4, "gpu-07")),
        ({**SRUN, **HYDRA, "SLURM_JOB_NODELIST": "gpu[07-08]"}, ("mpi", 2, 1, 4, "gpu07")),
        ({**SRUN, "PMI_RANK": "5", "PMI_SIZE": "7"}, ("slurm", 4, 2, 2, "gpu07")),
        (
            {"RANK": "1", "WORLD_SIZE": "3", "LOCAL_RANK": "0", "MASTER_ADDR": "localhost", "MASTER_PORT": "1"},
            ("variables", 1, 0, 3, "localhost"),
        ),
        (KUBEFLOW, ("kubeflow", 3, 2, 8, "head")),
        ({"RANK": "1", "WORLD_SIZE": "3", "MASTER_ADDR": "head", "MASTER_PORT": "1"}, ("variables", 3, 1, 1, "head")),
        (
            {"RANK": "1", "WORLD_SIZE": "3", "MASTER_ADDR": "localhost", "MASTER_PORT": "1"},
            ("variables", 1, 0, 3, "localhost"),
        ),
    ],
)
def test_the_job_that_a_schedulers_variables_describe(variables, expected):
    job = resolve_job(Job(), variables)
    assert (job.started_by, job.nnodes, job.node_rank, job.nproc_per_node, job.master_addr) == expected


def test_an_mpirun_that_names_no_host_needs_to_be_told_the_master():
    with pytest.raises(UsageError, match="--master-addr"):
        resolve_job(Job(), MPI)


def test_ranks_that_meet_in_a_file_need_none():
    job = resolve_job(Job(init_method="file:///shared/store"), MPI)
    assert (job.nnodes, job.master_addr, job.others_take_part) == (2, None, False)


TWO_NODES = Job(nnodes=2, master_addr="head")
ALLOCATION = {"SLURM_JOB_ID": "9", "SLURM_JOB_NUM_NODES": "2"}
TORCHRUN = {
    "RANK": "1",
    "WORLD_SIZE": "2",
    "LOCAL_RANK": "0",
    "LOCAL_WORLD_SIZE": "1",
    "GROUP_RANK": "1",
    "GROUP_WORLD_SIZE": "2",
    "MASTER_ADDR": "head",
    "MASTER_PORT": "1",
    "TORCHELASTIC_RUN_ID": "run",
}
IDS = {
    "nothing": (TWO_NODES, {}, {}),
    "srun": (Job(), SRUN, {"SLURM_JOB_ID": "9", "SLURM_STEP_ID": "0"}),
    "a batch script": (TWO_NODES, ALLOCATION, {"SLURM_JOB_ID": "9"}),
    "one step a node": (
        TWO_NODES,
        {**ALLOCATION, "SLURM_STEP_ID": "3", "SLURM_STEP_NUM_NODES": "1"},
        {"SLURM_JOB_ID": "9"},
    ),
    "one allocation a node": (TWO_NODES, {**ALLOCATION, "SLURM_JOB_NUM_NODES": "1"}, {}),
    "two nodes on the one machine of an allocation": (
        Job(nnodes=2, master_addr="localhost"),
        {**ALLOCATION, "SLURM_JOB_NUM_NODES": "1"},
        {"SLURM_JOB_ID": "9"},
    ),
    "a component of a heterogeneous job": (
        TWO_NODES,
        {**ALLOCATION, "SLURM_JOB_ID_HET_GROUP_0": "8"},
        {"SLURM_JOB_ID": "8"},
    ),
    "mpirun": (Job(master_addr="head"), {**MPI, "PMIX_NAMESPACE": "job"}, {"PMIX_NAMESPACE": "job"}),
    "torchrun": (Job(), TORCHRUN, {"--rdzv-id": "run"}),
    "torchrun without an id": (Job(), {**TORCHRUN, "TORCHELASTIC_RUN_ID": "none"}, {}),
    "torchrun's own store": (Job(), {**TORCHRUN, **ALLOCATION, "TORCHELASTIC_USE_AGENT_STORE": "True"}, {}),
    "a standalone torchrun on each node": (TWO_NODES, {**TORCHRUN, "GROUP_WORLD_SIZE": "1"}, {}),
}


SLOTS = {
    "nothing": ({}, None),
    "a rank of -1": ({"RANK": "-1", "WORLD_SIZE": "1"}, None),
    "a batch script": ({**SRUN, "SLURM_STEP_ID": "4294967290"}, None),
    "srun": (SRUN, Slot(5, 7, 1, 2, 2)),
    "torchrun under srun": ({**SRUN, **TORCHRUN}, Slot(1, 2, 0, 1, 1)),
    "Open MPI": (MPI, Slot(5, 8, 1, 4)),
    "MPICH under srun": ({**SRUN, **HYDRA}, Slot(5, 8, 1, 4)),
    "DeepSpeed": (
        {"RANK": "3", "WORLD_SIZE": "4", "LOCAL_RANK": "1", "LOCAL_SIZE": "2", "CROSS_RANK": "1"},
        Slot(3, 4, 1, 2, 1),
    ),
    "Lightning": (
        {"WORLD_SIZE": "2", "LOCAL_RANK": "1", "NODE_RANK": "0", "MASTER_ADDR": "127.0.0.1"},
        Slot(None, 2, 1, 2, 0),
    ),
}


@pytest.mark.parametrize(("variables", "slot"), SLOTS.values(), ids=SLOTS)
def test_the_slot_that_a_launcher_gave_a_process(variables, slot):
    assert slot_in(variables) == slot


def test_the_hook_records_each_variable_that_tells_a_rank_or_a_job():
    names = {name for launcher in INNERMOST_FIRST for name in launcher if name}.union(LOCAL_ID_VARIABLES)
    assert [name for name in names if not _ddpdoctor_rank.VARIABLES.match(name)] == []


@pytest.mark.parametrize(("job", "variables", "ids"), IDS.values(), ids=IDS)
def test_only_an_id_that_spans_the_job_tells_it_from_others(job, variables, ids):
    assert job_ids(resolve_job(job, variables), variables) == ids


def test_the_id_in_a_command_to_be_run_counts():
    flags = ["--nnodes=2", "--node-rank=1", "--master-addr=head", "--rdzv_id", "run", "train.py"]
    job = read_command([sys.executable, "-m", "torch.distributed.run", *flags], {}).job
    assert job_ids(resolve_job(job, {}), {}) == {"--rdzv-id": "run"}
