"""The copy of NCCL that torch loads."""

from dataclasses import replace

import pytest

from ddpdoctor_checks.nccl.library import NCCL_LIBRARY_MISMATCH, loaded_nccl_is_torchs, nccl_suits_wsl
from tests.lab.cases import Cause, Fires, Logged, NoCause, Quiet, each, found, remedies, told
from tests.lab.facts import CUDA_BUILD, LINUX, cards, machine

WSL = replace(LINUX, wsl=True)
CASES = {
    "its own copy": Quiet(loaded_nccl_is_torchs, machine(gpus=cards(2), seen={"nccl_version": "2.26.2"})),
    "an older copy": Fires(
        loaded_nccl_is_torchs,
        machine(
            gpus=cards(2),
            seen={"nccl_version": "2.19.3", "nccl_path": "/opt/lib/libnccl.so.2"},
            env={"LD_PRELOAD": "/opt/lib/libnccl.so.2"},
        ),
        "nccl-library-mismatch",
        "warning",
    ),
    "two packages": Fires(
        loaded_nccl_is_torchs,
        machine(
            gpus=cards(2),
            seen={"nccl_version": "2.28.3", "nccl_path": "/env/libnccl.so.2"},
            packages={"nvidia-nccl-cu12": "2.26.2", "nvidia-nccl-cu13": "2.28.3"},
        ),
        "nccl-library-mismatch",
        "warning",
    ),
    "no network plug-in": NoCause("NCCL INFO NET/Plugin : libnccl-net.so: cannot open shared object file"),
    "an old network plug-in": NoCause("NCCL INFO NET/Plugin : libnccl-net.so: undefined symbol: ncclNetPlugin_v8"),
    "a current NCCL under WSL": Quiet(nccl_suits_wsl, machine(WSL, gpus=cards(2))),
    "an old NCCL under WSL": Fires(
        nccl_suits_wsl,
        machine(WSL, replace(CUDA_BUILD, version="1.8.1+cu111", nccl_version="2.7.8"), gpus=cards(2)),
        "nccl-on-wsl",
        "error",
    ),
    "host memory can't be pinned": NoCause("include/alloc.h:112 NCCL WARN Cuda failure 999 'unknown error'"),
    "cuMem fails under WSL": Logged("include/alloc.h:112 NCCL WARN Cuda failure 999 'unknown error'", "nccl-on-wsl"),
    "cuMem fails under WSL, and NCCL names the function": Logged(
        "include/alloc.h:112 (ncclCuMemAlloc) NCCL WARN Cuda failure 999 'unknown error'", "nccl-on-wsl"
    ),
    "no PCI tree": Cause(
        "Could not find real path of /sys/class/pci_bus/0000:01/../../0000:01:00.0", "nccl-pci-topology"
    ),
    "no PCI tree, and NCCL goes on": NoCause(
        "NCCL INFO Could not find real path of /sys/class/pci_bus/0000:01/../../0000:01:00.0"
    ),
}


@each(CASES)
def test_case(case, snapshot):
    case.verify(snapshot)


@pytest.mark.parametrize(
    ("loaded", "copies", "fires"),
    [("2.26.2", 2, False), ("2.28.3", 1, False), ("2.28.3", 2, True), ("2.19.3", 1, True)],
)
def test_the_nccl_that_is_loaded(loaded, copies, fires):
    packages = dict([("nvidia-nccl-cu12", "2.26.2"), ("nvidia-nccl-cu13", "2.28.3")][:copies])
    facts = machine(gpus=cards(2), packages=packages, seen={"nccl_version": loaded, "nccl_path": "/env/libnccl.so.2"})
    assert found(loaded_nccl_is_torchs, facts) == [("nccl-library-mismatch", "warning")] * fires


def test_torch_puts_back_its_own_nccl_with_nothing_removed_first():
    packages = {"torch": "2.7.1", "nvidia-nccl-cu12": "2.26.2", "nvidia-nccl-cu13": "2.28.3"}
    [remedy] = remedies(NCCL_LIBRARY_MISMATCH.error(""), machine(), packages=packages, system="Linux")
    assert remedy.commands == ("python -m pip install --force-reinstall torch==2.7.1",)


@pytest.mark.parametrize(
    ("wsl", "nccl", "fires"), [(True, "2.7.8", True), (True, "2.10.3", False), (False, "2.7.8", False)]
)
def test_old_nccl_under_wsl(wsl, nccl, fires):
    facts = machine(replace(LINUX, wsl=wsl), replace(CUDA_BUILD, nccl_version=nccl), gpus=cards(2))
    assert told(nccl_suits_wsl, facts) == f"This is WSL, and torch has NCCL {nccl}." * fires
