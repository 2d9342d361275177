"""Whether the backend that the job asks for exists and can start."""

from __future__ import annotations

from dataclasses import replace
from typing import Iterator

from ddpdoctor import (
    Case,
    Change,
    Facts,
    Finding,
    Patch,
    Problem,
    Remedy,
    Signature,
    Step,
    Trial,
    backends_in,
    check,
)
from ddpdoctor.logs import NextFailure
from ddpdoctor.model.remedy import Caveat

from ..facts.host import Host
from ..facts.nvml import Gpus
from ..facts.torch_build import TorchBuild
from ..inside.nccl_patch import gloo_for_nccl
from ..remedies.frameworks import offer_to_fix, patching, use_gloo
from ..remedies.gloo_gaps import with_gaps_filled
from ..remedies.install import TorchNeed, install_cuda_build
from ..remedies.one_process import do_without_a_launcher
from ..remedies.permanent import edit_the_code
from ..remedies.wheels import gloo_has_no_transport

SYSTEMS_WITHOUT_NCCL = {"Windows": "Windows", "Darwin": "macOS"}
OPTIONAL_BACKENDS = ("gloo", "mpi", "ucc", "xccl")
GLOO_FOR_NCCL = Patch(
    "gloo-for-nccl", "uses Gloo where the code asks for NCCL, which this torch lacks", gloo_for_nccl, edit_the_code
)
ONLY_GLOO = Caveat("Ready for Gloo", Step("Code that asks for NCCL will fail."))
ONLY_GLOO_OR_FIX = Caveat(
    "Ready for Gloo",
    Step("Code that asks for NCCL will fail. Start it with:", code=("ddpdoctor run --fix -- YOUR COMMAND",)),
)


def _fix_nccl_not_built(case: Case) -> Iterator[Remedy]:
    """Advise Gloo, and where NCCL exists for the system, a CUDA build."""
    when = Change() if case.job.uses("nccl") else Change(backend="nccl")
    gpus = case.facts.get(Gpus)
    if _fix_supplies_gloo(case.facts):
        yield from with_gaps_filled(patching(case, GLOO_FOR_NCCL, when))
    if case.system in SYSTEMS_WITHOUT_NCCL:
        gloo = _with_fix(use_gloo(case, "cure", when), case)
        cannot_start = case.system == "Windows" and gloo_has_no_transport(case.release("torch") or ())
        yield replace(gloo, summary="first install a torch whose Gloo starts, then use Gloo.") if cannot_start else gloo
        yield from do_without_a_launcher(case)
        if case.system == "Windows":
            yield Remedy("for NCCL's speed, run the job in WSL 2 or on Linux.", kind="workaround")
        return
    remedies = [install_cuda_build(case), _with_fix(use_gloo(case, "workaround", when), case)]
    yield from reversed(remedies) if gpus and not gpus.gpus else remedies
    yield from do_without_a_launcher(case)


def _fix_supplies_gloo(facts: Facts) -> bool:
    """Not to a CPU build beside a GPU, where Gloo would get the job going, on the CPU."""
    gpus, build = facts.get(Gpus), facts.get(TorchBuild)
    return not (gpus and gpus.gpus and build and build.kind == "CPU")


def _with_fix(remedy: Remedy, case: Case) -> Remedy:
    return replace(remedy, steps=(*offer_to_fix(case), *remedy.steps))


def _fix_backend_not_available(case: Case) -> Iterator[Remedy]:
    """Advise the backends that the build does have."""
    build = case.facts.get(TorchBuild)
    if build and build.has_nccl:
        yield Remedy("use NCCL, the backend for GPUs.", change=Change(backend="nccl"))
    if build is None or "gloo" in build.backends:
        yield use_gloo(case, "cure")


def _fix_gloo_unsupported_device(case: Case) -> Iterator[Remedy]:
    """Advise the nearest release outside the broken ones."""
    # Only these have the fault, and a log that doesn't name its release would otherwise get the newest.
    case = replace(
        case,
        system=case.system or "Windows",
        packages={**case.packages, "torch": case.packages.get("torch") or "2.9.1"},
    )
    yield TorchNeed(
        case, "install a release whose Gloo starts.", lambda series: not gloo_has_no_transport(series)
    ).offer()
    yield from do_without_a_launcher(case)


NCCL_NOT_BUILT = Problem(
    code="nccl-not-built",
    title="This PyTorch build has no NCCL",
    why="NCCL is compiled into torch's CUDA builds for Linux and no others. Installing NCCL itself changes nothing.",
    signatures=[
        Signature(
            r"Distributed package doesn(?:'|\\'|’|&\#\w+;)?t have NCCL built in",
            "Distributed package doesn't have NCCL built in",
        ),
        "Attempted to get default timeout for nccl backend, but NCCL support is not compiled",
        Signature(
            r"(?:'torch\.distributed[\w.]{0,20}' has no attribute|cannot import name) 'ProcessGroupNCCL'",
            "module 'torch.distributed' has no attribute 'ProcessGroupNCCL'",
        ),
    ],
    remedies=_fix_nccl_not_built,
    stage="process-group",
)
BACKEND_NOT_AVAILABLE = Problem(
    code="backend-not-available",
    title="This PyTorch build lacks the backend that the job names",
    why="Backends are compiled into torch. Installing the library itself, such as MPI, adds none to a wheel.",
    signatures=[
        Signature(
            r"Distributed package doesn't have (?:MPI|UCC|XCCL|Gloo) built in",
            "Distributed package doesn't have MPI built in",
        ),
        Signature(r"Invalid backend: '|Unknown (?:c10d )?backend type", "Invalid backend: 'ncl'"),
    ],
    remedies=_fix_backend_not_available,
    stage="process-group",
)
GLOO_UNSUPPORTED_DEVICE = Problem(
    code="gloo-unsupported-device",
    title="Gloo can't start in this PyTorch build",
    why="The Windows wheels of torch 2.8 to 2.10 have Gloo without any transport. No host name, interface or init "
    "method changes that.",
    signatures=[Signature("unsupported gloo device", "makeDeviceForHostname(): unsupported gloo device")],
    remedies=_fix_gloo_unsupported_device,
    stage="process-group",
)


@check("torch.nccl", needs="torch.distributed")
def nccl_is_built(facts: Facts) -> Iterator[Finding]:
    """NCCL is there if the job names it, or if training code is likely to."""
    build, system = facts[TorchBuild], SYSTEMS_WITHOUT_NCCL.get(facts[Host].system)
    if build.has_nccl:
        return
    if system:
        summary = f"No {system} build has it, so reinstalling will not help."
    else:
        summary = f"torch {build.version} is a {'CPU-only' if build.kind == 'CPU' else build.kind} build."
    gpus = facts.get(Gpus)
    if facts.job.uses("nccl"):
        yield NCCL_NOT_BUILT.error(summary)
    elif facts.job.backend is None and (system or (gpus and gpus.gpus) or facts.job.can_be_patched):
        finding = NCCL_NOT_BUILT.warning(f"{summary} Most training code asks for NCCL and will fail.")
        with_fix = None if facts.job.can_be_patched else ONLY_GLOO_OR_FIX
        yield replace(finding, caveat=with_fix if _fix_supplies_gloo(facts) else ONLY_GLOO)


@check("torch.backend", needs="torch.distributed")
def backend_is_built(facts: Facts) -> Iterator[Finding]:
    """Any other backend that the job names is part of the build."""
    build = facts[TorchBuild]
    for name in backends_in(facts.job.backend or ""):
        if name in OPTIONAL_BACKENDS and name not in build.backends:
            yield BACKEND_NOT_AVAILABLE.error(f"The job names {name}; torch has {', '.join(build.backends) or 'none'}.")


@check("torch.gloo", needs="torch.distributed")
def gloo_has_a_transport(facts: Facts) -> Iterator[Finding]:
    """This is not one of the Windows releases whose Gloo can't start."""
    build = facts[TorchBuild]
    if facts[Host].system == "Windows" and gloo_has_no_transport(build.release):
        trial = facts.get(Trial)
        if trial is None or trial.failed_stage in ("import", "device", "store", "process-group"):
            yield GLOO_UNSUPPORTED_DEVICE.error(f"This is torch {build.version}, and Gloo is Windows' only backend.")


def _nccl_fails_next(case: Case) -> Iterator[Finding]:
    """Warn that a Windows job which gets past its rendezvous will run into the lack of NCCL."""
    if case.system == "Windows" and case.job.backend != "gloo" and not case.job.can_be_patched:
        yield NCCL_NOT_BUILT.warning(
            "Once the rendezvous works, NCCL will fail next if the code asks for it, as most does."
        )


NCCL_AFTER_RENDEZVOUS = NextFailure("rendezvous-handler-missing", _nccl_fails_next)
NCCL_AFTER_LIBUV = NextFailure("libuv-not-built", _nccl_fails_next)
