"""Settings left over from debugging that keep NCCL off the fast transports."""

import pytest

from ddpdoctor import Rank, Trial
from ddpdoctor_checks.facts.rdma import Port, Rdma
from ddpdoctor_checks.nccl.slow_settings import no_setting_costs_speed
from tests.checks.nccl.test_gid_index import give_roce
from tests.lab.cases import Fires, Quiet, each, found
from tests.lab.doctor import DOCTOR, finish, start
from tests.lab.facts import cards, machine
from tests.lab.pretend_gpus import QUIET, pretend_machine


def with_nvlink(gpus=None, **given):
    """Names in capitals are variables, and the others fields of the job."""
    env = {name: given.pop(name) for name in list(given) if name.isupper()}
    rdma = Rdma((Port("mlx5_0", 1, "ACTIVE"),))
    return machine(rdma, gpus=gpus or cards(4, nvlinks=12, fabric="ready"), env=env, **given)


def across_nodes(link_layer, network=None, **env):
    rank = Rank(0, "shutdown", "passed", notes={"network": network})
    rdma = Rdma((Port("rdmap0s6", 1, "ACTIVE", link_layer),))
    return machine(rdma, Trial("nccl", "cuda", "none", 1, True, ranks=(rank,)), gpus=cards(2), nnodes=2, env=env)


CASES = {
    "InfiniBand is off beside EFA": Quiet(no_setting_costs_speed, across_nodes("Unspecified", NCCL_IB_DISABLE="1")),
    "sockets are forced beside EFA": Fires(
        no_setting_costs_speed, across_nodes("Unspecified", NCCL_NET="Socket"), "nccl-slow-setting", "warning"
    ),
    "InfiniBand is off and NCCL took sockets": Fires(
        no_setting_costs_speed,
        across_nodes("InfiniBand", "Socket", NCCL_IB_DISABLE="1"),
        "nccl-slow-setting",
        "warning",
    ),
    "InfiniBand is off and a plug-in ignores that": Quiet(
        no_setting_costs_speed, across_nodes("InfiniBand", "IBext_v8", NCCL_IB_DISABLE="1")
    ),
    "no such setting": Quiet(no_setting_costs_speed, with_nvlink()),
    "P2P is off beside NVLink": Fires(
        no_setting_costs_speed, with_nvlink(NCCL_P2P_DISABLE="1"), "nccl-slow-setting", "warning"
    ),
}


@each(CASES)
def test_case(case, snapshot):
    case.verify(snapshot)


@pytest.mark.parametrize(
    ("env", "harmless_with"),
    [
        ({"NCCL_P2P_DISABLE": "1"}, {"gpus": cards(2, nvlinks=0)}),
        ({"NCCL_P2P_LEVEL": "LOC"}, {"nproc_per_node": 1}),
        ({"NCCL_NVLS_ENABLE": "0"}, {"gpus": cards(4)}),
        ({"NCCL_SHM_DISABLE": "1", "gpus": cards(2)}, {"gpus": None}),
        ({"NCCL_IB_DISABLE": "1", "nnodes": 2}, {"nnodes": 1}),
        ({"NCCL_NET": "Socket", "nnodes": 2}, {"NCCL_NET": "IB"}),
        ({"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "ALL"}, {"NCCL_DEBUG_SUBSYS": "INIT,NET"}),
        ({"CUDA_LAUNCH_BLOCKING": "1"}, {"CUDA_LAUNCH_BLOCKING": "0"}),
        ({"TORCH_DISTRIBUTED_DEBUG": "DETAIL"}, {"TORCH_DISTRIBUTED_DEBUG": "INFO"}),
    ],
)
def test_a_leftover_matters_only_where_it_costs(env, harmless_with):
    assert found(no_setting_costs_speed, with_nvlink(**env)) == [("nccl-slow-setting", "warning")]
    assert found(no_setting_costs_speed, with_nvlink(**{**env, **harmless_with})) == []


@pytest.mark.lab
@pytest.mark.usefixtures("cpu_build")
@pytest.mark.parametrize(("logged_network", "is_slow"), [("Socket", True), ("IBext_v8", False)])
def test_the_network_that_the_trial_logged_decides(tmp_path, network, logged_network, is_slow):
    job = [*DOCTOR, "--nnodes=2", "--nproc-per-node=1", "--master-addr=10.77.0.1", "--json", *QUIET]
    doctors = []
    for node, host in enumerate([network.add(), network.add()]):
        give_roce(host, tmp_path / f"node{node}", 3)
        env = pretend_machine(tmp_path / f"node{node}", "geforce", "count 1")
        env.update(NCCL_IB_DISABLE="1", PRETEND_NETWORK=logged_network)
        doctors.append(start([*host.enter, *job, f"--node-rank={node}"], env))
    first, _ = map(finish, doctors)
    assert first.report["trials"][-1]["passed"]
    assert ("nccl-slow-setting" in first.codes) == is_slow
