"""Each rank reads a checkpoint from a CLI's stdout into memory; the last rank's is slow, the others wait in all_reduce.
After: mlfoundations/open_lm, open_lm/file_utils.py (_pt_load_s3_cp)

curl stands in for the aws command.
"""

import os
import subprocess

import torch
import torch.distributed as dist
from common import train

BUSY = float(os.environ.get("BUSY_SECONDS", 20))
RANK = int(os.environ["RANK"])
PORT = int(os.environ["SERVICE_PORT"])


def fetch(seconds):
    child = subprocess.Popen(
        f"curl -sSf --noproxy '*' 'http://127.0.0.1:{PORT}/blob?seconds={seconds}'",
        shell=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )
    data, complaint = child.communicate()
    assert child.returncode == 0, complaint
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def main():
    dist.init_process_group("gloo")
    train()
    assert fetch(BUSY if dist.get_world_size() - 1 == RANK else 0).numel()
    train()
    if RANK == 0:
        print("TRAINED", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
