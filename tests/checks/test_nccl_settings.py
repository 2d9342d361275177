from dataclasses import replace

import pytest

from ddpdoctor import Rank, Trial
from ddpdoctor_checks import infiniband, nccl_library, nccl_settings, nccl_speed
from ddpdoctor_checks.infiniband import Port, Rdma, hca_choice, read_rdma
from ddpdoctor_checks.nccl_settings import Setting, read_settings
from tests.lab.cases import found, remedies
from tests.lab.doctor import examine
from tests.lab.pretend_gpus.facts import BUILD, LINUX, cards, gpu_facts, told

PORTS = (Port("mlx5_0", 1, "ACTIVE"), Port("mlx5_1", 1, "DOWN"), Port("mlx5_10", 2, "ACTIVE"))


def with_env(*sections, gpus=None, **env):
    job = {name: env.pop(name) for name in list(env) if name.islower()}
    return gpu_facts(gpus or cards(4, nvlinks=12, fabric="ready"), *sections, env=env, **job)


@pytest.mark.parametrize(
    ("name", "value", "corrected"),
    [
        ("NCCL_P2P_DISABLED", "1", {"NCCL_P2P_DISABLED": None, "NCCL_P2P_DISABLE": "1"}),
        ("NCCL_SOCKET_IFNAMES", "lo", {"NCCL_SOCKET_IFNAMES": None, "NCCL_SOCKET_IFNAME": "lo"}),
        ("TORCH_NCCL_DEBUG", "INFO", {"TORCH_NCCL_DEBUG": None, "NCCL_DEBUG": "INFO"}),
        ("NCCL_TRACE_BUFFER_SIZE", "9", {"NCCL_TRACE_BUFFER_SIZE": None, "TORCH_NCCL_TRACE_BUFFER_SIZE": "9"}),
        ("NCCL_IB_DISABLE", "True", {"NCCL_IB_DISABLE": "1"}),
    ],
)
def test_a_slip_is_corrected(name, value, corrected):
    facts = with_env(**{name: value})
    [finding] = nccl_settings.settings_are_read(facts)
    assert (finding.code, finding.severity) == ("nccl-setting-ignored", "warning")
    assert remedies(finding, facts)[0].change.env == corrected


@pytest.mark.parametrize(
    ("torch", "env", "expected"),
    [
        ("2.7.1", {"NCCL_DEBUG": "INFO", "NCCL_IB_TIMEOUT": "22", "TORCH_NCCL_BLOCKING_WAIT": "1"}, []),
        ("2.7.1", {"NCCL_VERSION": "2.26.2", "NCCL_HOME": "/opt", "NCCL_FASTRAK_IFNAME": "eth1"}, []),
        ("2.7.1", {"NCCL_TIMEOUT": "1800"}, [("nccl-setting-ignored", "info")]),
        ("2.7.1", {"NCCL_SOME_VENDORS_KNOB": "1"}, [("nccl-setting-ignored", "info")]),
        ("2.7.1", {"NCCL_BLOCKING_WAIT": "1"}, [("nccl-setting-renamed", "info")]),
        ("2.1.2", {"NCCL_BLOCKING_WAIT": "1"}, []),
        ("2.1.2", {"TORCH_NCCL_BLOCKING_WAIT": "1"}, [("nccl-setting-ignored", "warning")]),
        ("2.1.2", {"TORCH_NCCL_BLOCKING_WAIT": "1", "NCCL_BLOCKING_WAIT": "1"}, []),
        ("2.7.1", {"TORCH_NCCL_BLOCKING_WAIT": "1", "NCCL_BLOCKING_WAIT": "1"}, []),
    ],
)
def test_names(torch, env, expected):
    assert found(nccl_settings.settings_are_read, with_env(packages={"torch": torch}, **env)) == expected


def test_files_rank_below_the_environment_and_are_not_trimmed(tmp_path):
    user, system = tmp_path / "user", tmp_path / "system"
    user.write_bytes(b"# NCCL_ALGO=Tree\nNCCL_DEBUG=WARN\nNCCL_NET=IB\r\nexport NCCL_PROTO=LL\nNCCL_IB_TC=41\n")
    system.write_text("NCCL_IB_TC=0\nNCCL_IB_SL=1\n")
    nccl = read_settings({"NCCL_DEBUG": "INFO", "RANK": "0"}, [str(user), str(tmp_path / "absent"), str(system)])
    assert nccl.settings == {
        "NCCL_DEBUG": Setting("INFO"),
        "NCCL_NET": Setting("IB\r", str(user)),
        "NCCL_IB_TC": Setting("41", str(user)),
        "NCCL_IB_SL": Setting("1", str(system)),
    }
    assert nccl.bad_lines == (f"{user}, line 3", f"{user}, line 4")
    [finding] = nccl_settings.settings_are_read(with_env(nccl))
    assert (finding.severity, remedies(finding)[0].summary.split(". ")[0]) == ("warning", f"edit {user}")


def test_the_command_reads_the_file(tmp_path):
    (tmp_path / "conf").write_text("NCCL_SOCKET_IFNAME=eth99\nNCCL_IB_DISBLE=1\n")
    run = examine("--only", "nccl.names", "--only", "network.nccl-conf", env={"NCCL_CONF_FILE": tmp_path / "conf"})
    assert sorted(run.codes) == ["nccl-setting-ignored", "socket-ifname-not-found"]
    assert f"'eth99' in {tmp_path / 'conf'}" in run.finding("socket-ifname-not-found")["summary"]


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
    assert found(nccl_speed.no_setting_costs_speed, with_env(Rdma(PORTS), **env)) == [("nccl-slow-setting", "warning")]
    assert found(nccl_speed.no_setting_costs_speed, with_env(Rdma(PORTS), **{**env, **harmless_with})) == []


@pytest.mark.parametrize(
    ("line", "transports"),
    [
        ("Channel 00/0 : 0[0] -> 1[1] via P2P/CUMEM/read", ("P2P",)),
        ("Channel 00 : 0[1a000] -> 1[2a000] via direct shared memory", ("SHM",)),
        ("Ring 00 : 0[0] -> 1[1] via P2P/IPC", ("P2P",)),
        ("Channel 01 : 1[1] -> 0[0] via SHM/direct/direct", ("SHM",)),
        ("Channel 00/0 : 7[7] -> 8[0] [send] via NET/IB/0(1)/GDRDMA", ("NET/IB with GPUDirect",)),
        ("Channel 00/0 : 7[7] -> 8[0] [receive] via NET/AWS Libfabric/0", ("NET/AWS Libfabric",)),
        ("24 coll channels, 24 collnet channels, 16 nvls channels, 32 p2p channels", ("NVLS",)),
        ("24 coll channels, 10 collnet channels, 0 nvls channels, 32 p2p channels", ()),
        ("Using network Socket", ()),
    ],
)
def test_transports_in_nccls_log(line, transports):
    rank = Rank(0, "shutdown", "passed", output=f"node:1:1 [0] NCCL INFO {line}\n")
    assert nccl_speed.transports_in(Trial("nccl", "cuda", "none", 2, True, ranks=(rank,))) == transports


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


@pytest.mark.parametrize(
    ("rdma", "env", "expected"),
    [
        (Rdma(PORTS), {}, []),
        (Rdma(), {}, []),
        (Rdma(PORTS), {"NCCL_IB_HCA": "mlx4"}, [("ib-hca-not-found", "warning")]),
        (Rdma(PORTS), {"NCCL_IB_HCA": "mlx4", "NCCL_IB_DISABLE": "1"}, []),
        (Rdma(), {"NCCL_IB_HCA": "mlx5", "nnodes": 1}, [("ib-hca-not-found", "info")]),
        (Rdma(PORTS), {"NCCL_IB_HCA": "mlx5_0,mlx5_1"}, [("ib-port-down", "warning")]),
        (Rdma(PORTS[1:2]), {}, [("ib-port-down", "warning")]),
        (Rdma(PORTS[1:2]), {"nnodes": 1}, []),
        (Rdma((PORTS[0], Port("mlx5_1", 1, "INIT"))), {}, [("ib-port-down", "warning")]),
        (Rdma(PORTS, has_device_files=False), {}, [("ib-verbs-failure", "warning")]),
    ],
)
def test_rdma_ports(rdma, env, expected):
    assert found(infiniband.rdma_ports_are_usable, with_env(rdma, **{"nnodes": 2, **env})) == expected


def test_ports_are_read_from_sysfs(tmp_path):
    port = tmp_path / "mlx5_0/ports/1"
    port.mkdir(parents=True)
    (port / "state").write_text("2: INIT\n")
    (port / "link_layer").write_text("InfiniBand\n")
    assert read_rdma(tmp_path, tmp_path / "dev") == Rdma((Port("mlx5_0", 1, "INIT", "InfiniBand"),), False)


@pytest.mark.parametrize(
    ("loaded", "copies", "fires"),
    [("2.26.2", 2, False), ("2.28.3", 1, False), ("2.28.3", 2, True), ("2.19.3", 1, True)],
)
def test_the_nccl_that_is_loaded(loaded, copies, fires):
    packages = dict([("nvidia-nccl-cu12", "2.26.2"), ("nvidia-nccl-cu13", "2.28.3")][:copies])
    facts = with_env(packages=packages, seen={"nccl_version": loaded, "nccl_path": "/env/libnccl.so.2"})
    assert found(nccl_library.loaded_nccl_is_torchs, facts) == [("nccl-library-mismatch", "warning")] * fires


def test_two_nccl_packages_are_both_removed():
    packages = {"torch": "2.7.1", "nvidia-nccl-cu12": "2.26.2", "nvidia-nccl-cu13": "2.28.3"}
    [remedy] = remedies(nccl_library.NCCL_LIBRARY_MISMATCH.error(""), with_env(), packages=packages)
    assert remedy.commands == (
        "python -m pip uninstall -y nvidia-nccl-cu12 nvidia-nccl-cu13",
        "python -m pip install torch==2.7.1",
    )


@pytest.mark.parametrize(
    ("wsl", "nccl", "fires"), [(True, "2.7.8", True), (True, "2.10.3", False), (False, "2.7.8", False)]
)
def test_old_nccl_under_wsl(wsl, nccl, fires):
    facts = with_env(replace(LINUX, wsl=wsl), build=replace(BUILD, nccl_version=nccl))
    assert told(nccl_library.nccl_suits_wsl, facts) == f"This is WSL, and torch has NCCL {nccl}." * fires
