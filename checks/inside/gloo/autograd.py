"""The collective of torch.distributed.nn.functional whose backward pass refuses every backend but NCCL."""

from __future__ import annotations

from typing import Any

from .calls import dist, is_gloo
from .filler import Filler
from .gaps import GATHER_BACKWARD
from .wrapping import wrap


def serve_autograd(filler: Filler, functional: Any) -> None:
    """Give `_all_gather_base` its gradient, which is the reduce-scatter of the output's gradient."""

    def backward(original: Any, context: Any, gradient: Any) -> Any:
        group = context.group or dist.group.WORLD
        if not is_gloo(group, gradient.device):
            return original(context, gradient)
        filler.tell(GATHER_BACKWARD, "_all_gather_base")
        own = gradient.new_empty((len(gradient) // group.size(), *gradient.shape[1:]))
        group._reduce_scatter_base(own, gradient.contiguous()).wait()
        return None, own, None

    if hasattr(functional, "_AllGatherBase"):
        wrap(functional._AllGatherBase, "backward", backward)
