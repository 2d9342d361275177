"""The methods of `ProcessGroup`, and one call of one of them."""

from __future__ import annotations

import sys
from typing import Any, Iterator, NamedTuple, Sequence

torch: Any = sys.modules.get("torch")
dist: Any = sys.modules.get("torch.distributed")


class Method(NamedTuple):
    """A method of `ProcessGroup`."""

    call: str
    """The function of torch.distributed that calls it."""
    tensors: tuple[tuple[str, int], ...]
    """Its first arguments: whether each is an "input", an "output" or both ("tensor"), and how deep it is in lists."""
    options: str = ""
    """The class of its options, without "Options"."""
    short_form: tuple[str, ...] = ()
    """The options that its other form takes as arguments."""
    has_peer: bool = False
    """It is a send or a receive, which moves bytes of any dtype and is in no order with the collectives."""


FLAT, LISTS = (("output", 0), ("input", 0)), (("output", 1), ("input", 1))
GATHERS, SCATTERS = (("output", 2), ("input", 1)), (("output", 1), ("input", 2))
METHODS = {
    "barrier": Method("barrier", ()),
    "broadcast": Method("broadcast", (("tensor", 1),), "Broadcast", ("rootRank",)),
    "allreduce": Method("all_reduce", (("tensor", 1),), "Allreduce", ("reduceOp",)),
    "allreduce_coalesced": Method("all_reduce_coalesced", (("tensor", 1),), "AllreduceCoalesced"),
    "reduce": Method("reduce", (("tensor", 1),), "Reduce", ("rootRank", "reduceOp")),
    "allgather": Method("all_gather", GATHERS, "Allgather"),
    "allgather_coalesced": Method("all_gather_coalesced", GATHERS, "Allgather"),
    "_allgather_base": Method("all_gather_into_tensor", FLAT, "Allgather"),
    "allgather_into_tensor_coalesced": Method("all_gather_into_tensor", LISTS, "Allgather"),
    "gather": Method("gather", GATHERS, "Gather", ("rootRank",)),
    "gather_single": Method("gather_single", FLAT, "Gather"),
    "scatter": Method("scatter", SCATTERS, "Scatter", ("rootRank",)),
    "reduce_scatter": Method("reduce_scatter", SCATTERS, "ReduceScatter", ("reduceOp",)),
    "_reduce_scatter_base": Method("reduce_scatter_tensor", FLAT, "ReduceScatter"),
    "reduce_scatter_tensor_coalesced": Method("reduce_scatter_tensor", LISTS, "ReduceScatter"),
    "alltoall": Method("all_to_all", LISTS, "AllToAll"),
    "alltoall_base": Method("all_to_all_single", FLAT),
    "send": Method("send", (("input", 1),), has_peer=True),
    "recv": Method("recv", (("output", 1),), has_peer=True),
    "recv_anysource": Method("recv", (("output", 1),), has_peer=True),
}
NEWER_NAMES = {
    "all_gather_single": "_allgather_base",
    "all_gather_single_coalesced": "allgather_into_tensor_coalesced",
    "reduce_scatter_single": "_reduce_scatter_base",
    "reduce_scatter_single_coalesced": "reduce_scatter_tensor_coalesced",
    "all_to_all_single": "alltoall_base",
}
OPTION_KEYWORDS = {"root": "rootRank", "op": "reduceOp", "timeout": "timeout"}


class Call:
    """One call of a method, with its arguments in the long form."""

    def __init__(self, name: str, group: Any, positional: Sequence[Any], named: dict[str, Any]) -> None:
        self.name, self.group, self.method = name, group, METHODS[name]
        self.named, count = dict(named), len(self.method.tensors)
        self.tensors, self.rest = list(positional[:count]), list(positional[count:])
        for role, _ in self.method.tensors[len(self.tensors) :]:
            self.tensors.append(self.named.pop(next(key for key in self.named if key.startswith(role))))
        self.tensors = [_nested(each, depth) for each, (_, depth) in zip(self.tensors, self.method.tensors)]
        self.options = self._take_options() if self.method.options else None
        op = getattr(self.options, "reduceOp", "")
        self.op = str(getattr(op, "op", op)).rpartition(".")[2]
        self.all = list(leaves(self.tensors))
        self.dtypes = {tensor.dtype for tensor in self.all}
        self.outputs = list(leaves(self.tensors[:1])) if count and self.method.tensors[0][0] != "input" else []

    def _take_options(self) -> Any:
        if self.rest and type(self.rest[0]).__name__.endswith("Options"):
            return self.rest.pop(0)
        if "opts" in self.named:
            return self.named.pop("opts")
        given = dict(zip((*self.method.short_form, "timeout"), self.rest))
        given.update({OPTION_KEYWORDS[key]: value for key, value in self.named.items()})
        self.rest, self.named = [], {}
        return make_options(self.method.options, **given)

    @property
    def completes_only_in_wait(self) -> bool:
        """Whether Gloo's Work for it has no future, and is never completed until it is waited for."""
        return self.method.has_peer or self.method.call.startswith("reduce_scatter")

    @property
    def only_contributes(self) -> bool:
        """Whether it is a reduce to another rank."""
        return self.name == "reduce" and bool(self.options and self.options.rootRank != self.group.rank())


def _nested(value: Any, depth: int) -> Any:
    """Put a short form's tensor, or list of tensors, into as many lists as the long form has."""
    inner = value
    while isinstance(inner, (list, tuple)):
        if not inner:
            return value
        inner, depth = inner[0], depth - 1
    return [value] if depth > 0 else value


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, (list, tuple)):
        for each in value:
            yield from leaves(each)
    elif isinstance(value, torch.Tensor):
        yield value
    else:
        raise TypeError("not a tensor")


def make_options(kind: str, like: Any = None, **given: Any) -> Any:
    """Make options of a kind such as "Allreduce", or None if this torch has no such class."""
    if not hasattr(bindings(), f"{kind}Options"):
        return None
    options = getattr(bindings(), f"{kind}Options")()
    inherited = {name: getattr(like, name, None) for name in ("rootRank", "rootTensor", "reduceOp", "timeout")}
    for name, value in {**inherited, **given}.items():
        if value is not None and hasattr(options, name):
            setattr(options, name, value)
    return options


def bindings() -> Any:
    """The module of torch.distributed's C++ classes."""
    return sys.modules.get("torch._C._distributed_c10d", dist)


def is_gloo(group: Any, device: Any) -> bool:
    """Whether Gloo serves that device in this group, also under TORCH_DISTRIBUTED_DEBUG's wrapper."""
    try:
        backend = group._get_backend(device) if hasattr(group, "_get_backend") else group
        return isinstance(backend, getattr(bindings(), "ProcessGroupGloo", ())) or backend._get_backend_name() == "gloo"
    except (AttributeError, RuntimeError):
        return False
