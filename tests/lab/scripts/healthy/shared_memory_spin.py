"""The others spin with sched_yield on a shared-memory flag, then nap, while rank 0 prepares the next message.
After: vllm-project/vllm, vllm/distributed/device_communicators/shm_broadcast.py (SpinTimer, ShmRingBuffer)

A mapped file stands in for /dev/shm. The reader's wait follows the source; rank 0's work is invented.
"""

import mmap
import os
import time

import torch
import torch.distributed as dist
from common import train

BUSY = float(os.environ.get("BUSY_SECONDS", 20))
RANK = int(os.environ["RANK"])


def open_ring():
    if RANK == 0:
        with open("ring.bin", "wb") as file:
            file.write(bytes(4096))
    dist.barrier()
    with open("ring.bin", "r+b") as file:
        return mmap.mmap(file.fileno(), 0)


def send(ring):
    frame, end = torch.rand(1, 3, 360, 640), time.monotonic() + BUSY
    while time.monotonic() < end:  # a long video's frames are resized
        torch.nn.functional.interpolate(frame, size=(224, 224), mode="bicubic")
    ring[1:5] = b"step"
    ring[0] = 1


def receive(ring):
    eager_until = time.monotonic() + 10
    while not ring[0]:
        if time.monotonic() < eager_until:
            os.sched_yield()
        else:
            time.sleep(0.1)
    assert ring[1:5] == b"step"


def main():
    dist.init_process_group("gloo")
    train()
    ring = open_ring()
    if RANK == 0:
        send(ring)
    else:
        receive(ring)
    train()
    if RANK == 0:
        print("TRAINED", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
