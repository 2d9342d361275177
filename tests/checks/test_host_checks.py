"""Each check of one machine on made-up facts: where it fires, and where it stays quiet."""

from dataclasses import replace

import pytest

from ddpdoctor import Interpreter, Job, Rank, Trial
from ddpdoctor.examine.job import complete
from ddpdoctor_checks import all_reduce, backends, interfaces, names, ports, resources, store, torch_build, variables
from ddpdoctor_checks.gpus import Gpu, Gpus
from ddpdoctor_checks.host import Host
from ddpdoctor_checks.limits import Limits
from ddpdoctor_checks.network import Interface, Lookup, Network
from ddpdoctor_checks.placement import Placement
from ddpdoctor_checks.resources import GIB, MIB
from ddpdoctor_checks.store import StoreFile
from ddpdoctor_checks.torch_build import TorchBuild
from ddpdoctor_checks.torch_import import TorchImport, torch_imports
from ddpdoctor_checks.variables import Variables
from tests.lab.cases import facts_of, found, remedies

BUILD = TorchBuild("2.13.0+cpu", backends=("gloo",), handlers=("env", "file", "tcp"))
WINDOWS = (Host("Windows", "Windows 11"), Interpreter("C:\\env\\python.exe", "3.11.7", "Windows"))
HERE = Lookup("box", ("10.0.0.1",), ("10.0.0.1",), "10.0.0.1")
INTERFACES = (
    Interface("lo", ("127.0.0.1",)),
    Interface("eth0", ("10.0.0.1",)),
    Interface("eth1", ()),
    Interface("ib0", ("10.1.0.1",), up=False),
)
NETWORK = Network(HERE, HERE, HERE, 29500, True, False, INTERFACES, bind="ok", dial="ok")
NO_LIBUV = "use_libuv was requested but PyTorch was built without libuv support"
NOWHERE = Lookup("box", error="no-such-name")


def healthy(*sections, env=None, **job):
    usual = (
        Host("Linux", "Debian", cpus=8),
        BUILD,
        NETWORK,
        Limits(),
        StoreFile(),
        Gpus(),
        Placement("gloo", "cpu", (0, 1)),
    )
    return facts_of(*usual, Variables(env or {}), *sections).replacing(complete(Job(**job), env or {}))


def build(**changes):
    return replace(BUILD, **changes)


def network(**changes):
    return replace(NETWORK, **changes)


def failed(outcome, stage="all-reduce"):
    return Trial("gloo", "cpu", "none", 2, False, stage, ranks=(Rank(1, stage, outcome),))


TORCHRUN = {"launcher": "torchrun"}
C10D = {**TORCHRUN, "launcher_args": {"--rdzv-backend": "c10d", "--rdzv-endpoint": "10.0.0.1"}}
MASTER = {"MASTER_ADDR": "box", "MASTER_PORT": "1"}
E, W, I = "error", "warning", "info"  # noqa: E741
CASES = [
    (torch_imports, healthy(TorchImport("returned", "/site/torch/__init__.py")), None),
    (torch_imports, healthy(TorchImport("raised")), ("torch-missing", E)),
    (torch_imports, healthy(TorchImport("raised", "/src/torch/__init__.py", "/src")), ("torch-shadowed", E)),
    (
        torch_imports,
        healthy(TorchImport("raised", "/s/torch/__init__.py", "/w", stack='File "/w/random.py", line 1')),
        ("torch-shadowed", E),
    ),
    (torch_imports, healthy(TorchImport("crashed", "/w/.venv/torch/__init__.py", "/w")), ("torch-import-failed", E)),
    (torch_build.distributed_is_built, healthy(), None),
    (torch_build.distributed_is_built, healthy(build(distributed=False)), ("distributed-not-available", E)),
    (backends.nccl_is_built, healthy(), None),
    (backends.nccl_is_built, healthy(*WINDOWS, backend="gloo"), None),
    (backends.nccl_is_built, healthy(build(backends=("nccl",)), backend="nccl"), None),
    (backends.nccl_is_built, healthy(backend="cpu:gloo,cuda:NCCL"), ("nccl-not-built", E)),
    (backends.nccl_is_built, healthy(*WINDOWS), ("nccl-not-built", W)),
    (backends.nccl_is_built, healthy(Host("Darwin", "macOS 15")), ("nccl-not-built", W)),
    (backends.nccl_is_built, healthy(Gpus(gpus=(Gpu(0),))), ("nccl-not-built", W)),
    (backends.backend_is_built, healthy(backend="gloo"), None),
    (backends.backend_is_built, healthy(backend="mpi"), ("backend-not-available", E)),
    (backends.gloo_has_a_transport, healthy(*WINDOWS, build(version="2.10.0")), ("gloo-unsupported-device", E)),
    (backends.gloo_has_a_transport, healthy(*WINDOWS, build(version="2.11.0")), None),
    (
        backends.gloo_has_a_transport,
        healthy(*WINDOWS, build(version="2.9.1"), Trial("gloo", "cpu", "none", 2, True)),
        None,
    ),
    (backends.gloo_has_a_transport, healthy(build(version="2.9.1")), None),
    (store.handler_is_registered, healthy(build(handlers=("file",))), ("rendezvous-handler-missing", E)),
    (store.handler_is_registered, healthy(build(handlers=("file",)), init_method="file:///C:/a"), None),
    (store.store_can_be_made, healthy(), None),
    (store.store_can_be_made, healthy(*WINDOWS, build(version="2.4.1", store_error=NO_LIBUV)), ("libuv-not-built", E)),
    (
        store.store_can_be_made,
        healthy(*WINDOWS, build(version="2.4.1", store_error=NO_LIBUV), env={"USE_LIBUV": "0"}),
        ("libuv-not-built", W),
    ),
    (store.store_can_be_made, healthy(*WINDOWS, build(store_error=NO_LIBUV)), ("libuv-not-built", W)),
    (
        store.store_can_be_made,
        healthy(*WINDOWS, build(store_error=NO_LIBUV), env={"USE_LIBUV": "0"}, **TORCHRUN),
        ("libuv-not-built", E),
    ),
    (store.store_file_is_usable, healthy(StoreFile("/a/b")), None),
    (store.store_file_is_usable, healthy(StoreFile("/a/b", False)), ("store-file-unusable", E)),
    (store.store_file_is_usable, healthy(StoreFile("/a/b", True, 80)), ("stale-or-duplicate-ranks", W)),
    *(
        (store.init_method_is_a_url, healthy(init_method=url), None)
        for url in ("env://", "tcp://[::1]:1?use_libuv=0", "file:///C:/a b/é")
    ),
    *(
        (store.init_method_is_a_url, healthy(init_method=url), ("malformed-init-method", E))
        for url in ("", "'env://'", "tcp://a", "tcp://a:70000", "http://a:1", "file://")
    ),
    (variables.values_are_clean, healthy(env={**MASTER, "NCCL_IB_HCA": "^mlx5_0,mlx5_1"}), None),
    (variables.values_are_clean, healthy(env={"MASTER_PORT": "29500\r"}), ("stray-characters", W)),
    (variables.values_are_clean, healthy(env={"NCCL_SOCKET_IFNAME": '"eth0"'}), ("stray-characters", W)),
    (variables.values_are_clean, healthy(env={"MASTER_ADDR": "box "}, **TORCHRUN), ("stray-characters", W)),
    (variables.values_are_clean, healthy(env={"MASTER_ADDR": ""}), ("stray-characters", E)),
    (variables.values_are_clean, healthy(env={"GLOO_SOCKET_IFNAME": "eth0, lo"}), ("stray-characters", E)),
    (variables.launcher_variables_agree, healthy(env=MASTER), None),
    (variables.launcher_variables_agree, healthy(env={"LOCAL_RANK": "-1"}), None),
    (variables.launcher_variables_agree, healthy(env={**MASTER, "WORLD_SIZE": "2", "NODE_RANK": "0"}), None),
    (variables.launcher_variables_agree, healthy(env={**MASTER, "WORLD_SIZE": "2", "RANK": "1"}), None),
    (variables.launcher_variables_agree, healthy(env={**MASTER, "WORLD_SIZE": "2"}), ("missing-launcher-env", W)),
    (variables.launcher_variables_agree, healthy(env={"RANK": "0", "WORLD_SIZE": "2"}), ("missing-launcher-env", E)),
    (store.store_is_served, healthy(init_method="tcp://a:1"), None),
    (store.store_is_served, facts_of(init_method="tcp://a:1", master_port=1, launcher_serves_store=True), None),
    (
        store.store_is_served,
        healthy().replacing(Job(init_method="tcp://a:2", master_port=1, launcher_serves_store=True)),
        ("store-not-served", E),
    ),
    (
        all_reduce.all_reduce_works,
        healthy(Trial("nccl", "cuda", "none", 2, True, earlier_failure="hung")),
        ("fails-now-and-then", W),
    ),
    (
        variables.launcher_variables_agree,
        healthy(env={**MASTER, "WORLD_SIZE": "two", "RANK": "1"}),
        ("invalid-launcher-env", E),
    ),
    (names.loopback_works, healthy(), None),
    (names.loopback_works, healthy(network(loopback="timed-out")), ("loopback-unusable", E)),
    (names.master_is_reachable, healthy(**C10D), None),
    (names.master_is_reachable, healthy(network(master=Lookup("nat", ("1.2.3.4",)))), None),
    (
        names.master_is_reachable,
        healthy(network(master=Lookup("far", ("1.2.3.4",)), dial="refused")),
        ("master-addr-not-local", E),
    ),
    (
        names.master_is_reachable,
        healthy(network(master=Lookup("far", error="timed-out"))),
        ("hostname-unresolvable", E),
    ),
    (names.master_is_reachable, healthy(network(master=Lookup("123", ("0.0.0.123",)))), ("numeric-hostname", E)),
    (
        names.master_is_reachable,
        healthy(network(master=replace(HERE, host="10.0.0.1"), own_name=Lookup("box", ("127.0.1.1",))), **C10D),
        ("rendezvous-host-unrecognised", E),
    ),
    (names.own_name_resolves, healthy(), None),
    (names.own_name_resolves, healthy(network(launchers_name=NOWHERE), master_port=1, **TORCHRUN), None),
    (
        names.own_name_resolves,
        healthy(network(launchers_name=NOWHERE, launcher_uses_its_name=True)),
        ("hostname-unresolvable", E),
    ),
    (ports.port_is_usable, healthy(), None),
    (ports.port_is_usable, healthy(network(bind="in-use"), init_method="file:///a"), None),
    (ports.port_is_usable, healthy(network(bind="in-use", port_is_named=False)), ("port-in-use", I)),
    (ports.port_is_usable, healthy(network(dial="stranger")), ("port-in-use", E)),
    (ports.port_is_usable, healthy(network(bind="not-permitted")), ("port-not-permitted", E)),
    (ports.port_is_usable, healthy(network(dial="timed-out")), ("store-connect-timeout", E)),
    *(
        (interfaces.named_interfaces_exist, healthy(env={"GLOO_SOCKET_IFNAME": each}), None)
        for each in ("eth0", "lo,eth0", "x")
    ),
    *(
        (interfaces.named_interfaces_exist, healthy(env={"GLOO_SOCKET_IFNAME": each}), ("socket-ifname-not-found", E))
        for each in ("eth", "eth1", "eth0,eth9", "=eth0", "10.0.0.1")
    ),
    *(
        (interfaces.named_interfaces_exist, healthy(env={"NCCL_SOCKET_IFNAME": each}), None)
        for each in ("eth", "eth9,lo", "^lo", "=eth0", "^=eth")
    ),
    *(
        (interfaces.named_interfaces_exist, healthy(env={"NCCL_SOCKET_IFNAME": each}), ("socket-ifname-not-found", W))
        for each in ("=eth", "ib", "^lo,eth")
    ),
    (resources.shared_memory_suffices, healthy(Limits(shm_free=GIB, shm_size=GIB)), None),
    (resources.shared_memory_suffices, healthy(Limits(shm_free=64 * MIB, shm_size=8 * GIB)), ("shm-too-small", W)),
    (resources.open_files_suffice, healthy(Limits(open_files=1024)), None),
    (resources.open_files_suffice, healthy(Limits(open_files=256), Host("Darwin", "")), None),
    (
        resources.open_files_suffice,
        healthy(Limits(open_files=1024), nnodes=500, master_addr="a"),
        ("too-many-open-files", W),
    ),
    (resources.locked_memory_suffices, healthy(Limits(locked_memory=65536)), None),
    (resources.locked_memory_suffices, healthy(Limits(locked_memory=65536, has_rdma=True)), ("memlock-limit", W)),
    (resources.memory_suffices, healthy(Limits(cgroup_memory=4 * GIB)), None),
    (
        resources.memory_suffices,
        healthy(Limits(cgroup_memory=4 * GIB), Placement("nccl", "cuda", (0, 1, 2))),
        ("host-oom-kill", W),
    ),
    (resources.cpus_suffice, healthy(Limits(cgroup_cpus=1.0)), None),
    (resources.cpus_suffice, healthy(Limits(cgroup_cpus=1.0), nproc_per_node=2), ("too-few-cpus", W)),
    (all_reduce.all_reduce_works, healthy(Trial("gloo", "cpu", "none", 2, True)), None),
    (all_reduce.all_reduce_works, healthy(failed("hung")), ("rank-hung", E)),
    (all_reduce.all_reduce_works, healthy(failed("crashed", "shutdown")), ("native-crash", W)),
]


@pytest.mark.parametrize(("check", "facts", "expected"), CASES, ids=[f"{case[0].id}-{case[2]}" for case in CASES])
def test_check(check, facts, expected):
    assert found(check, facts) == ([expected] if expected else [])
    for finding in check(facts):
        assert remedies(finding, facts, system=facts.host.system) or finding.severity == "info"


@pytest.mark.parametrize(
    ("url", "mended"),
    [
        ("'tcp://a:1'", "tcp://a:1"),
        ("a:1", "tcp://a:1"),
        ("tcp:/a:1", "tcp://a:1"),
        ("env", "env://"),
        ("/tmp/x", "file:///tmp/x"),
    ],
)
def test_a_malformed_init_method_is_mended(url, mended):
    facts = healthy(init_method=url)
    assert remedies(store.init_method_is_a_url(facts)[0], facts)[0].change.init_method == mended


@pytest.mark.parametrize(
    ("container", "setting"), [("docker", "--shm-size"), ("kubernetes", "emptyDir"), ("", "remount")]
)
def test_advice_names_the_setting_of_where_the_job_runs(container, setting):
    facts = healthy(Host("Linux", "", container=container), Limits(shm_free=MIB, shm_size=MIB))
    first = remedies(resources.shared_memory_suffices(facts)[0], facts)[0]
    assert setting in " ".join((first.summary, *first.commands))


def test_on_linux_beside_a_gpu_the_cuda_build_comes_first_and_fix_keeps_the_job_off_the_cpu():
    facts = healthy(Gpus(gpus=(Gpu(0),)), backend="nccl", can_be_patched=True)
    offered = remedies(backends.nccl_is_built(facts)[0], facts, system="Linux")
    assert "CUDA" in offered[0].summary
    assert not any(remedy.change and remedy.change.patches for remedy in offered)
