"""Which ranks of a real trial are named, and for what cause."""

import json

import pytest

from ddpdoctor import Rank, Trial
from ddpdoctor.model.serialize import to_json
from ddpdoctor.trial.ranks_at_fault import culprit_first, ranks_at_fault
from tests.lab.doctor import examine, sabotage

RANK_1 = {"if": {"RANK": "1"}}
APEX = {"does": "sleep", "at": "init_process_group", "says": "ImportError: No module named 'apex'"}


def examine_with(*faults):
    return examine("--budget=0", "--timeout=4", "--nproc-per-node=3", env=sabotage(*faults))


@pytest.mark.parametrize(
    ("fault", "code", "ranks"),
    [
        ({"does": "raise", "says": "no good", **RANK_1}, "trial-failed", [1]),
        ({"does": "kill", **RANK_1}, "native-crash", [1]),
        ({"does": "raise", "says": "no good"}, "trial-failed", []),
        ({"does": "wrong-sum", **RANK_1}, "wrong-sum", []),
        ({"does": "hang", **RANK_1}, "rank-hung", []),
        ({"does": "raise", "says": "Connection closed by peer", **RANK_1}, "trial-failed", []),
    ],
)
def test_only_a_rank_that_the_evidence_singles_out_is_blamed(fault, code, ranks):
    assert examine_with(fault).finding(code)["ranks"] == ranks


@pytest.mark.parametrize(
    ("error", "code"),
    [("CUDA error: invalid device ordinal", "too-many-ranks-for-gpus"), ("the moon is full", "trial-failed")],
)
def test_an_exception_that_a_rank_printed_and_survived_is_no_cause(error, code):
    assert examine_with(APEX, {"does": "raise", "says": error}).errors == [code]


def test_a_cause_in_the_output_is_found_behind_a_vague_error():
    warns = {**APEX, "says": "NCCL WARN Call to ibv_reg_mr failed with error Cannot allocate memory"}
    assert examine_with(warns, {"does": "raise", "says": "ncclSystemError: failed"}).errors == ["memlock-limit"]


def test_all_ranks_are_judged_and_only_the_first_are_saved():
    ranks = tuple(Rank(number, "all-reduce", "hung", node=number // 8) for number in range(128))
    trial = Trial("gloo", "cpu", "none", 128, False, "all-reduce", nnodes=16, ranks=ranks)
    assert trial.result() == "ranks 0-127 hung in the all-reduce"
    assert ranks_at_fault(trial.culprits(), 128, is_witness=lambda rank: False) == ()
    assert len(json.loads(json.dumps(to_json(trial)))["ranks"]) == 64


def test_the_rank_that_is_behind_in_the_stages_of_plug_ins_comes_first():
    ranks = [Rank(0, "second", "hung"), Rank(1, "first", "hung"), Rank(2, "shutdown", "hung")]
    assert [rank.rank for rank in culprit_first(ranks, ["first", "second"])] == [1, 0, 2]
