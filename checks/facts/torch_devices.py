"""The GPUs as torch sees them, joined to the driver's list."""

from __future__ import annotations

import os
from dataclasses import dataclass, field, replace
from typing import Any, Iterable, Iterator, Mapping, Sequence

from ddpdoctor import UNSAVED, Context, EnvVar, Section, Table, probe, size
from ddpdoctor.model.serialize import from_json

from ..inside.devices import read_devices
from .nvml import Gpu, Gpus, cuda_version_of, model_of
from .torch_build import TorchBuild

NOT_INITIALIZED = 3
# Of several that are set, the first counts.
SELECTORS = {
    "nvidia": ("CUDA_VISIBLE_DEVICES",),
    "amd": ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"),
    "intel": ("ZE_AFFINITY_MASK",),
}
GPU_SELECTORS = EnvVar(r"(?:CUDA|HIP|ROCR|NVIDIA)_VISIBLE_DEVICES|ZE_AFFINITY_MASK", selects_gpus=True, in_report=True)
CUDA_SELECTOR = EnvVar("CUDA_VISIBLE_DEVICES", read_after_import=True)


@dataclass(frozen=True)
class Device:
    """One GPU that torch sees."""

    index: int
    """As torch numbers it."""
    name: str = ""
    selector: str = ""
    """What names it in CUDA_VISIBLE_DEVICES or that variable's kin."""
    uuid: str | None = None
    bus_id: str | None = None
    capability: tuple[int, ...] | None = None
    gpu: Gpu | None = field(default=None, metadata=UNSAVED)

    @property
    def number(self) -> int:
        """Its index as nvidia-smi numbers it, where that is known."""
        return self.gpu.index if self.gpu else int(self.selector) if self.selector.isdecimal() else self.index

    @property
    def label(self) -> str:
        """Its name in a finding."""
        return f"GPU {self.number} ({', '.join(part for part in (model_of(self.name), self.bus_id) if part)})"


@dataclass(frozen=True)
class Devices(Section, id="devices", order=31):
    """The GPUs that torch sees, and the CUDA and NCCL libraries that it loads."""

    vendor: str | None = None
    """Whose GPUs this build of torch is for: nvidia, amd or intel."""
    devices: tuple[Device, ...] = ()
    error: str | None = None
    """Why torch sees none, if it said."""
    variable: str = "CUDA_VISIBLE_DEVICES"
    arch_list: tuple[str, ...] = ()
    driver_path: str | None = None
    driver_cuda: str | None = None
    driver_status: int | None = None
    """What cuInit returned. None without a libcuda."""
    nccl_path: str | None = None
    nccl_version: str | None = None
    """Of the library that is loaded."""
    hidden: tuple[Gpu, ...] = field(default=(), metadata=UNSAVED)
    """The driver's GPUs that torch doesn't see."""

    @property
    def device_type(self) -> str:
        return "xpu" if self.vendor == "intel" else "cuda"

    def showing(self, devices: Iterable[Device]) -> dict[str, str]:
        """Return the variable that leaves just these devices visible."""
        return {self.variable: ",".join(device.selector for device in devices)}

    def tables(self) -> Iterator[Table]:
        """Yield a table of the devices, if torch hides some or numbers them otherwise than nvidia-smi."""
        if not self.devices or not (self.hidden or any(not d.gpu or d.gpu.index != d.index for d in self.devices)):
            return
        rows = [_row(card.number, f"{self.device_type}:{card.index}", card, card.gpu) for card in self.devices]
        rows += [_row(gpu.index, "hidden", gpu, gpu) for gpu in self.hidden]
        columns = ("GPU", "In torch", "Model", "Memory", "Capability", "Bus id")
        yield Table("What torch sees", columns, tuple(sorted(rows, key=lambda row: int(row[0]))))


def _row(number: int, in_torch: str, card: Device | Gpu, gpu: Gpu | None) -> tuple[str, ...]:
    memory, capability = size(gpu.memory) if gpu and gpu.memory else "", ".".join(map(str, card.capability or ()))
    return str(number), in_torch, model_of(card.name or "?"), memory, capability, card.bus_id or ""


def vendor_of(build: TorchBuild) -> str | None:
    """Return whose GPUs the build is for: nvidia, amd, intel or None."""
    return "amd" if build.rocm_version else "nvidia" if build.cuda_version else "intel" if build.xpu_version else None


@probe(Devices)
def probe_devices(context: Context) -> Devices:
    """Ask the examined torch for its devices, and match each to the driver's GPU."""
    vendor = vendor_of(context.facts[TorchBuild])
    if vendor is None:
        return Devices()
    outcome = context.in_target(read_devices, vendor)
    if outcome.ending == "crashed" or outcome.told.get("driver_status") == NOT_INITIALIZED:
        outcome = context.in_target(read_devices, vendor, fresh=True)  # A fork can be what spoiled it.
    told = outcome.told
    variable = next((name for name in SELECTORS[vendor] if name in os.environ), SELECTORS[vendor][0])
    inventory = context.facts.get(Gpus) if vendor == "nvidia" else None
    gpus = inventory.gpus if inventory else ()
    selectors = [entry.strip() for entry in os.environ.get(variable, "").split(",") if entry.strip()]
    records = told.get("devices", ()) if told.get("available") else ()
    devices = tuple(_device(index, record, selectors, gpus) for index, record in enumerate(records))
    failure = f"Asking for the devices {outcome.ending}: {outcome.error}" if outcome.ending != "returned" else None
    return Devices(
        vendor=vendor,
        devices=devices,
        error=failure or told.get("error"),
        variable=variable,
        arch_list=tuple(told.get("arch_list", ())),
        driver_path=told.get("driver_path"),
        driver_cuda=cuda_version_of(told["driver_cuda"]) if told.get("driver_cuda") else None,
        driver_status=told.get("driver_status"),
        nccl_path=told.get("nccl_path"),
        nccl_version=told.get("nccl_version"),
        hidden=tuple(gpu for gpu in gpus if all(device.gpu is not gpu for device in devices)),
    )


def _device(index: int, record: Mapping[str, Any], selectors: list[str], gpus: Sequence[Gpu]) -> Device:
    uuid, bus_id = record.get("uuid"), record.get("bus_id")
    same = [
        *(gpu for gpu in gpus if uuid and gpu.uuid == uuid),
        *(gpu for gpu in gpus if bus_id and gpu.bus_id == bus_id),
        *(gpu for gpu in gpus if len(gpus) == 1 and not gpu.bus_id),  # A Jetson's has no bus id, and another UUID.
    ]
    selector = selectors[index] if index < len(selectors) else str(index)
    return replace(from_json(Device, {**record, "index": index}), selector=selector, gpu=next(iter(same), None))
