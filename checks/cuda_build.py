"""Whether this build of torch was made for these GPUs."""

from __future__ import annotations

from typing import Iterator

from ddpdoctor import Case, Problem, Remedy, Signature

from .advice.install import install_cuda_build, install_fitting_build


def _a_cuda_build(case: Case) -> Iterator[Remedy]:
    if case.system != "Darwin":
        yield install_cuda_build(case)
    if case.system == "Darwin" or not case.live:
        yield Remedy(
            'without an NVIDIA GPU, as on a Mac, replace "cuda" in the code with the device at hand ("mps" or "cpu").'
        )


def _a_build_with_its_kernels(case: Case) -> Iterator[Remedy]:
    yield install_fitting_build(case, "install a build that has kernels for this GPU.")
    if not case.live:
        yield Remedy("if torch itself runs on the GPU, rebuild the extension that failed, on this machine.")


def _a_matching_toolkit(case: Case) -> Iterator[Remedy]:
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
    remedies=_a_cuda_build,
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
        Signature(r"CUDA error: invalid device function", "CUDA error: invalid device function"),
    ],
    remedies=_a_build_with_its_kernels,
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
    remedies=_a_matching_toolkit,
)
