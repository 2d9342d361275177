"""Rank 0 alone validates, fed by DataLoader workers; the others are already in the next epoch's all_reduce.
After: mlfoundations/open_clip, src/training/train.py (evaluate)
"""

import os
import time

import numpy as np
import torch
import torch.distributed as dist
from common import train

BUSY = float(os.environ.get("BUSY_SECONDS", 20))
RANK = int(os.environ["RANK"])


class Pictures(torch.utils.data.Dataset):
    def __len__(self):
        return 10**9

    def __getitem__(self, index):
        pixels = np.random.default_rng(index).random((256, 256))
        return np.abs(np.fft.rfft2(pixels))[:8, :8].astype("float32").ravel()


@torch.no_grad()
def validate():
    model, total = torch.nn.Linear(64, 10).eval(), 0.0
    end = time.monotonic() + BUSY
    for batch in torch.utils.data.DataLoader(Pictures(), batch_size=64, num_workers=2, collate_fn=np.stack):
        total += model(torch.from_numpy(batch)).mean().item()
        if time.monotonic() >= end:
            break
    return total


def main():
    dist.init_process_group("gloo")
    train()
    if RANK == 0:
        validate()
    train()
    if RANK == 0:
        print("TRAINED", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
