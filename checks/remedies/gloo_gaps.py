"""The patch that fills Gloo's gaps, and how to do without it."""

from __future__ import annotations

from dataclasses import replace
from typing import Iterable, Iterator, Sequence

from ddpdoctor import Case, Change, EnvVar, Firing, Patch, Remedy, Step

from ..inside.gloo import gaps
from ..inside.gloo.patch import fill_gloo_gaps

WITHOUT_THE_PATCH = {
    gaps.AVG: "Use ReduceOp.SUM, and divide by the group's size.",
    gaps.INTEGER_AVG: 'Use ReduceOp.SUM, and divide by the group\'s size with rounding_mode="trunc".',
    gaps.HALF_AVG: "Divide by the group's size first, and use ReduceOp.SUM.",
    gaps.PREMUL_SUM: "Multiply by the factor first, and use ReduceOp.SUM.",
    gaps.BOOL: "Keep such tensors and buffers as torch.uint8.",
    gaps.BOOL_SUM: "Use ReduceOp.MAX, which is what NCCL does.",
    gaps.BFLOAT16: "Keep such tensors and parameters as torch.float32.",
    gaps.FLOAT8: "Send such tensors as torch.float32.",
    gaps.COMPLEX: "Give it torch.view_as_real() of each tensor.",
    gaps.COMPLEX_SUM: "Give it torch.view_as_real() of each tensor.",
    gaps.MIXED: "Gloo converts them all to one dtype, which can round them. Make one call for each dtype.",
    gaps.STRIDED: "Gloo can ignore their strides. Give it tensor.contiguous(), and copy any result back.",
    gaps.BARRIER: "Call the reduce-scatter's wait() before you read its output.",
    gaps.GATHER_BACKWARD: "Call torch.distributed.nn.functional.all_gather, and join its results with torch.cat.",
    gaps.GATHER_SINGLE: "Call gather with a list of the output's chunks.",
    gaps.SCATTER_OP: "Gloo gives the sum instead. Call all_reduce on the whole input, and keep this rank's part.",
    gaps.SHAPES: "Flatten the tensors, and pad them to one length.",
    gaps.REDUCE_KEEPS: "Gloo overwrites them. If those ranks use the tensor afterwards, give reduce a clone.",
    gaps.COALESCING: "Make the calls one by one.",
    gaps.CUDA: "Give it tensor.cpu(), and copy the result back.",
    gaps.CUDA_ALL_REDUCE: "Trying it kills the process. Use torch 2.7.1, or run the job in WSL 2.",
    gaps.CUDA_FUTURES: "Stay on the default stream, or call the Work's wait().",
    gaps.FUTURES: "Call the Work's wait().",
    gaps.POLLING: "Call the Work's wait().",
    "all_gather_into_tensor": "Call all_gather with a list of the output's chunks.",
    "reduce_scatter_tensor": "Call all_reduce on the whole input, and keep this rank's part.",
    "reduce_scatter": "Call all_reduce on each input, and keep this rank's.",
    "all_to_all": "Call all_to_all_single on the joined inputs.",
}


def _do_without(case: Case, fired: Sequence[Firing]) -> Iterator[Step]:
    """Yield a step for each gap that the job ran into: where, and the equivalent call or the release that has it."""
    for gap in dict.fromkeys(firing.call for firing in fired if firing.call in WITHOUT_THE_PATCH):
        met = [firing for firing in fired if firing.call == gap]
        places = dict.fromkeys(map(_place, [firing for firing in met if firing.location] or met))
        advice = [f"Gloo lacks {gap}, needed by {' and '.join(places)}.", WITHOUT_THE_PATCH[gap]]
        if gap in gaps.SINCE:
            advice.append(_newer_release(case, gaps.SINCE[gap]))
        yield Step(" ".join(advice))


def _place(firing: Firing) -> str:
    caller = f"{firing.through[-1]}'s " if firing.through else ""
    line = f" at {firing.location.path}:{firing.location.line}" if firing.location else ""
    return f"{caller}{firing.details['function']}{line}"


def _newer_release(case: Case, since: tuple[int, int]) -> str:
    if case.system == "Windows" and since >= gaps.WINDOWS_LOST_CUDA_ALL_REDUCE:
        # Its Gloo can't start from 2.8 to 2.10.
        return "torch {}.{} has it, but on Windows needs --fix to all-reduce on a GPU.".format(*max(since, (2, 11)))
    return "torch {}.{} has it.".format(*since)


FILL_GLOO_GAPS = Patch("fill-gloo-gaps", "supplies any operation that Gloo lacks", fill_gloo_gaps, _do_without)
THROUGH_HOST = EnvVar(gaps.THROUGH_HOST, in_report=True)


def with_gaps_filled(remedies: Iterable[Remedy]) -> Iterator[Remedy]:
    """Add the patch to remedies whose own patch gives the job Gloo."""
    for remedy in remedies:
        yield replace(remedy, change=(remedy.change or Change()) + Change(patches=(FILL_GLOO_GAPS.name,)))
