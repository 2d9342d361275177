"""The ports of the InfiniBand and RoCE adapters."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Mapping, Sequence

from ddpdoctor import Context, Section, probe

from .host import kernel_text
from .nccl_config import NcclSettings, nccl_list_selects

ADAPTERS = Path("/sys/class/infiniband")
DEVICE_FILES = Path("/dev/infiniband")
HCA_VARIABLE = "NCCL_IB_HCA"
# The plug-in in NVIDIA's images ignores the first, and NCCL before 2.10 lacks the second.
RDMA_OFF = {"NCCL_IB_DISABLE": "1", "NCCL_NET": "Socket"}


@dataclass(frozen=True)
class Port:
    """One port of an RDMA adapter."""

    adapter: str
    number: int
    state: str
    """ACTIVE, DOWN, or INIT while no subnet manager has set it up."""
    link_layer: str = ""
    rate: str = ""

    @property
    def name(self) -> str:
        return f"{self.adapter}:{self.number}"

    @property
    def is_active(self) -> bool:
        return self.state == "ACTIVE"

    @property
    def needs_a_plug_in(self) -> bool:
        """Whether it is neither InfiniBand nor RoCE, as EFA is. NCCL's own transport can't use it."""
        return self.link_layer not in ("InfiniBand", "Ethernet", "")

    @property
    def gigabits(self) -> float:
        """Its rate in Gb/s, or 0 if that is unknown."""
        number = re.match(r"\d+(?:\.\d+)?", self.rate)
        return float(number[0]) if number else 0


@dataclass(frozen=True)
class Rdma(Section, id="rdma"):
    """The RDMA ports, and whether this process has the device files to use them."""

    ports: tuple[Port, ...] = ()
    has_device_files: bool = True

    def comparable(self) -> Mapping[str, str]:
        return {"active RDMA ports": str(sum(port.is_active for port in self.ports))}


def read_rdma(adapters: Path, device_files: Path) -> Rdma:
    """Read the ports from folders such as /sys/class/infiniband and /dev/infiniband."""
    ports = []
    for port in sorted(adapters.glob("*/ports/[0-9]*")):
        # The rate of a port that is down can't be read.
        state, link_layer, rate = (kernel_text(port / name) for name in ("state", "link_layer", "rate"))
        ports.append(Port(port.parts[-3], int(port.name), state.rpartition(" ")[2], link_layer, rate))
    return Rdma(tuple(ports), any(device_files.glob("uverbs*")))


@probe(Rdma)
def probe_rdma(context: Context) -> Rdma:
    return read_rdma(ADAPTERS, DEVICE_FILES)


def hca_choice(value: str, ports: Sequence[Port]) -> list[Port]:
    """Return the ports that this value of NCCL_IB_HCA selects, active or not."""
    return [port for port in ports if nccl_list_selects(value, port.adapter, port.number)]


def settings_against_rdma(settings: NcclSettings, ports: Sequence[Port]) -> list[str]:
    """Return the names of the settings that keep NCCL off these ports. EFA's plug-in ignores NCCL_IB_DISABLE."""
    ignored = "NCCL_IB_DISABLE" if any(port.needs_a_plug_in for port in ports) else None
    return [name for name, off in RDMA_OFF.items() if name != ignored and settings.value(name).lower() == off.lower()]


def best_ports(ports: Sequence[Port]) -> list[Port]:
    """Return the active ports of one link layer and the top rate. The others tend to be for storage or management."""
    kinds = {port: (port.gigabits, port.link_layer == "InfiniBand") for port in ports if port.is_active}
    return [port for port, kind in kinds.items() if kind == max(kinds.values())]
