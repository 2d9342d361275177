"""Errors of aws-ofi-nccl, the plug-in through which NCCL uses AWS's EFA and HPE's Slingshot.

All are symptoms, since a peer that dies of something else causes them too.
"""

from __future__ import annotations

from ddpdoctor import Change, Problem, Remedy, Signature, Tier

from .infiniband import WITHOUT_INFINIBAND

TRANSFER_FAILED = r"NET/OFI .{0,60}? completed with error"
NO_ANSWER = r"Unreachable remote|Unresponsive receiver"
PEER_IS_GONE = r"connection previously established|was previously responsive|Bad queue pair|reset by remote peer"

EFA_PEER_UNREACHABLE = Problem(
    code="efa-peer-unreachable",
    title="EFA packets don't reach the other node",
    why="EFA doesn't use IP, so rules for addresses and ports don't let it through, though TCP works.",
    signatures=[
        Signature(
            rf"{TRANSFER_FAILED}(?!.{{0,120}}?(?:{PEER_IS_GONE})).{{0,120}}?(?:{NO_ANSWER})",
            "NET/OFI Request 0x7f00 completed with error. RC: 113. Error: 15 (Unreachable remote - never received",
        ),
        "the security group on either this instance or the peer instance",
    ],
    remedies=[
        Remedy(
            "give the nodes' security group an inbound and an outbound rule for all traffic from and to that group "
            "itself, and put the nodes in one subnet."
        ),
        Remedy("read the other nodes' logs too: a rank that died before its first transfer looks the same."),
        WITHOUT_INFINIBAND,
    ],
    tier=Tier.SYMPTOM,
    stage="process-group",
    explains=["libfabric-failure"],
)
LIBFABRIC_FAILURE = Problem(
    code="libfabric-failure",
    title="NCCL's plug-in for libfabric failed",
    why="A buffer or a transfer was refused. Too little locked memory, an old libfabric or a bad link can do that.",
    signatures=[
        Signature(
            r"NET/OFI (?:CM:)? Unable to register memory",
            "NET/OFI Unable to register memory (type = 2) for device 0. RC: -12",
        ),
        Signature(
            rf"{TRANSFER_FAILED}(?!.{{0,120}}?(?:{PEER_IS_GONE}|{NO_ANSWER}))",
            "NET/OFI Request 0x7f00 completed with error. RC: 5. Error: 6 (Message too long)",
        ),
    ],
    remedies=[
        Remedy(
            "see that libfabric finds the adapters and that the job may lock unlimited memory, on every node.",
            commands=("fi_info", "sh -c 'ulimit -l'"),
        ),
        Remedy("update libfabric and the plug-in together. On AWS, the EFA installer does both."),
        Remedy("run again so that libfabric says what failed.", change=Change(env={"FI_LOG_LEVEL": "warn"})),
        WITHOUT_INFINIBAND,
    ],
    tier=Tier.SYMPTOM,
    stage="process-group",
)
