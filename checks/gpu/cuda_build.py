"""Whether this build of torch was made for these GPUs."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from dataclasses import dataclass, replace
from typing import Iterable, Iterator

from ddpdoctor import (
    Case,
    Context,
    Facts,
    Finding,
    Interpreter,
    Problem,
    Remedy,
    Section,
    Signature,
    Unavailable,
    check,
    probe,
    release,
)

from ..facts.host import Host
from ..facts.nvml import Gpus
from ..facts.placement import leaving_out, no_gpu_training, ranks_on
from ..facts.torch_build import TorchBuild
from ..facts.torch_devices import Device, Devices
from ..remedies.install import install_cuda_build, install_fitting_build, is_for_other_gpus, machine_of

ARCHITECTURE = re.compile(r"(sm|compute)_(\d+)(\d)([af]?)")
JETSONS = ((5, 3), (6, 2), (7, 2), (8, 7), (10, 1))
FIRST_CUDA_SHARED_WITH_JETSONS = (13, 2)


@dataclass(frozen=True)
class Toolkit(Section, id="toolkit"):
    """The CUDA compiler that extensions would be built with."""

    nvcc: str
    version: str


@probe(Toolkit)
def probe_toolkit(context: Context) -> Toolkit:
    """Find nvcc where torch.utils.cpp_extension does, if DeepSpeed is installed."""
    if "deepspeed" not in context.facts[Interpreter].packages:
        raise Unavailable("DeepSpeed, which compiles its kernels, is not installed")
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    nvcc = os.path.join(home, "bin", "nvcc") if home else shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc"
    try:
        said = subprocess.run([nvcc, "--version"], capture_output=True, stdin=subprocess.DEVNULL, timeout=5).stdout
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Unavailable(f"{nvcc} doesn't run") from error
    version = re.search(rb"release (\d+\.\d+)", said)
    if version is None:
        raise Unavailable(f"{nvcc} names no version")
    return Toolkit(nvcc, version[1].decode())


def kernels_for(capability: tuple[int, ...], arch_list: Iterable[str], cuda: tuple[int, ...] = ()) -> set[str]:
    """Return the kinds of code in a build that run on such a GPU.

    "sm" is compiled, and "compute" is PTX, which the driver compiles.
    """
    kinds = set()
    for entry in filter(None, map(ARCHITECTURE.fullmatch, arch_list)):
        kind, built, suffix = entry[1], (int(entry[2]), int(entry[3])), entry[4]
        is_apart = (
            kind == "sm" and cuda < FIRST_CUDA_SHARED_WITH_JETSONS and (capability in JETSONS or built in JETSONS)
        )
        if suffix == "a" or is_apart:
            runs = capability == built
        else:
            runs = capability >= built and (capability[0] == built[0] or (kind == "compute" and not suffix))
        if runs:
            kinds.add(kind)
    return kinds


def _fix_cpu_only_torch(case: Case) -> Iterator[Remedy]:
    """Advise a CUDA build, or another device where there can be no NVIDIA GPU."""
    if case.system != "Darwin":
        yield install_cuda_build(case)
    if case.system == "Darwin" or not case.live:
        yield Remedy(
            'without an NVIDIA GPU, as on a Mac, replace "cuda" in the code with the device at hand ("mps" or "cpu").'
        )


def _fix_gpu_arch_unsupported(case: Case) -> Iterator[Remedy]:
    """Advise a build that fits every GPU, or doing without those that this one doesn't.

    Details: `gpus`, nvidia-smi's numbers of those; `capabilities` and `capability`, as `machine_of` reads them.
    """
    summary = "install a build that has kernels for this GPU."
    if machine_of(case).capabilities or is_for_other_gpus(case):
        yield install_fitting_build(case, summary)
    else:
        yield Remedy(f"{summary} Which one depends on the card, so run this on that machine:", commands=("ddpdoctor",))
    others = leaving_out(case.facts, case.details.get("gpus", ()))
    if others:
        yield Remedy("use only the other GPUs.", kind="workaround", change=others)
    if not case.live:
        yield Remedy("if torch itself runs on the GPU, rebuild the extension that failed, on that machine.")


def _fix_cuda_toolkit_mismatch(case: Case) -> Iterator[Remedy]:
    """Advise the toolkit of torch's CUDA version.

    Details: `torch_cuda`, that version.
    """
    wanted = case.details.get("torch_cuda")
    toolkit = f"CUDA toolkit {wanted}" if wanted else "CUDA toolkit that torch.version.cuda names"
    yield Remedy(f"install the {toolkit}, and point CUDA_HOME at it. The driver can stay as it is.")


CPU_ONLY_TORCH = Problem(
    code="cpu-only-torch",
    title="This PyTorch build can't use a GPU",
    why="It was built without CUDA, as PyPI's wheels for Windows are. Installing the CUDA toolkit changes nothing.",
    signatures=[
        "Torch not compiled with CUDA enabled",
        Signature(
            r"module 'torch\._C' has no attribute '_cuda_(?:setDevice|getDevice|getDeviceCount|init)'",
            "module 'torch._C' has no attribute '_cuda_setDevice'",
        ),
        "PyTorch is not linked with support for cuda devices",
    ],
    remedies=_fix_cpu_only_torch,
    explains=["no-gpu-visible"],
)
GPU_ARCH_UNSUPPORTED = Problem(
    code="gpu-arch-unsupported",
    title="This PyTorch build has no kernels for this GPU",
    why="Each build is compiled for a range of GPU generations. torch.cuda.is_available() is true all the same.",
    signatures=[
        Signature(
            r"with CUDA capability sm_(?P<capability>\d{2,3}) is not compatible with the current PyTorch",
            "with CUDA capability sm_120 is not compatible with the current PyTorch installation.",
        ),
        Signature(
            r"which is of (?:compute capability \(CC\)|cuda capability) (?P<capability>\d{1,2}\.\d)",
            "Found GPU0 Tesla V100 which is of compute capability (CC) 7.0.",
        ),
        "no kernel image is available for execution on the device",
        Signature(
            r"Cuda failure \d* '(?:named symbol not found|invalid device function)'",
            "NCCL WARN Cuda failure 'named symbol not found'",
        ),
        "CUDA error: invalid device function",
        Signature(
            r"(?P<vendor>HIP error: invalid device function|hipErrorNoBinaryForGpu"
            r"|rocBLAS error: Cannot read .{0,300}? for GPU arch)",
            "HIP error: invalid device function",
        ),
    ],
    remedies=_fix_gpu_arch_unsupported,
    stage="device",
)
CUDA_TOOLKIT_MISMATCH = Problem(
    code="cuda-toolkit-mismatch",
    title="The CUDA compiler doesn't match torch",
    why="Extensions such as DeepSpeed's are compiled with the toolkit's nvcc, which must be of torch's CUDA major.",
    signatures=[
        Signature(
            r"Installed CUDA version [\d.]+ does not match the version torch was compiled with (?P<torch_cuda>\d+\.\d)",
            "Installed CUDA version 12.0 does not match the version torch was compiled with 11.8",
        ),
        Signature(
            r"The detected CUDA version \([\d.]+\) mismatches the version that was used to compile (?:\\n)? "
            r"PyTorch \((?P<torch_cuda>[\d.]+)\)",
            "The detected CUDA version (12.2) mismatches the version that was used to compile PyTorch (11.7).",
        ),
        "CUDAMismatchException",
    ],
    remedies=_fix_cuda_toolkit_mismatch,
)


@check("gpus.build", needs="torch.import")
def build_has_cuda(facts: Facts) -> Iterator[Finding]:
    """Beside an NVIDIA GPU, torch is not a CPU build."""
    gpus, build, host = facts[Gpus], facts[TorchBuild], facts[Host]
    if (gpus.gpus or host.jetson) and build.kind == "CPU":  # Older Jetsons have no NVML.
        # On Linux the CUDA build brings NCCL. On Windows that stays a fault of its own.
        brings_nccl = host.system == "Linux" and not host.jetson
        problem = replace(CPU_ONLY_TORCH, explains=["nccl-not-built"] if brings_nccl else [])
        summary = f"torch {build.version} is a CPU build, and this machine has {gpus.models() or 'a Jetson GPU'}."
        yield no_gpu_training(problem, facts, summary).at(None)


@check("gpus.architecture", needs="torch.import")
def build_has_kernels(facts: Facts) -> Iterator[Finding]:
    """The build has code that each of the job's GPUs can run."""
    seen, build = facts[Devices], facts[TorchBuild]
    cards = [card for card in seen.devices[: facts.job.nproc_per_node] if card.capability and seen.arch_list]
    cuda = release(build.cuda_version or "") or ()
    kinds = [(card, kernels_for(card.capability or (), seen.arch_list, cuda)) for card in cards]
    lacking = [card for card, found in kinds if not found]
    only_ptx = [card for card, found in kinds if found == {"compute"}]
    if lacking or only_ptx:
        yield _unsupported(facts, lacking or only_ptx, cards, has_ptx=not lacking)


def _unsupported(facts: Facts, affected: list[Device], cards: list[Device], has_ptx: bool) -> Finding:
    summary = f"torch {facts[TorchBuild].version} is built for {' '.join(facts[Devices].arch_list)}."
    evidence = [f"{card.label} is sm_{''.join(map(str, card.capability or ()))}." for card in affected]
    numbers = [card.number for card in affected]
    details = {"gpus": numbers, "capabilities": [card.capability for card in cards]}
    if has_ptx:
        slow = "The driver must compile the kernels from PTX, which can take many minutes, and NCCL may lack them."
        finding = GPU_ARCH_UNSUPPORTED.warning(summary, *evidence, slow, **details)
    else:
        finding = no_gpu_training(GPU_ARCH_UNSUPPORTED, facts, summary, *evidence, **details)
    return finding.blaming(ranks_on(facts, numbers))


@check("gpus.toolkit", needs="torch.import")
def toolkit_matches(facts: Facts) -> Iterator[Finding]:
    """The nvcc that DeepSpeed would compile with is of torch's CUDA major."""
    toolkit, wanted = facts[Toolkit], facts[TorchBuild].cuda_version
    if wanted and wanted.partition(".")[0] != toolkit.version.partition(".")[0]:
        summary = f"{toolkit.nvcc} is CUDA {toolkit.version}; torch is built with {wanted}."
        yield CUDA_TOOLKIT_MISMATCH.warning(summary, torch_cuda=wanted)
