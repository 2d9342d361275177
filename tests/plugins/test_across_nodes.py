"""What a plug-in's probe of the scope "cluster" sees and can do."""

from tests.cluster.test_two_nodes import examine_nodes
from tests.lab.plugins import install_plugin

PLUGIN = """
from dataclasses import dataclass
from ddpdoctor import Dial, Plan, Report, Section, check, probe

@dataclass(frozen=True)
class Mark(Section, id="mark"):
    word: str

@dataclass(frozen=True)
class Seen(Section, id="seen"):
    values: dict

@probe(Mark, before_rendezvous=True)
def mark(context):
    return Mark(f"node {context.job.node_rank}")

@probe(Seen, scope="cluster", timeout=60)
def look(context):
    cluster = context.cluster
    context.facts.links, context.facts.cluster_trial  # One probe at a time may ask the nodes.
    dials = [Dial(0, 1, "127.0.0.1")]
    among = {"groups": [[0, 1]], "masters": {0: "127.0.0.1"}}
    return Seen({
        "rank": [node.rank for node in cluster.nodes],
        "ranks": [node.ranks for node in cluster.nodes],
        "report": [isinstance(node.report, Report) for node in cluster.nodes],
        "section": [node.section(section=Mark).word for node in cluster.nodes],
        "plan": isinstance(cluster.plan(), Plan),
        "dial": [dial.result for dial in context.dial(dials)],
        "run_among": [trial.passed for trial in context.run_trials_among(**among)],
    })

@check("seen.all", scope="cluster")
def seen(facts):
    facts[Seen]

@check("mark.made")
def marked(facts):
    facts[Mark]
"""


def test_a_probe_across_nodes(tmp_path):
    env = install_plugin(tmp_path, {"site_plugin.py": PLUGIN})
    first, _ = examine_nodes({0: env, 1: env})
    assert first.status("seen.all") == "passed", [each for each in first.report["checks"] if "seen" in each["id"]]
    assert first.report["facts"]["seen"]["values"] == {
        "rank": [0, 1],
        "ranks": [1, 1],
        "report": [True, True],
        "section": ["node 0", "node 1"],
        "plan": True,
        "dial": ["ok"],
        "run_among": [True],
    }
