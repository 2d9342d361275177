"""Rank 0 is inside os.system while a shell's curl downloads weights to disk; the others sit in a barrier.
After: ultralytics/yolov5, utils/downloads.py (safe_download, the curl fallback)
"""

import os

import torch.distributed as dist
from common import train

BUSY = float(os.environ.get("BUSY_SECONDS", 20))
RANK = int(os.environ["RANK"])
PORT = int(os.environ["SERVICE_PORT"])


def download():
    url = f"http://127.0.0.1:{PORT}/blob?seconds={BUSY}"
    assert os.system(f"curl -sSf --noproxy '*' --retry 3 -o weights.bin '{url}'") == 0


def main():
    dist.init_process_group("gloo")
    train()
    if RANK == 0:
        download()
    dist.barrier()
    assert os.path.getsize("weights.bin")
    train()
    if RANK == 0:
        print("TRAINED", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
