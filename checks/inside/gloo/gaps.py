"""What Gloo lacks beside NCCL, by release and by call."""

from __future__ import annotations

import os
import re
import sys
from typing import Any, Iterator

from .calls import Call, leaves, torch

THROUGH_HOST = "DDPDOCTOR_GLOO_THROUGH_HOST"
"""The variable that, set to 1, has the tensors of every call copied through host memory."""

AVG = "ReduceOp.AVG"
INTEGER_AVG = "ReduceOp.AVG of integers"
HALF_AVG = "ReduceOp.AVG of float16 that can't overflow"
PREMUL_SUM = "ReduceOp.PREMUL_SUM"
BOOL = "bool tensors"
BOOL_SUM = "a sum of bools"
BFLOAT16 = "bfloat16 tensors"
FLOAT8 = "float8 tensors"
COMPLEX = "complex tensors in a gather, a scatter or an all-to-all"
COMPLEX_SUM = "complex tensors in a reduction or a broadcast"
MIXED = "a coalesced all-gather that keeps each tensor's dtype"
STRIDED = "support for non-contiguous tensors"
BARRIER = "a barrier that finishes an async reduce-scatter"
GATHER_BACKWARD = "the backward pass of torch.distributed.nn.functional._all_gather_base"
GATHER_SINGLE = "gather_single"
SCATTER_OP = "reduce_scatter_tensor with another operation than SUM"
SHAPES = "tensors of different shapes"
REDUCE_KEEPS = "a reduce that leaves the other ranks' tensors alone"
COALESCING = "_coalescing_manager with a device"
CUDA = "CUDA tensors"
CUDA_ALL_REDUCE = "an all-reduce of CUDA tensors"
CUDA_FUTURES = "futures that wait for a CUDA stream"
FUTURES = "get_future()"
POLLING = "is_completed() and get_future() for this call"

SINCE = {
    FUTURES: (1, 9),
    BOOL: (2, 4),
    BFLOAT16: (2, 4),
    "all_gather_into_tensor": (2, 4),
    "reduce_scatter_tensor": (2, 4),
    AVG: (2, 8),
    SCATTER_OP: (2, 8),
    "reduce_scatter": (2, 8),
    CUDA_FUTURES: (2, 11),
    "all_to_all": (2, 12),
    COMPLEX_SUM: (2, 13),
}
"""The first release whose Gloo is known to have each. An earlier one that has it too gets a right result, built."""
WINDOWS_LOST_CUDA_ALL_REDUCE = (2, 8)
CUDA_IN_GLOO = ("broadcast", "reduce", "allgather", "_allgather_base", "gather", "scatter", "alltoall_base")
"""The methods that take CUDA tensors wherever they exist."""
AS_ALL_REDUCE = ("allreduce", "reduce_scatter", "_reduce_scatter_base", "reduce_scatter_tensor_coalesced")
"""The methods that take CUDA tensors wherever the all-reduce does."""


class Gaps:
    """Finds the gaps of this release's Gloo that a call runs into."""

    def __init__(self) -> None:
        version = str(torch.__version__).partition("+")[0]
        self.release = tuple(int(number) for number in re.findall(r"\d+", version)[:2])
        is_final = not re.search("a|dev", version)
        self.has = {gap for gap, since in SINCE.items() if self.release > since or (self.release == since and is_final)}

    def wire_gaps(self, call: Call) -> Iterator[str]:
        """Yield the gaps that change what is sent. Every rank finds the same."""
        method = call.method
        if method.has_peer:
            return
        if method.call in (*SINCE, GATHER_SINGLE) and method.call not in self.has:
            yield method.call
        elif method.call == "reduce_scatter_tensor" and call.op != "SUM" and SCATTER_OP not in self.has:
            yield SCATTER_OP  # Gloo would give the sum.
        yield from filter(None, (self._operation_gap(call), self._complex_gap(call), *map(self.dtype_gap, call.dtypes)))
        if call.name == "allgather" and len({each.numel() for each in call.all}) > 1:
            yield SHAPES
        if call.name == "allgather_into_tensor_coalesced" and len(call.dtypes) > 1:
            yield MIXED

    def _operation_gap(self, call: Call) -> str | None:
        if call.op == "PREMUL_SUM":
            return PREMUL_SUM
        if call.op == "SUM" and torch.bool in call.dtypes:
            return BOOL_SUM
        if call.op != "AVG":
            return None
        if AVG not in self.has:
            return AVG
        if any(map(holds_integers, call.all)):
            return INTEGER_AVG
        return HALF_AVG if torch.float16 in call.dtypes else None

    def _complex_gap(self, call: Call) -> str | None:
        """torch.distributed passes complex tensors on as real ones in some of its functions, by release."""
        gap = COMPLEX_SUM if call.op or call.name == "broadcast" else COMPLEX
        return gap if gap not in self.has and any(tensor.is_complex() for tensor in call.all) else None

    def dtype_gap(self, dtype: Any) -> str | None:
        name = str(dtype)
        gap = FLOAT8 if name.startswith("torch.float8") else {"torch.bool": BOOL, "torch.bfloat16": BFLOAT16}.get(name)
        return None if gap in self.has else gap

    def local_gaps(self, call: Call) -> Iterator[str]:
        """Yield the gaps that copies on this rank are enough for."""
        yield from {self.device_gap(call.name, each) for each in call.all} - {""}
        if call.only_contributes:
            yield REDUCE_KEEPS
        if not has_shapes_for_gloo(call):
            yield SHAPES
        if not all(tensor.is_contiguous() for tensor in call.all if tensor.layout == torch.strided):
            yield STRIDED

    def device_gap(self, name: str, tensor: Any) -> str:
        if os.environ.get(THROUGH_HOST) == "1":
            return THROUGH_HOST
        if not tensor.is_cuda or name in CUDA_IN_GLOO:
            return ""
        if name not in AS_ALL_REDUCE:
            return CUDA
        return CUDA_ALL_REDUCE if sys.platform == "win32" and self.release >= WINDOWS_LOST_CUDA_ALL_REDUCE else ""

    def handle_gap(self, call: Call) -> str:
        """What the Work that Gloo returns for this call lacks."""
        if call.completes_only_in_wait:
            return POLLING
        if FUTURES not in self.has:
            return FUTURES
        return CUDA_FUTURES if CUDA_FUTURES not in self.has and any(each.is_cuda for each in call.all) else ""


def holds_integers(tensor: Any) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())


def has_shapes_for_gloo(call: Call) -> bool:
    """Whether the shapes fit as Gloo demands. NCCL looks only at the numbers of elements."""
    if call.name in ("allgather", "alltoall"):
        return len({each.shape for each in call.all}) <= 1
    if call.name == "reduce_scatter":
        own = [each for inputs in call.tensors[1] for each in inputs[call.group.rank() :][:1]]
        return [each.shape for each in own] == [each.shape for each in call.outputs]
    if call.method.call not in ("all_gather_into_tensor", "reduce_scatter_tensor"):
        return True
    wholes, parts = call.tensors if call.method.call == "all_gather_into_tensor" else call.tensors[::-1]
    pairs = zip(leaves(wholes), leaves(parts))
    return all(whole.dim() == part.dim() and whole.shape[1:] == part.shape[1:] for whole, part in pairs)
