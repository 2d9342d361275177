"""Rank 0 polls for a rollout file from a producer outside the job; the others poll for their share from rank 0.
After: PrimeIntellect-ai/prime-rl, src/prime_rl/transport/filesystem.py and src/prime_rl/trainer/rl/data.py

The service plays the producer, so it must see the working folder.
"""

import os
import pathlib
import tempfile
import time

import torch.distributed as dist
from common import ask_service, train

BUSY = float(os.environ.get("BUSY_SECONDS", 20))
RANK = int(os.environ["RANK"])


def read_when_there(path):
    while not path.exists():
        time.sleep(1)
    return path.read_bytes()


def deal_out(folder):
    ask_service("/rollouts", seconds=BUSY, folder=folder)
    batch, world = read_when_there(folder / "rollouts.bin"), dist.get_world_size()
    for rank in range(world):
        (folder / "share.part").write_bytes(batch[rank::world])
        (folder / "share.part").rename(folder / f"share{rank}.bin")


def main():
    dist.init_process_group("gloo")
    train()
    box = [os.path.abspath(tempfile.mkdtemp(prefix="step-", dir=".")) if RANK == 0 else None]
    dist.broadcast_object_list(box, src=0)
    folder = pathlib.Path(box[0])
    if RANK == 0:
        deal_out(folder)
    assert read_when_there(folder / f"share{RANK}.bin")
    train()
    if RANK == 0:
        print("TRAINED", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
