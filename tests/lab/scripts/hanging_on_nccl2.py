"""Ranks on torch 2.15 or newer, of which rank 1 calls all_reduce with another size: `hanging_on_nccl2.py BACKEND`.

For "nccl", a mock takes the place of torch's ProcessGroupNCCL2. It has that name and sends over Gloo, so torch's real
hook records it, in the flight recorder that the real backend gets.
"""

import sys

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend


class MockNccl2(Backend):
    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self.gloo = dist.ProcessGroupGloo(store, rank, size, timeout)

    def getBackendName(self):
        return "nccl2"

    def allreduce(self, tensors, options):
        return self.gloo.allreduce(tensors, options)


if sys.argv[1] == "nccl":
    dist.Backend.register_backend("nccl", MockNccl2, devices=["cpu"])
dist.init_process_group("cpu:nccl" if sys.argv[1] == "nccl" else "gloo")
dist.all_reduce(torch.ones(1))
dist.all_reduce(torch.ones((3 if dist.get_rank() == 1 else 6) << 20))  # at: size
dist.all_reduce(torch.ones(1))
