"""InfiniBand and RoCE adapters and their ports, as NCCL would use them."""

from __future__ import annotations

from typing import Iterator

from ddpdoctor import Case, Change, Facts, Finding, Problem, Remedy, Signature, check

from ..facts.nccl_config import NcclSettings, Setting
from ..facts.rdma import DEVICE_FILES, HCA_VARIABLE, RDMA_OFF, Rdma, best_ports, hca_choice, settings_against_rdma

WITHOUT_INFINIBAND = Remedy(
    "use TCP instead, which is much slower between nodes.",
    kind="workaround",
    change=Change(env=RDMA_OFF),
)


def _fix_ib_hca_not_found(case: Case) -> Iterator[Remedy]:
    """Advise naming the active ports, or none.

    Details: `file`, the nccl.conf that sets the variable, or "".
    """
    active = [port.name for port in best_ports((case.facts.get(Rdma) or Rdma()).ports)]
    if active:
        yield Remedy(
            "name the fastest ports that are active.", change=Change(env={HCA_VARIABLE: "=" + ",".join(active)})
        )
    if case.details.get("file"):
        yield Remedy(f"delete that line from {case.details['file']}, which leaves the choice to NCCL.")
    else:
        yield Remedy("leave the choice to NCCL.", change=Change(env={HCA_VARIABLE: None}))


IB_VERBS_FAILURE = Problem(
    code="ib-verbs-failure",
    title="NCCL can't use the InfiniBand adapter",
    why="The adapter refused a queue or a buffer, for lack of access, of locked memory or of GPUDirect support.",
    signatures=[
        Signature(
            r"Call to ibv_(?:create_[cq][qp]|reg_(?:dmabuf_)?mr\w{0,6}|alloc_pd) failed",
            "Call to ibv_create_qp failed",
        )
    ],
    remedies=[
        Remedy(
            "see that the ports are active and that the job may lock memory. A container also needs /dev/infiniband.",
            commands=("ibv_devinfo", "sh -c 'ulimit -l'"),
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
            r"Call to ibv_modify_qp(?<!INFO Call to ibv_modify_qp) failed with (?:error|\d+) "
            r"(?:Connection timed out|Network is unreachable)",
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


IB_HCA_NOT_FOUND = Problem(
    code="ib-hca-not-found",
    title=f"{HCA_VARIABLE} matches no adapter here",
    why="NCCL then uses TCP between nodes without a warning, which is many times slower.",
    remedies=_fix_ib_hca_not_found,
)
IB_PORT_DOWN = Problem(
    code="ib-port-down",
    title="An RDMA port is not active",
    why="NCCL passes over such a port without a warning, and uses TCP if none is left.",
    remedies=[
        Remedy(
            "for a port that is DOWN, check the cable and the switch. One in INIT waits for a subnet manager (opensm).",
            commands=("ibstat",),
        )
    ],
)


@check("nccl.rdma")
def rdma_ports_are_usable(facts: Facts) -> Iterator[Finding]:
    """NCCL_IB_HCA matches an adapter, and the ports that a job on several nodes would use are active."""
    rdma, settings = facts[Rdma], facts[NcclSettings]
    if settings_against_rdma(settings, rdma.ports):
        return
    hca, crosses_nodes = settings.settings.get(HCA_VARIABLE, Setting("")), facts.job.nnodes > 1
    if hca_choice(hca.value, rdma.ports):
        if crosses_nodes and facts.job.backend != "gloo":
            yield from _unusable_ports(hca.value, rdma)
    elif hca.value and (rdma.ports or not hca.value.startswith("^")):
        here = ", ".join(port.name for port in rdma.ports) or "no RDMA adapter"
        report = IB_HCA_NOT_FOUND.warning if rdma.ports or crosses_nodes else IB_HCA_NOT_FOUND.info
        yield report(f"{HCA_VARIABLE} is {hca.value!r}{hca.origin}; this machine has {here}.", file=hca.file)


def _unusable_ports(hca: str, rdma: Rdma) -> Iterator[Finding]:
    """Judge the ports that this value of NCCL_IB_HCA selects."""
    chosen = hca_choice(hca, rdma.ports)
    inactive = [port for port in chosen if not port.is_active]
    # A spare port without a cable is common, so a port counts only if it is named, has a link or leaves none.
    named = {entry.lstrip("=").partition(":")[0] for entry in hca.split(",")}
    down = [port for port in inactive if inactive == chosen or port.adapter in named or port.state != "DOWN"]
    if down:
        yield IB_PORT_DOWN.warning(", ".join(f"{port.name} is {port.state}" for port in down) + ".")
    if inactive != chosen and not rdma.has_device_files:
        summary = f"Ports are active, but {DEVICE_FILES} has no uverbs file, so NCCL will use TCP."
        yield IB_VERBS_FAILURE.warning(summary).about("device files")
