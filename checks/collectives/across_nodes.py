"""The all-reduce across all nodes, and across pairs of them to find the one at fault."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Iterator, Sequence

from ddpdoctor import (
    Context,
    Facts,
    Finding,
    Problem,
    Remedy,
    Section,
    Trial,
    Unavailable,
    check,
    count,
    numbered,
    probe,
)
from ddpdoctor.model.remedy import Caveat

from ..cluster.reachability import Links
from .all_reduce import SECONDS_TO_CONFIRM, judge_trial

SLOW_SECONDS = 0.2
"""For an all-reduce of 4 MB, which takes 0.35 s at 100 Mbit/s. Without --deep, a shorter time may be noise."""
FOUR_MB = 4 << 20
TIMES_SLOWER = 4
SLOW = Caveat("Works, but slowly")


@dataclass(frozen=True)
class ClusterTrial(Trial, id="cluster-trial", title="All nodes", order=62):
    """The job's trial, with the ranks of all nodes."""


@dataclass(frozen=True)
class Pair:
    """The outcome of a trial on just two nodes."""

    nodes: tuple[int, int]
    result: str
    passed: bool
    seconds: float


@dataclass(frozen=True)
class Pairs(Section, id="pairs"):
    """The trials of each node with its neighbours on a ring."""

    pairs: tuple[Pair, ...]
    is_deep: bool = False
    """The times come from the large all-reduces of --deep."""


def _seconds_of(trial: Trial) -> float:
    """Return the time that 4 MB take on the slowest rank. Under --deep, it is worked out from the largest size."""
    if trial.passed and "all_reduces" in trial.ranks[0].notes:
        size, seconds = trial.ranks[0].notes["all_reduces"][-1]
        return float(seconds * FOUR_MB / size)
    times = [rank.notes.get("all_reduce_seconds") for rank in trial.ranks]
    return max((seconds for seconds in times if isinstance(seconds, float)), default=0.0)


@probe(ClusterTrial, scope="cluster")
def probe_cluster_trial(context: Context) -> ClusterTrial:
    """Run the all-reduce across all nodes, under short deadlines if the links are known to be broken."""
    plan = context.cluster.plan()
    if context.failure_predicted("process-group"):
        seconds = SECONDS_TO_CONFIRM * (1 if plan.device == "cpu" else 5)
        plan = replace(plan, stage_timeouts=dict.fromkeys(("store", "process-group", "all-reduce"), seconds))
    return ClusterTrial(**vars(context.run_trial(plan)))


def ring_rounds(nodes: Sequence[int]) -> list[list[tuple[int, int]]]:
    """Pair each node with both of its neighbours, in rounds in which no node is in two pairs."""
    ring = list(zip(nodes, [*nodes[1:], nodes[0]]))
    left_over = [ring.pop()] if len(ring) % 2 else []
    return [pairs for pairs in (ring[0::2], ring[1::2], left_over) if pairs]


@probe(Pairs, scope="cluster")
def probe_pairs(context: Context) -> Pairs:
    """Try pairs of nodes under --deep, or if the trial of all failed or was slow for no known reason."""
    trial, nodes = context.facts[ClusterTrial], [node.rank for node in context.cluster.nodes]
    if len(nodes) < 3:
        raise Unavailable("it takes three nodes to tell which one is at fault")
    seems_sound = trial.passed and not context.options.deep and _seconds_of(trial) < SLOW_SECONDS
    if seems_sound or context.failure_predicted("process-group"):
        raise Unavailable("there is nothing to isolate")
    masters = {node: addresses.route_address or "" for node, addresses in context.facts[Links].addresses.items()}
    pairs = []
    for groups in ring_rounds(nodes):
        for group, tried in zip(groups, context.run_trials_among(groups, masters)):
            pairs.append(Pair(group, tried.result(), tried.passed, _seconds_of(tried)))
    return Pairs(tuple(pairs), context.options.deep)


BAD_NODE = Problem(
    code="bad-node",
    title="The all-reduce fails with one node and works without it",
    why="Every collective needs every rank, so that one node stops the whole job.",
    remedies=[Remedy("leave it out (Slurm: --exclude), and have its network card, cable and GPUs looked at.")],
    stage="import",
    corrupts_results=True,
)
SLOW_NODE = Problem(
    code="slow-node",
    title="One node slows the all-reduce",
    why="Every step of training waits for the slowest rank.",
    remedies=[Remedy("compare its link speed and load with the other nodes', or leave it out.")],
    explains=["slow-rank", "slow-link"],
    caveat=SLOW,
)


def _cleared(pairs: Sequence[Pair], bad_pairs: Sequence[Pair]) -> set[int]:
    """Return the nodes that are in a good pair."""
    return {node for pair in pairs if pair not in bad_pairs for node in pair.nodes}


def _at_fault(bad_pairs: Sequence[Pair], cleared: set[int]) -> list[int]:
    """Return the nodes that spoil a pair with a cleared node. One that lies between two bad nodes may be sound."""
    with_a_cleared_node = {node for pair in bad_pairs if cleared.intersection(pair.nodes) for node in pair.nodes}
    return sorted(with_a_cleared_node - cleared)


def _blaming_nodes(finding: Finding, nodes: Sequence[int], facts: Facts) -> Finding:
    """Name the nodes, and the rank of each that has only one. Of several ranks, pairs of nodes single out none."""
    trial = facts.get(ClusterTrial)
    by_node = [[rank.rank for rank in trial.ranks if rank.node == node] for node in nodes] if trial else []
    return finding.on(nodes).blaming(ranks[0] for ranks in by_node if len(ranks) == 1 and ranks[0] >= 0)


@check("cluster-trial.all-reduce", scope="cluster")
def cluster_all_reduce_works(facts: Facts) -> Iterator[Finding]:
    """The ranks of all nodes join one group, and every element of their sum is right."""
    trial = facts[ClusterTrial]
    nodes = {rank.node for rank in trial.ranks if rank.rank in trial.at_fault}
    return (finding.on(nodes if len(nodes) < trial.nnodes else ()) for finding in judge_trial(trial))


@check("pairs.isolation", scope="cluster")
def no_node_stands_out(facts: Facts) -> Iterator[Finding]:
    """When the all-reduce fails or is slow, and under --deep, pairs of nodes show which one is at fault."""
    pairs = facts[Pairs].pairs
    failed = [pair for pair in pairs if not pair.passed]
    bad = _at_fault(failed, _cleared(pairs, failed))
    if bad:
        results = [f"Nodes {pair.nodes[0]} and {pair.nodes[1]}: {pair.result}." for pair in failed]
        summary = (
            f"Every pair with {numbered('node', bad)} failed; {count(len(pairs) - len(failed), 'other pair')} passed."
        )
        yield _blaming_nodes(BAD_NODE.error(summary, *results[:4]), bad, facts)
    elif not failed:
        yield from _slow_nodes(facts)


def _slow_nodes(facts: Facts) -> Iterator[Finding]:
    """Compare with the fastest pair, since of three nodes a slow one is in most pairs."""
    pairs = facts[Pairs].pairs
    fastest = min(pair.seconds for pair in pairs)
    limit = max(TIMES_SLOWER * fastest, 0 if facts[Pairs].is_deep else SLOW_SECONDS)
    slow_pairs = [pair for pair in pairs if pair.seconds > limit]
    cleared = _cleared(pairs, slow_pairs)
    slow = _at_fault(slow_pairs, cleared)
    if not slow:
        return
    slowest = max(pair.seconds for pair in pairs)
    times = f"4 MB took up to {slowest:.3g} s"
    if 2 * len(cleared) > len(pairs):  # A ring has as many pairs as nodes.
        summary = f"{times} with {numbered('node', slow)}, and {fastest:.3g} s in the fastest other pair."
        yield _blaming_nodes(SLOW_NODE.warning(summary), slow, facts)
    else:
        summary = f"{times}. Only {numbered('node', cleared)} are fast, with {fastest:.3g} s at best."
        yield replace(SLOW_NODE.warning(summary), title="Several nodes slow the all-reduce")
