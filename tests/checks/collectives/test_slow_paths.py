"""Trials that pass over a far slower path than the machine has."""

import struct

import pytest

from ddpdoctor import Rank
from ddpdoctor_checks.collectives.across_nodes import ClusterTrial
from ddpdoctor_checks.collectives.bandwidth import ClusterDeep, Deep, Timing
from ddpdoctor_checks.collectives.slow_paths import (
    bandwidth_fits_the_links,
    bandwidth_fits_the_ports,
    nccl_uses_nvlink,
    nccl_uses_rdma,
)
from ddpdoctor_checks.collectives.transports import ClusterTransports, Transports
from ddpdoctor_checks.facts.pcie_paths import PciePaths, read_paths
from ddpdoctor_checks.facts.rdma import Port, Rdma
from tests.lab.cases import Fires, Quiet, each
from tests.lab.doctor import examine
from tests.lab.facts import MIB, cards, machine
from tests.lab.pretend_gpus import QUIET, pretend_machine

H100 = cards(8, capability=(9, 0), nvlinks=18, fabric="ready")
BRIDGED_IN_PAIRS = cards(4, {n: {"nvlink_peers": {n ^ 1: True}} for n in range(4)}, nvlinks=12)
V100_PAIR = cards(2, capability=(7, 0), nvlinks=6, nvlink_peers={0: True, 1: True})
GEFORCE = cards(2, pcie_max_width=16, pcie_max_generation=4)
PORTS = (Port("mlx5_0", 1, "ACTIVE", "InfiniBand", "200 Gb/sec (4X HDR)"),)
DIVERTED = PciePaths(("0000:00:00.0", "0000:01:00.0"), ("0000:01:00.0",))


def at(gigabytes_a_second, kind=Deep, size=256 * MIB):
    return kind((Timing((), 2, size, size / gigabytes_a_second / 1e9),))


def cluster(*sections, rdma=Rdma(PORTS), notes=None, **known):  # noqa: B008
    trial = ClusterTrial(
        "nccl", "cuda", "none", 16, True, ranks=(Rank(8, "shutdown", "passed", node=1, notes=notes or {}),)
    )
    return machine(*sections, trial, rdma, gpus=H100, nnodes=2, **known)


def slow_transport(check, facts):
    return Fires(check, facts, "nccl-slow-transport", "warning")


SHM, SOCKETS = Transports(("SHM",)), ClusterTransports(("NET/Socket", "P2P"))
CASES = {
    "NVLink is used": Quiet(nccl_uses_nvlink, machine(Transports(("NVLS", "P2P")), gpus=H100)),
    "shared memory between bridged pairs": Quiet(nccl_uses_nvlink, machine(SHM, gpus=BRIDGED_IN_PAIRS)),
    "shared memory without NVLink": Quiet(nccl_uses_nvlink, machine(SHM, gpus=GEFORCE)),
    "shared memory, by a variable": slow_transport(
        nccl_uses_nvlink, machine(SHM, gpus=H100, env={"NCCL_P2P_LEVEL": "LOC"})
    ),
    "shared memory, with ACS": slow_transport(nccl_uses_nvlink, machine(SHM, DIVERTED, gpus=H100)),
    "RDMA is used": Quiet(nccl_uses_rdma, cluster(ClusterTransports(("NET/IB", "P2P")))),
    "sockets without a port": Quiet(nccl_uses_rdma, cluster(SOCKETS, rdma=Rdma((Port("mlx5_0", 1, "DOWN"),)))),
    "sockets in a bare container": slow_transport(
        nccl_uses_rdma, cluster(SOCKETS, rdma=Rdma(PORTS, False), notes={"lacks_libibverbs": True})
    ),
    "sockets, by a variable": slow_transport(nccl_uses_rdma, cluster(SOCKETS, env={"NCCL_IB_DISABLE": "1"})),
    "sockets on EFA, where the variable is not the cause": slow_transport(
        nccl_uses_rdma,
        cluster(SOCKETS, rdma=Rdma((Port("rdmap0s6", 1, "ACTIVE", "Unspecified"),)), env={"NCCL_IB_DISABLE": "1"}),
    ),
    "a board of a later GPU at PCIe's pace": Fires(
        bandwidth_fits_the_links,
        machine(at(22), gpus=cards(8, capability=(10, 7), nvlinks=18, fabric="ready")),
        "low-bandwidth",
        "warning",
    ),
    "a sound board": Quiet(bandwidth_fits_the_links, machine(at(250), gpus=H100)),
    "a board at PCIe's pace": Fires(bandwidth_fits_the_links, machine(at(22), gpus=H100), "low-bandwidth", "warning"),
    "too small to judge": Quiet(bandwidth_fits_the_links, machine(at(15, size=MIB), gpus=H100)),
    "a pair with one link between them": Quiet(bandwidth_fits_the_links, machine(at(18), gpus=V100_PAIR)),
    "GeForce over shared memory": Quiet(bandwidth_fits_the_links, machine(at(2.5), gpus=GEFORCE)),
    "PCIe, diverted": Fires(
        bandwidth_fits_the_links, machine(at(0.6), DIVERTED, gpus=GEFORCE), "low-bandwidth", "warning"
    ),
    "GPUs that others use": Quiet(
        bandwidth_fits_the_links,
        machine(at(0.6), gpus=cards(2, pcie_max_width=16, pcie_max_generation=4, utilization=90)),
    ),
    "a sound network": Quiet(bandwidth_fits_the_ports, cluster(at(20, ClusterDeep))),
    "a slow network": Fires(bandwidth_fits_the_ports, cluster(at(1.1, ClusterDeep)), "low-bandwidth", "warning"),
}


@each(CASES)
def test_case(case, snapshot):
    case.verify(snapshot)


@pytest.mark.parametrize(("control", "iommu", "is_diverted"), [(0x1D, "DMA-FQ", True), (0x0, "identity", False)])
def test_acs_and_the_iommu_in_a_pci_tree(tmp_path, control, iommu, is_diverted):
    config, gpu = bytearray(4096), tmp_path / "pci0000:00/0000:00:01.0/0000:01:00.0"
    struct.pack_into("<I", config, 0x100, 0x148 << 20 | 0x1)
    struct.pack_into("<IHH", config, 0x148, 0xD, 0x5F, control)
    (gpu / "iommu_group").mkdir(parents=True)
    (gpu / "iommu_group/type").write_text(f"{iommu}\n")
    (gpu.parent / "config").write_bytes(config)
    (tmp_path / gpu.name).symlink_to(gpu)
    found = (gpu.name,) * is_diverted
    assert read_paths(tmp_path, [gpu.name, "0000:02:00.0"]) == PciePaths(found, found)


@pytest.mark.lab
@pytest.mark.usefixtures("cpu_build")
def test_the_whole_command_on_a_board_with_p2p_turned_off(tmp_path):
    run = examine(*QUIET, env={**pretend_machine(tmp_path, "h100", "count 2"), "NCCL_P2P_DISABLE": "1"})
    assert (run.exit_code, run.codes) == (0, ["nccl-slow-setting"])
    assert "NVLink joins all 2 GPUs, and NCCL uses SHM." in run.finding("nccl-slow-setting")["evidence"]
