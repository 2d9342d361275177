"""InfiniBand and RoCE adapters, as NCCL would use them."""

import pytest

from ddpdoctor_checks.facts.rdma import Port, Rdma, hca_choice
from ddpdoctor_checks.nccl.infiniband import (
    rdma_ports_are_usable,
)
from tests.lab.cases import Cause, Fires, NoCause, Quiet, each
from tests.lab.facts import cards, machine

PORTS = (Port("mlx5_0", 1, "ACTIVE"), Port("mlx5_1", 1, "DOWN"), Port("mlx5_10", 2, "ACTIVE"))


def node(*sections, nnodes=2, **env):
    return machine(*sections, gpus=cards(4), nnodes=nnodes, env=env)


CASES = {
    "a spare port is down": Quiet(rdma_ports_are_usable, node(Rdma(PORTS))),
    "no adapter": Quiet(rdma_ports_are_usable, node(Rdma())),
    "another adapter is named": Fires(
        rdma_ports_are_usable, node(Rdma(PORTS), NCCL_IB_HCA="mlx4"), "ib-hca-not-found", "warning"
    ),
    "another adapter is named, beside a port for storage": Fires(
        rdma_ports_are_usable,
        node(
            Rdma(
                (
                    Port("mlx5_0", 1, "ACTIVE", "InfiniBand", "400 Gb/sec"),
                    Port("mlx5_1", 1, "ACTIVE", "Ethernet", "100 Gb/sec"),
                )
            ),
            NCCL_IB_HCA="mlx4",
        ),
        "ib-hca-not-found",
        "warning",
    ),
    "another adapter is named and IB is off": Quiet(
        rdma_ports_are_usable, node(Rdma(PORTS), NCCL_IB_HCA="mlx4", NCCL_IB_DISABLE="1")
    ),
    "an adapter is named on a single node": Fires(
        rdma_ports_are_usable, node(Rdma(), nnodes=1, NCCL_IB_HCA="mlx5"), "ib-hca-not-found", "info"
    ),
    "a named port is down": Fires(
        rdma_ports_are_usable, node(Rdma(PORTS), NCCL_IB_HCA="mlx5_0,mlx5_1"), "ib-port-down", "warning"
    ),
    "the only port is down": Fires(rdma_ports_are_usable, node(Rdma(PORTS[1:2])), "ib-port-down", "warning"),
    "the only port is down on a single node": Quiet(rdma_ports_are_usable, node(Rdma(PORTS[1:2]), nnodes=1)),
    "no subnet manager": Fires(
        rdma_ports_are_usable, node(Rdma((PORTS[0], Port("mlx5_1", 1, "INIT")))), "ib-port-down", "warning"
    ),
    "no device files": Fires(
        rdma_ports_are_usable, node(Rdma(PORTS, has_device_files=False)), "ib-verbs-failure", "warning"
    ),
    "no device files for EFA, which ignores that IB is off": Fires(
        rdma_ports_are_usable,
        node(Rdma((Port("rdmap0s6", 1, "ACTIVE", "Unspecified"),), has_device_files=False), NCCL_IB_DISABLE="1"),
        "ib-verbs-failure",
        "warning",
    ),
    "a queue is refused": Cause("Call to ibv_create_cq failed with error Operation not permitted", "ib-verbs-failure"),
    "retries ran out": Cause(
        "NET/IB: Got completion from peer 10.0.0.2<1> with status=IBV_WC_RETRY_EXC_ERR(12) op", "ib-fabric-unreachable"
    ),
    "completion with error 4": NoCause("NET/IB : Got completion with error 4, opcode 1, len 32, vendor err 81"),
    "completion with error 125": NoCause("NET/IB : Got completion with error 125, opcode 1"),
    "NCCL tries again": NoCause(
        "NCCL INFO Call to ibv_modify_qp failed with 110 Connection timed out, on dev mlx5_0:1, retrying 1/34 after"
    ),
    "an adapter doesn't open": NoCause("NCCL WARN Call to ibv_open_device failed"),
}


@each(CASES)
def test_case(case, snapshot):
    case.verify(snapshot)


@pytest.mark.parametrize(
    ("value", "adapters"),
    [
        ("mlx5", ["mlx5_0", "mlx5_1", "mlx5_10"]),
        ("mlx5_1", ["mlx5_1", "mlx5_10"]),
        ("=mlx5_1", ["mlx5_1"]),
        ("^=mlx5_1,mlx5_0", ["mlx5_10"]),
        ("mlx5:2", ["mlx5_10"]),
        ("mlx4", []),
    ],
)
def test_nccl_ib_hca(value, adapters):
    assert [port.adapter for port in hca_choice(value, PORTS)] == adapters
