"""A small training script that knows nothing of the doctor. It prints each rank's weights at the end.

It is one rank under a launcher, or with --spawn starts two itself. Without --ddp it sums the gradients by hand,
which starts three times as fast.
"""

import argparse
import gc
import os
import sys

import torch
import torch.distributed as dist


def train(rank, given):
    world_size = int(os.environ.get("WORLD_SIZE", 2))
    dist.init_process_group(given.backend, init_method=given.init_method, rank=rank, world_size=world_size)
    torch.manual_seed(0)
    layer = torch.nn.Linear(3, 1, bias=False)
    model = torch.nn.parallel.DistributedDataParallel(layer) if given.ddp else layer
    before = layer.weight.tolist()
    torch.manual_seed(rank)
    for _ in range(3):
        model(torch.randn(4, 3)).pow(2).sum().backward()
        if not given.ddp:
            dist.all_reduce(layer.weight.grad)
        layer.weight.data -= 0.01 * layer.weight.grad
        layer.weight.grad = None
    assert layer.weight.tolist() != before
    sys.stdout.write(f"rank {rank} trained to {layer.weight.tolist()}\n")
    sys.stdout.flush()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("backend")
    parser.add_argument("init_method", nargs="?", default="env://")
    parser.add_argument("--spawn", action="store_true")
    parser.add_argument("--ddp", action="store_true")
    parser.add_argument("--local_rank", "--local-rank")
    arguments = parser.parse_args()
    if arguments.spawn:
        torch.multiprocessing.spawn(train, (arguments,), nprocs=2)
    else:
        train(int(os.environ["RANK"]), arguments)
gc.freeze()  # Or the exit takes a third of the CPU time.
