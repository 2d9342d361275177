"""Whether the NVIDIA driver is whole, and new enough for torch."""

from __future__ import annotations

from typing import Iterator

from ddpdoctor import Case, Problem, Remedy, Signature

from .advice.install import install_fitting_build


def _an_older_build_or_a_newer_driver(case: Case) -> Iterator[Remedy]:
    yield install_fitting_build(case, "install a build that this driver can run.")
    yield Remedy("or update the NVIDIA driver; for a container or WSL, that is the host's.")


def _one_driver_version(case: Case) -> Iterator[Remedy]:
    yield Remedy("reboot, so that the kernel loads the driver that is now installed.")
    yield Remedy("in a container, remove any libcuda and libnvidia-ml that the image brings, and start it anew.")


def _the_real_libcuda(case: Case) -> Iterator[Remedy]:
    yield Remedy("take the toolkit's stubs folder out of LD_LIBRARY_PATH, and delete links that lead into it.")


DRIVER_TOO_OLD = Problem(
    code="driver-too-old",
    title="The NVIDIA driver is too old for this PyTorch build",
    why="A wheel brings its own CUDA libraries, which need a driver of their major version or a later one. "
    "Installing another CUDA toolkit changes nothing.",
    signatures=[
        Signature(
            r"NVIDIA driver on your system is too old \(found version (?P<driver_cuda>\d+)\)",
            "The NVIDIA driver on your system is too old (found version 11070).",
        ),
        "NVIDIA driver on your system is too old",
        "CUDA driver version is insufficient for CUDA runtime version",
        "forward compatibility was attempted on non supported HW",
        "the provided PTX was compiled with an unsupported toolchain",
    ],
    remedies=_an_older_build_or_a_newer_driver,
    stage="device",
    explains=["no-gpu-visible"],
)
DRIVER_LIBRARY_MISMATCH = Problem(
    code="driver-library-mismatch",
    title="The NVIDIA driver's libraries and its kernel module differ in version",
    why="This follows a driver update without a reboot, or a driver installed inside a container image.",
    signatures=[
        "Driver/library version mismatch",
        "RM has detected an NVML/RM version mismatch",
        "system has unsupported display driver / cuda driver combination",
        "NVRM: API mismatch",
    ],
    remedies=_one_driver_version,
    stage="device",
    explains=["no-gpu-visible"],
)
CUDA_STUB_LIBRARY = Problem(
    code="cuda-stub-library",
    title="A stub is loaded in place of the CUDA driver",
    why="The toolkit's stubs/libcuda.so is only for linking. Found before the driver's own, it hides every GPU.",
    signatures=["CUDA driver is a stub library", "you're using a stub version of the NVML library"],
    remedies=_the_real_libcuda,
    stage="device",
    explains=["no-gpu-visible"],
)
