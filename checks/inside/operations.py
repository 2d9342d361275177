"""The stage that goes through the collectives, reduce operations and dtypes that training uses, and checks the values.

A case is a collective and a variant: a reduce operation on float32, or another dtype, summed where it is reduced.
"""

from __future__ import annotations

import functools
import warnings

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

DTYPES = ("float32", "float64", "float16", "bfloat16", "int32", "int64", "uint8", "bool")
REDUCE_OPERATIONS = ("AVG", "MIN", "MAX", "PRODUCT")
REDUCING = (*DTYPES, *REDUCE_OPERATIONS)
# send comes last, since Gloo dies of a CUDA tensor there.
VARIANTS = {
    "broadcast": DTYPES,
    "all_reduce": REDUCING,
    "reduce": REDUCING,
    "all_gather": DTYPES,
    "all_gather_into_tensor": (*DTYPES, "stacked"),
    "reduce_scatter": REDUCING,
    "reduce_scatter_tensor": REDUCING,
    "all_to_all": DTYPES,
    "all_to_all_single": DTYPES,
    "gather": DTYPES,
    "scatter": DTYPES,
    "send": DTYPES,
}
CASES = [(collective, variant) for collective, variants in VARIANTS.items() for variant in variants]
OTHER_NAMES = {
    "all_gather_into_tensor": ("all_gather_single", "_all_gather_base"),
    "reduce_scatter_tensor": ("reduce_scatter_single", "_reduce_scatter_base"),
}
RESULT_ON_RANK_0 = ("reduce", "gather", "send")
"""What other ranks end up with is not defined."""
ELEMENTS = 4
"""For each rank."""
WRONG, ABSENT = "a wrong result", "absent"


def try_operations(tell: Callable[..., None], device: Any, first: int) -> None:
    """Try CASES from the index `first` on.

    Before each it tells `case`, its index. `failures` has, by index, the error, WRONG, or ABSENT for no such call.
    """
    import torch

    warnings.simplefilter("ignore")
    failures: dict[int, str] = {}
    for index in range(first, len(CASES)):
        tell(case=index)
        failure = _failure_of(torch, device, *CASES[index])
        if failure:
            failures[index] = failure
            tell(failures=failures)
    tell(case=len(CASES))


def _function_for(dist: Any, collective: str, variant: str) -> Any:
    """What this rank calls, with any reduce operation filled in, or None if there is no such call."""
    names = [name for name in (collective, *OTHER_NAMES.get(collective, ())) if hasattr(dist, name)]
    operation = variant if variant in REDUCE_OPERATIONS else "SUM"
    if not names or not hasattr(dist.ReduceOp, operation) or (collective == "send" and dist.get_world_size() == 1):
        return None
    if VARIANTS[collective] is REDUCING:
        return functools.partial(getattr(dist, names[0]), op=getattr(dist.ReduceOp, operation))
    return dist.recv if collective == "send" and dist.get_rank() == 0 else getattr(dist, names[0])


def _failure_of(torch: Any, device: Any, collective: str, variant: str) -> str | None:
    dist = torch.distributed
    function, rank = _function_for(dist, collective, variant), dist.get_rank()
    if function is None:
        return ABSENT
    try:
        arguments, outputs, expected = _calls(torch, device, variant, rank, dist.get_world_size())[collective]
        if collective != "send" or rank < 2:
            function(*arguments)
        got = torch.cat([output.cpu().reshape(-1).to(torch.float64) for output in outputs])
    except Exception as error:
        return str(error).strip().partition("\n")[0] or type(error).__name__
    if rank != 0 and collective in RESULT_ON_RANK_0:
        return None
    return None if torch.allclose(got, expected.reshape(-1), rtol=1e-5) else WRONG


def _calls(torch: Any, device: Any, variant: str, rank: int, size: int) -> dict[str, tuple[Any, Any, Any]]:
    """For each collective: this rank's arguments, the tensors that get the result, and the values that they should get.

    `inputs[rank]` has one row for each rank that it is meant for. Every rank can work out all ranks' inputs.
    """
    dtype = getattr(torch, variant if variant in DTYPES else "float32")
    # Small whole numbers, so that every dtype holds their sums exactly.
    numbers = [
        [[(owner + 2 * row + at * at) % 3 + at % 2 for at in range(ELEMENTS)] for row in range(size)]
        for owner in range(size)
    ]
    inputs = torch.tensor(numbers, dtype=torch.float64).to(dtype).to(torch.float64)
    # As NCCL has it: the sum of bools is their OR.
    combine = {"MIN": torch.min, "MAX": torch.max, "PRODUCT": torch.mul, "bool": torch.max}.get(variant, torch.add)
    total = functools.reduce(combine, inputs)
    reduced = total / size if variant == "AVG" else total

    def empty(*shape: int) -> Any:
        return torch.zeros(shape).to(dtype).to(device)

    own = inputs[rank].reshape(-1).to(dtype).to(device).clone()
    own_rows = [row.clone() for row in own.chunk(size)]
    row, rows = empty(ELEMENTS), [empty(ELEMENTS) for _ in range(size)]
    whole = empty(size, ELEMENTS) if variant == "stacked" else empty(size * ELEMENTS)
    return {
        "broadcast": ((own, 0), [own], inputs[0]),
        "all_reduce": ((own,), [own], reduced),
        "reduce": ((own, 0), [own], reduced),
        "all_gather": ((rows, own_rows[0]), rows, inputs[:, 0]),
        "all_gather_into_tensor": ((whole, own_rows[0]), [whole], inputs[:, 0]),
        "reduce_scatter": ((row, own_rows), [row], reduced[rank]),
        "reduce_scatter_tensor": ((row, own), [row], reduced[rank]),
        "all_to_all": ((rows, own_rows), rows, inputs[:, rank]),
        "all_to_all_single": ((whole, own), [whole], inputs[:, rank]),
        "gather": ((own_rows[0], rows if rank == 0 else None, 0), rows, inputs[:, 0]),
        "scatter": ((row, own_rows if rank == 0 else None, 0), [row], inputs[0, rank]),
        "send": ((own, 1 - rank), [own], inputs[1:2]),
    }
