"""Rank 0 shuffles the data order inside numpy, with no I/O, then stores it in a memmap; the others sit in a barrier.
After: allenai/OLMo, olmo/data/iterable_dataset.py (_build_and_save_global_indices)

Many shuffles of a small array stand in for one shuffle of billions of entries.
"""

import os
import time

import numpy as np
import torch.distributed as dist
from common import train

BUSY = float(os.environ.get("BUSY_SECONDS", 20))
RANK = int(os.environ["RANK"])


def write_order():
    order = np.arange(4_000_000, dtype=np.uint32)
    generator = np.random.default_rng(0)
    end = time.monotonic() + BUSY
    while time.monotonic() < end:
        generator.shuffle(order)
    mapped = np.memmap("order.bin", dtype=order.dtype, mode="w+", shape=order.shape)
    np.copyto(mapped, order)
    mapped.flush()


def main():
    dist.init_process_group("gloo")
    train()
    if RANK == 0:
        write_order()
    dist.barrier()
    assert np.memmap("order.bin", dtype=np.uint32, mode="r").size
    train()
    if RANK == 0:
        print("TRAINED", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
