"""Rank 0 polls for a rollout file from a producer outside the job; the others poll for their share from rank 0.
After: PrimeIntellect-ai/prime-rl, src/prime_rl/transport/filesystem.py and src/prime_rl/trainer/rl/data.py

The service plays the producer, so it must see the working folder.
"""

import http.client
import os
import pathlib
import tempfile
import time
import urllib.parse

import torch
import torch.distributed as dist

BUSY = float(os.environ.get("BUSY_SECONDS", 20))
RANK = int(os.environ["RANK"])
PORT = int(os.environ["SERVICE_PORT"])


def train():
    for _ in range(5):
        dist.all_reduce(torch.ones(64))


def ask_service(path, **query):
    link = http.client.HTTPConnection("127.0.0.1", PORT)
    link.request("GET", path + "?" + urllib.parse.urlencode(query))
    answer = link.getresponse()
    assert answer.status == 200, answer.status
    text = answer.read().decode()
    link.close()
    return text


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
