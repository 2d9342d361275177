"""Before init_process_group, rank 0 fills a cache of small files; the others block on a TCPStore key.
After: prism-science/WaterFlow, src/distributed.py (run_once_on_main)
"""

import datetime
import os
import time

import torch
import torch.distributed as dist
from common import train

BUSY = float(os.environ.get("BUSY_SECONDS", 20))
RANK = int(os.environ["RANK"])


def fill_cache():
    os.makedirs("cache", exist_ok=True)
    end, done = time.monotonic() + BUSY, 0
    while time.monotonic() < end:
        atoms = torch.rand(1500, 3)
        nearest = torch.cdist(atoms, atoms).topk(4, largest=False).indices
        torch.save(nearest.short(), f"cache/{done % 200}.pt")
        done += 1


def main():
    patience = datetime.timedelta(seconds=BUSY + 1800)
    store, _, world = next(dist.rendezvous("env://", timeout=patience))
    if RANK == 0:
        fill_cache()
        store.set("cache-ready", "yes")
    else:
        store.wait(["cache-ready"], patience)
    dist.init_process_group("gloo", store=dist.PrefixStore("job", store), rank=RANK, world_size=world)
    train()
    if RANK == 0:
        print("TRAINED", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
