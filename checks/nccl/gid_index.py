"""The entry of the GID table from which NCCL takes its address on RoCE."""

from __future__ import annotations

import contextlib
import ipaddress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Iterator, Mapping, Sequence

from ddpdoctor import (
    UNSAVED,
    Case,
    Change,
    Context,
    EnvVar,
    Facts,
    Finding,
    Problem,
    Remedy,
    Section,
    Signature,
    Tier,
    Unavailable,
    check,
    probe,
    whole_number,
)

from ..facts.host import kernel_text
from ..facts.nccl_config import NcclSettings, Setting, nccl_release
from ..facts.placement import Placement
from ..facts.rdma import ADAPTERS, HCA_VARIABLE, Rdma, hca_choice
from ..facts.torch_build import TorchBuild
from ..facts.torch_devices import Devices

GID_VARIABLE = "NCCL_IB_GID_INDEX"
GID_INDEX = EnvVar(GID_VARIABLE, peers_may_set=True, differs_by_node=True)
FIRST_NCCL_TO_PICK_A_GID = (2, 21)
"""It takes a RoCE v2 entry with an IPv4 address, unless it is told an index of 0 or more. Older ones take index 0."""
MAX_PORTS_QUOTED = 8


@dataclass(frozen=True)
class Gid:
    """An entry of a RoCE port's GID table: an address of the port, with a version of the protocol."""

    index: int
    address: str
    scope: str
    """ipv4, ipv6 or link-local."""
    is_v2: bool
    interface: str = ""

    @property
    def is_routable(self) -> bool:
        return self.is_v2 and self.scope != "link-local"

    def describe(self) -> str:
        on = f" on {self.interface}" if self.interface else ""
        return f"{self.index} is RoCE v{2 if self.is_v2 else 1} at {self.address}{on}"


@dataclass(frozen=True)
class GidTables(Section, id="gid-tables"):
    """The entries that are not empty, by the name of each active RoCE port whose table could be read."""

    by_port: Mapping[str, tuple[Gid, ...]] = field(default_factory=dict)


@dataclass(frozen=True)
class RoceNode:
    """What decides the GIDs that NCCL takes on one node."""

    tables: Mapping[str, Sequence[Gid]]
    """Those of the ports that NCCL would use."""
    setting: Setting
    nccl: tuple[int, ...]

    @property
    def index(self) -> int | None:
        """The index that the variable forces, if it does."""
        number = whole_number(self.setting.value)
        return number if number is not None and number >= 0 else None

    @property
    def can_pick(self) -> bool:
        """Whether NCCL, left to itself, finds a routable entry on every port."""
        found = (any(gid.is_v2 and gid.scope == "ipv4" for gid in table) for table in self.tables.values())
        return self.nccl >= FIRST_NCCL_TO_PICK_A_GID and all(found)

    def best_index(self) -> int | None:
        """Return an index that is routable on every port: the present one, else one with IPv4, else the lowest."""
        first, *others = ([gid for gid in table if gid.is_routable] for table in self.tables.values())
        shared = [gid for gid in first if all(any(other.index == gid.index for other in table) for table in others)]
        best = min(shared, key=lambda gid: (gid.index != self.index, gid.scope != "ipv4", gid.index), default=None)
        return best.index if best else None


@dataclass(frozen=True)
class RoceNodes(Section, id="roce-nodes"):
    """The nodes of the job on which NCCL would use RoCE, by node rank."""

    nodes: Mapping[int, RoceNode] = field(metadata=UNSAVED)


def read_gid_table(port: Path) -> tuple[Gid, ...]:
    """Read the GID table in a port's folder of sysfs. An empty entry reads as zeros, and its attributes not at all."""
    gids = []
    for file in sorted(port.glob("gids/[0-9]*"), key=lambda file: int(file.name)):
        with contextlib.suppress(OSError, ValueError):
            address = ipaddress.IPv6Address(file.read_text().strip())
            if address not in (ipaddress.IPv6Address("::"), ipaddress.IPv6Address("fe80::")):
                scope = "ipv4" if address.ipv4_mapped else "link-local" if address.is_link_local else "ipv6"
                is_v2 = (port / "gid_attrs/types" / file.name).read_text().startswith("RoCE v2")
                interface = kernel_text(port / "gid_attrs/ndevs" / file.name)
                gids.append(Gid(int(file.name), str(address.ipv4_mapped or address), scope, is_v2, interface))
    return tuple(gids)


@probe(GidTables)
def probe_gid_tables(context: Context) -> GidTables:
    """Read the tables of the RoCE ports. On InfiniBand, NCCL ignores the variable."""
    roce = [port for port in context.facts[Rdma].ports if port.is_active and port.link_layer == "Ethernet"]
    tables = {port.name: read_gid_table(ADAPTERS / port.adapter / "ports" / str(port.number)) for port in roce}
    return GidTables({name: table for name, table in tables.items() if table})


def roce_node(facts: Facts) -> RoceNode | None:
    """Describe a node's use of RoCE from its facts, or return None if the job's NCCL would not use it."""
    by_port = facts[GidTables].by_port
    if not by_port:
        return None
    rdma, settings = facts[Rdma], facts[NcclSettings]
    is_off = settings.value("NCCL_IB_DISABLE") == "1" or settings.value("NCCL_NET").upper() not in ("", "IB")
    used = [port.name for port in hca_choice(settings.value(HCA_VARIABLE), rdma.ports) if port.name in by_port]
    if is_off or not (used and rdma.has_device_files and facts[Placement].uses("nccl")):
        return None
    version = nccl_release(facts)
    return RoceNode({name: by_port[name] for name in used}, settings.settings.get(GID_VARIABLE, Setting("")), version)


@probe(RoceNodes, scope="cluster")
def probe_roce_nodes(context: Context) -> RoceNodes:
    """Gather every node's use of RoCE, since the right index can differ by node."""
    kinds: Sequence[type[Section]] = (GidTables, Rdma, NcclSettings, Placement, Devices, TorchBuild)
    found = {}
    for node in context.cluster.nodes:
        if (node.section(GidTables) or GidTables()).by_port:
            sections = [node.section(kind) for kind in kinds]
            with contextlib.suppress(Unavailable):  # A node without a working torch has its own finding.
                found[node.rank] = roce_node(Facts.of(*filter(None, sections)))
    return RoceNodes({rank: node for rank, node in found.items() if node})


def _setting_the_index(values: Mapping[int, str | None]) -> Change:
    """Return the Change that gives each node its value: one for all, if they are the same."""
    if len(set(values.values())) == 1:
        return Change(env={GID_VARIABLE: next(iter(values.values()))})
    return Change(per_node={str(rank): Change(env={GID_VARIABLE: value}) for rank, value in values.items()})


def _fix_ib_gid_index_wrong(case: Case) -> Iterator[Remedy]:
    """Advise leaving the choice to an NCCL that can make it, and else each node's routable entry.

    Details: `nodes`, the RoceNode of each node rank. A log has none.
    """
    nodes: Mapping[int, RoceNode] = case.details.get("nodes", {})
    indexes = {rank: node.best_index() for rank, node in nodes.items()}
    if not nodes:
        yield Remedy("with NCCL 2.21 or newer, leave the choice to NCCL.", change=Change(env={GID_VARIABLE: None}))
    elif all(node.can_pick for node in nodes.values()):
        # The environment outranks nccl.conf, and -1 is NCCL's default.
        values = {rank: "-1" if node.setting.file else None for rank, node in nodes.items()}
        yield Remedy("leave the choice to NCCL, which finds each port's entry.", change=_setting_the_index(values))
    if nodes and None not in indexes.values():
        change = _setting_the_index({rank: str(index) for rank, index in indexes.items()})
        yield Remedy("name the RoCE v2 entry that holds the node's address.", change=change)
    else:
        yield Remedy(
            f"name the RoCE v2 entry that holds the node's address, and in {HCA_VARIABLE} only ports that have it at "
            "that index. A port without an IP address has no such entry.",
            commands=("ibv_devinfo -v",),
        )


IB_GID_INDEX_WRONG = Problem(
    code="ib-gid-index-wrong",
    title=f"{GID_VARIABLE} names the wrong entry of the GID table",
    why="On RoCE it picks the address that NCCL sends from. The table follows each port's IP addresses, so an index "
    "from a guide or another node, or from before a reboot, need not fit.",
    signatures=[
        Signature(
            r"Call to ibv_modify_qp failed with (?:error|61) No data available",
            "Call to ibv_modify_qp failed with 61 No data available, on dev mlx5_0:1, curr state INIT, next state RTR",
        ),
        # NCCL's guide gives the index as the usual cause of this, but any bad attribute of a queue ends the same way.
        Signature(
            r"Call to ibv_modify_qp failed with (?:error|22) Invalid argument",
            "Call to ibv_modify_qp failed with error Invalid argument",
            tier=Tier.SYMPTOM,
        ),
    ],
    remedies=_fix_ib_gid_index_wrong,
    stage="process-group",
    explains=["ib-fabric-unreachable"],
)


def _judge_index(node: RoceNode) -> tuple[bool, list[str]]:
    """Return whether the forced index is sure to fail, and a sentence for each port on which it is wrong.

    NCCL may pass over a port for its place in the PCI tree, so only an index that all lack is sure to fail.
    RoCE v1 and link-local addresses do work within one Ethernet segment, so they count only beside a better entry.
    """
    if node.index is None:
        return False, []
    missing, sentences = 0, []
    for port, table in node.tables.items():
        chosen = next((gid for gid in table if gid.index == node.index), None)
        routable = "; ".join(gid.describe() for gid in table if gid.is_routable)
        if chosen is None:
            missing += 1
            sentences.append(f"{port} has no entry {node.index}; {routable or 'none of its entries is routable'}.")
        elif routable and not chosen.is_routable:
            sentences.append(f"On {port}, {chosen.describe()}, which can't be routed; {routable}.")
    return missing == len(node.tables), sentences


def _index_findings(nodes: Mapping[int, RoceNode]) -> Iterator[Finding]:
    """Yield one finding for all the nodes whose index is wrong."""
    judged = {rank: _judge_index(node) for rank, node in nodes.items()}
    wrong = sorted((rank for rank in nodes if judged[rank][1]), key=lambda rank: not judged[rank][0])
    if not wrong:
        return
    setting, fails = nodes[wrong[0]].setting, judged[wrong[0]][0]
    quoted = [(rank, sentence) for rank in wrong for sentence in judged[rank][1]][:MAX_PORTS_QUOTED]
    evidence = (f"Node {rank}: {sentence}" if len(nodes) > 1 else sentence for rank, sentence in quoted)
    summary = f"{GID_VARIABLE} is {setting.value}{setting.origin}."
    yield IB_GID_INDEX_WRONG.finding("error" if fails else "warning", summary, *evidence, nodes=nodes).on(wrong)


@check("nccl.gid-index")
def gid_index_is_usable(facts: Facts) -> Iterator[Finding]:
    """On RoCE, NCCL_IB_GID_INDEX names a routable entry of each port's GID table."""
    job = facts.job
    if job.nnodes > 1 and job.place:
        return  # The nodes are judged together.
    node = roce_node(facts)
    for found in _index_findings({job.node_rank or 0: node} if node else {}):
        # Ranks on one node don't use RoCE, so their trial can't overrule it.
        finding = found.at(None).on(())
        yield finding if job.nnodes > 1 else replace(finding, severity="info").adding("That matters on several nodes.")


@check("nccl.gid-index-across-nodes", scope="cluster", predicts="process-group")
def gid_indexes_are_usable(facts: Facts) -> Iterator[Finding]:
    """On RoCE, NCCL_IB_GID_INDEX names a routable entry on every node."""
    return _index_findings(facts[RoceNodes].nodes)
