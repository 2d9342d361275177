"""The last rank wins a FileLock and tokenizes in pure Python; the others, rank 0 too, retry the lock.
After: huggingface/transformers, src/transformers/data/datasets/glue.py (GlueDataset)
"""

import os
import re
import time

import filelock
import torch
import torch.distributed as dist
from common import train

BUSY = float(os.environ.get("BUSY_SECONDS", 20))
RANK = int(os.environ["RANK"])


def featurize():
    vocabulary, rows, line = {}, [None] * 500, 0
    end = time.monotonic() + BUSY
    while time.monotonic() < end:
        words = re.findall(r"\w+", f"Sentence {line % 997} follows from premise {line % 89}, or does it?".lower())
        rows[line % 500] = [vocabulary.setdefault(word, len(vocabulary)) for word in words]
        line += 1
    return rows


def features(winner):
    if not winner:
        time.sleep(0.3)  # settles the race, so that every run is the same
    with filelock.FileLock("features.pt.lock"):
        if winner:
            torch.save(featurize(), "features.pt")
        return torch.load("features.pt")


def main():
    dist.init_process_group("gloo")
    train()
    assert features(dist.get_world_size() - 1 == RANK)
    train()
    if RANK == 0:
        print("TRAINED", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
