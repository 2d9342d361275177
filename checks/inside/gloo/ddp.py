"""Filling the gaps that DistributedDataParallel runs into in C++."""

from __future__ import annotations

import weakref
from typing import Any, Callable, Iterator, Sequence

from .calls import dist, is_gloo, leaves, torch
from .filler import Filler
from .gaps import CUDA_FUTURES, FUTURES
from .transfer import carrier_dtype
from .work import Work
from .wrapping import wrap

PYTHON_GROUPS_CARRY_DDP = (1, 13)


def serve_ddp(filler: Filler) -> None:
    """Wrap the two ways in which DDP uses a group from C++, where the group's Python methods are passed by."""
    proxies: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
    hooks_to_add: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

    def broadcast(original: Any, *positional: Any, **named: Any) -> None:
        arguments = {**dict(zip(("process_group", "tensors", "buffer_size", "src"), positional)), **named}
        group, tensors = arguments["process_group"], arguments["tensors"]
        lacking = {dtype: filler.gaps.dtype_gap(dtype) for dtype in {each.dtype for each in tensors}}
        if not (any(lacking.values()) and is_gloo(group, tensors[0].device)):
            original(*positional, **named)
            return
        for gap in filter(None, lacking.values()):
            filler.tell(gap, "DistributedDataParallel")
        filler.require_agreement()
        carriers = [each.detach().to(carrier_dtype(each.dtype)) if lacking[each.dtype] else each for each in tensors]
        original(
            group, carriers, *positional[2:], **{key: named[key] for key in named if key in ("buffer_size", "src")}
        )
        for tensor, carrier in zip(tensors, carriers):
            if carrier is not tensor:
                tensor.data.copy_(carrier)

    def make_reducer(original: Any, reducer: Any, *positional: Any, **named: Any) -> None:
        group = next((each for each in positional if isinstance(each, dist.ProcessGroup)), None)
        tensors = list(leaves(positional[:1]))
        gaps = set(_reducers_gaps(filler, tensors)) if group and tensors and is_gloo(group, tensors[0].device) else ()
        for gap in gaps:
            filler.tell(gap, "DistributedDataParallel")
        if gaps and filler.gaps.release >= PYTHON_GROUPS_CARRY_DDP:
            proxies[reducer] = _proxy_for(group)  # C++ doesn't keep the Python object alive.
            positional = tuple(proxies[reducer] if each is group else each for each in positional)
        elif gaps:
            hooks_to_add[reducer] = group
        original(reducer, *positional, **named)

    def change_group(original: Any, reducer: Any, group: Any) -> None:
        if reducer in proxies:
            group = proxies[reducer] = _proxy_for(group)
        original(reducer, group)

    def prepare(original: Any, reducer: Any, *positional: Any) -> Any:
        """A reducer takes one hook, so ours is added only once the user has had the chance."""
        if reducer in hooks_to_add:
            dist._register_comm_hook(reducer, hooks_to_add[reducer], _average_bucket)
        return original(reducer, *positional)

    def add_hook(original: Any, reducer: Any, *positional: Any) -> None:
        hooks_to_add.pop(reducer, None)
        original(reducer, *positional)

    def keep_work(original: Any, reducer: Any, work: Any, *positional: Any) -> None:
        original(reducer, work.for_cpp() if isinstance(work, Work) else work, *positional)

    wrappers: list[tuple[Any, str, Callable[..., Any]]] = [
        (dist, "_broadcast_coalesced", broadcast),
        (dist.Reducer, "__init__", make_reducer),
        (dist.Reducer, "_update_process_group", change_group),
        (dist.Reducer, "_set_forward_pass_work_handle", keep_work),
    ]
    if filler.gaps.release < PYTHON_GROUPS_CARRY_DDP and hasattr(dist, "_register_comm_hook"):
        wrappers += [(dist.Reducer, "prepare_for_backward", prepare)]
        wrappers += [(dist, name, add_hook) for name in ("_register_comm_hook", "_register_builtin_comm_hook")]
    for owner, name, wrapper in wrappers:
        if hasattr(owner, name):
            wrap(owner, name, wrapper)


def _reducers_gaps(filler: Filler, parameters: Sequence[Any]) -> Iterator[str]:
    for each in parameters:
        yield from filter(None, (filler.gaps.dtype_gap(each.dtype), filler.gaps.device_gap("allreduce", each)))
        # Gloo's futures order its copy to the GPU before the default stream's work only.
        is_at_risk = each.is_cuda and FUTURES in filler.gaps.has and CUDA_FUTURES not in filler.gaps.has
        if is_at_risk and torch.cuda.current_stream(each.device) != torch.cuda.default_stream(each.device):
            yield CUDA_FUTURES


def _proxy_for(group: Any) -> Any:
    """A group for DDP's reducer, whose calls come back to Python and go to the wrapped methods of `group`."""

    def forward(name: str) -> Any:
        def method(_: Any, *positional: Any) -> Any:
            work = getattr(group, name)(*positional)
            return work.for_cpp() if isinstance(work, Work) else work

        return method

    methods = {name: forward(name) for name in ("allreduce", "broadcast")}
    # Under the name "gloo", DDP's logger would take it for Gloo's own class.
    members = {**methods, "getBackendName": lambda _: "ddpdoctor-gloo"}
    return type("GroupForDdp", (dist.ProcessGroup,), members)(group.rank(), group.size())


def _average_bucket(group: Any, bucket: Any) -> Any:
    """The communication hook that does what DDP does without one, in the forms of torch 1.7 to 1.12."""
    if hasattr(bucket, "buffer"):
        return group.allreduce([bucket.buffer().div_(group.size())]).get_future().then(lambda done: done.wait()[0])
    tensor = bucket.get_tensor() if hasattr(bucket, "get_tensor") else bucket.get_tensors()[0]
    return group.allreduce([tensor.div_(group.size())]).get_future()
