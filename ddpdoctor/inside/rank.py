"""One rank of a trial. Each stage is told before it starts, since the process may not survive it."""

from __future__ import annotations

import faulthandler
import os
import runpy
import sys
import threading
import time
from typing import Any, Callable, Iterator

# 4 bytes and 4 MB of float32. The best of three times counts: NCCL connects at first use, and a machine may be busy.
ELEMENT_COUNTS = (1, *[1024 * 1024] * 3)
# Small periods keep every sum exact in float32, for up to 25,000 ranks.
POSITION_PERIOD = 13
RANK_PERIOD = 97


def run(tell: Callable[..., None], plan: dict[str, Any]) -> None:
    """Take one rank through every stage of the trial."""
    import torch
    import torch.distributed as dist

    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    torch.set_num_threads(1)

    tell(stage="device", rank=rank)
    device = _use_device(torch, plan)

    tell(stage="store")
    _join(tell, dist, plan, rank, world_size)

    tell(stage="all-reduce", backend=str(dist.get_backend()))
    # Every rank does every all-reduce, so that one with a wrong sum doesn't strand the others.
    mistakes, timings = zip(*(_all_reduce(tell, torch, device, size, rank, world_size) for size in ELEMENT_COUNTS))
    tell(all_reduce_seconds=min(timings[1:]))
    if any(mistakes):
        tell(wrong_sum=next(filter(None, mistakes)))
        return
    for extra in plan["extras"]:
        if extra["stage"]:
            tell(stage=extra["stage"])
        runpy.run_path(extra["file"])[extra["function"]](tell, device, *extra["arguments"])

    tell(stage="shutdown")
    dist.destroy_process_group()


def launch(tell: Callable[..., None], module: str, arguments: list[str]) -> None:
    """Run torchrun or its ancestor, as `python -m` would."""
    sys.argv = [module, *arguments]
    tell(stage="store")
    try:
        runpy.run_module(module, run_name="__main__", alter_sys=True)
    except SystemExit as exit:
        if exit.code:
            raise


def hand_over(tell: Callable[..., None]) -> None:
    """Tell the variables that the launcher gave this rank, and hold its place while another process does its work."""
    tell(variables=dict(os.environ))
    faulthandler.cancel_dump_traceback_later()  # That one writes its stacks to the same file.
    threading.Event().wait()


def _use_device(torch: Any, plan: dict[str, Any]) -> Any:
    device = torch.device("cpu")
    if plan["device"] != "cpu":
        local_rank = int(os.environ.get("LOCAL_RANK") or sys.argv[-2].rpartition("=")[2])
        device = torch.device(plan["device"], plan["device_indexes"][local_rank])
        getattr(torch, plan["device"]).set_device(device)
        # From torch 2.15 an NCCL group takes the GPU that this names. Passing `device_id` instead would start NCCL in
        # another way than most jobs do.
        os.environ["LOCAL_RANK"] = str(device.index)
    total = (torch.ones(8, device=device) * 2).sum().item()
    if total != 16:
        raise ArithmeticError(f"a kernel on {device} summed eight twos to {total}")
    return device


def _join(tell: Callable[..., None], dist: Any, plan: dict[str, Any], rank: int, world_size: int) -> None:
    """Make the call that a training script makes, and tell when its rendezvous is over."""
    if plan["store_prefix"]:
        # Keys under the default prefix would outlive this group and break the script's own.
        address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        store = dist.PrefixStore(plan["store_prefix"], dist.TCPStore(address, port, world_size, False))
        tell(stage="process-group")
        dist.init_process_group(plan["backend"], store=store, rank=rank, world_size=world_size)
        return
    rendezvous = dist.distributed_c10d.rendezvous

    def rendezvous_then_tell(*arguments: Any, **options: Any) -> Iterator[Any]:
        for met in rendezvous(*arguments, **options):
            tell(stage="process-group")
            yield met

    dist.distributed_c10d.rendezvous = rendezvous_then_tell
    dist.init_process_group(plan["backend"], init_method=plan["init_method"], rank=rank, world_size=world_size)


def _all_reduce(
    tell: Callable[..., None], torch: Any, device: Any, elements: int, rank: int, world_size: int
) -> tuple[str, float]:
    """Sum a tensor over all ranks. Return what is wrong with the result, or "", and the seconds that it took."""
    tell(bytes=elements * 4)
    period = torch.arange(1, POSITION_PERIOD + 1, dtype=torch.float32)
    pattern = period.repeat(elements // POSITION_PERIOD + 1)[:elements]
    tensor = (pattern * (rank % RANK_PERIOD + 1)).to(device)
    started = time.perf_counter()
    torch.distributed.all_reduce(tensor)
    got = tensor.cpu()
    seconds = round(time.perf_counter() - started, 6)
    tell(all_reduce_seconds=seconds)
    expected = pattern * sum(each % RANK_PERIOD + 1 for each in range(world_size))
    if torch.equal(got, expected):
        return "", seconds
    wrong = (got != expected).nonzero()
    first = int(wrong[0])
    return (
        f"{len(wrong)} of {elements} elements are wrong; "
        f"element {first} is {got[first].item():g} and should be {expected[first].item():g}"
    ), seconds
