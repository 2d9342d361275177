"""Two ranks that compute on the CPU for some seconds: `computing.py SECONDS THREADS WORK`.

WORK is "matmul", which uses torch's threads, or "python", which leaves them idle.
"""

import os
import sys
import time

import torch
import torch.distributed as dist

seconds, threads, work = float(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
dist.init_process_group("gloo")
torch.set_num_threads(threads)
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(4))))
batch, go_on, steps = torch.ones(256, 256), torch.ones(1), 0
model(batch).sum().backward()
end = time.monotonic() + seconds
while go_on:
    if work == "matmul":
        model(batch).sum().backward()
    else:
        sum(range(200_000))
    steps += 1
    go_on = torch.tensor([float(time.monotonic() < end)])
    dist.all_reduce(go_on, dist.ReduceOp.MIN)
os.write(1, f"{steps} steps\n".encode())
dist.destroy_process_group()
