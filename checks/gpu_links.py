"""The paths between GPUs: peer-to-peer access, NVLink and the NVSwitch fabric."""

from __future__ import annotations

from ddpdoctor import Change, Problem, Remedy, Signature, Tier

WITHOUT_P2P = Remedy(
    "go through host memory, which is slower.", kind="workaround", change=Change(env={"NCCL_P2P_DISABLE": "1"})
)

P2P_HANG = Problem(
    code="p2p-hang",
    title="Direct transfers between GPUs don't get through",
    why="PCIe access control (ACS) or the IOMMU can divert them, while the driver still reports peer access.",
    signatures=[
        Signature(
            r"collective operation timeout: WorkNCCL\(SeqNum=1,",
            "Watchdog caught collective operation timeout: WorkNCCL(SeqNum=1, OpType=ALLREDUCE",
            tier=Tier.SYMPTOM,
        ),
        Signature(
            r"Missing \"iommu=pt\" from kernel command line",
            'Missing "iommu=pt" from kernel command line',
            tier=Tier.SYMPTOM,
        ),
    ],
    remedies=[WITHOUT_P2P, Remedy("on bare metal, turn off ACS and the IOMMU in the firmware, or boot with iommu=pt.")],
    stage="process-group",
)
P2P_UNSUPPORTED = Problem(
    code="p2p-unsupported",
    title="These GPUs can't reach each other's memory",
    why="Most GeForce cards, and GPUs under different CPUs or in a virtual machine, have no peer access.",
    signatures=["peer access is not supported between these two devices"],
    remedies=[WITHOUT_P2P],
    stage="process-group",
)
RTX40_P2P_GUARD = Problem(
    code="rtx40-p2p-guard",
    title="accelerate refuses these RTX cards until P2P and InfiniBand are off",
    why="The cards have neither, so turning them off costs nothing. `accelerate launch` does it by itself.",
    signatures=[
        Signature(
            r"series doesn't support faster communication broadband via P2P or IB\. Please set",
            "Using RTX 4000 series doesn't support faster communication broadband via P2P or IB. Please set",
        )
    ],
    remedies=[Remedy("turn both off.", change=Change(env={"NCCL_P2P_DISABLE": "1", "NCCL_IB_DISABLE": "1"}))],
)
FABRIC_MANAGER_NOT_READY = Problem(
    code="fabric-manager-not-ready",
    title="The NVSwitch fabric is not up",
    why="On a machine with NVSwitches, CUDA starts only once the fabric manager has set them up, even for one GPU.",
    signatures=["system not yet initialized"],
    remedies=[Remedy("start nvidia-fabricmanager on the host. Its version must equal the driver's.")],
    stage="device",
    explains=["no-gpu-visible", "nvls-multicast-failure"],
)
NVLS_MULTICAST_FAILURE = Problem(
    code="nvls-multicast-failure",
    title="NVLink SHARP (NVLS) doesn't work",
    why="The fabric manager and the GPUs disagree, often after one of them was restarted without the other.",
    signatures=[
        "Failed to bind NVLink SHARP (NVLS) Multicast memory",
        Signature(
            r"transport/nvls\.cc:\d+ (?:\(\w+\))? NCCL WARN Cuda failure (?!2'|802)\d",
            "transport/nvls.cc:254 NCCL WARN Cuda failure 401",
        ),
    ],
    remedies=[
        Remedy("do without NVLS, which is slower.", kind="workaround", change=Change(env={"NCCL_NVLS_ENABLE": "0"})),
        Remedy("stop nvidia-fabricmanager, reset all GPUs and start it again, or reboot."),
    ],
    stage="process-group",
)
