"""Which doctors `attach` admits, and what it takes from them."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from ddpdoctor.cluster.gather import GatherPoint
from ddpdoctor.cluster.transport.messages import Examine, Gathered, Try, pack, unpack
from ddpdoctor.cluster.transport.wire import encode
from ddpdoctor.model.job import Job, Slot
from ddpdoctor.model.nodes import RollCall
from ddpdoctor.model.ranks import RankStates
from ddpdoctor.model.remedy import Change
from ddpdoctor.ranks.find.jobs import Candidate, RunningJob
from ddpdoctor.ranks.other_nodes import gather_point_of, gather_states
from ddpdoctor.util.sockets import free_port
from tests.lab.peers import PATIENCE, MockNode

RANK_0_OF_4_NODES = {
    "RANK": "0",
    "WORLD_SIZE": "4",
    "LOCAL_RANK": "0",
    "LOCAL_WORLD_SIZE": "1",
    "GROUP_RANK": "0",
    "GROUP_WORLD_SIZE": "4",
    "MASTER_ADDR": "10.77.0.1",
    "MASTER_PORT": "29500",
    "TORCHELASTIC_RUN_ID": "run-7",
    "TORCHELASTIC_USE_AGENT_STORE": "True",
}


def job_ids_with(**variables):
    rank = Candidate(100, (), ("python", "train.py"), {**RANK_0_OF_4_NODES, **variables})
    return gather_point_of(RunningJob(((rank, Slot(0, 4, 0, 1, 0)),)), Job()).job_ids


@pytest.mark.parametrize("nodes_in_the_allocation", ["1", "2"])
def test_a_job_across_slurm_allocations_needs_no_common_job_id(nodes_in_the_allocation):
    assert "SLURM_JOB_ID" not in job_ids_with(SLURM_JOB_ID="11", SLURM_JOB_NUM_NODES=nodes_in_the_allocation)


def test_a_job_in_one_allocation_is_told_from_others_by_its_ids():
    assert sorted(job_ids_with(SLURM_JOB_ID="11", SLURM_JOB_NUM_NODES="4").values()) == ["11", "29500", "run-7"]


@pytest.mark.parametrize(("claimed", "taken"), [(4, 4), (10**9, 2)])
def test_a_peers_world_size_is_taken_only_if_a_job_can_have_it(claimed, taken, monkeypatch):
    monkeypatch.delenv("DDPDOCTOR_TOKEN", raising=False)
    point = GatherPoint("127.0.0.1", free_port(), RollCall("node", 2), (0,), 0, {})
    with ThreadPoolExecutor() as pool:
        gathered = pool.submit(gather_states, point, lambda: RankStates(world_size=2), PATIENCE, 1)
        with MockNode(point.port).join(1) as peer:
            peer.expect(Examine)
            peer.sock.sendall(encode({**pack(Gathered("ranks", {})), "section": {"world_size": claimed}}))
            assert gathered.result().states.world_size == taken


def test_a_trial_of_a_size_that_no_job_has_is_no_message():
    plain = pack(Try("a", Change(), 2, 1, 2))
    assert unpack(plain) is not None
    assert unpack({**plain, "world_size": 10**9}) is None
