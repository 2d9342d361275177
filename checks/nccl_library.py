"""The copy of NCCL that torch loads, and the places where old copies don't work."""

from __future__ import annotations

from typing import Iterator

from ddpdoctor import Case, Problem, Remedy, Signature, Tier

from .advice.frameworks import use_gloo
from .advice.install import upgrade_torch


def _torchs_own_nccl(case: Case) -> Iterator[Remedy]:
    yield Remedy("take any other libnccl out of LD_PRELOAD and LD_LIBRARY_PATH, and reinstall torch's own.")


def _a_newer_nccl(case: Case) -> Iterator[Remedy]:
    yield upgrade_torch(case, "if torch is older than 1.11, upgrade it: its NCCL comes with it.")
    yield use_gloo(case, "workaround")


NCCL_LIBRARY_MISMATCH = Problem(
    code="nccl-library-mismatch",
    title="torch loads another NCCL than it was built for",
    why="A second copy comes first on the library path, or another package has overwritten torch's own.",
    signatures=[
        Signature(r"undefined symbol: nccl[A-Z]", "libtorch_cuda.so: undefined symbol: ncclCommRegister"),
        Signature(
            r"ImportError: libnccl\.so\.2: cannot open shared object file",
            "ImportError: libnccl.so.2: cannot open shared object file",
        ),
    ],
    remedies=_torchs_own_nccl,
    stage="import",
)
NCCL_ON_WSL = Problem(
    code="nccl-on-wsl",
    title="NCCL can fail like this under WSL",
    why="NCCL before 2.10 doesn't work in WSL 2, and later ones can fail there to pin host memory.",
    signatures=[
        Signature(
            r"include/alloc\.h:\d+ NCCL WARN Cuda failure (?:999)? 'unknown error'",
            "include/alloc.h:112 NCCL WARN Cuda failure 999 'unknown error'",
            tier=Tier.SYMPTOM,
        )
    ],
    remedies=_a_newer_nccl,
    stage="process-group",
    explains=["nccl-pci-topology"],
)
NCCL_PCI_TOPOLOGY = Problem(
    code="nccl-pci-topology",
    title="NCCL can't find a GPU in /sys",
    why="It reads the PCI tree from /sys, which WSL and some virtual machines and containers don't show in full.",
    signatures=["Could not find real path of /sys/class/pci_bus/"],
    remedies=_a_newer_nccl,
    stage="process-group",
)
