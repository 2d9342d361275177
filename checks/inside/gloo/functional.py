"""Filling the gaps that the functional collectives run into in C++."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, Callable, Sequence

from .calls import Call, dist, is_gloo, leaves, make_options, torch

if TYPE_CHECKING:
    from .filler import Filler


FUNCTIONAL_COLLECTIVES = (
    *("all_reduce", "all_reduce_", "all_reduce_coalesced", "all_reduce_coalesced_", "broadcast", "broadcast_"),
    *("all_gather_into_tensor", "all_gather_into_tensor_out", "all_gather_into_tensor_coalesced", "all_to_all_single"),
    *("reduce_scatter_tensor", "reduce_scatter_tensor_out", "reduce_scatter_tensor_coalesced"),
)


def serve_functional_collectives(filler: Filler) -> Any:
    """Give the operators of DTensor and FSDP2, which call groups from C++, kernels that fill the gaps.

    They stay registered for as long as the result is kept.
    """
    if not hasattr(dist.distributed_c10d, "_resolve_process_group"):
        return None
    library = torch.library.Library("_c10d_functional", "IMPL")

    def kernel(operator: Any, name: str, *positional: Any, **named: Any) -> Any:
        first, *arguments, group = positional
        group = dist.distributed_c10d._resolve_process_group(group) if isinstance(group, str) else group
        inputs = list(leaves(first))
        if isinstance(group, dist.ProcessGroup) and inputs and is_gloo(group, inputs[0].device):
            filler.unfinished(group).finish()
            method, outputs, given = _as_method(name, inputs, arguments, named.get("out"))
            call = Call(method, group, given, {})
            if any(filler.gaps.wire_gaps(call)) or any(filler.gaps.local_gaps(call)):
                filler.intercept(method, filler.gloo[method], group, *given).wait()
                return outputs if isinstance(first, list) else outputs[0]
        return operator._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *positional, **named)

    for name in FUNCTIONAL_COLLECTIVES:
        operator: Any = getattr(getattr(torch.ops._c10d_functional, name, None), "default", None)
        for device in ("CPU", "CUDA") if operator else ():
            has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, operator.name())
            if has_kernel("CompositeExplicitAutograd") and not has_kernel(device):
                library.impl(name, functools.partial(torch._disable_dynamo(kernel), operator, name), device)
    return library


def _as_method(name: str, inputs: list[Any], arguments: Sequence[Any], out: Any) -> tuple[str, list[Any], list[Any]]:
    """Translate a functional collective into the method that torch calls for it, its outputs and its arguments."""

    def resized(rows: Callable[[int], int]) -> list[Any]:
        shapes = [tuple(each.shape) or (1,) for each in inputs]
        return [out] if out is not None else [x.new_empty((rows(s[0]), *s[1:])) for x, s in zip(inputs, shapes)]

    if name == "all_to_all_single":
        outputs = resized(lambda _: sum(arguments[0]))
        return "alltoall_base", outputs, [outputs[0], inputs[0], *arguments, make_options("AllToAll")]
    if name.startswith("all_gather"):
        outputs = resized(lambda rows: rows * arguments[0])
        if name.endswith("_out"):
            return "_allgather_base", outputs, [outputs[0], inputs[0]]
        return "allgather_into_tensor_coalesced", outputs, [outputs, inputs]
    op = None if name.startswith("broadcast") else getattr(dist.ReduceOp, arguments[0].upper())
    if name.startswith("reduce_scatter"):
        outputs = resized(lambda rows: rows // arguments[1])
        return "reduce_scatter_tensor_coalesced", outputs, [outputs, inputs, make_options("ReduceScatter", reduceOp=op)]
    outputs = inputs if name.endswith("_") else [each.clone(memory_format=torch.contiguous_format) for each in inputs]
    if op is None:
        return "broadcast", outputs, [outputs, make_options("Broadcast", rootRank=arguments[0])]
    if "coalesced" in name:
        return "allreduce_coalesced", outputs, [outputs, make_options("AllreduceCoalesced", reduceOp=op)]
    return "allreduce", outputs, [outputs, make_options("Allreduce", reduceOp=op)]
