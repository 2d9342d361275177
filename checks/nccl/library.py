"""The copy of NCCL that torch loads, and the places where old copies don't work."""

from __future__ import annotations

from dataclasses import replace
from typing import Iterator, Mapping

from ddpdoctor import Case, Facts, Finding, Interpreter, Problem, Remedy, Signature, Tier, check, release

from ..facts.host import Host
from ..facts.placement import Placement
from ..facts.torch_build import TorchBuild
from ..facts.torch_devices import Devices
from ..gpu.interconnect import without_cumem
from ..remedies.frameworks import use_gloo
from ..remedies.install import reinstall_torch, upgrade_torch
from ..remedies.libraries import without_library

FIRST_NCCL_FOR_WSL = (2, 10)
FIRST_TORCH_WITH_THAT_NCCL = "1.11"


def _copies(packages: Mapping[str, str]) -> dict[str, str]:
    """Return the installed packages of NCCL, which all install to the same file."""
    return {name: version for name, version in packages.items() if name.startswith("nvidia-nccl-cu")}


def _fix_nccl_library_mismatch(case: Case) -> Iterator[Remedy]:
    """Advise taking the other copy off the library path, or reinstalling torch's own.

    Details: `path`, the copy that is loaded.
    """
    change = without_library(case, "libnccl", case.details.get("path"))
    if change:
        yield Remedy("take the other copy off the library path.", change=change)
    elif not case.live:
        yield Remedy("take any other libnccl out of LD_PRELOAD and LD_LIBRARY_PATH.")
    copies = _copies(case.packages)
    if change and len(copies) < 2 and ("LD_PRELOAD" in change.env or case.details.get("path")):
        return  # That copy is certainly the one that is loaded.
    yield reinstall_torch(case, "reinstall torch, which puts back the NCCL that it needs.")


def _fix_nccl_on_wsl_or_topology(case: Case) -> Iterator[Remedy]:
    """Advise a torch that brings a newer NCCL, or doing without the calls that fail, or Gloo.

    Details: `in_cumem`, if the error has a number, which only releases with cuMem allocations print.
    """
    torch = case.release("torch")
    if torch and torch < (release(FIRST_TORCH_WITH_THAT_NCCL) or ()):
        summary = f"use torch {FIRST_TORCH_WITH_THAT_NCCL} or newer, which brings a newer NCCL."
        yield upgrade_torch(replace(case, system="Linux"), summary, at_least=FIRST_TORCH_WITH_THAT_NCCL)
    elif not torch and not case.details.get("in_cumem"):
        yield Remedy(f"if torch is older than {FIRST_TORCH_WITH_THAT_NCCL}, upgrade it, which brings a newer NCCL.")
    elif case.details.get("in_cumem"):
        yield from reversed(list(without_cumem(case)))
    yield use_gloo(case, "workaround")


NCCL_LIBRARY_MISMATCH = Problem(
    code="nccl-library-mismatch",
    title="torch loads another NCCL than it was built for",
    why="A second copy comes first on the library path, or another package has overwritten torch's own.",
    signatures=[
        Signature(
            r"undefined symbol: nccl(?![a-z]{0,12}Plugin|Net|CollNet)[a-z]",
            "libtorch_cuda.so: undefined symbol: ncclCommRegister",
        ),
        "ImportError: libnccl.so.2: cannot open shared object file",
    ],
    remedies=_fix_nccl_library_mismatch,
    stage="import",
)
NCCL_ON_WSL = Problem(
    code="nccl-on-wsl",
    title="NCCL can fail like this under WSL",
    why="NCCL before 2.10 doesn't work in WSL 2, and later ones can fail there to allocate memory.",
    signatures=[
        Signature(
            r"include/alloc\.h:\d+ (?:\(\w+\))? NCCL WARN Cuda failure (?P<in_cumem>999)? 'unknown error'",
            "include/alloc.h:112 NCCL WARN Cuda failure 999 'unknown error'",
            tier=Tier.SYMPTOM,
        )
    ],
    remedies=_fix_nccl_on_wsl_or_topology,
    stage="process-group",
    explains=["nccl-pci-topology"],
)
NCCL_PCI_TOPOLOGY = Problem(
    code="nccl-pci-topology",
    title="NCCL can't find a GPU in /sys",
    why="It reads the PCI tree from /sys, which WSL and some virtual machines and containers don't show in full.",
    signatures=[
        Signature(
            r"Could not(?<!INFO Could not) find real path of /sys/class/pci_bus/",
            "NCCL WARN Could not find real path of /sys/class/pci_bus/",
        )
    ],
    remedies=_fix_nccl_on_wsl_or_topology,
    stage="process-group",
)


@check("torch.nccl-library", needs="torch.import")
def loaded_nccl_is_torchs(facts: Facts) -> Iterator[Finding]:
    """The NCCL that is loaded is no older than the one that torch was built for, nor another package's."""
    seen, built = facts[Devices], facts[TorchBuild].nccl_version
    if not (seen.nccl_version and built) or seen.nccl_version == built:
        return
    copies = _copies(facts[Interpreter].packages)
    # A newer NCCL is often put in on purpose.
    if (release(seen.nccl_version) or ()) < (release(built) or ()) or len(copies) > 1:
        installed = ", ".join(f"{name} {version}" for name, version in copies.items())
        yield NCCL_LIBRARY_MISMATCH.warning(
            f"torch was built for NCCL {built} and loads {seen.nccl_version}, from {seen.nccl_path}.",
            f"These overwrite each other: {installed}." if len(copies) > 1 else "",
            path=seen.nccl_path,
        )


@check("torch.nccl-on-wsl", needs="torch.import")
def nccl_suits_wsl(facts: Facts) -> Iterator[Finding]:
    """Under WSL, NCCL is new enough to work there."""
    version = facts[TorchBuild].nccl_version
    is_old = (release(version or "") or FIRST_NCCL_FOR_WSL) < FIRST_NCCL_FOR_WSL
    if facts[Host].wsl and is_old and facts[Placement].uses("nccl"):
        yield NCCL_ON_WSL.error(f"This is WSL, and torch has NCCL {version}.")
