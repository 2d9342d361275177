"""NCCL's RAS counts. These answers are written after NCCL's source; tests/gpu/h100 has real ones."""

import json
import sys

import pytest

from ddpdoctor import free_port
from ddpdoctor.ranks.sources.ras import read_answer
from tests.lab.doctor import LAB
from tests.lab.hangs import Job, verdict

RANKS = {100: 0, 101: 1}
HERE, ELSEWHERE = "127.0.0.1", "192.0.2.7"
TEXT = """OK
ERROR: Unknown command SET FORMAT json
Warnings
========

#0-0 (27a079b828ff1a75) MISMATCH
  Communicator ranks have different AllReduce operation counts
  3 ranks have launched up to operation 6650
  Rank 1 has launched up to operation 6649 -- GPU 1 managed by process 101 on node 127.0.0.1

"""


def answer(*counts, pids=(100, 101, 100, 7), missing=None):
    """An answer about two nodes of two ranks. The ranks without counts are missing, with the status `missing`."""
    processes = [{"rank": rank, "host": HERE if rank < 2 else ELSEWHERE, "pid": pid} for rank, pid in enumerate(pids)]
    communicator = {
        "hash": "0x27",
        "size": 4,
        "ranks": [{**process, "collective_counts": own} for process, own in zip(processes, counts)],
        "missing_ranks": [{**process, "status": missing} for process in processes[len(counts) :]],
    }
    return "OK\nOK\n" + json.dumps({"communicators": [communicator]}, indent=2)


def progress(groups):
    return {
        key: [(each.issued, each.waits_in, *(call.name for call in each.collectives)) for each in own]
        for key, own in groups.items()
    }


def test_json_gives_every_ranks_count_though_another_node_has_the_same_pid():
    found = read_answer(answer(*({"AllReduce": number, "Broadcast": 2} for number in (8, 8, 7, 8))), RANKS, 4)
    assert progress(found.by_pid) == {100: [(10, 10, "all_reduce")], 101: [(10, 10, "all_reduce")]}
    assert progress(found.by_rank) == {2: [(9, None)], 3: [(10, 10, "all_reduce")]}


def test_equal_sums_of_different_kinds_show_as_different_calls():
    found = read_answer(answer({"AllReduce": 8, "Broadcast": 2}, *[{"AllReduce": 7, "Broadcast": 3}] * 3), RANKS, 4)
    assert progress(found.by_pid) == {100: [(10, 10, "all_reduce")], 101: [(10, 10, "broadcast")]}


def test_text_gives_the_counts_that_differ():
    assert progress(read_answer(TEXT, RANKS, 4).by_pid) == {100: [(6650, 6650, "all_reduce")], 101: [(6649, None)]}


@pytest.mark.parametrize(
    "text", [answer({}, {}, pids=(5, 6)), TEXT.replace("101", "5"), "", "{", '{"communicators": 1}']
)
def test_another_jobs_answer_or_a_broken_one_counts_for_nothing(text):
    assert read_answer(text, RANKS, 4) is None


def test_json_is_read_where_two_nodes_have_all_the_same_pids():
    counts = [{"AllReduce": number} for number in (8, 8, 7, 8)]
    found = read_answer(answer(*counts, pids=(100, 101, 100, 101)), RANKS, 4)
    assert progress(found.by_rank) == {2: [(7, None)], 3: [(8, 8, "all_reduce")]}


def test_text_that_names_the_same_pid_on_another_node_is_not_about_the_rank_here():
    assert read_answer(TEXT.replace(HERE, ELSEWHERE), RANKS, 4).by_pid == {}


def test_text_about_a_subgroup_gives_no_count_to_a_rank_that_may_be_outside_it():
    ahead_in_a_subgroup = TEXT.replace("6649", "6651")
    assert read_answer(ahead_in_a_subgroup, RANKS, 8).by_pid[100] == ()


@pytest.mark.parametrize(
    ("answering", "unresponsive", "considered_dead", "dead"),
    [(3, True, True, {3}), (2, True, True, {2, 3}), (3, True, False, set()), (3, False, False, set())],
)
def test_a_rank_is_dead_once_ras_considers_it_so(answering, unresponsive, considered_dead, dead):
    status = {"unresponsive": unresponsive, "considered_dead": considered_dead}
    assert read_answer(answer(*[{"AllReduce": 8}] * answering, missing=status), RANKS, 4).dead == dead


def test_no_rank_is_dead_if_this_node_may_be_the_one_that_is_cut_off():
    status = {"unresponsive": True, "considered_dead": True}
    assert read_answer(answer({"AllReduce": 8}, missing=status), {100: 0}, 4).dead == set()


def attach(folder, scenario, world_size=2, seconds=3):
    variables = {"NCCL_RAS_ADDR": f"localhost:{free_port()}", "WORLD_SIZE": world_size}
    ranks = f"for r in 0 1; do RANK=$r {sys.executable} {LAB / 'scripts/serves_ras.py'} {scenario} & done; wait"
    with Job(["sh", "-c", ranks], folder, variables) as job:
        return job.ready(2).attach(seconds=seconds)


@pytest.mark.lab
def test_attach_names_the_rank_whose_count_stays_behind(tmp_path):
    run = attach(tmp_path, "still")
    assert verdict(run)[:2] == ("rank-stuck", [1])
    assert run.exit_code == 1


@pytest.mark.lab
@pytest.mark.parametrize(("scenario", "seconds"), [("rising", 3), ("late", 10)])
def test_attach_takes_counts_that_rise_for_progress(tmp_path, scenario, seconds):
    run = attach(tmp_path, scenario, seconds=seconds)
    assert run.codes == [], run.out
    assert run.exit_code == 0


@pytest.mark.lab
@pytest.mark.parametrize("scenario", ["behind-once", "behind-in-turns"])
def test_attach_blames_no_rank_for_counts_that_differ_in_passing(tmp_path, scenario):
    assert verdict(attach(tmp_path, scenario))[:2] == ("no-progress-seen", [])


@pytest.mark.lab
def test_attach_names_a_dead_rank_of_another_node(tmp_path):
    assert verdict(attach(tmp_path, "dead-peer", world_size=3))[:2] == ("rank-exited", [2])
