"""Messages about GPUs and NCCL, in other words than the signatures' own examples, and others that only look so."""

import pytest

from ddpdoctor import Tier
from ddpdoctor.plugins.catalog import Catalog
from tests.lab.cases import remedies

CATALOG = Catalog.installed()


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("cuda-oom", "torch.OutOfMemoryError: HIP out of memory. Tried to allocate 2.00 GiB."),
        (
            "cuda-toolkit-mismatch",
            "Installed CUDA version 11.8 does not match the version torch was compiled with 12.1",
        ),
        ("driver-library-mismatch", "NCCL WARN nvmlInit_v2() failed: Driver/Library version mismatch"),
        ("duplicate-gpu", "Multiple Ranks are using the same GPU/Partition. Set NCCL_MULTI_RANK_GPU_ENABLE=1"),
        ("fabric-manager-not-ready", "cuda runtime error (802) : system not yet initialized"),
        ("gpu-busy", "CUDA error: all CUDA-capable devices are busy or unavailable"),
        ("gpu-hardware-fault", "NVRM: Xid (PCI:0000:17:00): 48, pid=12, An uncorrectable double bit error"),
        (
            "ib-fabric-unreachable",
            "NET/IB: Got completion from peer 10.0.0.2<1> with status=IBV_WC_RETRY_EXC_ERR(12) op",
        ),
        ("ib-verbs-failure", "Call to ibv_create_cq failed with error Operation not permitted"),
        ("nccl-pci-topology", "Could not find real path of /sys/class/pci_bus/0000:01/../../0000:01:00.0"),
        ("nvls-multicast-failure", "transport/nvls.cc:158 NCCL WARN Cuda failure 1 'invalid argument'"),
        ("p2p-unsupported", "Cuda failure 217 'peer access is not supported between these two devices'"),
        ("too-many-ranks-for-gpus", "HIP error: invalid device ordinal"),
    ],
)
def test_a_cause_is_recognised_and_has_a_remedy_without_the_machine(code, message):
    [match] = [match for match in CATALOG.recognise(message) if match.tier == Tier.CAUSE]
    assert match.problem.code == code
    assert remedies(match.problem.error("", **match.details))


@pytest.mark.parametrize(
    "message",
    [
        "NCCL INFO P2P is disabled between connected GPUs 1 and 0.",
        "NCCL INFO NVLS multicast support is not available on dev 0",
        "NET/IB : Got completion with error 4, opcode 1, len 32, vendor err 81",
        "NET/IB : Got completion with error 125, opcode 1",
        "NCCL INFO Call to ibv_modify_qp failed with 110 Connection timed out, on dev mlx5_0:1, retrying 1/34 after",
        "NCCL INFO Could not find real path of /sys/class/pci_bus/0000:01/../../0000:01:00.0",
        "NCCL WARN Call to ibv_open_device failed",
        "NVRM: Xid (PCI:0000:17:00): 13, Graphics Exception",
        "Watchdog caught collective operation timeout: WorkNCCL(SeqNum=1, OpType=ALLREDUCE",
        "Watchdog caught collective operation timeout: WorkNCCL(SeqNum=1207, OpType=ALLREDUCE",
        "include/alloc.h:112 NCCL WARN Cuda failure 999 'unknown error'",
        "NCCL INFO NET/Plugin : libnccl-net.so: cannot open shared object file",
        "NCCL INFO NET/Plugin : libnccl-net.so: undefined symbol: ncclNetPlugin_v8",
    ],
)
def test_what_proves_nothing_is_no_cause(message):
    assert [match.problem.code for match in CATALOG.recognise(message) if match.tier == Tier.CAUSE] == []
