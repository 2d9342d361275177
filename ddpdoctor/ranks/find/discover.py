"""Finds the jobs that run on this machine, in its process table."""

from __future__ import annotations

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Callable, Iterator, Sequence

import psutil

from ddpdoctor.launchers.command import PYTHON, program_name
from ddpdoctor.model.errors import UsageError
from ddpdoctor.model.samples import Dump
from ddpdoctor.model.words import count
from ddpdoctor.ranks.find.jobs import JOB_VARIABLES, LAUNCHERS, Candidate, RunningJob, jobs_among, slot_in
from ddpdoctor.ranks.places import WAITS_FOR_RANKS, is_worker, place_of
from ddpdoctor.ranks.sources import py_spy
from ddpdoctor.ranks.sources.process_table import GROUP_THREADS, connections_of, has_children, namespace, thread_names
from ddpdoctor.util.sockets import loopback_address

MAX_JOBS_NAMED = 6
ATTEMPTS = 3
READERS = 4


def choose_job(pid: int | None) -> RunningJob:
    """The job that a process belongs to or has started, or without one the only job. Else it raises UsageError."""
    parents = {each.pid: each.info["ppid"] for each in psutil.process_iter(["ppid"])}
    if pid is not None and pid not in parents:
        raise UsageError(f"there is no process {pid}")
    candidates = list(_candidates(parents))
    jobs = [job for job in jobs_among(_with_stacks(candidates, pid)) if not _is_a_launcher_at_work(job)]
    if pid is not None:
        related = {pid, *_ancestors(pid, parents)}
        jobs = [job for job in jobs if any(each.pid in related or pid in each.ancestors for each, _ in job.ranks)]
    elif len(jobs) > 1:
        jobs = _nearest(jobs)
    if not jobs:
        which = (
            "no distributed PyTorch job runs here" if pid is None else f"process {pid} is no part of a distributed job"
        )
        raise UsageError(which + ("" if pid else "; if it is in a container or on another node, run the doctor there"))
    if len(jobs) > 1:
        named = "; ".join(f"{', '.join(job.names())}, {count(len(job.ranks), 'rank')}" for job in jobs[:MAX_JOBS_NAMED])
        raise UsageError(f"{len(jobs)} jobs run here, so name one by its PID: {named}")
    return _with_its_wrappers(_with_its_other_nodes(jobs[0]))


def _with_its_wrappers(job: RunningJob) -> RunningJob:
    """Look for each rank that seems to have exited among the other programs that have the job's variables."""
    if not job.missing():
        return job
    own = [job.ranks[0][0].variables.get(name) for name in JOB_VARIABLES]
    slots = []
    for process in psutil.process_iter(["environ"]):
        variables = process.info["environ"] or {}
        # A wrapper is waiting for a command. What an exited rank has left running usually isn't.
        if [variables.get(name) for name in JOB_VARIABLES] == own and has_children(process.pid):
            slots.append(slot_in(variables))
    return replace(job, not_yet_python=frozenset(slot.rank for slot in slots if slot))


def _candidates(parents: dict[int, int]) -> Iterator[Candidate]:
    for pid in parents.keys() - {os.getpid()}:
        with contextlib.suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            known = process.as_dict(["cmdline", "exe", "name"])
            names = (*(known["cmdline"] or ())[:1], known["exe"] or "")
            if known["cmdline"] and (
                any(PYTHON.fullmatch(program_name(each)) for each in names) or known["name"][:3] == "pt_"
            ):
                yield _candidate(process, tuple(known["cmdline"]), _ancestors(pid, parents))


def _candidate(process: psutil.Process, words: tuple[str, ...], ancestors: tuple[int, ...]) -> Candidate:
    known = process.as_dict(["environ", "cwd", "username"])
    threads = thread_names(process.pid).values()
    return Candidate(
        process.pid,
        ancestors,
        words,
        known["environ"] or {},
        has_torch=any(name.startswith("pt_") for name in threads) or _has_torch(process),
        has_group=any(map(GROUP_THREADS.match, threads)),
        is_worker="pt_data_worker" in threads,
        user=known["username"] or "",
        network=namespace(process.pid, "net"),
        folder=known["cwd"] or "",
    )


def _has_torch(process: psutil.Process) -> bool:
    """Whether it has loaded torch. macOS doesn't tell, so there any Python may have."""
    with contextlib.suppress(OSError), open(f"/proc/{process.pid}/maps", "rb") as file:
        return any(b"libtorch" in line for line in file)
    with contextlib.suppress(psutil.Error, OSError):
        return not hasattr(process, "memory_maps") or any("torch_python" in each.path for each in process.memory_maps())
    return False


def _with_stacks(candidates: Sequence[Candidate], pid: int | None) -> list[Candidate]:
    """Read the stacks of the torch processes whose variables don't say what they are, such as mp.spawn's.

    With a `pid`, only those of its own family are read.
    """
    by_pid = {each.pid: each for each in candidates}
    named = by_pid.get(pid or 0)
    family = {pid, *(each for each in (named.ancestors if named else ()) if each in by_pid)}

    def read(each: Candidate) -> Candidate:
        slot, parent = slot_in(each.variables), by_pid.get(each.parent)
        is_parent = any(other.parent == each.pid and "multiprocessing" in " ".join(other.words) for other in candidates)
        is_told = (
            slot is not None
            and (parent is None or slot_in(parent.variables) != slot)
            and (each.has_group or not is_parent)
        )
        is_kin = pid is None or family & {each.pid, *each.ancestors} or (named and each.words[:2] == named.words[:2])
        if is_told or each.is_worker or not each.has_torch or not is_kin or LAUNCHERS.fullmatch(each.program):
            return each
        dump = _dump(each.pid, with_numbers=True)
        if dump is None:
            return each
        waits = place_of(dump.stack).activity in WAITS_FOR_RANKS and place_of(dump.stack).call != "backward"
        return replace(each, numbers=dump.numbers, has_group=each.has_group or waits, is_worker=is_worker(dump.stack))

    with ThreadPoolExecutor(READERS) as pool:
        return list(pool.map(read, candidates))


def _dump(pid: int, with_numbers: bool = False) -> Dump | None:
    return next(filter(None, (py_spy.dump(pid, with_numbers) for _ in range(ATTEMPTS))), None)


def _is_a_launcher_at_work(job: RunningJob) -> bool:
    """Whether it is a launcher without ranks that is doing something else than waiting for the other nodes."""
    dump = job.is_only_a_launcher and _dump(job.pid)
    return job.is_only_a_launcher and not (dump and place_of(dump.stack).activity == "rendezvous")


def _nearest(jobs: list[RunningJob]) -> list[RunningJob]:
    """Prefer the jobs of the doctor's own Slurm job, of its network and of its user, in that order."""
    user, network = psutil.Process().as_dict(["username"])["username"], namespace(os.getpid(), "net")
    slurm_job = os.environ.get("SLURM_JOB_ID")
    firsts = [(job, job.ranks[0][0]) for job in jobs]
    tests: list[Callable[[Candidate], object]] = [
        lambda each: slurm_job and each.variables.get("SLURM_JOB_ID") == slurm_job,
        lambda each: each.network == network,
        lambda each: each.user == user,
    ]
    for test in tests:
        firsts = [(job, first) for job, first in firsts if test(first)] or firsts
    return [job for job, _ in firsts]


def own_addresses() -> set[str]:
    """The addresses of this machine's interfaces."""
    return {entry.address.partition("%")[0] for entries in psutil.net_if_addrs().values() for entry in entries}


def _with_its_other_nodes(job: RunningJob) -> RunningJob:
    """Find out from its connections whether a job whose ranks were told nothing has other nodes, and which is first."""
    if all(slot.rank is not None and slot.world_size for _, slot in job.ranks) or job.is_only_a_launcher:
        return job
    own = own_addresses()
    is_dialled, dialled = False, []
    for each, _ in job.ranks:
        connections = connections_of(each.pid)
        listening = {connection.laddr.port for connection in connections if not connection.raddr}
        hosts = {each: each.raddr.ip.replace("::ffff:", "") for each in connections if each.raddr}
        remote = [each for each, host in hosts.items() if host not in own and not loopback_address(host)]
        is_dialled = is_dialled or any(connection.laddr.port in listening for connection in remote)
        dialled.append({connection.raddr for connection in remote})
    has_a_master_elsewhere = bool(set.intersection(*dialled))
    nprocs = job.starter.numbers.get("nprocs") if job.starter else None
    is_larger = nprocs is not None and (job.world_size or 0) > nprocs
    return replace(
        job, has_other_nodes=is_dialled or has_a_master_elsewhere or is_larger, is_first_node=not has_a_master_elsewhere
    )


def _ancestors(pid: int, parents: dict[int, int]) -> tuple[int, ...]:
    found: list[int] = []
    while (pid := parents.get(pid) or 0) and pid not in found:
        found.append(pid)
    return tuple(found)
