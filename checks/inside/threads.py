"""Records how many threads torch computes with in a rank, and how long they wait for a CPU."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from typing import Any, Callable

MIN_RUNNING_SECONDS = 0.1


def record_threads(c10d: Any) -> Callable[[], dict[str, Any] | None]:
    """Count from now on. Only Linux tells how long a thread waits, so elsewhere there is never a record."""
    started_at, (running_before, waiting_before, _) = time.monotonic(), _pool_times()

    def read() -> dict[str, Any] | None:
        running, waiting, cpus = _pool_times()
        # A thread keeps the first answer that torch gives it. So this asks only once the job has begun to compute,
        # after any call of torch.set_num_threads.
        if running - running_before < MIN_RUNNING_SECONDS:
            return None
        return {
            "threads": sys.modules["torch"].get_num_threads(),
            "cpu_mask": format(sum(1 << cpu for cpu in cpus), "x"),
            "seconds": round(time.monotonic() - started_at, 2),
            "running_seconds": round(running - running_before, 2),
            "waiting_seconds": round(waiting - waiting_before, 2),
        }

    return read


def _pool_times() -> tuple[float, float, set[int]]:
    """The seconds that the pool's threads have run, those that they have waited for a CPU, and the process's CPUs.

    OpenMP's threads are not Python's, and keep the name of the main thread. torch names its other threads.
    """
    running = waiting = 0.0
    cpus: set[int] = set()
    pythons = {os.getpid(), *(getattr(thread, "native_id", None) for thread in threading.enumerate())}
    with contextlib.suppress(OSError):
        threads = list(map(int, os.listdir("/proc/self/task"))) if sys.platform == "linux" else []
        main_name = threads and _read(os.getpid(), "comm")
        for thread in threads:
            with contextlib.suppress(OSError):  # It has ended meanwhile.
                cpus |= os.sched_getaffinity(thread)  # OMP_PROC_BIND gives each thread CPUs of its own.
                if thread not in pythons and _read(thread, "comm") == main_name:
                    ran, waited, _ = _read(thread, "schedstat").split()
                    running, waiting = running + int(ran) / 1e9, waiting + int(waited) / 1e9
    return running, waiting, cpus


def _read(thread: int, name: str) -> bytes:
    with open(f"/proc/self/task/{thread}/{name}", "rb", buffering=0) as file:
        return file.read(256)
