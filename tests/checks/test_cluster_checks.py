"""Each check across nodes on made-up facts: where it fires, and where it stays quiet."""

from dataclasses import replace

import pytest

from ddpdoctor import Dial, RollCall
from ddpdoctor.model.nodes import Arrival
from ddpdoctor_checks import cluster_all_reduce, drift, links, roll_call
from ddpdoctor_checks.addresses import Addresses
from ddpdoctor_checks.cluster_all_reduce import Pair, Pairs, ring_rounds
from tests.lab.cases import facts_of

LINK_CHECKS = (links.advertised_addresses_work, links.ephemeral_ports_are_open, links.large_messages_arrive)
ROLL_CHECKS = [each for each in vars(roll_call).values() if getattr(each, "scope", "") == "roll-call"]


def judged(checks, section):
    facts = facts_of(section, nnodes=3, master_addr="head", master_port=1, node_rank=2)
    return [(finding.code, finding.severity, finding.nodes) for check in checks for finding in check(facts)]


def three_nodes(failures=(), backend="gloo", **of_node_1):
    addresses = {
        n: Addresses(f"10.0.0.{n}", "", backend, route_address=f"10.0.0.{n}", route_interface="eth0") for n in range(3)
    }
    addresses[1] = replace(addresses[1], **of_node_1)
    dials = tuple(Dial(source, target, address, result=result) for source, target, address, result in failures)
    return links.Links(6, dials, False, addresses, links.peers_of([0, 1, 2]))


def into_node_1(address, result="refused"):
    return [(0, 1, address, result), (2, 1, address, result)]


@pytest.mark.parametrize(
    ("section", "expected"),
    [
        (three_nodes(), []),
        (three_nodes(gloo_address="127.0.1.1"), []),
        (three_nodes(into_node_1("127.0.1.1"), gloo_address="127.0.1.1"), [("gloo-loopback-address", "error", (1,))]),
        (
            three_nodes(into_node_1("127.0.1.1"), "nccl", gloo_address="127.0.1.1"),
            [("gloo-loopback-address", "warning", (1,))],
        ),
        (
            three_nodes(into_node_1("172.18.0.1"), "nccl", nccl_address="172.18.0.1"),
            [("wrong-socket-interface", "error", (1,))],
        ),
        (three_nodes(into_node_1("10.0.0.1", "timed-out")), [("peer-ports-blocked", "error", (1,))]),
        (three_nodes(into_node_1("10.0.0.1", "timed-out"), gloo_address="10.9.0.1"), []),
        (
            three_nodes([(2, 0, "10.0.0.0", "timed-out"), (2, 1, "10.0.0.1", "timed-out")]),
            [("peer-ports-blocked", "error", (2,))],
        ),
        (three_nodes(into_node_1("10.0.0.1", "large-lost")), [("mtu-mismatch", "error", (1,))]),
    ],
)
def test_links(section, expected):
    assert judged(LINK_CHECKS, section) == expected


@pytest.mark.parametrize("size", [2, 16, 17, 1000])
def test_past_16_nodes_each_dials_a_bounded_sample_and_is_dialled_back(size):
    peers = links.peers_of(range(size))
    assert {len(each) for each in peers.values()} == {size - 1 if size <= 16 else 8}
    assert all(node in peers[peer] and node != peer for node in peers for peer in peers[node])


def came(*nodes, expected=3):
    return tuple(Arrival(node, "a", (node,), expected) for node in nodes)


@pytest.mark.parametrize(
    ("told", "expected"),
    [
        ({"arrivals": came(0, 1, 2)}, []),
        ({"arrivals": came(0, 2), "missing": (1,), "nodes_of_missing": (1,)}, [("ranks-missing", "error", (1,))]),
        ({"arrivals": came(0, 1, 2, 2)}, [("stale-or-duplicate-ranks", "error", (2,))]),
        ({"arrivals": came(0, expected=4) + came(1, 2)}, [("invalid-launcher-env", "error", (0,))]),
        ({"arrivals": came(0, 1, 2), "lost": (1,)}, [("node-lost", "error", (1,))]),
        ({"cut_off": "timed-out"}, [("store-connect-timeout", "error", (2,))]),
        ({"cut_off": "refused"}, [("ranks-missing", "error", (0,))]),
        ({"cut_off": "silent"}, [("port-in-use", "error", (0,))]),
    ],
)
def test_roll_call(told, expected):
    assert judged(ROLL_CHECKS, RollCall("node", 3, **told)) == expected


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([{"torch": "2"}] * 3, []),
        ([{"torch": "1"}, {"torch": "2"}, {"torch": "2"}], [("node-drift", "error", (0,))]),
        ([{}, {"NCCL_ALGO": "Tree"}], [("node-drift", "warning", (1,))]),
    ],
)
def test_drift(values, expected):
    assert judged([drift.nodes_are_alike], drift.Drift(3, tuple(drift.compare(dict(enumerate(values)))))) == expected


@pytest.mark.parametrize("size", [3, 4, 7])
def test_no_node_is_in_two_pairs_of_a_round_and_each_is_in_two_in_all(size):
    rounds = [[node for pair in each for node in pair] for each in ring_rounds(range(size))]
    assert all(len(set(each)) == len(each) for each in rounds)
    assert sorted(node for each in rounds for node in each) == sorted([*range(size)] * 2)


@pytest.mark.parametrize(
    ("outcome", "expected"),
    [
        (lambda pair: (True, 2.0), []),
        (lambda pair: (False, 0.0), []),
        (lambda pair: (2 not in pair, 0.1), [("bad-node", "error", (2,))]),
        (lambda pair: (True, 3.0 if 2 in pair else 0.1), [("slow-node", "warning", (2,))]),
    ],
)
def test_pairs(outcome, expected):
    pairs = tuple(Pair(pair, "", *outcome(pair)) for each in ring_rounds(range(5)) for pair in each)
    assert judged([cluster_all_reduce.no_node_stands_out], Pairs(pairs)) == expected
