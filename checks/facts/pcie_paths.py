"""What diverts the GPUs' direct transfers over PCIe: the IOMMU, and access control (ACS) on the bridges."""

from __future__ import annotations

import contextlib
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Iterable

from ddpdoctor import Context, Section, Unavailable, probe

from .host import kernel_text
from .nvml import PCI_DEVICES, Gpus

FIRST_EXTENDED_CAPABILITY, ACS_CAPABILITY = 0x100, 0xD
ACS_REDIRECTS = 0x4 | 0x8
MAX_CAPABILITIES = 64


@dataclass(frozen=True)
class PciePaths(Section, id="pcie-paths"):
    """The bus ids of the GPUs whose transfers are diverted, by what diverts them."""

    through_the_iommu: tuple[str, ...] = ()
    redirected_by_acs: tuple[str, ...] = ()
    """Only root can read this."""


def read_paths(devices: Path, bus_ids: Iterable[str]) -> PciePaths:
    """Read a PCI tree such as /sys/bus/pci/devices."""
    translated, redirected = [], []
    for bus_id in bus_ids:
        if kernel_text(devices / bus_id / "iommu_group/type").startswith("DMA"):
            translated.append(bus_id)
        configs = (bridge / "config" for bridge in (devices / bus_id).resolve().parents)
        with contextlib.suppress(OSError):
            if any(_redirects(config.read_bytes()) for config in configs if config.is_file()):
                redirected.append(bus_id)
    return PciePaths(tuple(translated), tuple(redirected))


def _redirects(config: bytes) -> bool:
    """Whether a bridge's configuration space has ACS send its peers' traffic up to the CPU."""
    offset = FIRST_EXTENDED_CAPABILITY
    for _ in range(MAX_CAPABILITIES):
        if not FIRST_EXTENDED_CAPABILITY <= offset <= len(config) - 8:
            break
        header, _supported, control = struct.unpack_from("<IHH", config, offset)
        if header & 0xFFFF == ACS_CAPABILITY:
            return bool(control & ACS_REDIRECTS)
        offset = header >> 20
    return False


@probe(PciePaths)
def probe_paths(context: Context) -> PciePaths:
    bus_ids = [gpu.bus_id for gpu in context.facts[Gpus].gpus if gpu.bus_id]
    if len(bus_ids) < 2:
        raise Unavailable("it takes two GPUs")
    return read_paths(PCI_DEVICES, bus_ids)
