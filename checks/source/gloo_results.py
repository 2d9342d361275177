"""The calls that give another result on Gloo than on NCCL, or that this torch's Gloo lacks."""

from __future__ import annotations

import ast
import re
from typing import Iterator

from ddpdoctor import Case
from ddpdoctor.scan import Place, PythonSource, Source, argument, scan_rule

from ..collectives.operations import GLOO_UNSUPPORTED_OPERATION
from ..facts.torch_build import TorchBuild
from ..inside.gloo import gaps
from ..remedies.gloo_gaps import WITHOUT_THE_PATCH
from ._collectives import TORCH
from ._places import Fault
from ._tensors import Tensors

MOVES = ("send", "recv", "isend", "irecv")
NEWER_NAMES = {"all_gather_single": "all_gather_into_tensor", "reduce_scatter_single": "reduce_scatter_tensor"}
FUNCTIONS = tuple(
    f"{package}.{name}"
    for package in ("torch.distributed", "deepspeed.comm")
    for name in (*TORCH, *MOVES, *NEWER_NAMES)
)
NAMES_A_FUNCTION = re.compile(rf"(?:{'|'.join((*TORCH, *MOVES, *NEWER_NAMES))})(?: ?\(| as )")
POSITION_OF_OP = {"all_reduce": 1, "reduce": 2, "reduce_scatter": 2, "reduce_scatter_tensor": 2}
NO_WAIT = "an order among async calls"
ADVICE = {
    **{gap: f"Gloo lacks {gap}. {advice}" for gap, advice in WITHOUT_THE_PATCH.items()},
    gaps.REDUCE_KEEPS: "Gloo's reduce overwrites the tensor on the other ranks than dst. If they read it afterwards, "
    "pass `tensor if rank == dst else tensor.clone()`. If not, add `# ddpdoctor: ignore`.",
    NO_WAIT: "Gloo may finish later calls before this async call. Keep its Work, and call wait().",
}
REASON = (
    "This torch has no NCCL. Assuming that this code was written for NCCL and runs on Gloo here, these calls give "
    "another result, or fail."
)


@scan_rule("scan.gloo-results", cues=("torch.distributed", "import distributed", "deepspeed"), probes=("torch",))
def gloo_gives_nccls_results(source: Source, case: Case) -> Iterator[Place]:
    """Where Gloo takes NCCL's place, no call depends on what only NCCL does."""
    build, project = case.facts.get(TorchBuild), source.project
    if not isinstance(source, PythonSource) or (build and build.has_nccl):
        return
    if project.mentions("(?i)gloo") and not project.mentions("(?i)nccl"):  # It was written for Gloo.
        return
    if not NAMES_A_FUNCTION.search(source.text):  # That saves parsing most files.
        return
    fault, tensors = Fault(GLOO_UNSUPPORTED_OPERATION, "warning", REASON), Tensors(source)
    lacking = {gap for gap, since in gaps.SINCE.items() if build and build.release[:2] < since}
    for call in source.calls(*FUNCTIONS):
        name = source.name_of(call.func).rpartition(".")[2]
        name = NEWER_NAMES.get(name, name)
        op = _operation(source, call, name)
        met = [*_silent_gaps(tensors, call, name, op), *_gaps_of_the_release(name, op, lacking)]
        if met and not _depends_on_the_backend(source, call):
            yield from (fault.in_words(call.lineno, ADVICE[gap]) for gap in met)


def _depends_on_the_backend(source: PythonSource, call: ast.Call) -> bool:
    tests = (parent.test for parent, _ in source.ancestors(call) if isinstance(parent, (ast.If, ast.IfExp)))
    return any(re.search("(?i)nccl|gloo", source.segment(test)) for test in tests)


def _operation(source: PythonSource, call: ast.Call, name: str) -> str:
    """Such as "SUM". It is empty if the call reduces nothing, or if the text doesn't tell."""
    if name not in POSITION_OF_OP:
        return ""
    given = argument(call, "op", POSITION_OF_OP[name])
    if given is None:
        return "SUM"
    written = re.search(r"(?i)(?:reduce_?op\.|_make_nccl_)(\w+)", source.segment(given))
    return written[1].upper() if written else ""


def _silent_gaps(tensors: Tensors, call: ast.Call, name: str, op: str) -> Iterator[str]:
    """Yield the gaps that every release has."""
    source, given = tensors.source, [*call.args, *(keyword.value for keyword in call.keywords)]
    tensor = argument(call, "tensor", 0) or argument(call, "output")
    if name == "reduce" and tensor and ".clone(" not in source.segment(tensor):
        yield gaps.REDUCE_KEEPS
    if op == "SUM" and tensor and tensors.is_bool(tensor):
        yield gaps.BOOL_SUM
    if name != "all_gather" and "object" not in name and any(map(tensors.is_strided, given)):
        yield gaps.STRIDED
    is_async = getattr(argument(call, "async_op"), "value", None) is True
    if is_async and isinstance(source.parents[call], ast.Expr):
        yield NO_WAIT


def _gaps_of_the_release(name: str, op: str, lacking: set[str]) -> Iterator[str]:
    if name in lacking:
        yield name
    elif name == "reduce_scatter_tensor" and op not in ("", "SUM") and gaps.SCATTER_OP in lacking:
        yield gaps.SCATTER_OP
    elif op == "AVG" and gaps.AVG in lacking:
        yield gaps.AVG
    elif op == "PREMUL_SUM":
        yield gaps.PREMUL_SUM
