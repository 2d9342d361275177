"""Making a call that Gloo lacks from those that it has."""

from __future__ import annotations

import functools
import weakref
from typing import TYPE_CHECKING, Any, Sequence

from .calls import Call, bindings, dist, leaves, make_options, torch
from .gaps import BOOL_SUM, PREMUL_SUM, SHAPES, has_shapes_for_gloo, holds_integers
from .work import Work, inference_mode, work_class
from .wrapping import wrap

if TYPE_CHECKING:
    from .filler import Filler


class Transfer:
    """Makes one call on copies in host memory, with the collectives, operations and dtypes that Gloo has.

    All of Gloo's calls are made at once, so they keep their order on every rank.
    """

    def __init__(self, filler: Filler, call: Call, gaps: Sequence[str]) -> None:
        self.filler, self.call, self.gaps, self.group = filler, call, gaps, call.group
        self.divides = call.op == "AVG" and bool(gaps)
        self.scales = self.divides or PREMUL_SUM in gaps
        self.options = self._options_for_gloo()
        self.handles: list[Any] = []
        self.results: list[tuple[Any, Any]] = []
        """Each output, with the tensor in host memory that will hold its values."""

    def _refuse(self, reason: str) -> RuntimeError:
        return RuntimeError(f"ddpdoctor can't supply this {self.call.method.call} on Gloo: {reason}.")

    def _options_for_gloo(self) -> Any:
        call = self.call
        if self.divides and torch.bool in call.dtypes:
            raise self._refuse("bools have no average, in NCCL either")
        if PREMUL_SUM in self.gaps and any(map(holds_integers, call.all)):
            raise self._refuse("PREMUL_SUM is for floating-point tensors, in NCCL too")
        if call.op not in ("", "SUM", "AVG", "PREMUL_SUM") and any(tensor.is_complex() for tensor in call.all):
            raise self._refuse(f"complex tensors have no {call.op}, in NCCL either")
        if self.scales:
            return make_options(call.method.options, call.options, reduceOp=dist.ReduceOp.SUM)
        return call.options

    def start(self, earlier: Sequence[Work]) -> Work:
        call, gaps = self.call, self.gaps
        if not call.method.has_peer and len(call.dtypes) > 1 and "coalesced" not in call.name:
            raise self._refuse("its tensors have different dtypes")
        with inference_mode(False):
            copies = [self._copied(each, role) for each, (role, _) in zip(call.tensors, call.method.tensors)]
            self.results = [] if call.only_contributes else list(zip(call.outputs, leaves(copies[0])))
            self._make_the_calls(copies)
        can_be_polled = bool(gaps) or not call.completes_only_in_wait
        return work_class()([*earlier, *self.handles], call.outputs, self._copy_back, can_be_polled=can_be_polled)

    def _make_the_calls(self, copies: Sequence[Any]) -> None:
        call = self.call
        if call.method.call in ("all_gather_into_tensor", "reduce_scatter_tensor"):
            self._flat_collective(*([each.view(-1) for each in leaves(side)] for side in copies))
        elif call.name == "alltoall":
            self._all_to_all(*copies)
        elif call.name == "gather_single":
            self._gather_single(*copies)
        elif call.name == "reduce_scatter":
            self._reduce_scatter(self._only(copies[0]), self._only(copies[1]))
        elif call.name == "allgather" and not has_shapes_for_gloo(call):
            self._all_gather(self._only(copies[0]), self._only(copies[1]), is_even=SHAPES not in self.gaps)
        else:
            options = [] if self.options is None else [self.options]
            self._issue(call.name, *copies, *options, *call.rest, **call.named)

    def _only(self, per_device: Sequence[Any]) -> Any:
        if len(per_device) != 1:
            raise self._refuse("it has tensors for several devices of one process")
        return per_device[0]

    def _issue(self, name: str, *positional: Any, **named: Any) -> None:
        self.handles.append(self.filler.gloo[name](self.group, *positional, **named))

    def _copied(self, value: Any, role: str) -> Any:
        """Copy tensors to host memory, in a dtype that Gloo has and that holds their values."""
        if isinstance(value, (list, tuple)):
            return [self._copied(each, role) for each in value]
        dtype = self._dtype_for_gloo(value.dtype)
        if value.is_sparse:
            return value.detach().to("cpu", dtype, copy=True)
        # The copy is contiguous, so the ranks' elements are paired by their index, whatever each rank's strides are.
        copy = torch.empty(value.shape, dtype=dtype, device="cpu")
        if role != "output":
            copy.copy_(value.detach())
        elif value.is_cuda:  # Kernels that were launched before this call may still use it.
            torch.cuda.current_stream(value.device).synchronize()
        copy = torch.view_as_real(copy) if copy.is_complex() else copy
        return copy.mul_(self._factor()) if PREMUL_SUM in self.gaps and role != "output" else copy

    def _dtype_for_gloo(self, dtype: Any) -> Any:
        if dtype == torch.bool and BOOL_SUM in self.gaps:
            return torch.int32  # It counts the ranks that have True. Copying the count back makes it a bool.
        is_too_narrow = self.scales and dtype in (torch.half, torch.bfloat16)  # For the sum on the way to a mean.
        return carrier_dtype(dtype) if self.gaps and (self.filler.gaps.dtype_gap(dtype) or is_too_narrow) else dtype

    def _factor(self) -> Any:
        options: Any = self.call.options
        can_be_read = "__setstate__" in vars(bindings().ReduceOp)
        factor = options.reduceOp.__getstate__()[1] if can_be_read else self.filler.factors.get(options)
        if factor is None:
            raise self._refuse("this torch doesn't give PREMUL_SUM's factor back")
        factor = factor[0] if isinstance(factor, list) else factor
        return factor.item() if isinstance(factor, torch.Tensor) else factor

    def _flat_collective(self, outputs: list[Any], inputs: list[Any]) -> None:
        gathers, size = self.call.method.call == "all_gather_into_tensor", self.group.size()
        pairs = list(zip(outputs, inputs) if gathers else zip(inputs, outputs))
        for whole, part in pairs:
            if whole.numel() != part.numel() * size:
                raise self._refuse(f"{whole.numel()} elements are not {size} times {part.numel()}")
        if not self.gaps:  # Ranks that need no copies call Gloo's own, so this one must too.
            sides = (outputs, inputs) if "coalesced" in self.call.name else (outputs[0], inputs[0])
            self._issue(self.call.name, *sides, self.options)
            return
        for whole, part in pairs:
            pieces = whole.view(size, part.numel()).unbind()
            if gathers:
                self._all_gather(pieces, part, is_even=True)
            else:
                self._reduce_all_and_keep(whole, pieces)

    def _reduce_scatter(self, output: Any, inputs: Sequence[Any]) -> None:
        if len(inputs) != self.group.size() or inputs[self.group.rank()].numel() != output.numel():
            raise self._refuse("it needs an input for each rank, and an output of the size of its own")
        flat = [each.view(-1) for each in inputs]
        if not self.gaps:
            self._issue("reduce_scatter", [output.view(-1)], [flat], self.options)
        else:
            whole = torch.cat(flat)
            self._reduce_all_and_keep(whole, whole.split([each.numel() for each in flat]))

    def _reduce_all_and_keep(self, whole: Any, pieces: Sequence[Any]) -> None:
        self._issue("allreduce", [whole], make_options("Allreduce", self.options))
        index = len(self.handles) - 1  # Each output takes one all-reduce.
        self.results[index] = (self.call.outputs[index], pieces[self.group.rank()])

    def _all_gather(self, outputs: Sequence[Any], input: Any, is_even: bool) -> None:
        if len(outputs) != self.group.size() or outputs[self.group.rank()].numel() != input.numel():
            raise self._refuse("it needs an output for each rank, and an input of the size of its own")
        flat = [each.view(-1) for each in outputs]
        if is_even:
            self._issue("allgather", [flat], [input.view(-1)])
            return
        flat[self.group.rank()].copy_(input.view(-1))
        for rank, each in enumerate(flat):
            self._issue("broadcast", [each], make_options("Broadcast", self.options, rootRank=rank))

    def _gather_single(self, output: Any, input: Any) -> None:
        outputs, size = [], self.group.size()
        if self.options.rootRank == self.group.rank():
            if output.numel() != input.numel() * size:
                raise self._refuse(f"{output.numel()} elements are not {size} times {input.numel()}")
            outputs = [list(output.view(size, input.numel()).unbind())]
        else:
            self.results = []
        self._issue("gather", outputs, [input.view(-1)], self.options)

    def _all_to_all(self, outputs: Sequence[Any], inputs: Sequence[Any]) -> None:
        if not len(outputs) == len(inputs) == self.group.size():
            raise self._refuse("it needs an input and an output for each rank")
        sizes = [[each.numel() for each in tensors] for tensors in (outputs, inputs)]
        received = outputs[0].new_empty(sum(sizes[0]))
        self._issue("alltoall_base", received, torch.cat([each.view(-1) for each in inputs]), *sizes, self.options)
        self.results = list(zip(self.call.outputs, received.split(sizes[0])))

    def _copy_back(self) -> None:
        per_rank = len(self.call.all) if self.call.name in ("allreduce", "reduce") else 1
        with inference_mode(True):
            for output, values in self.results:
                if self.divides:
                    values = _divided(values, self.group.size() * per_rank)
                if output.is_complex() and not values.is_complex():
                    values = torch.view_as_complex(values.view(values.numel() // 2, 2))
                if output.is_sparse:
                    output.copy_(values)
                else:  # As with NCCL, autograd doesn't count this as a change.
                    output.data.copy_(values.view(output.shape))


def carrier_dtype(dtype: Any) -> Any:
    """A dtype that every Gloo has, and that holds all values of this bool or narrow floating-point one."""
    return torch.uint8 if dtype == torch.bool else torch.float32


def _divided(total: Any, count: int) -> Any:
    """Divide as NCCL does: integers in their own dtype, and rounded towards zero."""
    if total.is_floating_point():
        return total.div_(count)
    return torch.div(total.long(), count, rounding_mode="trunc")


def note_premul_factors(factors: weakref.WeakKeyDictionary[Any, Any]) -> None:
    """Follow PREMUL_SUM's factor into the options, since torch 1.13 offers no way to read it."""
    made: dict[int, Any] = {}

    def make(original: Any, factor: Any) -> Any:
        op = original(factor)
        made[id(op)] = factor
        weakref.finalize(op, made.pop, id(op))
        return op

    def set_op(original: Any, options: Any, op: Any) -> None:
        original.fset(options, op)
        factors[options] = made.get(id(op))

    wrap(dist, "_make_nccl_premul_sum", make)
    for kind in ("Allreduce", "AllreduceCoalesced", "Reduce", "ReduceScatter"):
        options = getattr(bindings(), f"{kind}Options")
        options.reduceOp = property(options.reduceOp.fget, functools.partial(set_op, options.reduceOp))
