"""A small DDP training script that knows nothing of the doctor. It prints each rank's weights at the end.

train.py BACKEND [INIT_METHOD]            one rank, under a launcher
train.py --spawn BACKEND [INIT_METHOD]    starts two ranks itself
"""

import argparse
import os
import sys

import torch
import torch.distributed as dist


def train(rank, backend, init_method):
    dist.init_process_group(
        backend, init_method=init_method, rank=rank, world_size=int(os.environ.get("WORLD_SIZE", 2))
    )
    torch.manual_seed(rank)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 1))
    before = model.module.weight.tolist()
    for _ in range(3):
        model(torch.randn(4, 3)).pow(2).sum().backward()
        for parameter in model.parameters():
            parameter.data -= 0.01 * parameter.grad
            parameter.grad = None
    assert model.module.weight.tolist() != before
    sys.stdout.write(f"rank {rank} trained to {model.module.weight.tolist()}\n")
    sys.stdout.flush()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("backend")
    parser.add_argument("init_method", nargs="?", default="env://")
    parser.add_argument("--spawn", action="store_true")
    parser.add_argument("--local_rank", "--local-rank")
    given = parser.parse_args()
    if given.spawn:
        torch.multiprocessing.spawn(train, (given.backend, given.init_method), nprocs=2)
    else:
        train(int(os.environ["RANK"]), given.backend, given.init_method)
