"""The function that the hook calls."""

from __future__ import annotations

import functools
import sys
from typing import Any, Callable


def fill_gloo_gaps(c10d: Any, folder: str, tell: Callable[..., None], after_import: Callable[..., None]) -> None:
    """Have Gloo's process groups do what NCCL's do, also for DDP and the functional collectives."""
    # The doctor imports this file at every start, and only a job that is patched needs the others.
    from .autograd import serve_autograd
    from .calls import METHODS, NEWER_NAMES, bindings, dist
    from .ddp import serve_ddp
    from .filler import Filler
    from .transfer import note_premul_factors
    from .wrapping import wrap

    filler = Filler(tell)
    for name in (*METHODS, *NEWER_NAMES):
        if hasattr(dist.ProcessGroup, name):
            usual_name = NEWER_NAMES.get(name, name)
            filler.gloo[usual_name] = getattr(dist.ProcessGroup, name)
            wrap(dist.ProcessGroup, name, functools.partial(filler.intercept, usual_name))
    if hasattr(dist.ProcessGroup, "_get_backend") and hasattr(dist.ProcessGroup, "_start_coalescing"):
        wrap(dist.ProcessGroup, "_start_coalescing", filler.start_coalescing)
        wrap(dist.ProcessGroup, "_end_coalescing", filler.end_coalescing)
    wrap(c10d, "_new_process_group_helper", filler.make_group)
    if hasattr(dist, "_make_nccl_premul_sum") and "__setstate__" not in vars(bindings().ReduceOp):
        note_premul_factors(filler.factors)
    serve_ddp(filler)
    for module, last_name, serve in (
        ("torch.distributed.nn.functional", "_AllReduce", functools.partial(serve_autograd, filler)),
        ("torch._dynamo", "disable", _hide_from_the_compiler),
    ):
        if hasattr(sys.modules.get(module), last_name):  # It is imported, and not only begun.
            serve(sys.modules[module])
        else:
            after_import(module, serve)


def _hide_from_the_compiler(dynamo: Any) -> None:
    """Have torch.compile run what is replaced here as it is, like the C++ that was there. Tracing it fails."""
    from .work import Work
    from .wrapping import replaced

    for owner, name in [*replaced, *((Work, name) for name in ("wait", "is_completed", "get_future", "result"))]:
        setattr(owner, name, dynamo.disable(getattr(owner, name)))
