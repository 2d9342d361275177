"""Can this torch use these GPUs?"""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ddpdoctor.model.job import Place
from ddpdoctor_checks import cuda_build, driver, visibility
from ddpdoctor_checks.cuda_build import Toolkit, kernels_for
from ddpdoctor_checks.placement import Placement
from ddpdoctor_checks.torch_build import TorchBuild
from tests.lab.cases import found, remedies
from tests.lab.pretend_gpus.facts import BUILD, LINUX, cards, gpu_facts, told

CPU = TorchBuild("2.7.1+cpu", backends=("gloo",))
ROCM = TorchBuild("2.7.1+rocm6.3", rocm_version="6.3", backends=("gloo", "nccl"))


@pytest.mark.parametrize(
    ("gpus", "job", "expected"),
    [
        (2, {}, ["error"]),
        (2, {"backend": "gloo"}, ["warning"]),
        (2, {"env": {"CUDA_VISIBLE_DEVICES": ""}}, ["warning"]),
        (0, {}, []),
    ],
)
def test_a_cpu_build_beside_gpus(gpus, job, expected):
    facts = gpu_facts(cards(gpus), visible=(), build=CPU, **job)
    assert found(cuda_build.build_has_cuda, facts) == [("cpu-only-torch", severity) for severity in expected]
    assert found(cuda_build.build_has_cuda, gpu_facts(cards(gpus), **job)) == []


def test_on_windows_a_cuda_build_would_not_bring_nccl():
    [on_linux] = cuda_build.build_has_cuda(gpu_facts(cards(1), visible=(), build=CPU))
    [on_windows] = cuda_build.build_has_cuda(gpu_facts(cards(1), replace(LINUX, system="Windows"), build=CPU))
    assert ("nccl-not-built" in on_linux.problem.explains, on_windows.problem.explains) == (True, [])


@pytest.mark.parametrize(
    ("capability", "entry", "runs"),
    [
        ((8, 9), "sm_86", True),
        ((8, 0), "sm_86", False),
        ((9, 0), "sm_86", False),
        ((12, 1), "sm_120", True),
        ((12, 0), "sm_100", False),
        ((12, 0), "compute_90", True),
        ((7, 5), "compute_80", False),
        ((9, 0), "sm_90a", True),
        ((10, 3), "sm_100a", False),
        ((10, 0), "compute_90a", False),
        ((10, 3), "sm_100f", True),
        ((12, 0), "compute_100f", False),
        ((8, 7), "sm_86", False),
        ((8, 7), "sm_87", True),
        ((8, 9), "sm_87", False),
    ],
)
def test_cubin_and_ptx_rules(capability, entry, runs):
    assert bool(kernels_for(capability, [entry], (12, 8))) == runs


def test_a_gpu_without_kernels_gets_a_wheel_for_all_gpus_and_a_way_round():
    facts = gpu_facts(cards(2, {1: {"capability": (12, 0)}}), nvml={"cuda_version": "12.8"})
    [finding] = cuda_build.build_has_kernels(facts)
    assert (finding.severity, finding.evidence) == ("error", ("GPU 1 (A100-SXM4-80GB, 0000:01:00.0) is sm_120.",))
    install, avoid = remedies(finding, facts, packages={"torch": BUILD.version})
    assert "torch==2.7.1+cu128" in install.commands[0]
    assert avoid.change.env == {"CUDA_VISIBLE_DEVICES": "0"}


@pytest.mark.parametrize(
    ("arch_list", "expected"),
    [(("compute_70",), ["warning"]), (("sm_80",), []), ((), [])],
    ids=["ptx", "fits", "unknown"],
)
def test_architectures_that_are_no_error(arch_list, expected):
    facts = gpu_facts(cards(1), seen={"arch_list": arch_list})
    assert [severity for _, severity in found(cuda_build.build_has_kernels, facts)] == expected


@pytest.mark.parametrize(("nvcc", "fires"), [("11.8", True), ("12.1", False)])
def test_the_toolkit_needs_only_the_same_major(nvcc, fires):
    facts = gpu_facts(cards(1), Toolkit("/cuda/bin/nvcc", nvcc))
    assert found(cuda_build.toolkit_matches, facts) == [("cuda-toolkit-mismatch", "warning")] * fires


@pytest.mark.parametrize(
    ("seen", "nvml", "code"),
    [
        ({"driver_cuda": "11.8"}, {}, "driver-too-old"),
        ({"driver_cuda": "12.0"}, {}, None),
        ({"driver_cuda": "13.0"}, {}, None),
        ({"driver_cuda": "12.6"}, {"cuda_version": "11.4"}, None),
        ({"driver_status": 804}, {}, "driver-too-old"),
        ({"driver_status": 804}, {"status": 18}, "driver-library-mismatch"),
        ({"driver_status": 803}, {}, "driver-library-mismatch"),
        ({"driver_status": 34}, {}, "cuda-stub-library"),
    ],
)
def test_the_driver(seen, nvml, code):
    facts = gpu_facts(cards(1), visible=(), seen=seen, nvml=nvml)
    assert found(driver.driver_suits_torch, facts) == [(code, "error")] * bool(code)


def test_a_trial_on_cpus_cannot_overrule_a_fault_of_the_gpus():
    def stage(**job):
        [finding] = driver.driver_suits_torch(gpu_facts(cards(1), visible=(), seen={"driver_status": 34}, **job))
        return finding.stage

    assert (stage(), stage(backend="nccl")) == (None, "device")


@pytest.mark.parametrize(
    ("value", "entries", "is_mistake"),
    [
        ("0,2", ("0", "2"), False),
        ("2, 0,", ("2", "0"), False),
        ("0,1\r", ("0", "1"), False),
        ("", (), False),
        ("-1", (), False),
        ("GPU-a1,GPU-a3", ("GPU-a1", "GPU-a3"), False),
        ("MIG-1234", ("MIG-1234",), False),
        ("0,2,-1,1", ("0", "2"), True),
        ("0,4,1", ("0",), True),
        ("0 1", ("0",), True),
        ("0;1", ("0",), True),
        ("0-3", ("0",), True),
        ("0，1", ("0",), True),  # noqa: RUF001
        ('"0,1"', (), True),
        ("[0,1]", (), True),
        ("0,1,0", (), True),
        ("all", (), True),
        ("GPU-a", (), True),
    ],
)
def test_cuda_visible_devices(value, entries, is_mistake):
    assert visibility.read_selection(value, cards(4)).entries == entries
    facts = gpu_facts(cards(4), env={"CUDA_VISIBLE_DEVICES": value})
    assert found(visibility.selection_is_well_formed, facts) == [("visible-devices-mistake", "warning")] * is_mistake


@given(st.text("0123456789,, -x", max_size=8))
def test_the_selection_is_read_as_torch_reads_it(value):
    import torch

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", value.replace("-0", "-1"))
        patch.setattr(torch.cuda, "_raw_device_count_nvml", lambda: 4)
        ours = visibility.read_selection(value.replace("-0", "-1"), cards(4))
        try:
            theirs = torch.cuda._device_count_nvml()
        except ValueError:  # torch trips over a lone minus.
            return
    # torch looks for repeats even after the entry at which CUDA stops.
    assert len(ours.entries) == theirs or (theirs == 0 and ours.mistake)


@pytest.mark.parametrize(("value", "meant"), [('"0,1"', "0,1"), ("0 1", "0,1"), ("1,1,2", "1,2"), ("0,7", "0")])
def test_the_remedy_spells_what_was_meant(value, meant):
    facts = gpu_facts(cards(4), env={"CUDA_VISIBLE_DEVICES": value})
    [remedy] = remedies(*visibility.selection_is_well_formed(facts), facts)
    assert remedy.change.env == {"CUDA_VISIBLE_DEVICES": meant}


@pytest.mark.parametrize(
    ("gpus", "more", "expected"),
    [
        (0, {}, []),
        (0, {"seen": {"error": "CUDA initialization: Found no NVIDIA driver on your system."}}, []),
        (0, {"backend": "nccl"}, ["error"]),
        (0, {"nvml": {"on_the_bus": 2}}, ["warning"]),
        (2, {}, ["error"]),
        (2, {"env": {"CUDA_VISIBLE_DEVICES": ""}}, ["info"]),
        (2, {"env": {"CUDA_VISIBLE_DEVICES": ""}, "backend": "nccl"}, ["error"]),
        (2, {"visible": None}, []),
    ],
)
def test_no_gpu_visible(gpus, more, expected):
    facts = gpu_facts(cards(gpus), **{"visible": (), **more})
    assert found(visibility.torch_sees_a_gpu, facts) == [("no-gpu-visible", severity) for severity in expected]


@pytest.mark.parametrize(("container", "flag"), [("docker", "--gpus all"), ("apptainer", "--nv")])
def test_a_container_without_its_gpus(container, flag):
    facts = gpu_facts((), replace(LINUX, container=container), nvml={"kernel_module": "550.54.15"})
    [finding] = visibility.torch_sees_a_gpu(facts)
    assert "this container was given none" in finding.summary
    assert flag in remedies(finding, facts)[0].summary


def test_a_rocm_build_gets_no_nvidia_advice():
    facts = gpu_facts((), build=ROCM, seen={"vendor": "amd"}, backend="nccl")
    [finding] = visibility.torch_sees_a_gpu(facts)
    advice = repr([finding.summary, remedies(finding, facts)]).lower()
    assert "/dev/dri" in advice and "nvidia" not in advice


@pytest.mark.parametrize(
    ("job", "expected", "device"),
    [
        ({"nproc_per_node": 1}, [], "cuda"),
        ({"nproc_per_node": 2}, ["error"], "cuda"),
        ({"nproc_per_node": 2, "backend": "gloo"}, ["warning"], "cpu"),
        ({"nproc_per_node": 2, "place": Place("slurm", 0, 2)}, [], "cuda"),
    ],
)
def test_more_ranks_than_gpus(job, expected, device):
    facts = gpu_facts(cards(1), **job)
    assert found(visibility.each_rank_has_a_gpu, facts) == [("too-many-ranks-for-gpus", each) for each in expected]
    assert facts[Placement].device == device


def test_two_devices_on_one_card():
    first, second = cards(2)
    facts = gpu_facts((first, replace(second, bus_id=first.bus_id)))
    assert found(visibility.each_rank_has_a_gpu, facts) == [("duplicate-gpu", "error")]
    assert "parts of GPU 0" in told(visibility.each_rank_has_a_gpu, facts)


def test_a_jetson_has_a_gpu_that_nvml_does_not_list():
    facts = gpu_facts((), replace(LINUX, jetson=True, machine="aarch64"), build=CPU)
    [remedy] = remedies(*cuda_build.build_has_cuda(facts), facts)
    assert "JetPack" in remedy.steps[0].text and not remedy.commands
