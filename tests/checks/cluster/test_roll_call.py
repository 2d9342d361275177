"""Who came to the roll call, who didn't, and who came twice."""

import pytest

from ddpdoctor import RollCall
from ddpdoctor.model.nodes import Arrival, Overdue, Refusal
from ddpdoctor_checks.cluster.admission import this_node_was_let_in
from ddpdoctor_checks.cluster.roll_call import (
    all_expect_the_same_world,
    everyone_joined,
    master_answered,
    nobody_joined_twice,
    nobody_was_lost,
)
from tests.lab.cases import Fires, Quiet, each
from tests.lab.facts import machine

ROLL_CHECKS = (
    everyone_joined,
    nobody_joined_twice,
    all_expect_the_same_world,
    nobody_was_lost,
    master_answered,
    this_node_was_let_in,
)


def came(*nodes, expected=3):
    return tuple(Arrival(node, "a", (node,), expected) for node in nodes)


def roll(**told):
    return machine(
        RollCall("node", 3, waited=120, **told), nnodes=3, master_addr="head", master_port=29500, node_rank=2
    )


def roll_of_ranks(*arrivals, **told):
    """Every rank runs the doctor, two on each node."""
    return machine(RollCall("rank", 6, waited=120, arrivals=arrivals, **told), nnodes=3)


def turned_away(reason, detail=""):
    return roll(cut_off="turned-away", refusal=Refusal(reason, detail))


def node_1_is_missing(**told):
    facts = roll(arrivals=came(0, 2), missing=(1,), nodes_of_missing=(1,), **told)
    return Fires(everyone_joined, facts, "ranks-missing", "error", nodes=(1,))


CASES = {
    "a rank is missing": Fires(
        everyone_joined,
        roll_of_ranks(Arrival(0, "a", (0, 1), 6), Arrival(1, "b", (2, 3), 6), missing=(4, 5), nodes_of_missing=(2,)),
        "ranks-missing",
        "error",
        nodes=(2,),
        ranks=(4, 5),
    ),
    "a rank came twice": Fires(
        nobody_joined_twice,
        roll_of_ranks(Arrival(0, "a", (0, 1), 6), Arrival(1, "b", (1, 2), 6)),
        "stale-or-duplicate-ranks",
        "error",
        nodes=(0, 1),
        ranks=(1,),
    ),
    "two ranks are outvoted on the size": Fires(
        all_expect_the_same_world,
        roll_of_ranks(Arrival(0, "a", (0, 1), 6), Arrival(1, "b", (2, 3), 8), Arrival(2, "c", (4, 5), 6)),
        "invalid-launcher-env",
        "error",
        nodes=(1,),
        ranks=(2, 3),
    ),
    "a tie on the size blames no rank": Fires(
        all_expect_the_same_world,
        roll_of_ranks(Arrival(0, "a", (0, 1), 6), Arrival(1, "b", (2, 3), 8)),
        "invalid-launcher-env",
        "error",
        nodes=(),
    ),
    "rank 0 is silent in the store": Fires(
        master_answered,
        machine(RollCall("rank", 2, waited=120, cut_off="silent"), launcher_serves_store=True),
        "ranks-missing",
        "error",
        nodes=(0,),
        ranks=(0,),
    ),
    **{f"all came: {check.id}": Quiet(check, roll(arrivals=came(0, 1, 2))) for check in ROLL_CHECKS},
    "a node is missing": Fires(
        everyone_joined,
        roll(arrivals=came(0, 2), missing=(1,), nodes_of_missing=(1,)),
        "ranks-missing",
        "error",
        nodes=(1,),
    ),
    "a node came twice": Fires(
        nobody_joined_twice, roll(arrivals=came(0, 1, 2, 2)), "stale-or-duplicate-ranks", "error", nodes=(2,)
    ),
    "a node expects four": Fires(
        all_expect_the_same_world,
        roll(arrivals=came(0, expected=4) + came(1, 2)),
        "invalid-launcher-env",
        "error",
        nodes=(0,),
    ),
    "a node is lost": Fires(nobody_was_lost, roll(arrivals=came(0, 1, 2), lost=(1,)), "node-lost", "error", nodes=(1,)),
    "a node never answers, and another hangs up": Fires(
        nobody_was_lost,
        roll(arrivals=came(0, 1, 2), lost=(1, 2), overdue=(Overdue(2, "examination", 18),)),
        "node-lost",
        "error",
        nodes=(1, 2),
    ),
    "a node works past its time": Fires(
        nobody_was_lost,
        roll(arrivals=came(0, 1, 2), lost=(1,), overdue=(Overdue(1, "trial", 468, was_working=True),)),
        "node-lost",
        "error",
        nodes=(1,),
    ),
    "two machines came as one node": Fires(
        nobody_joined_twice,
        roll(
            arrivals=(*came(0, 2), Arrival(1, "<host-1.1>", (1,), 3, "10.0.0.5"), Arrival(1, "b", (1,), 3, "10.0.0.6"))
        ),
        "stale-or-duplicate-ranks",
        "error",
        nodes=(1,),
    ),
    "a node is missing, and node 0 is on loopback": node_1_is_missing(on_loopback=True),
    "a node is missing, and some were turned away": node_1_is_missing(
        turned_away=(
            Refusal("token-differs", address="10.0.0.5"),
            Refusal("token-differs", address="10.0.0.6"),
            Refusal("another-job", "--rdzv-id"),
            Refusal("another-protocol", "3"),
            Refusal("no-hello"),
        )
    ),
    **{
        f"all came, and some were turned away: {check.id}": Quiet(
            check, roll(arrivals=came(0, 1, 2), turned_away=(Refusal("another-job", "SLURM_JOB_ID"),))
        )
        for check in ROLL_CHECKS
    },
    **{
        f"turned away: {reason} {detail}".strip(): Fires(
            this_node_was_let_in, turned_away(reason, detail), code, "error"
        )
        for reason, detail, code in [
            ("another-job", "SLURM_JOB_ID", "port-held-by-another-job"),
            ("another-job", "--rdzv-id", "port-held-by-another-job"),
            ("another-size", "2", "invalid-launcher-env"),
            ("another-protocol", "1", "doctor-version-mismatch"),
            ("token-differs", "", "token-mismatch"),
            ("token-only-on-node-0", "", "token-mismatch"),
            ("token-not-on-node-0", "", "token-mismatch"),
        ]
    },
    "node 0 waits longer than this node": Fires(
        master_answered, roll(cut_off="roll-call-open"), "ranks-missing", "error"
    ),
    "dialling node 0 timed out": Fires(
        master_answered, roll(cut_off="timed-out"), "store-connect-timeout", "error", nodes=(2,)
    ),
    "node 0 refused": Fires(master_answered, roll(cut_off="refused"), "ranks-missing", "error", nodes=(0,)),
    "another program answered": Fires(master_answered, roll(cut_off="silent"), "port-in-use", "error", nodes=(0,)),
}


@each(CASES)
def test_case(case, snapshot):
    case.verify(snapshot)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if isinstance(case, Fires)])
def test_no_other_check_of_the_roll_call_fires_too(name):
    assert [check for check in ROLL_CHECKS if check(CASES[name].facts)] == [CASES[name].check]
