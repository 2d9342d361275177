"""The whole command, on a mock of NVML."""

import ctypes
import inspect
import os
import re

import pynvml
import pytest

from ddpdoctor_checks.facts import _nvml_child
from ddpdoctor_checks.facts.nvml import Gpu, Gpus, cards_on_the_bus
from ddpdoctor_checks.facts.torch_devices import _device
from tests.lab.doctor import doctor, examine
from tests.lab.facts import cards
from tests.lab.nvml import machine

pytestmark = pytest.mark.usefixtures("cpu_build")


def inventory(run):
    return run.report["facts"]["gpus"]


def words(finding):
    return "\n".join([finding["summary"], *finding["evidence"]])


def test_eight_healthy_h100s(tmp_path):
    run = examine(env=machine(tmp_path, "h100"))
    assert run.codes == ["cpu-only-torch"]
    assert "torch==2." in run.finding("cpu-only-torch")["remedies"][0]["commands"][0]
    assert (inventory(run)["driver_version"], inventory(run)["cuda_version"]) == ("570.86.15", "12.8")
    gpus = inventory(run)["gpus"]
    assert [gpu["bus_id"] for gpu in gpus] == [f"0000:{digit}a:00.0" for digit in "12345678"]
    for gpu in gpus:
        assert (gpu["name"], gpu["memory"], gpu["capability"]) == ("NVIDIA H100 80GB HBM3", 81559 * 2**20, [9, 0])
        assert (gpu["nvlinks"], gpu["fabric"], gpu["ecc_errors"]) == (18, "ready", 0)
        assert list(gpu["peer_access"].values()) == [True] * 7


def test_what_geforce_does_not_support_is_unknown_and_no_fault(tmp_path):
    run = examine(env=machine(tmp_path, "geforce", "2.slowdown 0x8 0"))
    assert run.codes == ["cpu-only-torch"]
    gpu = inventory(run)["gpus"][3]
    assert (gpu["ecc_errors"], gpu["mig"], gpu["fabric"], gpu["lost"]) == (None, None, None, None)
    assert gpu["unknown"]["ecc_errors"] == "Not Supported"
    [line] = [subject["detail"] for subject in run.report["subjects"] if subject["title"] == "GPUs"]
    assert line == "4 × RTX 4090, 24 GiB each, no P2P, driver 535.183.01 (CUDA 12.2)"


def test_an_old_driver_still_lists_its_processes(tmp_path):
    run = examine("--passive", env=machine(tmp_path, "driver-470", "1.process 4194305 100"))
    assert [len(gpu["processes"]) for gpu in inventory(run)["gpus"]] == [0, 1, 0, 0]


def test_a_garbled_name_costs_only_that_field(tmp_path):
    [gpu] = inventory(examine("--passive", env=machine(tmp_path, "geforce", "wsl")))["gpus"]
    assert (gpu["name"], gpu["capability"]) == (None, [8, 9])


def test_the_drivers_recovery_action_and_links_that_sleep(tmp_path):
    run = examine("--passive", env=machine(tmp_path, "h100", "2.recovery 1", "5.nvlinks 0 18", "5.nvlink_state 2"))
    assert sorted(run.codes) == ["cpu-only-torch", "gpu-hardware-fault"]
    assert run.finding("gpu-hardware-fault")["remedies"][0]["commands"] == [
        "sudo nvidia-smi --gpu-reset -i 0000:3a:00.0"
    ]


@pytest.mark.lab
def test_in_a_container_the_hosts_pid_does_not_name_a_process_here(tmp_path):
    env = machine(tmp_path, "geforce", "0.process 1 20000")
    run = examine("--passive", env=env, within=["unshare", "--map-root-user", "--pid", "--fork", "--mount-proc"])
    assert "used by a process (pid 1," in run.finding("gpu-busy")["summary"]


def test_an_mps_server_does_not_hold_a_gpu_against_others():
    held = [
        Gpu.told(0, {"compute_mode": 3, "processes": [{"pid": 7, "program": name}]})
        for name in ("nvidia-cuda-mps-server", "python")
    ]
    assert [gpu.is_held_exclusively for gpu in held] == [False, True]


def test_a_gh200_is_full_only_if_a_process_holds_it():
    record = {"name": "NVIDIA GH200 480GB", "memory_free": 5}
    assert [Gpu.told(0, {**record, "processes": each}).memory_free for each in ([], [{"pid": 7}])] == [None, 5]


def test_a_jetsons_one_gpu_is_torchs_one_device():
    orin = Gpu(0, "Orin (nvgpu)", uuid="3a-1f")
    assert _device(0, {"name": "Orin", "uuid": "GPU-3a1f", "bus_id": "0000:00:00.0"}, [], [orin]).gpu is orin


def test_mismatch(tmp_path):
    run = examine(env=machine(tmp_path, "mismatch"))
    assert (run.exit_code, run.codes) == (1, ["driver-library-mismatch"])


def test_a_lost_gpu_does_not_hide_the_others(tmp_path):
    run = examine(env=machine(tmp_path, "h100", "lost", "5.handle error 999"))
    assert sorted(run.errors) == ["cpu-only-torch", "gpu-hardware-fault"]
    assert words(run.finding("gpu-hardware-fault")).splitlines() == [
        "GPU 3 can't be reached (GPU is lost).",
        "GPU 5 can't be reached (Unknown Error).",
    ]
    assert [gpu["index"] for gpu in inventory(run)["gpus"] if gpu["name"]] == [0, 1, 2, 4, 6, 7]


def test_ecc_errors_and_remaps_name_their_cards(tmp_path):
    run = examine(env=machine(tmp_path, "h100", "ecc", "7.slowdown 0x48 0x48", "2.nvlinks 12 18"))
    assert sorted(run.codes) == ["cpu-only-torch", "gpu-hardware-fault", "gpu-slowed-down", "nvlink-down"]
    failed, errors, pending = words(run.finding("gpu-hardware-fault")).splitlines()
    assert errors.startswith("GPU 1 (H100 80GB HBM3, 0000:2a:00.0) has had 2 uncorrectable ECC errors")
    assert failed.startswith("GPU 6 ") and "failed to remap" in failed
    assert pending.startswith("GPU 4 ") and "only a reset" in pending


def test_mig_and_a_process_that_is_named_without_its_arguments(tmp_path):
    env = machine(tmp_path, "h100", "mig", f"4.process {os.getpid()} 40000", "4.memory 81559 41000")
    run = doctor("--json", env=env)
    assert sorted(run.codes) == ["cpu-only-torch", "gpu-busy", "mig-enabled"]
    assert run.finding("mig-enabled")["remedies"][0]["commands"] == [
        "sudo nvidia-smi -i 0000:1a:00.0,0000:2a:00.0 -mig 0"
    ]
    assert f"(pid {os.getpid()}, " in run.finding("gpu-busy")["summary"]
    assert sorted(inventory(run)["gpus"][4]["processes"][0]) == ["memory", "pid", "program", "user"]
    assert "abcdef-0000" not in run.out


def test_a_call_that_never_returns_costs_only_the_rest_of_that_gpu(tmp_path):
    run = examine("--timeout", "3", "--passive", env=machine(tmp_path, "h100", "hang"))
    assert "on the temperature of GPU 2" in run.finding("nvml-unresponsive")["summary"]
    assert [gpu["temperature"] for gpu in inventory(run)["gpus"]] == [31, 31, None, 31, 31, 31, 31, 31]
    assert inventory(run)["gpus"][2]["name"] == "NVIDIA H100 80GB HBM3"


def test_a_call_that_crashes_costs_only_that_field(tmp_path):
    run = examine(env=machine(tmp_path, "h100", "crash"))
    assert run.codes == ["cpu-only-torch", "nvml-unresponsive"]
    assert "SIGSEGV" in run.finding("nvml-unresponsive")["summary"]
    for gpu in inventory(run)["gpus"]:
        assert (gpu["unknown"]["processes"], gpu["nvlinks"]) == ("NVML crashed on it", 18)


@pytest.mark.lab
def test_a_crash_at_the_start(tmp_path):
    run = examine("--passive", env=machine(tmp_path, "h100", "init crash"))
    assert (run.codes, inventory(run)["gpus"]) == (["nvml-unresponsive"], [])


def test_only_nvidias_display_devices_count_as_cards(tmp_path):
    for name, vendor, kind in (
        ("gpu", "0x10de", "0x030200"),
        ("audio", "0x10de", "0x040300"),
        ("bmc", "0x1a03", "0x03"),
    ):
        (tmp_path / name).mkdir()
        (tmp_path / name / "vendor").write_text(f"{vendor}\n")
        (tmp_path / name / "class").write_text(f"{kind}\n")
    assert cards_on_the_bus(tmp_path) == 1


def test_the_peer_matrix_is_shown_where_pairs_differ():
    access = {0: {1: True, 2: False}, 1: {0: True, 2: False}, 2: {0: False, 1: False}}
    [table] = Gpus(cards(3, {index: {"peer_access": peers} for index, peers in access.items()})).tables()
    assert table.rows == (("0", "-", "yes", "no"), ("1", "yes", "-", "no"), ("2", "no", "no", "-"))
    assert not list(Gpus(cards(2, peer_access={0: True})).tables())


def test_nodes_are_compared_by_driver_and_models():
    assert Gpus(cards(2), "560.35.03").comparable() == {"NVIDIA driver": "560.35.03", "GPUs": "2 × A100-SXM4-80GB"}


@pytest.mark.parametrize(
    ("ours", "nvidias"),
    [
        (_nvml_child.PciInfo, pynvml.nvmlPciInfo_t),
        (_nvml_child.Memory, pynvml.c_nvmlMemory_t),
        (_nvml_child.Utilization, pynvml.c_nvmlUtilization_t),
        (_nvml_child.ProcessInfo, pynvml.c_nvmlProcessInfo_v2_t),
        (_nvml_child.FieldValue, pynvml.c_nvmlFieldValue_t),
        (_nvml_child.FabricInfo, pynvml.c_nvmlGpuFabricInfo_t),
        (_nvml_child.FabricInfoV2, pynvml.c_nvmlGpuFabricInfo_v2_t),
    ],
)
def test_each_structure_is_laid_out_as_in_nvidias_own_binding(ours, nvidias):
    names = [name for name, _ in ours._fields_ if name != "domain_to_subsystem"]

    def offsets(structure):
        return [getattr(structure, name).offset for name in names]

    assert ctypes.sizeof(ours) == ctypes.sizeof(nvidias)
    assert offsets(ours) == offsets(nvidias)


def test_each_function_is_one_that_nvidias_own_binding_calls():
    called = re.findall(r'"((?:Device|System|Init)[A-Z]\w+)"', inspect.getsource(_nvml_child))
    known = re.findall(r'_nvmlGetFunctionPointer\("nvml(\w+)"\)', inspect.getsource(pynvml))
    assert len(called) > 20
    assert set(called) <= set(known)
