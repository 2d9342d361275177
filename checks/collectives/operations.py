"""Operations that training needs, and that the backend lacks or gets wrong."""

from __future__ import annotations

from dataclasses import replace
from typing import Iterator

from ddpdoctor import (
    Case,
    Change,
    Facts,
    Finding,
    Interpreter,
    Problem,
    Remedy,
    Signature,
    Step,
    Tier,
    Trial,
    check,
    count,
    release,
)
from ddpdoctor.logs import ExceptionRule, NextFailure, Raised

from ..facts.host import Host
from ..facts.operations import CRASHES, HANGS, PLAIN, RAISES, WRONG_RESULT, Operations, gaps_by_use, in_users_terms
from ..facts.placement import Placement
from ..facts.torch_build import TorchBuild
from ..inside.gloo.gaps import THROUGH_HOST
from ..pytorch.backends import SYSTEMS_WITHOUT_NCCL
from ..remedies.frameworks import offer_to_fix
from ..remedies.gloo_gaps import FILL_GLOO_GAPS
from ..remedies.install import TorchNeed
from ..remedies.wheels import gloo_crashes_on_cuda

WITH_THE_PATCH = Change(patches=(FILL_GLOO_GAPS.name,))
IN_WORDS = {WRONG_RESULT: "gives a wrong result", CRASHES: "kills the process", HANGS: "hangs"}
FIRST_PYTHON_OF_TORCH_2_8 = (3, 9)


def _use_nccl(case: Case) -> Iterator[Remedy]:
    build = case.facts.get(TorchBuild)
    if case.system == "Windows":
        yield Remedy("run the job in WSL 2 or on Linux, with NCCL.", "workaround")
    elif case.system != "Darwin" and (build is None or (build.has_nccl and case.job.uses("gloo"))):
        yield Remedy("on Linux with NVIDIA GPUs, use NCCL.", "workaround")


def _offer_to_fix_gloo(case: Case) -> tuple[Step, ...]:
    """Where there may be NCCL, `run` has to be told that the job uses Gloo."""
    build = case.facts.get(TorchBuild)
    may_have_nccl = build.has_nccl if build else case.system not in SYSTEMS_WITHOUT_NCCL
    return offer_to_fix(case, *(("--backend", "gloo") if may_have_nccl else ()))


def _fix_gloo_unsupported_operation(case: Case) -> Iterator[Remedy]:
    """Advise `run --fix`, with what a trial under its patch showed, and then NCCL."""
    operations = case.facts.get(Operations)
    left = operations.lacking_with_fix if operations else None
    summary, steps = "have --fix build what is lacking from what Gloo has.", _offer_to_fix_gloo(case)
    if left is None:
        yield Remedy(summary, "workaround", WITH_THE_PATCH if case.job.can_be_patched else None, steps)
    elif left:
        yield Remedy(summary, "workaround", WITH_THE_PATCH, steps, proof_detail=f"{', '.join(left)} still failed")
    else:
        yield Remedy(summary, "workaround", WITH_THE_PATCH, steps, "passed", "every operation gave the right values")
    yield from _use_nccl(case)


def _fix_gloo_cuda_crash(case: Case) -> Iterator[Remedy]:
    """Advise the way through host memory, which is the patch's default on Windows, and there an older release."""
    on_windows = case.system == "Windows"
    change = WITH_THE_PATCH + Change(env={} if on_windows else {THROUGH_HOST: "1"})
    summary = "have --fix pass the tensors through host memory."
    yield Remedy(summary, "workaround", change if case.live else None, _offer_to_fix_gloo(case))
    if on_windows:
        need = TorchNeed(case, "go back to a torch whose Gloo has it.", _has_cuda_all_reduce, has_workaround=True)
        yield need.offer()
    yield from _use_nccl(case)


def _has_cuda_all_reduce(series: tuple[int, ...]) -> bool:
    return not gloo_crashes_on_cuda(series)


GLOO_UNSUPPORTED_OPERATION = Problem(
    code="gloo-unsupported-operation",
    title="This Gloo lacks operations that NCCL has",
    why="Code that was written for NCCL starts on Gloo, and then fails at the first such call. Some calls give "
    "another result and no error: reduce overwrites the other ranks' tensors, a sum of bools is not their OR, and "
    "non-contiguous tensors get wrong values.",
    signatures=[
        Signature(
            r"no support for _?allgather_base in Gloo process group",
            "no support for _allgather_base in Gloo process group",
        ),
        Signature(
            r"(?:ProcessGroup|Backend) gloo does not support _?(?:reduce_scatter|allgather|alltoall)",
            "ProcessGroupGloo does not support reduce_scatter",
        ),
        Signature(r"Cannot use ReduceOp\.(?:AVG|PREMUL_SUM) with Gloo", "Cannot use ReduceOp.AVG with Gloo"),
        Signature(
            r"ProcessGroupGloo::\w{1,40}: unsupported device type",
            "ProcessGroupGloo::allreduce_coalesced: unsupported device type cuda",
        ),
    ],
    remedies=_fix_gloo_unsupported_operation,
)
GLOO_CUDA_CRASH = Problem(
    code="gloo-cuda-crash",
    title="Gloo's all-reduce of CUDA tensors kills the process",
    why="From torch 2.8 the Windows wheels are built without it, and the call dies with an access violation and no "
    "Python error. DDP makes that call in every backward pass.",
    remedies=_fix_gloo_cuda_crash,
    stage="all-reduce",
    explains=["native-crash"],
)
COLLECTIVE_FAILED = Problem(
    code="collective-failed",
    title="A collective fails, though the all-reduce works",
    why="A job that makes this call will fail in the same way.",
    remedies=[Remedy("see the ranks' stacks with -v, and try a new environment with a current torch.")],
)


def _is_a_dtype_that_gloo_lacks(raised: Raised) -> bool:
    """Gloo's message doesn't name it, so it counts only from a collective or from DDP."""
    places = ("torch/distributed/", "torch/nn/parallel/")
    is_from_there = any(place in frame.posix_path for frame in raised.frames[-1:] for place in places)
    return raised.message.strip() == "Invalid scalar type" and (is_from_there or not raised.frames)


def _may_be_the_cuda_crash(case: Case) -> Iterator[Finding]:
    """Add it to a crash on Windows, unless the log shows a torch or a Python that is too old for it."""
    torch, python = case.release("torch"), release(case.python_version)
    is_too_old = not gloo_crashes_on_cuda(torch) if torch else python and python < FIRST_PYTHON_OF_TORCH_2_8
    if case.system == "Windows" and not is_too_old and not case.live:
        yield GLOO_CUDA_CRASH.warning("This is the likely cause, if the job ran on GPUs with torch 2.8 or newer.")


LACKING_DTYPE = ExceptionRule(GLOO_UNSUPPORTED_OPERATION, _is_a_dtype_that_gloo_lacks)
CUDA_CRASH_IN_A_LOG = NextFailure("native-crash", _may_be_the_cuda_crash)


def _how_they_fail(operations: Operations) -> list[str]:
    """A line for each way of failing, with the cases that fail so."""
    by_way: dict[str, list[str]] = {}
    for case in operations.failing():
        error = operations.errors.get(case) or operations.errors.get(f"{case} {PLAIN}")
        by_way.setdefault(error or IN_WORDS[operations.result(case) or ""], []).append(case)
    return [f"{', '.join(cases)}: {way}" for way, cases in by_way.items()]


@check("operations.supported", needs="torch.distributed")
def operations_work(facts: Facts) -> Iterator[Finding]:
    """The collectives, reduce operations and dtypes that training uses give the right values."""
    operations, build = facts[Operations], facts[TorchBuild]
    failing, evidence = operations.failing(), _how_they_fail(operations)
    if failing and operations.backend != "gloo":
        only_raises = all(operations.result(case) == RAISES for case in failing)
        summary = f"With {operations.backend}, {count(len(failing), 'operation')} failed."
        yield COLLECTIVE_FAILED.finding("warning" if only_raises else "error", summary, *evidence)
    elif failing:
        gaps = gaps_by_use(operations, build.release, facts[Interpreter].packages)
        is_the_jobs = not build.has_nccl and not facts.job.uses("gloo") and any(gaps.values())
        # The job runs into this only once it is on Gloo, so it is listed after the reason for going there.
        finding = replace(GLOO_UNSUPPORTED_OPERATION.warning(in_users_terms(gaps), *evidence), tier=Tier.SYMPTOM)
        yield finding if is_the_jobs or facts.job.can_be_patched else replace(finding, severity="info")


@check("operations.cuda-all-reduce", needs="torch.distributed")
def gloo_reduces_cuda_tensors(facts: Facts) -> Iterator[Finding]:
    """Gloo's all-reduce, where the job would use it, doesn't crash on GPUs while it passes on CPUs."""
    operations, build, trial = facts.get(Operations), facts[TorchBuild], facts.get(Trial)
    if operations and operations.crashes_on_gpus:
        is_the_jobs = not build.has_nccl or facts[Placement].uses("gloo")
        summary = "It crashed on the GPUs, and the same trial passed on CPUs."
        yield GLOO_CUDA_CRASH.finding("error" if is_the_jobs else "info", summary)
        return
    is_expected = facts[Host].system == "Windows" and gloo_crashes_on_cuda(build.release)
    has_passed = operations or (trial and trial.passed and trial.device == "cuda")
    if is_expected and facts[Placement].device == "cuda" and not has_passed:
        yield GLOO_CUDA_CRASH.warning(f"That was not tried here, and is to be expected of torch {build.version}.")
