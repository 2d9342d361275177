"""Reads this process's limits: shared memory, open files, locked memory and its cgroup's."""

from __future__ import annotations

import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Iterator

from ddpdoctor import (
    Context,
    Section,
    probe,
    size,
)

from .host import Host, kernel_text
from .rdma import DEVICE_FILES

CGROUPS = Path("/sys/fs/cgroup")
CAP_IPC_LOCK = 1 << 14
HOSTS_USER_MAP = ["0", "0", "4294967295"]


@dataclass(frozen=True)
class Limits(Section, id="limits", title="Limits", order=50):
    """This process's limits. None means no limit, or none on this system."""

    shm_free: int | None = None
    shm_size: int | None = None
    open_files: int | None = None
    open_files_hard: int | None = None
    locked_memory: int | None = None
    has_rdma: bool = False
    cgroup_memory: int | None = None
    cgroup_cpus: float | None = None
    oom_kills: int = 0

    def summary(self) -> str:
        parts = [
            self.shm_free is not None and f"{size(self.shm_free)} free in /dev/shm",
            self.open_files is not None and f"{self.open_files} open files",
            self.cgroup_memory is not None and f"{size(self.cgroup_memory)} of memory",
            self.cgroup_cpus is not None and f"{self.cgroup_cpus:g} CPUs",
        ]
        return ", ".join(part for part in parts if part) or "none to check on this system"


@probe(Limits)
def probe_limits(context: Context) -> Limits:
    """Read the limits from /dev/shm, the resource limits and the cgroup."""
    if sys.platform == "win32":
        return Limits()
    import resource

    def finite(limit: int) -> int | None:
        return None if limit == resource.RLIM_INFINITY else limit

    shm_free, shm_size = _shared_memory()
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    memory = [int(text) for text in _cgroup("memory", "memory.max", "memory.limit_in_bytes") if text.isdecimal()]
    events = next(_cgroup("memory", "memory.events", "memory.oom_control"), "").split()
    return Limits(
        shm_free=shm_free,
        shm_size=shm_size,
        open_files=finite(soft),
        open_files_hard=finite(hard),
        locked_memory=None if _may_lock_any_amount() else finite(resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]),
        has_rdma=any(DEVICE_FILES.glob("uverbs*")),
        cgroup_memory=min((limit for limit in memory if limit < context.facts[Host].memory), default=None),
        cgroup_cpus=min(_cpu_quotas(), default=None),
        oom_kills=int(dict(zip(events[::2], events[1::2])).get("oom_kill", 0)),
    )


def _may_lock_any_amount() -> bool:
    """Whether this process has CAP_IPC_LOCK, which lifts `ulimit -l`. That of a user namespace doesn't."""
    status, users = (kernel_text(Path("/proc/self", name)) for name in ("status", "uid_map"))
    capabilities = re.search(r"^CapEff:\s*(\w+)", status, re.MULTILINE)
    return bool(capabilities and int(capabilities[1], 16) & CAP_IPC_LOCK) and users.split() == HOSTS_USER_MAP


def _shared_memory() -> tuple[int | None, int | None]:
    """Return the bytes that this user can write to /dev/shm, and the size of the mount."""
    if sys.platform != "linux":
        return None, None
    if not os.access("/dev/shm", os.W_OK):
        return 0, None
    disk = os.statvfs("/dev/shm")
    return (disk.f_bavail * disk.f_frsize, disk.f_blocks * disk.f_frsize) if disk.f_blocks else (None, None)


def _cgroup(controller: str, *file_names: str) -> Iterator[str]:
    """Yield the files' contents, from this process's cgroup up to the root, in version 2's layout and 1's."""
    for line in kernel_text(Path("/proc/self/cgroup")).splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        for folder in (Path(path), *Path(path).parents):
            for name in file_names:
                if text := kernel_text(CGROUPS / controllers / folder.relative_to("/") / name):
                    yield text


def _cpu_quotas() -> Iterator[float]:
    pairs = [tuple(text.split()) for text in _cgroup("cpu", "cpu.max")]
    pairs += zip(_cgroup("cpu", "cpu.cfs_quota_us"), _cgroup("cpu", "cpu.cfs_period_us"))
    return (round(int(quota) / int(period), 2) for quota, period in pairs if quota.isdecimal())
