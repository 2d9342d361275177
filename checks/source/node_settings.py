"""Launch scripts that give several nodes the same rank, or each node itself as the master."""

from __future__ import annotations

import re
from typing import Iterator

from ddpdoctor import NO_LAUNCHER, Case
from ddpdoctor.scan import Launch, LaunchScript, Place, Source, scan_rule

from ..cluster.roll_call import RANKS_MISSING
from ..network.init_method import STALE_OR_DUPLICATE_RANKS
from ..network.master_port import STORE_CONNECT_TIMEOUT
from ._launches import SLURM_CUES, flag, place

LOOPBACK_HOST = re.compile(r"localhost|127(?:\.\d+){3}|::1|0\.0\.0\.0")
FIRST_NODE = '$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)'


@scan_rule("scan.node-rank", cues=("srun",))
def each_node_has_its_own_rank(source: Source, case: Case) -> Iterator[Place]:
    """Under static rendezvous, the launchers that srun starts get different node ranks."""
    for launch in LaunchScript(source).launches:
        rank = launch.first.node_rank
        if _spans_nodes(launch) and rank is not None and rank == launch.last.node_rank:
            node_rank = flag(launch, "--node-rank")
            reason = f"Every node gets {f'{node_rank} {rank}' if rank.isdecimal() else f'the same {node_rank}'}."
            if re.search(r"SLURM_(?:NODE|PROC)ID", source.text):
                reason += " The batch script expands Slurm's variables once, before srun starts the tasks."
            advice = f"pass {node_rank}=$SLURM_NODEID inside srun bash -c '...', in single quotes."
            yield place(STALE_OR_DUPLICATE_RANKS, launch, reason, advice)


@scan_rule("scan.master", cues=(*SLURM_CUES, "--nnodes", "--num_machines", "--num-machines"))
def nodes_share_one_master(source: Source, case: Case) -> Iterator[Place]:
    """The master of a job on several nodes is neither a loopback address nor each node's own name."""
    script = LaunchScript(source)
    for launch in script.launches:
        task = launch.last
        is_loopback = bool(LOOPBACK_HOST.fullmatch(task.master or ""))
        if not is_loopback and task.master != task.host:
            continue
        master = task.master if is_loopback else "each node's own name"
        reason = f"The master is {master}, so each node looks for the others at itself."
        advice = f"before srun, export MASTER_ADDR={FIRST_NODE}, and give every node that as the master."
        # Under c10d each node serves a store of its own, and waits there.
        problem = RANKS_MISSING if task.rendezvous == "c10d" else STORE_CONNECT_TIMEOUT
        if task.launcher.name == NO_LAUNCHER:
            if launch.step and (launch.step.nodes_used or 1) > 1:
                yield place(problem, launch, reason, advice, "the program connects to this MASTER_ADDR")
        elif _spans_nodes(launch):
            yield place(problem, launch, reason, advice)
        elif not launch.step and not script.allocation and _serves_later_nodes(launch, source):
            advice = "give every node the address of node 0 as the master."
            yield place(problem, launch, reason, advice, "the nodes are different machines")


def _spans_nodes(launch: Launch) -> bool:
    """Whether srun starts a launcher on several nodes, and that waits for several."""
    nnodes = launch.first.nnodes
    return bool(launch.step and (launch.step.nodes_used or 1) > 1 and nnodes and nnodes.start > 1)


def _serves_later_nodes(launch: Launch, source: Source) -> bool:
    """Whether a launch that is made by hand is also for other nodes than node 0, which may well name itself."""
    if re.search(r"(?m)(?<!&)&[ \t]*$", source.text):  # It may start all the nodes on one machine.
        return False
    task = launch.first
    return bool(task.nnodes and task.nnodes.start > 1 and task.node_rank not in (None, "0"))
