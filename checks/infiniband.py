"""InfiniBand and RoCE adapters, as NCCL would use them."""

from __future__ import annotations

from ddpdoctor import Change, Problem, Remedy, Signature

WITHOUT_INFINIBAND = Remedy(
    "use TCP instead, which is much slower between nodes.",
    kind="workaround",
    change=Change(env={"NCCL_IB_DISABLE": "1"}),
)

IB_VERBS_FAILURE = Problem(
    code="ib-verbs-failure",
    title="NCCL can't use the InfiniBand adapter",
    why="The adapter refused a queue or a buffer, for lack of access, of locked memory or of GPUDirect support.",
    signatures=[
        Signature(
            r"Call to ibv_(?:create_[cq][qp]|reg_(?:dmabuf_)?mr\w{0,6}|alloc_pd|open_device) failed",
            "Call to ibv_create_qp failed",
        )
    ],
    remedies=[
        Remedy(
            "see that the ports are active and that the job may lock memory. A container also needs /dev/infiniband.",
            commands=("ibv_devinfo", "ulimit -l"),
        ),
        WITHOUT_INFINIBAND,
    ],
    stage="process-group",
)
IB_FABRIC_UNREACHABLE = Problem(
    code="ib-fabric-unreachable",
    title="RDMA packets don't reach the other node",
    why="The adapter retried until it gave up. On RoCE, the usual cause is an adapter or GID that has no route there.",
    signatures=[
        Signature(
            r"Got completion (?:from peer .{1,120}?)? with (?:error |status=(?:IBV_WC_RETRY_EXC_ERR\()?)12(?!\d)",
            "NET/IB : Got completion with error 12, opcode 0, len 0, vendor err 129",
        ),
        Signature(
            r"Call to ibv_modify_qp failed with (?:error|\d+) (?:Connection timed out|Network is unreachable)",
            "Call to ibv_modify_qp failed with error Connection timed out",
        ),
    ],
    remedies=[
        Remedy(
            "name only adapters that reach the other nodes in NCCL_IB_HCA. On RoCE, unset NCCL_IB_GID_INDEX, or with "
            "NCCL before 2.21 set it to the RoCE v2 entry that holds the node's address.",
            commands=("ibv_devinfo -v",),
        ),
        WITHOUT_INFINIBAND,
    ],
    stage="process-group",
)
