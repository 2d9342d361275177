"""A fault is folded into another only if that one caused it, and a subject's line agrees with its mark."""

import socket
import sys
from dataclasses import replace

import pytest

from ddpdoctor import Dial, Trial, free_port
from ddpdoctor_checks.cluster.drift import Drift, compare, nodes_are_alike
from ddpdoctor_checks.cluster.reachability import (
    Links,
    advertised_addresses_work,
    ephemeral_ports_are_open,
    large_messages_arrive,
    peers_of,
)
from ddpdoctor_checks.collectives.bisect import Search
from ddpdoctor_checks.collectives.located_faults import fault_is_located
from ddpdoctor_checks.facts.advertised_address import Addresses
from ddpdoctor_checks.facts.limits import Limits
from ddpdoctor_checks.facts.network import Lookup
from ddpdoctor_checks.facts.rdma import Port, Rdma
from ddpdoctor_checks.gpu.hardware import hardware_is_sound
from ddpdoctor_checks.gpu.interconnect import fabric_is_up
from ddpdoctor_checks.gpu.visible_devices import each_rank_has_a_gpu, selection_is_well_formed, torch_sees_a_gpu
from ddpdoctor_checks.host.limits import locked_memory_suffices
from ddpdoctor_checks.nccl.infiniband import rdma_ports_are_usable
from ddpdoctor_checks.network.hostname import loopback_works, master_is_reachable, own_name_resolves
from ddpdoctor_checks.network.init_method import StoreFile, init_method_is_a_url, store_file_is_usable
from ddpdoctor_checks.network.launcher_env import launcher_variables_agree, values_are_clean
from ddpdoctor_checks.network.master_port import port_is_usable
from ddpdoctor_checks.network.socket_ifname import named_interfaces_exist
from tests.lab.cases import reported
from tests.lab.doctor import examine, run
from tests.lab.facts import NETWORK, cards, machine
from tests.lab.jobs import TRAIN, after_pasting, assert_trained

NAMES = (
    values_are_clean,
    launcher_variables_agree,
    init_method_is_a_url,
    loopback_works,
    master_is_reachable,
    own_name_resolves,
    port_is_usable,
    named_interfaces_exist,
)
GPUS = (hardware_is_sound, fabric_is_up, selection_is_well_formed, torch_sees_a_gpu, each_rank_has_a_gpu)


def no_such(name):
    return Lookup(name, error="no-such-name")


def jumbo_frames_and(*differences):
    """Node 1 loses large messages, and differs from node 0 in these things."""
    addresses = {node: Addresses(f"10.0.0.{node}", "") for node in (0, 1)}
    links = Links(2, (Dial(0, 1, "10.0.0.1", result="large-lost"),), False, addresses, peers_of([0, 1]))
    drift = Drift(2, tuple(compare({node: dict.fromkeys(differences, str(node)) for node in (0, 1)})))
    return machine(links, drift, nnodes=2)


FOLDING = {
    "quotes in the interface": (NAMES, machine(env={"GLOO_SOCKET_IFNAME": '"eth0"'}), ["stray-characters"]),
    "quotes in the port, and a wrong interface": (
        NAMES,
        machine(env={"MASTER_PORT": '"1"', "GLOO_SOCKET_IFNAME": "eth9"}),
        ["socket-ifname-not-found", "stray-characters"],
    ),
    "two wrong interfaces": (
        NAMES,
        machine(env={"GLOO_SOCKET_IFNAME": "eth9", "NCCL_SOCKET_IFNAME": "eth9"}),
        ["socket-ifname-not-found", "socket-ifname-not-found"],
    ),
    "quotes in the master": (
        NAMES,
        machine(replace(NETWORK, master=no_such('"box"')), env={"MASTER_ADDR": '"box"'}),
        ["stray-characters"],
    ),
    "quotes in the port, and an unknown master": (
        NAMES,
        machine(replace(NETWORK, master=no_such("far")), env={"MASTER_ADDR": "far", "MASTER_PORT": '"1"'}),
        ["hostname-unresolvable", "stray-characters"],
    ),
    "an empty master": (
        NAMES,
        machine(env={"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "", "MASTER_PORT": "1"}),
        ["stray-characters"],
    ),
    "quotes in the port, and no master": (
        NAMES,
        machine(env={"RANK": "0", "WORLD_SIZE": "1", "MASTER_PORT": '"1"'}),
        ["missing-launcher-env", "stray-characters"],
    ),
    "a port and a rank out of range": (
        NAMES,
        machine(env={"RANK": "-2", "MASTER_PORT": "99999"}),
        ["invalid-launcher-env", "invalid-launcher-env"],
    ),
    "a space in the init method": (
        NAMES,
        machine(replace(NETWORK, master=no_such("box ")), init_method="tcp://box "),
        ["malformed-init-method"],
    ),
    "a malformed init method, and an unknown host name": (
        NAMES,
        machine(replace(NETWORK, launchers_name=no_such("lonely")), init_method="box:1"),
        ["hostname-unresolvable", "malformed-init-method"],
    ),
    "an unknown host name as the master": (
        NAMES,
        machine(replace(NETWORK, master=no_such("box"), launchers_name=no_such("box"))),
        ["hostname-unresolvable"],
    ),
    "an unknown host name, and a filtered port": (
        NAMES,
        machine(replace(NETWORK, launchers_name=no_such("lonely"), launcher_uses_its_name=True, dial="timed-out")),
        ["hostname-unresolvable", "store-connect-timeout"],
    ),
    "loopback is down": (
        NAMES,
        machine(
            replace(NETWORK, loopback="unreachable", master=Lookup("localhost", ("127.0.0.1",)), dial="unreachable")
        ),
        ["loopback-unusable"],
    ),
    "loopback is down, and the master is elsewhere": (
        NAMES,
        machine(replace(NETWORK, loopback="unreachable", master=Lookup("far", ("10.0.0.9",)), dial="refused")),
        ["loopback-unusable", "master-addr-not-local"],
    ),
    "a store file left over, and a host name that leads elsewhere": (
        (store_file_is_usable, own_name_resolves),
        machine(StoreFile("/a", leftover_bytes=8), replace(NETWORK, launchers_name=Lookup("box", ("10.0.0.9",)))),
        ["master-addr-not-local", "stale-or-duplicate-ranks"],
    ),
    "a selection that hides all": (
        GPUS,
        machine(gpus=cards(2), visible=(), env={"CUDA_VISIBLE_DEVICES": "[0,1]"}),
        ["no-gpu-visible"],
    ),
    "a selection that hides all, and ECC errors": (
        GPUS,
        machine(gpus=cards(2, {1: {"ecc_errors": 1}}), visible=(), env={"CUDA_VISIBLE_DEVICES": "[0,1]"}),
        ["gpu-hardware-fault", "no-gpu-visible"],
    ),
    "no fabric, and a selection with a space": (
        GPUS,
        machine(gpus=cards(2), visible=(), seen={"driver_status": 802}, env={"CUDA_VISIBLE_DEVICES": "0 1"}),
        ["fabric-manager-not-ready", "visible-devices-mistake"],
    ),
    "a lost GPU leaves too few": (
        GPUS,
        machine(gpus=cards(2, {1: {"lost": "GPU is lost"}}), visible=[0], nproc_per_node=2),
        ["gpu-hardware-fault"],
    ),
    "ECC errors, and too many ranks": (
        GPUS,
        machine(gpus=cards(2, {1: {"ecc_errors": 1}}), nproc_per_node=4),
        ["gpu-hardware-fault", "too-many-ranks-for-gpus"],
    ),
    **{
        f"ECC errors on GPU 1, and trials fail with GPU {bad}": (
            (hardware_is_sound, fault_is_located),
            machine(
                Trial("nccl", "cuda", "none", 4, False), Search(bad_gpus=(bad,)), gpus=cards(4, {1: {"ecc_errors": 1}})
            ),
            codes,
        )
        for bad, codes in ((1, ["gpu-hardware-fault"]), (3, ["bad-gpu", "gpu-hardware-fault"]))
    },
    "little locked memory, and no device files": (
        (locked_memory_suffices, rdma_ports_are_usable),
        machine(
            Limits(locked_memory=1, has_rdma=True), Rdma((Port("mlx5_0", 1, "ACTIVE"),), False), nnodes=2, gpus=cards(1)
        ),
        ["ib-verbs-failure", "memlock-limit"],
    ),
    "another MTU": ((large_messages_arrive, nodes_are_alike), jumbo_frames_and("MTU"), ["mtu-mismatch"]),
    "another MTU, and another torch": (
        (large_messages_arrive, nodes_are_alike),
        jumbo_frames_and("MTU", "torch"),
        ["mtu-mismatch", "node-drift"],
    ),
}


@pytest.mark.parametrize("name", FOLDING)
def test_only_an_effect_is_folded_into_its_cause(name):
    checks, facts, expected = FOLDING[name]
    assert reported(checks, facts) == expected


def line_of(examined, title):
    [subject] = [subject for subject in examined.report["subjects"] if subject["title"] == title]
    return subject


@pytest.mark.lab
def test_a_quoted_port_and_a_wrong_interface_each_get_a_fix_that_trains():
    port = free_port()
    broken = {"GLOO_SOCKET_IFNAME": "eth9", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": f'"{port}"'}
    examined = examine(env=broken)
    assert examined.errors == ["stray-characters", "socket-ifname-not-found"]
    assert examined.proved("stray-characters")["change"]["env"]["MASTER_PORT"] == str(port)
    assert examined.proved("socket-ifname-not-found")["change"]["env"]["GLOO_SOCKET_IFNAME"] != "eth9"
    assert line_of(examined, "Network") == {"title": "Network", "status": "failed", "detail": "the master is 127.0.0.1"}
    pasted = [command for code in examined.errors for command in examined.proved(code)["commands"]]
    assert_trained(run(after_pasting(pasted, [sys.executable, TRAIN, "--spawn", "gloo"]), broken))


def test_a_taken_port_that_the_job_does_not_need_is_not_called_taken_beside_a_tick(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        examined = examine("--only=network.port", f"--master-port={port}", f"--init-method=file://{tmp_path}/store")
    assert examined.report["facts"]["network"]["bind"] == "in-use"
    assert line_of(examined, "Network")["status"] == "passed"
    assert line_of(examined, "Network")["detail"] == f"the master is 127.0.0.1:{port}"


@pytest.mark.parametrize("state", [{"bind": "not-permitted"}, {"bind": "in-use"}, {"dial": "timed-out"}])
def test_the_state_of_the_port_is_for_the_findings_to_tell(state):
    assert replace(NETWORK, **state).summary() == NETWORK.summary()


def test_a_closed_address_that_no_library_gives_out_is_not_counted_as_a_failure():
    addresses = {node: Addresses(f"10.9.0.{node}", "", route_address=f"10.0.0.{node}") for node in (0, 1)}
    links = Links(4, (Dial(0, 1, "10.0.0.1", result="timed-out"),), False, addresses, peers_of([0, 1]))
    assert reported((advertised_addresses_work, ephemeral_ports_are_open), machine(links, nnodes=2)) == []
    assert links.summary() == "connected every pair both ways"
