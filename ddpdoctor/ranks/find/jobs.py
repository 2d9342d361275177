"""Says which Python processes are ranks, and sorts them into jobs."""

from __future__ import annotations

import os
import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Hashable, Iterable, Iterator, Mapping, NamedTuple, Sequence

from ddpdoctor.launchers.command import PYTHON, program_name, pythons_own_arguments
from ddpdoctor.launchers.environment import HYDRA, OPEN_MPI, is_lightnings_child, is_srun_task, slurm_task_counts
from ddpdoctor.model.init_method import whole_number
from ddpdoctor.model.ranks import RankProcess
from ddpdoctor.util.sockets import loopback_address

MEETS_OTHER_NODES = re.compile(r"torchrun|torch\.distributed\.(?:run|launch)|accelerate(?:-launch|\.commands\.\w+)?")
LAUNCHERS = re.compile(rf"{MEETS_OTHER_NODES.pattern}|deepspeed(?:\.launcher\.\w+)?|ds|ddpdoctor|conda")
JOB_VARIABLES = (
    *("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"),
    *("SLURM_JOB_ID", "SLURM_STEP_ID", "PMIX_NAMESPACE"),
)
HELPERS = re.compile(r"resource_tracker|semaphore_tracker|compile_worker")


@dataclass(frozen=True)
class Candidate:
    """A Python process that may be a rank."""

    pid: int
    ancestors: tuple[int, ...]
    """From its parent up."""
    words: tuple[str, ...]
    variables: Mapping[str, str] = field(default_factory=dict)
    has_torch: bool = False
    has_group: bool = False
    """It has made a process group, or is making one."""
    is_worker: bool = False
    numbers: Mapping[str, int] = field(default_factory=dict)
    """`index` and `nprocs` from mp.spawn, and `rank` and `world_size` as its own code has them."""
    numbers_were_given_to_torch: bool = False
    """Those two are what torch was given, and not only variables with such names."""
    user: str = ""
    network: str = ""
    """The id of its network namespace."""
    folder: str = ""

    @property
    def parent(self) -> int:
        return self.ancestors[0] if self.ancestors else 0

    @property
    def program(self) -> str:
        """The script or the module that it runs."""
        if not self.words or not PYTHON.fullmatch(program_name(self.words[0])):
            return program_name(self.words[0]) if self.words else ""
        options, module, start = pythons_own_arguments(self.words)
        return module or ("" if "c" in options else os.path.basename("".join(self.words[start : start + 1])))


class Slot(NamedTuple):
    """A rank's place in its job, as far as it is known."""

    rank: int | None = None
    world_size: int | None = None
    local_rank: int | None = None
    local_size: int | None = None
    node: int | None = None


@dataclass(frozen=True)
class RunningJob:
    """The ranks of one job on this node. Until a launcher has started any, it stands in for them."""

    ranks: tuple[tuple[Candidate, Slot], ...]
    starter: Candidate | None = None
    """The Python that started them all."""
    has_other_nodes: bool = False
    """That is known, though its size may not be."""
    is_first_node: bool = True
    """Nothing says that rank 0 is on another node."""
    not_yet_python: frozenset[int | None] = frozenset()
    """The ranks that are there as some other program, such as a wrapper that has yet to start the script."""

    @property
    def world_size(self) -> int | None:
        return next((slot.world_size for _, slot in self.ranks if slot.world_size), None)

    @property
    def pid(self) -> int:
        """The process by which the user can name it."""
        return self.starter.pid if self.starter else self.ranks[0][0].pid

    @property
    def is_only_a_launcher(self) -> bool:
        return self.ranks[0][0] is self.starter

    def names(self) -> list[str]:
        """Its launcher and its script, for a headline."""
        starter, script = self.starter.program if self.starter else "", self.ranks[0][0].program
        starter, script = (each.replace("torch.distributed.run", "torchrun") for each in (starter, script))
        return [
            f"{starter or script or 'process'} {self.pid}",
            *([script] if starter not in ("", script) and script else []),
        ]

    def processes(self) -> list[RankProcess]:
        """Who each rank is. On the first node, a local rank is the global one."""
        found = []
        for each, slot in self.ranks:
            rank = slot.local_rank if slot.rank is None and self.is_first_node else slot.rank
            label = f"{each.program if self.is_only_a_launcher else 'process'} {each.pid}"
            label = label if slot.local_rank is None else f"local rank {slot.local_rank}"
            found.append(RankProcess(rank, each.pid, slot.node, "" if rank is not None else label))
        return found

    def missing(self) -> list[RankProcess]:
        """The ranks that were started on this node, and are no longer there."""
        who, (_, slot) = self.processes()[0], self.ranks[0]
        local_size = self.starter.numbers.get("nprocs", slot.local_size) if self.starter else slot.local_size
        if who.rank is None or slot.local_rank is None or local_size is None:
            return []
        present = {each.rank for each in self.processes()}
        expected = range(who.rank - slot.local_rank, who.rank - slot.local_rank + local_size)
        are_consecutive, present = present <= set(expected), present | self.not_yet_python
        return [RankProcess(rank, node=slot.node) for rank in expected if are_consecutive and rank not in present]


def jobs_among(candidates: Iterable[Candidate]) -> list[RunningJob]:
    """The jobs that these processes make up."""
    by_pid = {each.pid: each for each in candidates if not HELPERS.search(" ".join(each.words))}
    slots = _slots(by_pid)
    groups: dict[Hashable, list[Candidate]] = {}
    for pid in slots:
        groups.setdefault(_job_key(by_pid[pid], by_pid, slots), []).append(by_pid[pid])
    jobs = []
    for ranks in (part for group in groups.values() for part in _without_doubles(group, slots)):
        if any(each.has_torch for each in ranks):
            jobs.append(_job(ranks, by_pid, slots))
    starters = {pid for each in by_pid.values() if each.has_torch for pid in each.ancestors}
    alone = [each for each in by_pid.values() if MEETS_OTHER_NODES.fullmatch(each.program) and each.pid not in starters]
    return jobs + [
        RunningJob(((each, Slot()),), each, True) for each in alone if each.has_torch and each.pid not in slots
    ]


def slot_in(variables: Mapping[str, str]) -> Slot | None:
    """The place that a launcher gave a process. The innermost launcher counts."""

    def number(*names: str) -> int | None:
        return next((found for name in names if (found := whole_number(variables.get(name))) is not None), None)

    size, local_rank = number("WORLD_SIZE"), number("LOCAL_RANK")
    if number("RANK") is not None and size:
        node = number("GROUP_RANK", "CROSS_RANK", "NODE_RANK")
        return Slot(number("RANK"), size, local_rank, number("LOCAL_WORLD_SIZE", "LOCAL_SIZE"), node)
    if is_lightnings_child(variables):
        is_one_node = loopback_address(variables.get("MASTER_ADDR", ""))
        return Slot(None, size, local_rank, size if is_one_node else None, number("NODE_RANK"))
    for names in (OPEN_MPI, HYDRA):
        if None not in map(number, names):
            return Slot(*map(number, names))
    if is_srun_task(variables):
        node = number("SLURM_NODEID")
        local_size = slurm_task_counts(variables.get("SLURM_STEP_TASKS_PER_NODE", "")).get(node or 0)
        return Slot(number("SLURM_PROCID"), number("SLURM_STEP_NUM_TASKS"), number("SLURM_LOCALID"), local_size, node)
    return None


def _slots(by_pid: Mapping[int, Candidate]) -> dict[int, Slot]:
    """The slot of each process that is a rank."""
    groups_below = Counter(each.parent for each in by_pid.values() if each.has_group)
    possible = {pid: _slot_if_a_rank(each, by_pid, groups_below[each.parent]) for pid, each in by_pid.items()}
    slots = {pid: slot for pid, slot in possible.items() if slot is not None}
    certain = {pid for pid in slots if by_pid[pid].has_group}
    for each in [by_pid[pid] for pid in slots if is_lightnings_child(by_pid[pid].variables)]:
        parent = by_pid.get(each.parent)  # Lightning's first rank starts the others.
        if parent and parent.program == each.program and slot_in(parent.variables) != slot_in(each.variables):
            slots[parent.pid] = _with_own_numbers(parent, slots[each.pid]._replace(rank=None, local_rank=0))
            certain.add(parent.pid)
    for pid in {above for rank in slots for above in _starters_of(by_pid[rank], by_pid, slots)} - certain:
        del slots[pid]
    # Workers and helpers inherit their rank's variables.
    for pid in [pid for pid in slots if slots[pid] in map(slots.get, by_pid[pid].ancestors) and pid not in certain]:
        del slots[pid]
    # One that a script started, and that is stuck before it makes its group, is known by its siblings.
    families = {(by_pid[pid].parent, by_pid[pid].program) for pid in slots if by_pid[pid].parent not in slots}
    for each in by_pid.values():
        if (each.parent, each.program) in families and each.parent in by_pid and each.has_torch and not each.is_worker:
            slots.setdefault(each.pid, _with_own_numbers(each, Slot()))
    return slots


def _starters_of(each: Candidate, by_pid: Mapping[int, Candidate], slots: Mapping[int, Slot]) -> Iterator[int]:
    """The processes above a rank that have a rank's variables, and are only its launcher or its wrapper."""
    for pid in filter(slots.__contains__, each.ancestors):
        if slots[pid] != slots[each.pid] or each.has_group or (each.has_torch and not by_pid[pid].has_torch):
            yield pid


def _slot_if_a_rank(each: Candidate, by_pid: Mapping[int, Candidate], groups_beside: int) -> Slot | None:
    """The slot that a process would have as a rank. `groups_beside` of its parent's children have a process group."""
    if each.is_worker or (LAUNCHERS.fullmatch(each.program) and not each.has_group):
        return None
    if "index" in each.numbers:
        is_forked_by_a_rank = each.parent in by_pid and "index" in by_pid[each.parent].numbers
        if is_forked_by_a_rank and not each.has_group:  # It has inherited that rank's stack, and so its index.
            return None
        return _with_own_numbers(each, Slot(local_rank=each.numbers["index"]))
    slot = slot_in(each.variables)
    if each.parent in by_pid and groups_beside > 1 and slot_in(by_pid[each.parent].variables) == slot:
        slot = None  # It is the parent's, which started several ranks itself.
    return _with_own_numbers(each, slot or Slot()) if slot or each.has_group else None


def _with_own_numbers(each: Candidate, slot: Slot) -> Slot:
    """Complete a slot from the process's own numbers and arguments. What torch was given overrules the rest."""
    flag = re.search(r"(?:^| )--rank[ =](\d+)", " ".join(each.words))
    rank = each.numbers.get("rank", int(flag[1]) if flag and slot.local_rank is None else None)
    if rank == slot.local_rank and not each.numbers_were_given_to_torch:
        rank = None  # Much code calls its local rank "rank".
    if slot.rank is not None and not each.numbers_were_given_to_torch:
        return slot
    return slot._replace(
        rank=slot.rank if rank is None else rank, world_size=each.numbers.get("world_size", slot.world_size)
    )


def _job_key(each: Candidate, by_pid: Mapping[int, Candidate], slots: Mapping[int, Slot]) -> Hashable:
    """What the ranks of one job have in common: the process that started them, or else their variables."""
    if any(by_pid[pid].parent == each.pid for pid in slots):
        return each.pid
    has_its_own_variables = slot_in(each.variables) is not None and "index" not in each.numbers
    if each.parent in slots or (each.parent in by_pid and not has_its_own_variables):
        return each.parent
    ids = tuple(each.variables.get(name) for name in JOB_VARIABLES) if has_its_own_variables else ()
    return each.user, each.network, ids or each.program, "" if any(ids) else each.folder


def _without_doubles(ranks: list[Candidate], slots: Mapping[int, Slot]) -> list[list[Candidate]]:
    """Split what looked like one job by its launchers, if it has a rank twice."""
    numbers = Counter(slots[each.pid].rank for each in ranks if slots[each.pid].rank is not None)
    by_parent: dict[int, list[Candidate]] = {}
    for each in ranks:
        by_parent.setdefault(each.parent, []).append(each)
    return list(by_parent.values()) if max(numbers.values(), default=1) > 1 else [ranks]


def _job(ranks: Sequence[Candidate], by_pid: Mapping[int, Candidate], slots: Mapping[int, Slot]) -> RunningJob:
    shared = [pid for pid in ranks[0].ancestors if all(pid in each.ancestors for each in ranks) and pid in by_pid]
    starter = next((by_pid[pid] for pid in shared if not by_pid[pid].program.startswith("ddpdoctor")), None)
    placed = [(each, slots[each.pid]) for each in ranks]
    if any(is_lightnings_child(each.variables) for each in ranks):
        placed = _with_lightnings_ranks(placed)
    return RunningJob(
        tuple(sorted(placed, key=lambda each: (each[1].rank or each[1].local_rank or 0, each[0].pid))), starter
    )


def _with_lightnings_ranks(placed: list[tuple[Candidate, Slot]]) -> list[tuple[Candidate, Slot]]:
    """Number the ranks as Lightning does, from the node's rank and the number of its devices."""
    devices = max(slot.local_size or 1 + (slot.local_rank or 0) for _, slot in placed)
    return [
        (
            each,
            slot if slot.rank is not None else slot._replace(rank=(slot.node or 0) * devices + (slot.local_rank or 0)),
        )
        for each, slot in placed
    ]
