"""The variables in which each launcher tells a process its rank."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Mapping, NamedTuple

from ddpdoctor.model.init_method import whole_number
from ddpdoctor.model.job import Slot
from ddpdoctor.util.sockets import loopback_address

Variables = Mapping[str, str]
FIRST_SPECIAL_SLURM_STEP = 0xFFFFFFF0


class RankVariables(NamedTuple):
    """The name of one launcher's variable for each field of a Slot, or "" where it has none."""

    rank: str
    world_size: str
    local_rank: str
    local_size: str
    node: str = ""

    def read(self, variables: Variables) -> Slot:
        """The numbers that these variables hold."""
        return Slot(*(number_in(variables, name) for name in self))

    def are_set(self, variables: Variables) -> bool:
        """Whether each of them holds a number."""
        return all(number_in(variables, name) is not None for name in self if name)


TORCHRUN = RankVariables("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK")
DEEPSPEED = RankVariables("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_SIZE", "CROSS_RANK")
PLAIN = RankVariables("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "NODE_RANK")
"""Set by the user's own script or, but for RANK, by Lightning."""
OPEN_MPI = RankVariables(*(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")))
HYDRA = RankVariables("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")
"""Set by the mpirun of MPICH and Intel MPI. `srun --mpi=pmi2` sets only the first two."""
SRUN = RankVariables("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "", "SLURM_NODEID")
INNERMOST_FIRST = (TORCHRUN, DEEPSPEED, PLAIN, OPEN_MPI, HYDRA, SRUN)
WORLD_SIZES = tuple(dict.fromkeys(names.world_size for names in INNERMOST_FIRST))


def number_in(variables: Variables, name: str) -> int | None:
    """The variable's value, if that is a number of 0 or more."""
    number = whole_number(variables.get(name))
    return None if number is None or number < 0 else number


def slot_in(variables: Variables) -> Slot | None:
    """The slot that a launcher gave a process. The innermost launcher counts: torchrun often runs under srun."""
    names = next((names for names in (TORCHRUN, DEEPSPEED) if names.node in variables), PLAIN)
    slot = names.read(variables)
    if slot.rank is not None and slot.world_size:
        return slot
    if is_lightnings_child(variables):
        slot, is_one_node = PLAIN.read(variables), loopback_address(variables.get("MASTER_ADDR", ""))
        return replace(slot, local_size=slot.world_size if is_one_node else None)
    return mpirun_slot(variables) or srun_slot(variables)


def mpirun_slot(variables: Variables) -> Slot | None:
    """The slot that mpirun gave this process."""
    return next((names.read(variables) for names in (OPEN_MPI, HYDRA) if names.are_set(variables)), None)


def srun_slot(variables: Variables) -> Slot | None:
    """The slot that srun gave this process. Slurm counts the tasks of all nodes in one text, such as `2(x3),1`."""
    if not is_srun_task(variables):
        return None
    slot = SRUN.read(variables)
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", variables.get("SLURM_STEP_TASKS_PER_NODE", ""))
    tasks_by_node = dict(enumerate(int(tasks) for tasks, times in runs for _ in range(int(times or 1))))
    return replace(slot, local_size=tasks_by_node.get(slot.node or 0))


def is_srun_task(variables: Variables) -> bool:
    """Whether `srun` started this process. A batch script and an interactive shell have most of its variables too."""
    step = number_in(variables, "SLURM_STEP_ID")
    return step is not None and step < FIRST_SPECIAL_SLURM_STEP and "SLURM_PTY_PORT" not in variables


def is_lightnings_child(variables: Variables) -> bool:
    """Whether Lightning started this rank, by running the script again once the first had got past its top."""
    slot = PLAIN.read(variables)
    return bool(slot.local_rank) and slot.node is not None and PLAIN.rank not in variables
