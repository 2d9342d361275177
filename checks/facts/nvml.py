"""The NVIDIA GPUs, as the driver sees them."""

from __future__ import annotations

import os
import re
from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import permutations
from pathlib import Path
from typing import Any, Iterable, Iterator, Mapping, Sequence

from ddpdoctor import Context, Section, Table, count, probe, size
from ddpdoctor.model.serialize import from_json

from ._nvml_child import read_gpus
from .host import kernel_text

NVML_TIMEOUT = 30.0  # Without the persistence daemon, attaching to eight GPUs alone can take half of it.
MAX_READINGS = 3
DRIVER_NOT_LOADED, LIBRARY_NOT_FOUND, GPU_IS_LOST, RESET_REQUIRED = 9, 12, 15, 16
VERSION_MISMATCH, UNKNOWN_ERROR = 18, 999
PROHIBITED, EXCLUSIVE = 2, 3
MPS_SERVER, MPS_VARIABLE, MPS_DEFAULT_PIPE = "nvidia-cuda-mps", "CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps/control"
# Their memory is the kernel's too. It keeps cached pages there, which NVML counts as used, and frees them on demand.
SHARES_MEMORY_WITH_THE_KERNEL = re.compile(r"\bG[HB][123]\d\d?\b")
# NVML's words for a GPU that it can't reach. Any other failure of a query leaves just that field unknown.
LOST = re.compile(r"GPU is lost|requires (?:reset|restart)", re.IGNORECASE)
NO_HANDLE = ("handle", "Unknown Error")
PCI_DEVICES = Path("/sys/bus/pci/devices")
KERNEL_MODULE = Path("/proc/driver/nvidia/version")


@dataclass(frozen=True)
class Process:
    """A process that uses a GPU."""

    pid: int
    memory: int | None = None
    program: str | None = None
    user: str | None = None

    def describe(self) -> str:
        details = [f"pid {self.pid}", self.user and f"user {self.user}", self.memory and size(self.memory)]
        return f"{self.program or 'a process'} ({', '.join(detail for detail in details if detail)})"


@dataclass(frozen=True)
class Gpu:
    """One GPU, as NVML describes it. A field of None is unknown, and `unknown` has the reason."""

    index: int
    """As nvidia-smi numbers it, which need not be as CUDA does."""
    name: str | None = None
    uuid: str | None = None
    bus_id: str | None = None
    capability: tuple[int, ...] | None = None
    memory: int | None = None
    memory_free: int | None = None
    compute_mode: int | None = None
    mig: bool | None = None
    processes: tuple[Process, ...] = ()
    ecc_errors: int | None = None
    """Uncorrectable ones, since the driver was loaded."""
    retirement_pending: bool | None = None
    remap_pending: bool | None = None
    remap_failed: bool | None = None
    temperature: int | None = None
    slowdowns: int | None = None
    """NVML's bits for the reasons."""
    utilization: int | None = None
    memory_utilization: int | None = None
    """The share of the time, in percent, in which its memory was read or written."""
    pcie_width: int | None = None
    pcie_max_width: int | None = None
    nvlinks: int | None = None
    """Those that are up."""
    fabric: str | None = None
    """ready, failed, in progress or not started."""
    peer_access: Mapping[int, bool] = field(default_factory=dict)
    lost: str | None = None
    """What NVML says in place of answering for it."""
    unknown: Mapping[str, str] = field(default_factory=dict)
    recovery_action: int | None = None
    """What the driver says it takes to make the GPU usable, in NVML's numbers. 0 is nothing."""
    pcie_max_generation: int | None = None
    nvlink_peers: Mapping[int, bool] = field(default_factory=dict)
    mps: bool = False
    """Processes share it through an MPS server."""

    @classmethod
    def told(cls, index: int, record: Mapping[str, Any], has_mps_daemon: bool = False) -> Gpu:
        """Make one from what the child process told."""
        gpu = from_json(cls, {**record, "index": index})
        lost = [why for name, why in gpu.unknown.items() if LOST.search(why) or (name, why) == NO_HANDLE]
        mps = has_mps_daemon or any((process.program or "").startswith(MPS_SERVER) for process in gpu.processes)
        if SHARES_MEMORY_WITH_THE_KERNEL.search(gpu.name or "") and not gpu.processes:
            unknown = {**gpu.unknown, "memory_free": "NVML counts the page cache as used"}
            gpu = replace(gpu, memory_free=None, unknown=unknown)
        return replace(gpu, lost=next(iter(lost), None), mps=mps)

    @property
    def is_held_exclusively(self) -> bool:
        """Whether a process has it and no other can. An MPS server takes it so, on behalf of all."""
        return self.compute_mode == EXCLUSIVE and bool(self.processes) and not self.mps

    @property
    def model(self) -> str:
        return model_of(self.name) if self.name else "unreadable GPU"

    @property
    def label(self) -> str:
        """Its name in a finding, such as "GPU 3 (H100 80GB HBM3, 0000:3b:00.0)"."""
        known = ", ".join(part for part in (self.name and self.model, self.bus_id) if part)
        return f"GPU {self.index}" + (f" ({known})" if known else "")


@dataclass(frozen=True)
class Stall:
    """A query that NVML hung or crashed on."""

    index: int | None
    query: str
    how: str

    def describe(self) -> str:
        subject = "" if self.index is None else f" of GPU {self.index}"
        return f"NVML {self.how}, on the {self.query.replace('_', ' ')}{subject}."


@dataclass(frozen=True)
class Gpus(Section, id="gpus", title="GPUs", order=30):
    """The driver's list of GPUs, or why there is none."""

    gpus: tuple[Gpu, ...] = ()
    driver_version: str | None = None
    cuda_version: str | None = None
    """The newest CUDA that the driver knows."""
    status: int = 0
    """NVML's code for why it didn't start."""
    error: str | None = None
    stalls: tuple[Stall, ...] = ()
    kernel_module: str | None = None
    """The version of the driver that the kernel has loaded. A container shows its host's."""
    on_the_bus: int = 0
    """NVIDIA's cards in the PCI tree, counted only where NVML lists none."""

    def summary(self) -> str:
        if not self.gpus:
            is_unreadable = self.error and self.status not in (DRIVER_NOT_LOADED, LIBRARY_NOT_FOUND)
            return f"none listed (NVML: {self.error})" if is_unreadable else self.why_none()
        parts = [self.models()]
        sizes = {gpu.memory for gpu in self.gpus if gpu.memory}
        if len(sizes) == 1:
            parts.append(f"{size(min(sizes))} each" if len(self.gpus) > 1 else size(min(sizes)))
        if any(gpu.nvlinks for gpu in self.gpus):
            parts.append("NVLink")
        if self._peer_access() == {False}:
            parts.append("no P2P")
        driver = f"driver {self.driver_version or 'unknown'}"
        parts.append(f"{driver} (CUDA {self.cuda_version})" if self.cuda_version else driver)
        return ", ".join(parts)

    def why_none(self) -> str:
        """Say why the driver lists no GPU."""
        if self.status not in (DRIVER_NOT_LOADED, LIBRARY_NOT_FOUND):
            return f"NVML doesn't start: {self.error}" if self.error else "none"
        if self.on_the_bus:
            return f"no NVIDIA driver, {count(self.on_the_bus, 'card')} on the bus"
        return "no NVIDIA driver"

    def models(self) -> str:
        """Count the GPUs by model, such as "2 × A100 + 1 × T4"."""
        return " + ".join(f"{number} × {model}" for model, number in Counter(gpu.model for gpu in self.gpus).items())

    def comparable(self) -> Mapping[str, str]:
        return {"NVIDIA driver": self.driver_version or "none", "GPUs": self.models() or "none"}

    def tables(self) -> Iterator[Table]:
        """Yield the matrix of peer access, if pairs differ in it."""
        if self._peer_access() == {True, False}:
            words = {True: "yes", False: "no", None: "-"}
            rows = [
                (str(gpu.index), *(words[gpu.peer_access.get(other.index)] for other in self.gpus)) for gpu in self.gpus
            ]
            yield Table("Peer access (P2P)", ("GPU", *(str(gpu.index) for gpu in self.gpus)), tuple(rows))

    def _peer_access(self) -> set[bool]:
        return {access for gpu in self.gpus for access in gpu.peer_access.values()}


def model_of(name: str) -> str:
    """Return a GPU's name without the brand."""
    return re.sub(r"^(?:NVIDIA |GeForce )+", "", name)


def cuda_version_of(number: int) -> str:
    """Spell out one of CUDA's version numbers: 12040 is "12.4"."""
    return f"{number // 1000}.{number % 1000 // 10}"


def labels(gpus: Iterable[Gpu]) -> str:
    """Name several GPUs in a finding."""
    return ", ".join(gpu.label for gpu in gpus)


def all_joined_by_nvlink(gpus: Sequence[Gpu]) -> bool:
    """Whether each of several GPUs reaches each other one over NVLink, directly or through an NVSwitch."""
    if len(gpus) < 2 or not all(gpu.nvlinks and not gpu.mig for gpu in gpus):
        return False
    has_direct_links = all(one.nvlink_peers.get(other.index) for one, other in permutations(gpus, 2))
    return has_direct_links or all(gpu.fabric == "ready" for gpu in gpus)


def read_inventory(context: Context) -> Gpus:
    """Read the GPUs through NVML, in a child process.

    After a stall it reads again, without the GPU that hung or the query that crashed.
    """
    told: dict[str, Any] = {}
    stalls: list[Stall] = []
    gpus_to_avoid: list[int] = []
    fields_to_avoid: list[str] = []
    for _ in range(MAX_READINGS):
        timeout = context.options.timeout or NVML_TIMEOUT
        outcome = context.in_child(read_gpus, gpus_to_avoid, fields_to_avoid, timeout=timeout)
        told.update(outcome.told)
        if outcome.ending in ("returned", "raised"):
            outcome.result()
            break
        index, query = outcome.told.get("asking", (None, "start"))
        stalls.append(Stall(index, query, f"{outcome.ending} ({outcome.error})"))
        if index is not None and (outcome.ending == "hung" or query == "handle"):
            gpus_to_avoid.append(index)
        elif query != "start":
            fields_to_avoid.append(query)
        else:
            break
    system = told.get("system", {"error": "it hung or crashed"})
    has_mps_daemon = MPS_VARIABLE in os.environ or os.path.exists(MPS_DEFAULT_PIPE)
    gpus = tuple(Gpu.told(at, told.get(f"gpu{at}", {}), has_mps_daemon) for at in range(system.get("count", 0)))
    module = re.search(r"\b\d{3}\.\d+(?:\.\d+)?", kernel_text(KERNEL_MODULE))
    return Gpus(
        gpus=gpus,
        driver_version=system.get("driver_version"),
        cuda_version=cuda_version_of(system["cuda_version"]) if system.get("cuda_version") else None,
        status=system.get("status", 0),
        error=system.get("error"),
        stalls=tuple(stalls),
        kernel_module=module[0] if module else None,
        on_the_bus=0 if gpus else cards_on_the_bus(PCI_DEVICES),
    )


probe_gpus = probe(Gpus)(read_inventory)


def cards_on_the_bus(devices: Path) -> int:
    """Count NVIDIA's display and 3D controllers in a PCI tree such as /sys/bus/pci/devices."""
    nvidias = [device for device in devices.glob("*") if kernel_text(device / "vendor") == "0x10de"]
    return sum(kernel_text(device / "class").startswith("0x03") for device in nvidias)
