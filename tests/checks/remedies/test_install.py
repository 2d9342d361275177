"""The commands that install a torch which suits the machine."""

import re
from dataclasses import replace
from itertools import product

import pytest

from ddpdoctor import Case, Problem, Remedy, SharedFix, Shell, release
from ddpdoctor.diagnosis.remedies import advise
from ddpdoctor.diagnosis.verdict import build_report
from ddpdoctor_checks.facts.host import Host
from ddpdoctor_checks.gpu.cuda_build import CPU_ONLY_TORCH, kernels_for
from ddpdoctor_checks.gpu.driver import DRIVER_TOO_OLD
from ddpdoctor_checks.network.libuv import LIBUV_NOT_BUILT
from ddpdoctor_checks.pytorch.backends import GLOO_UNSUPPORTED_DEVICE
from ddpdoctor_checks.pytorch.importing import TORCH_IMPORT_FAILED
from ddpdoctor_checks.remedies.install import (
    install_cuda_build,
    install_torch,
    reinstall_torch,
    upgrade_torch,
)
from ddpdoctor_checks.remedies.wheels import Machine, best_wheel, driver_runs, wheels
from tests.lab.facts import LINUX, WINDOWS, cards, machine
from tests.logs.reading import explain


def case(torch="", python="3.11.7", driver="12.6", capability=(8, 0), gpus=1, host=LINUX, **more):
    facts = machine(host, gpus=cards(gpus, capability=capability), nvml={"cuda_version": driver} if gpus else {})
    packages = {**({"torch": torch} if torch else {}), **more.pop("packages", {})}
    known = {"system": "Linux", "python_version": python, "packages": packages, "facts": facts, **more}
    return Case(Shell("sh"), **known)


def commands(remedy):
    return [command for step in remedy.steps for command in step.commands]


def text(remedy):
    return " ".join(step.text for step in remedy.steps)


@pytest.mark.parametrize(
    ("known", "wheel"),
    [
        ({"torch": "2.4.1+cpu"}, "2.4.1+cu124"),
        ({"torch": "2.14.1", "driver": "12.2"}, "2.14.1+cu126"),
        ({"torch": "2.14.1", "driver": "11.4"}, "2.7.1+cu118"),
        ({"torch": "2.16.0", "driver": "13.0", "capability": (7, 0)}, "2.14.1+cu126"),
        ({"torch": "2.1.0", "driver": "12.8", "capability": (12, 0)}, "2.7.1+cu128"),
        ({"torch": "1.7.1", "python": "3.7.9", "driver": "11.4", "capability": (8, 6)}, "1.8.1+cu111"),
        ({"torch": "1.12.1", "python": "3.8.1", "driver": "10.2", "capability": (6, 1)}, "1.12.1+cu102"),
        (
            {"torch": "1.12.1", "python": "3.8.1", "driver": "10.2", "capability": (6, 1), "system": "Windows"},
            "1.10.1+cu102",
        ),
        ({"torch": "2.10.0", "system": "Windows"}, "2.7.1+cu126"),
        ({"python": "3.8.10"}, "2.4.1+cu124"),
        ({"driver": "13.2"}, "2.16.0+cu132"),
    ],
)
def test_the_wheel_nearest_to_what_is_installed_that_fits(known, wheel):
    index = f"https://download.pytorch.org/whl/{wheel.partition('+')[2]}"
    expected = f"python -m pip install torch=={wheel} --extra-index-url {index}"
    assert commands(install_cuda_build(case(**known))) == [expected]


def test_every_choice_suits_its_machine_by_torchs_own_list_of_kernels():
    import torch

    built_for = getattr(torch.cuda, "PYTORCH_RELEASES_CODE_CC", None) or pytest.skip("this torch has no such list")
    compared = 0
    for driver, capability in product([(12, 0), (12, 8), (13, 0)], [(5, 2), (6, 1), (7, 0), (8, 9), (10, 3), (12, 1)]):
        wheel = best_wheel(wheels(cuda=True), Machine("Linux", "", (), (3, 12), driver, (capability,)))
        assert driver_runs(driver, wheel.cuda) and 12 in wheel.pythons
        kernels = built_for.get("{}.{}".format(*wheel.cuda))
        if kernels:
            assert kernels_for(capability, [f"sm_{each}" for each in kernels["x86_64"]])
            compared += 1
    assert compared >= 9


def test_an_old_glibc_gets_a_wheel_that_it_loads():
    wheel = best_wheel(wheels(cuda=True), Machine("Linux", glibc=(2, 17), driver_cuda=(12, 8)))
    assert (wheel.version, wheel.cuda) == ("2.6.0", (12, 4))


BOTH = {"torchvision": "0.1.0", "torchaudio": "0.1.0"}


@pytest.mark.parametrize(
    ("known", "requirements"),
    [
        (
            {"torch": "2.16.0+cpu", "driver": "13.0"},
            "torch==2.16.0+cu132 torchvision==0.29.2+cu132 torchaudio==2.11.1+cu132",
        ),
        ({"torch": "2.14.1"}, "torch==2.14.1+cu126 torchvision==0.29.1+cu126 torchaudio==2.11.0+cu126"),
        (
            {"torch": "2.14.1+cpu", "driver": "13.2"},
            "torch==2.14.1+cu130 torchvision==0.29.1+cu130 torchaudio==2.11.0+cu130",
        ),
        ({"torch": "2.0.1+cpu"}, "torch==2.0.1+cu118 torchvision==0.15.2+cu118 torchaudio==2.0.2+cu118 'numpy<2'"),
        ({"torch": "1.9.1", "python": "3.8.5"}, "torch==1.9.1+cu111 torchvision==0.10.1+cu111 torchaudio==0.9.1"),
    ],
)
def test_the_companions_and_numpy_follow_in_the_same_command(known, requirements):
    [command] = commands(install_cuda_build(case(**known, packages=BOTH)))
    assert command.startswith(f"python -m pip install {requirements} --extra-index-url ")


def test_a_companion_that_the_job_does_not_import_follows_too():
    installed = replace(case("2.4.1+cpu"), facts=machine(gpus=cards(1), packages={"torchvision": "0.19.1+cpu"}))
    assert "torchvision==0.19.1+cu124" in commands(install_cuda_build(installed))[0]


def test_a_log_does_not_show_the_companions_so_they_are_named():
    remedy = explain("C:\\env\\python.exe: No rendezvous handler for env://").findings[0].remedies[-1]
    assert ("torchvision==0.9.1+cu111 torchaudio==0.8.1",) in [step.code for step in remedy.steps]


def test_the_default_index_is_used_where_it_has_that_very_build():
    assert commands(install_cuda_build(case("2.7.0", live=True))) == ["python -m pip install torch==2.7.1"]
    assert "torch==2.7.1+cu126" in commands(install_cuda_build(case("2.7.1+cpu", live=True)))[0]


def test_reinstalling_an_old_torch_brings_no_numpy_2():
    assert commands(reinstall_torch(case("2.1.2", live=True, packages=BOTH))) == [
        "python -m pip install --force-reinstall torch==2.1.2 'numpy<2'"
    ]


@pytest.mark.parametrize(
    ("host", "python", "version"),
    [
        (Host("Darwin", "macOS 13.6", machine="arm64"), "3.12.1", "2.11.0"),
        (Host("Darwin", "macOS 14.1", machine="arm64"), "3.12.1", "2.16.0"),
        (Host("Darwin", "macOS 14.1", machine="x86_64"), "3.8.1", "2.2.2"),
        (WINDOWS, "3.9.1", "2.7.1"),
    ],
)
def test_a_missing_torch_becomes_the_newest_that_exists_and_works_there(host, python, version):
    remedy = install_torch(case(python=python, gpus=0, host=host, system=host.system))
    assert commands(remedy) == [f"python -m pip install torch=={version}"]


def test_windows_on_arm_gets_no_command():
    remedy = install_torch(case(gpus=0, host=replace(WINDOWS, machine="ARM64"), system="Windows"))
    assert commands(remedy) == []
    assert "no torch for Windows on ARM64" in text(remedy)


def on_windows(torch, **known):
    return case(torch, host=WINDOWS, system="Windows", live=True, **known)


def installs(for_case, *findings):
    """Return the report's advice on another torch, by code."""
    report = build_report("check", [advise(each, for_case) for each in findings], complete=True, order=list)
    assert report.checks == ()
    return {
        finding.code: finding.remedies[-1 if finding.code == "libuv-not-built" else 0] for finding in report.findings
    }


NO_GLOO, NO_LIBUV = GLOO_UNSUPPORTED_DEVICE.error(""), LIBUV_NOT_BUILT.warning("", only_torchrun=True)


def test_one_install_cures_every_finding():
    advice = installs(on_windows("2.10.0", gpus=0), NO_GLOO, NO_LIBUV)
    assert [each.commands for each in advice.values()] == [("python -m pip install torch==2.16.0",)] * 2
    assert "also fixes libuv-not-built" in text(advice["gloo-unsupported-device"])
    assert "also fixes gloo-unsupported-device" in text(advice["libuv-not-built"])


def test_a_fault_with_a_workaround_does_not_cost_the_environment():
    advice = installs(on_windows("2.10.0", gpus=0, python="3.10.4"), NO_GLOO, NO_LIBUV)
    assert advice["gloo-unsupported-device"].commands == ("python -m pip install torch==2.11.0",)
    assert advice["libuv-not-built"].commands == ()
    assert "Start with gloo-unsupported-device" in text(advice["libuv-not-built"])


def test_with_a_gpu_windows_gets_the_last_release_before_the_crash():
    gpu = on_windows("2.10.0", driver="13.0", capability=(12, 0))
    advice = installs(gpu, NO_GLOO, CPU_ONLY_TORCH.error(""), NO_LIBUV)
    [command] = advice["gloo-unsupported-device"].commands
    assert "torch==2.7.1+cu128" in command
    assert advice["cpu-only-torch"].commands == (command,)
    assert advice["libuv-not-built"].commands == ()
    assert "WSL 2" in advice["libuv-not-built"].summary


@pytest.mark.parametrize("python", ["3.8.1", "3.12.1", "3.14.0"])
@pytest.mark.parametrize("torch", ["", "1.11.0", "2.7.1+cu126", "2.12.1+cu130", "2.16.0"])
def test_no_advice_leads_a_gpu_on_windows_into_the_crash(torch, python):
    gpu = on_windows(torch, python=python, driver="13.2")
    for remedy in (install_torch(gpu), reinstall_torch(gpu), install_cuda_build(gpu), upgrade_torch(gpu, "")):
        [version] = re.findall(r"torch==([\d.]+)", " ".join(commands(remedy)))
        assert release(version) < (2, 8)


@pytest.mark.parametrize(
    ("log", "wheel"),
    [
        ("makeDeviceForHostname(): unsupported gloo device", "torch==2.7.1+cu128"),
        ("C:\\env\\python.exe: use_libuv was requested but PyTorch was built without libuv support", "torch==2.16.0"),
        ("use_libuv was requested but PyTorch was built without libuv support", "torch==2.16.0"),
        ("Torch not compiled with CUDA enabled", "torch==2.11.0+cu128"),
    ],
)
def test_the_advice_for_a_log_warns_of_the_crash(log, wheel):
    [remedy] = [each for each in explain(log).findings[0].remedies if wheel in " ".join(each.commands).split()]
    assert "CUDA tensors kills the process" in text(remedy)


def test_what_one_finding_knows_of_the_machine_counts_for_all():
    logged = Case(Shell("sh"), "Linux", packages={"torch": "2.11.0+cu130"})
    advice = installs(logged, TORCH_IMPORT_FAILED.error(""), DRIVER_TOO_OLD.error("", driver_cuda="11080"))
    [command] = {each.commands for each in advice.values()}
    assert "torch==2.7.1+cu118" in command[0]


def test_a_shared_fix_that_raises_costs_only_its_remedy():
    class Broken(SharedFix):
        def remedy(self, code, asked):
            raise KeyError("x")

    problem = Problem("broken", "Broken", remedies=[Remedy("one.", shared=Broken()), Remedy("two.")])
    report = build_report("check", [advise(problem.warning(""), case())], complete=True)
    assert [remedy.summary for remedy in report.findings[0].remedies] == ["two."]
    assert report.verdict == "incomplete"


def test_a_python_that_is_too_old_gets_a_new_environment():
    old = case("2.4.1+cu121", "3.8.10", driver="13.0", installer="conda")
    create, activate, pip = commands(upgrade_torch(old, "", at_least="2.16"))
    assert (create, activate) == ("conda create --name torch-2.16.0 python=3.12 pip", "conda activate torch-2.16.0")
    assert pip.startswith("python -m pip install torch==2.16.0+cu132 ")


@pytest.mark.parametrize(
    ("known", "says"),
    [
        ({"torch": "2.17.0"}, "torch 2.17 is newer than"),
        ({"python": "3.16.0"}, "Python 3.16 is newer than"),
        ({"capability": (13, 0)}, "capability 13.0 is newer than"),
        ({"host": replace(LINUX, machine="aarch64")}, "aarch64"),
        ({"capability": (3, 0)}, "built from source"),
        ({"capability": (12, 0), "driver": "11.8"}, "update it first"),
    ],
)
def test_it_does_not_guess(known, says):
    remedy = install_cuda_build(case(**known))
    assert commands(remedy) == [] and says in text(remedy)


def test_the_kind_of_build_is_kept():
    assert commands(upgrade_torch(case("2.9.1+cpu", gpus=0, system="Windows"), "")) == [
        "python -m pip install torch==2.11.0"
    ]
    assert "torch==2.11.0+cpu" in commands(upgrade_torch(case("2.9.1+cpu", gpus=0), "", "2.11"))[0]
    [reinstall] = commands(reinstall_torch(case("2.7.0+rocm6.3", gpus=0)))
    assert reinstall.endswith(
        "reinstall torch==2.7.0+rocm6.3 --extra-index-url https://download.pytorch.org/whl/rocm6.3"
    )
    assert commands(upgrade_torch(Case(Shell("sh"), packages={"torch": "2.7.0+rocm6.3"}), "")) == []


@pytest.mark.parametrize(
    ("log", "command"),
    [
        ("The NVIDIA driver on your system is too old (found version 11070).", "torch==2.7.1+cu118"),
        ("RTX 5090 with CUDA capability sm_120 is not compatible with the current PyTorch", "torch==2.11.0+cu128"),
        ("Found GPU0 Tesla V100 which is of compute capability (CC) 7.0.", "torch==2.14.1+cu126"),
        ("Torch not compiled with CUDA enabled", "torch==2.11.0+cu128"),
        ("no kernel image is available for execution on the device", "ddpdoctor"),
        ("CUDA driver version is insufficient for CUDA runtime version", "ddpdoctor"),
    ],
)
def test_from_a_log_it_uses_what_the_message_tells_and_no_more(log, command):
    [finding] = explain(log).findings
    remedy = finding.remedies[0]
    assert command in remedy.commands[0].split()
    assert command == "ddpdoctor" or "That wheel is for compute capability" in text(remedy)
