"""Nodes that differ from the rest."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Iterator, Mapping, Sequence

from ddpdoctor import Context, Facts, Finding, Problem, Remedy, Section, check, count, numbered, probe
from ddpdoctor.model.majority import odd_ones_out

ABSENT = "not set"
# Stores and collectives of different versions hang on each other.
MUST_MATCH = ("torch", "NCCL")
MAX_VALUES_QUOTED = 4


@dataclass(frozen=True)
class Difference:
    """One version or setting on which the nodes disagree."""

    what: str
    nodes_by_value: Mapping[str, Sequence[int]]
    """The most common value comes first."""

    @property
    def odd_nodes(self) -> list[int]:
        """The nodes that don't have the majority's value. Without a majority, none."""
        return odd_ones_out({node: value for value, nodes in self.nodes_by_value.items() for node in nodes})

    def describe(self) -> str:
        values = list(self.nodes_by_value.items())[:MAX_VALUES_QUOTED]
        return f"{self.what}: " + "; ".join(f"{value} on {numbered('node', nodes)}" for value, nodes in values)


@dataclass(frozen=True)
class Drift(Section, id="drift", title="Alike", order=55):
    """How the nodes that have a working torch differ."""

    nodes: int
    differences: tuple[Difference, ...]

    def summary(self) -> str:
        if self.differences:
            return f"the nodes differ in {', '.join(difference.what for difference in self.differences)}"
        return f"{count(self.nodes, 'node')} with the same software and settings"


def compare(values_by_node: Mapping[int, Mapping[str, str]]) -> Iterator[Difference]:
    """Yield a Difference for each labelled value that is not the same on every node."""
    for what in dict.fromkeys(what for values in values_by_node.values() for what in values):
        nodes_by_value: dict[str, list[int]] = {}
        for node, values in sorted(values_by_node.items()):
            nodes_by_value.setdefault(values.get(what, ABSENT), []).append(node)
        if len(nodes_by_value) > 1:
            yield Difference(what, dict(sorted(nodes_by_value.items(), key=lambda item: -len(item[1]))))


@probe(Drift, scope="cluster")
def probe_drift(context: Context) -> Drift:
    """Compare the key facts of the nodes' own reports."""
    # A node whose torch doesn't load would differ in everything, and has its own finding.
    nodes = [node for node in context.cluster.nodes if "torch" in node.report.key_facts]
    return Drift(len(nodes), tuple(compare({node.rank: node.report.key_facts for node in nodes})))


NODE_DRIFT = Problem(
    code="node-drift",
    title="The nodes are not alike",
    why="Different versions or settings can hang on each other, or quietly slow every node to the odd one's pace.",
    remedies=[Remedy("make the odd nodes match the rest: the same environment or image, driver and variables.")],
    stage="store",
)


@check("drift.majority", scope="cluster")
def nodes_are_alike(facts: Facts) -> Iterator[Finding]:
    """Each node has the versions and settings that most have."""
    differences = facts[Drift].differences
    if differences:
        nodes = [node for difference in differences for node in difference.odd_nodes]
        # One topic for them all, so that a fault which explains one difference doesn't hide the others.
        what = ", ".join(difference.what for difference in differences)
        odd_in = ", ".join(difference.what for difference in differences if difference.odd_nodes)
        summary = f"{numbered('Node', nodes)}: unlike the rest in {odd_in}." if nodes else f"They differ in {what}."
        is_fatal = any(difference.what in MUST_MATCH for difference in differences)
        make = NODE_DRIFT.error if is_fatal else NODE_DRIFT.warning
        yield make(summary, *map(Difference.describe, differences)).on(nodes).about(what)
