"""Nodes that differ from the rest."""

from ddpdoctor_checks.cluster.drift import Drift, compare, nodes_are_alike
from tests.lab.cases import Fires, Quiet, each
from tests.lab.doctor import examine
from tests.lab.facts import machine


def nodes(*values):
    return machine(Drift(len(values), tuple(compare(dict(enumerate(values))))), nnodes=len(values))


CASES = {
    "alike": Quiet(nodes_are_alike, nodes({"torch": "2"}, {"torch": "2"}, {"torch": "2"})),
    "another torch": Fires(
        nodes_are_alike, nodes({"torch": "1"}, {"torch": "2"}, {"torch": "2"}), "node-drift", "error", nodes=(0,)
    ),
    "another setting": Fires(nodes_are_alike, nodes({}, {"NCCL_ALGO": "Tree"}), "node-drift", "warning", nodes=()),
}


@each(CASES)
def test_case(case, snapshot):
    case.verify(snapshot)


def test_settings_that_rightly_differ_by_node_are_not_compared(tmp_path):
    (tmp_path / "conf").write_text("NCCL_IB_HCA=mlx5_0\nNCCL_PROTO=LL\n")
    env = {"NCCL_CONF_FILE": tmp_path / "conf", "NCCL_ALGO": "Tree", "GLOO_SOCKET_IFNAME": "lo", "NCCL_DEBUG": "WARN"}
    compared = examine("--only=nccl.names", env=env).report["key_facts"]
    assert {label for label in compared if "_" in label} == {"NCCL_ALGO", "NCCL_PROTO in nccl.conf"}
