"""Tells whether a rank that finishes no collective is alive, or may come back by itself. Such a rank is never killed.

The signs of life are measured. Stacks can only add a reason to spare a rank.
"""

from __future__ import annotations

import re
from typing import Sequence

from ddpdoctor.model.ranks import WAITS_FOR_RANKS, Activity, SignOfLife, StackSummary
from ddpdoctor.model.samples import Dump, Sample
from ddpdoctor.ranks.motion import BUSY_BYTES_PER_SECOND, MEMORY_NOISE_BYTES, moves_data
from ddpdoctor.ranks.places import Stack, place_of, statement_of
from ddpdoctor.ranks.sources import process_table
from ddpdoctor.ranks.sources.work import Work, counts_bytes_exactly

IDLE_SHARE_OF_A_CPU = 0.01
"""Idle DataLoader workers and compile workers poll, and stay below this."""
CPU_NOISE_SECONDS = 0.1
"""The system counts CPU time in ticks of 10 ms."""
NCCL_HEARTBEAT_BYTES_PER_SECOND = 10_000
"""NCCL's RAS and torch's monitor keep talking while a job hangs."""
IDLE_THREADS = re.compile(r"tqdm/_monitor\.py|pin_memory\.py|resource_sharer\.py|_inductor/compile_worker/")
"""The files of threads that wake now and then, and never end another thread's wait."""
OTHER_PROCESSES_LOCKS = re.compile(r"multiprocessing/|filelock/")
TIMED_OR_ON_A_FILE = re.compile(r"timeout|flock|lockf")


def signs_of_life(
    samples: Sequence[Sample], work: Work, place: StackSummary | None, on_gpu: bool, spins_for_the_gpu: bool
) -> tuple[SignOfLife, ...]:
    """What shows that a rank is alive, in any of its threads or descendants. What waiting itself costs is left out."""
    activity = place.activity if place else None
    work = _without_the_cost_of_waiting(work, activity, spins_for_the_gpu or (activity == "collective" and on_gpu))
    polls_to_wait = activity in (*WAITS_FOR_RANKS, "gpu", "batch") or spins_for_the_gpu
    idle_cpu_seconds = max(CPU_NOISE_SECONDS, IDLE_SHARE_OF_A_CPU * work.seconds)
    idle_file_bytes = 0 if counts_bytes_exactly() else BUSY_BYTES_PER_SECOND * work.seconds
    idle_socket_bytes = NCCL_HEARTBEAT_BYTES_PER_SECOND * work.seconds if on_gpu else 0
    is_seen: dict[SignOfLife, bool] = {
        "cpu": work.cpu_seconds > idle_cpu_seconds,
        "bytes": work.file_bytes > idle_file_bytes or work.socket_bytes > idle_socket_bytes,
        "memory": work.memory_growth > MEMORY_NOISE_BYTES,
        "subprocess": work.descendants_cpu_seconds > idle_cpu_seconds or work.descendants_bytes > idle_file_bytes,
        "python": _other_threads_change(samples) or (not polls_to_wait and _runs_python(samples)),
    }
    return tuple(sign for sign, seen in is_seen.items() if seen)


def _without_the_cost_of_waiting(work: Work, activity: Activity | None, waits_for_the_gpu: bool) -> Work:
    if activity == "rendezvous" and not moves_data(work):  # The store retries, polls and logs.
        work = work._replace(file_bytes=0, socket_bytes=0)
    if waits_for_the_gpu:  # CUDA spins, and so do NCCL's proxy threads, which have no name.
        return work._replace(cpu_seconds=0)
    if activity in WAITS_FOR_RANKS:  # Some stores and backends poll.
        return work._replace(cpu_seconds=work.cpu_seconds - work.main_cpu_seconds)
    return work


def may_return(pid: int, samples: Sequence[Sample], place: StackSummary | None, source_root: str) -> bool:
    """Whether the call that a process is blocked in may end by itself, as a sleep, a child or a socket does."""
    dump = next((sample.dump for sample in reversed(samples) if sample.dump), None)
    if place and place.activity in (*WAITS_FOR_RANKS, "gpu"):
        # Where only the line's text says so, it may wait for a key or a future that comes from outside the job.
        return place.activity != "gpu" and bool(dump and place_of(dump.stack).activity == "code")
    if place is None or dump is None or _runs_python(samples):
        return True
    return _may_be_woken(pid, dump, place.activity, source_root)


def _may_be_woken(pid: int, dump: Dump, activity: Activity, source_root: str) -> bool:
    """Only of a lock, a prompt and a named pipe can the system tell that nothing will end the wait."""
    if activity == "lock":
        stacks = (dump.stack, *_working_threads(dump.other_stacks))
        is_a_deadlock = all(_waits_for_its_own_process(stack, source_root) for stack in stacks)
        return not is_a_deadlock or process_table.may_wake_without_its_threads(pid)
    if activity in ("input", "debugger"):
        reads_data = activity == "input" and "input(" not in statement_of(dump.stack[-1], source_root).text
        return reads_data or process_table.may_read_a_terminal(pid)
    if activity == "file":
        return not process_table.waits_for_a_named_pipe(pid) or process_table.has_children(pid)
    return True


def _runs_python(samples: Sequence[Sample]) -> bool:
    """Whether the thread that is followed has woken, or was seen on more than one line."""
    has_woken = samples[0].counters.wakeups != samples[-1].counters.wakeups
    return has_woken or len({sample.dump.stack for sample in samples if sample.dump}) > 1


def _other_threads_change(samples: Sequence[Sample]) -> bool:
    seen = {frozenset(_working_threads(sample.dump.other_stacks)) for sample in samples if sample.dump}
    return len(seen) > 1


def _working_threads(stacks: Sequence[Stack]) -> list[Stack]:
    """The stacks of the threads that are the job's own, and that may end a wait."""
    return [
        stack
        for stack in stacks
        if stack and not stack[0].is_doctors and not any(IDLE_THREADS.search(frame.posix_path) for frame in stack)
    ]


def _waits_for_its_own_process(stack: Stack, source_root: str) -> bool:
    """Whether only another thread of the same process can wake this thread: it waits for a lock, with no timeout."""
    if place_of(stack, source_root=source_root).activity != "lock":
        return False
    statement = statement_of(stack[-1], source_root).text
    is_shared = OTHER_PROCESSES_LOCKS.search(stack[-1].posix_path)
    return bool(statement) and not is_shared and not TIMED_OR_ON_A_FILE.search(statement)
