"""The all-reduce across all nodes, and across pairs of them."""

import pytest

from ddpdoctor import Rank
from ddpdoctor_checks.collectives.across_nodes import (
    ClusterTrial,
    Pair,
    Pairs,
    cluster_all_reduce_works,
    no_node_stands_out,
    ring_rounds,
)
from tests.lab.cases import Fires, Quiet, each
from tests.lab.facts import machine


def pairs(outcome):
    """`outcome` gives whether a pair of five nodes passed, and its seconds."""
    ring = [pair for disjoint in ring_rounds(range(5)) for pair in disjoint]
    tried = [Pair(pair, "ranks 0, 1 hung in the all-reduce", *outcome(pair)) for pair in ring]
    return machine(Pairs(tuple(tried)), nnodes=5)


CASES = {
    "it passes": Quiet(
        cluster_all_reduce_works, machine(ClusterTrial("gloo", "cpu", "none", 4, True, nnodes=2), nnodes=2)
    ),
    "a rank of node 1 hangs": Fires(
        cluster_all_reduce_works,
        machine(
            ClusterTrial(
                "gloo",
                "cpu",
                "none",
                4,
                False,
                "device",
                nnodes=2,
                ranks=(Rank(3, "device", "hung", "no progress for 15 s", node=1),),
                at_fault=(3,),
            ),
            nnodes=2,
        ),
        "rank-hung",
        "error",
        nodes=(1,),
        ranks=(3,),
    ),
    "all pairs are slow": Quiet(no_node_stands_out, pairs(lambda pair: (True, 2.0))),
    "all pairs fail": Quiet(no_node_stands_out, pairs(lambda pair: (False, 0.0))),
    "the pairs of one node fail": Fires(
        no_node_stands_out, pairs(lambda pair: (2 not in pair, 0.1)), "bad-node", "error", nodes=(2,)
    ),
    "the pairs of one node are slow": Fires(
        no_node_stands_out, pairs(lambda pair: (True, 3.0 if 2 in pair else 0.1)), "slow-node", "warning", nodes=(2,)
    ),
}


@each(CASES)
def test_case(case, snapshot):
    case.verify(snapshot)


@pytest.mark.parametrize("size", [3, 4, 7])
def test_no_node_is_in_two_pairs_of_a_round_and_each_is_in_two_in_all(size):
    rounds = [[node for pair in each for node in pair] for each in ring_rounds(range(size))]
    assert all(len(set(each)) == len(each) for each in rounds)
    assert sorted(node for each in rounds for node in each) == sorted([*range(size)] * 2)


@pytest.mark.parametrize(("per_node", "blamed"), [(1, (2,)), (2, ())])
def test_a_bad_node_names_its_rank_only_if_it_has_just_one(per_node, blamed):
    ranks = tuple(Rank(rank, "all-reduce", "hung", node=rank // per_node) for rank in range(5 * per_node))
    trial = ClusterTrial("gloo", "cpu", "none", len(ranks), False, "all-reduce", nnodes=5, ranks=ranks)
    [finding] = no_node_stands_out(pairs(lambda pair: (2 not in pair, 0.1)).replacing(trial))
    assert finding.ranks == blamed


def ring_with(size, outcome, **fields):
    tried = [Pair(pair, "", *outcome(set(pair))) for disjoint in ring_rounds(range(size)) for pair in disjoint]
    return list(no_node_stands_out(machine(Pairs(tuple(tried), **fields), nnodes=size)))


@pytest.mark.parametrize("size", [3, 4, 5, 8, 33])
def test_one_slow_node_is_named_among_any_number(size):
    for slow in range(size):
        [finding] = ring_with(size, lambda pair, slow=slow: (True, 0.35 if slow in pair else 0.005))
        assert finding.nodes == (slow,)


@pytest.mark.parametrize("bad_outcome", [(True, 2.0), (False, 0.0)], ids=["slow", "failing"])
def test_a_sound_node_between_two_bad_ones_is_not_named(bad_outcome):
    [finding] = ring_with(8, lambda pair: bad_outcome if pair & {1, 3} else (True, 0.01))
    assert finding.nodes == (1, 3)


def test_where_most_pairs_are_slow_no_node_is_named():
    [finding] = ring_with(6, lambda pair: (True, 0.01 if pair == {0, 1} else 2.0))
    assert finding.nodes == ()


@pytest.mark.parametrize(("is_deep", "codes"), [(False, []), (True, ["slow-node"])])
def test_milliseconds_count_only_under_deep(is_deep, codes):
    found = ring_with(3, lambda pair: (True, 0.035 if 2 in pair else 0.003), is_deep=is_deep)
    assert [finding.code for finding in found] == codes
