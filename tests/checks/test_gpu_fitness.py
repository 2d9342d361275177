import pytest

from ddpdoctor.model.job import Place
from ddpdoctor_checks import gpu_health as health
from ddpdoctor_checks import gpu_links as links
from ddpdoctor_checks.gpus import Gpus, Process
from ddpdoctor_checks.placement import Placement
from tests.lab.cases import found, remedies
from tests.lab.pretend_gpus.facts import GIB, cards, gpu_facts, told

TRAINER = (Process(7, 60 * GIB, "python", "ada"),)
CHECKS = [
    health.hardware_is_sound,
    health.nothing_slows_them,
    health.gpus_are_free,
    health.gpus_are_whole,
    health.models_are_alike,
    links.fabric_is_up,
    links.nvlinks_are_up,
]


def all_found(facts):
    return [each for check in CHECKS for each in found(check, facts)]


@pytest.mark.parametrize(
    ("fields", "code", "severity"),
    [
        ({"ecc_errors": 1}, "gpu-hardware-fault", "error"),
        ({"remap_failed": True}, "gpu-hardware-fault", "error"),
        ({"remap_pending": True}, "gpu-hardware-fault", "warning"),
        ({"retirement_pending": True}, "gpu-hardware-fault", "warning"),
        ({"slowdowns": 0x20, "temperature": 88}, "gpu-slowed-down", "warning"),
        ({"slowdowns": 0x80, "temperature": 40}, "gpu-slowed-down", "warning"),
        ({"utilization": 99, "pcie_width": 4, "pcie_max_width": 16}, "gpu-slowed-down", "info"),
        ({"memory_free": 19 * GIB, "processes": TRAINER}, "gpu-busy", "warning"),
        ({"memory_free": 19 * GIB}, "gpu-busy", "warning"),
        ({"compute_mode": 3, "processes": (Process(7),)}, "gpu-busy", "error"),
        ({"compute_mode": 2}, "gpu-compute-prohibited", "error"),
        ({"mig": True}, "mig-enabled", "warning"),
        ({"name": "NVIDIA T4"}, "mixed-gpus", "warning"),
        ({"fabric": "in progress"}, "fabric-manager-not-ready", "warning"),
        ({"nvlinks": 8}, "nvlink-down", "warning"),
        ({"nvlinks": 0}, "nvlink-down", "warning"),
    ],
)
def test_one_unfit_gpu_is_one_finding_that_matters_only_if_the_job_uses_it(fields, code, severity):
    gpus = cards(4, {2: fields}, nvlinks=12)
    assert all_found(gpu_facts(gpus)) == [(code, severity)]
    if code != "mixed-gpus":
        assert "GPU 2 (A100-SXM4-80GB, 0000:02:00.0)" in "".join(told(check, gpu_facts(gpus)) for check in CHECKS)
    elsewhere = all_found(gpu_facts(gpus, visible=(0, 1), env={"CUDA_VISIBLE_DEVICES": "0,1"}))
    assert elsewhere == ([(code, "warning")] if code == "gpu-hardware-fault" else [])


@pytest.mark.parametrize(
    "gpus",
    [
        cards(4, pcie_width=1, pcie_max_width=16, utilization=0),
        cards(4, slowdowns=0x20, temperature=35),
        cards(4, compute_mode=3),
        cards(1, memory_free=70 * GIB, processes=(Process(7, GIB // 2),)),
        cards(1, memory=None, memory_free=None),
        cards(3, {2: {"nvlinks": 0}}, name="NVIDIA RTX A6000", nvlinks=4),
        cards(4, {0: {"nvlinks": 4}, 1: {"nvlinks": 4}}, nvlinks=5),
    ],
    ids=["idle link", "cold", "exclusive and free", "desktop", "unified memory", "one bridge", "half of a board"],
)
def test_healthy_machines_that_look_sick(gpus):
    assert all_found(gpu_facts(gpus)) == []


def test_a_gpu_that_torch_misses_still_counts_unless_a_variable_hides_it():
    assert all_found(gpu_facts(cards(2, {1: {"lost": "GPU is lost"}}), visible=[0])) == [
        ("gpu-hardware-fault", "error")
    ]


def test_the_holder_is_named_and_the_workaround_avoids_it():
    facts = gpu_facts(cards(3, {0: {"memory_free": GIB // 2, "processes": TRAINER}}))
    [finding] = health.gpus_are_free(facts)
    assert "512 MiB free, so it was not tested. It is used by python (pid 7, user ada, 60 GiB)" in finding.summary
    change = remedies(finding, facts)[-1].change
    assert (change.env, change.nproc_per_node) == ({"CUDA_VISIBLE_DEVICES": "1,2"}, 2)


def test_a_running_jobs_own_hold_is_no_error():
    gpus = cards(1, compute_mode=3, processes=(Process(7),))
    assert all_found(gpu_facts(gpus, place=Place("torchrun", 0, 1))) == [("gpu-busy", "warning")]


def test_no_trial_runs_on_gpus_when_all_are_full():
    placement = gpu_facts(cards(2, memory_free=GIB - 1), backend="nccl")[Placement]
    assert (placement.device, placement.backend, list(placement.untested())) == ("cpu", "gloo", ["GPUs 0, 1"])


def test_no_remedy_can_lead_the_trial_to_a_full_gpu_that_torch_does_not_see_yet():
    assert gpu_facts(cards(2), visible=(), backend="nccl")[Placement].device == "cuda"
    assert gpu_facts(cards(2, {1: {"memory_free": 0}}), visible=(), backend="nccl")[Placement].device == "cpu"


def test_a_fabric_that_stops_cuda_is_an_error():
    facts = gpu_facts(cards(8), visible=(), seen={"driver_status": 802})
    assert all_found(facts) == [("fabric-manager-not-ready", "error")]


def test_the_peer_matrix_is_shown_where_pairs_differ():
    access = {0: {1: True, 2: False}, 1: {0: True, 2: False}, 2: {0: False, 1: False}}
    [table] = Gpus(cards(3, {index: {"peer_access": peers} for index, peers in access.items()})).tables()
    assert table.rows == (("0", "-", "yes", "no"), ("1", "yes", "-", "no"), ("2", "no", "no", "-"))
    assert not list(Gpus(cards(2, peer_access={0: True})).tables())


def test_nodes_are_compared_by_driver_and_models():
    assert Gpus(cards(2), "560.35.03").comparable() == {"NVIDIA driver": "560.35.03", "GPUs": "2 × A100-SXM4-80GB"}


@pytest.mark.parametrize(
    ("driver", "env", "launcher", "fires"),
    [
        ("535.183.01", {}, "torchrun", True),
        ("535.183.01", {"NCCL_P2P_DISABLE": "1"}, "torchrun", True),
        ("535.183.01", {"NCCL_P2P_DISABLE": "1", "NCCL_IB_DISABLE": "1"}, "torchrun", False),
        ("535.183.01", {}, "accelerate", False),
        ("550.54.14", {}, "torchrun", False),
    ],
)
def test_accelerates_guard(driver, env, launcher, fires):
    gpus, accelerate = cards(2, name="NVIDIA GeForce RTX 4090"), {"accelerate": "1.1.0"}
    facts = gpu_facts(gpus, env=env, packages=accelerate, nvml={"driver_version": driver}, launcher=launcher)
    assert found(links.accelerate_accepts_them, facts) == [("rtx40-p2p-guard", "warning")] * fires
