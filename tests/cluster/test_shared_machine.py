"""Two doctors that come as nodes, and are on one machine with the same GPUs."""

import pytest

from ddpdoctor import free_port
from tests.lab.doctor import DOCTOR, finish, start
from tests.lab.pretend_gpus import BOTH_NCCL_BACKENDS, QUIET, gpus_touched, pretend_machine

pytestmark = [pytest.mark.lab, pytest.mark.usefixtures("cpu_build")]


def examine_two(folder, gpus, own):
    """`own` gives each doctor's flags and variables."""
    env = {
        **pretend_machine(folder, "geforce", f"count {gpus}"),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": free_port(),
    }
    command = [*DOCTOR, "--backend=gloo", "--json", *QUIET]
    return [finish(each) for each in [start([*command, *flags], {**env, **more}) for flags, more in map(own, (0, 1))]]


@pytest.mark.parametrize("gpus", [1, 2])
def test_nodes_each_take_the_first_gpu_as_their_launchers_would(tmp_path, gpus):
    runs = examine_two(tmp_path, gpus, lambda node: (["--nnodes=2", f"--node-rank={node}", "--nproc-per-node=1"], {}))
    assert [(run.errors, run.report["trials"][-1]["world_size"]) for run in runs] == [([], 2)] * 2
    assert gpus_touched(tmp_path) == [0]


def test_single_ranks_take_a_gpu_each(tmp_path):
    first, second = examine_two(tmp_path, 2, lambda rank: ([], {"RANK": rank, "WORLD_SIZE": 2}))
    assert (first.errors, first.report["trials"][-1]["world_size"], second.exit_code) == ([], 2, 0)
    assert gpus_touched(tmp_path) == [0, 1]


@pytest.mark.parametrize("torch", BOTH_NCCL_BACKENDS)
def test_single_ranks_without_a_local_rank_are_ready_on_nccl(tmp_path, network, torch):
    """Their master is not on loopback, so each comes as a node of one rank."""
    env = {
        **pretend_machine(tmp_path, "geforce", "count 2", torch=torch),
        "WORLD_SIZE": 2,
        "MASTER_ADDR": "10.77.0.1",
        "MASTER_PORT": 29500,
    }
    command = [*network.add().enter, *DOCTOR, "--backend=nccl", "--json", *QUIET]
    first, _ = [finish(doctor) for doctor in [start(command, {**env, "RANK": rank}) for rank in (0, 1)]]
    assert first.errors == []
    assert first.report["verdict"] == "ready"
    assert first.report["trials"][-1]["world_size"] == 2
