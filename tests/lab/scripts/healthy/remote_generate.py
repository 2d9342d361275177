"""Rank 0 sends one POST and hears nothing until generation ends; the others wait in a broadcast.
After: huggingface/trl, trl/extras/vllm_client.py (VLLMClient.generate)
"""

import http.client
import json
import os

import torch.distributed as dist
from common import train

BUSY = float(os.environ.get("BUSY_SECONDS", 20))
RANK = int(os.environ["RANK"])
PORT = int(os.environ["SERVICE_PORT"])


def generate(prompts):
    link = http.client.HTTPConnection("127.0.0.1", PORT)  # no timeout, as in the real client
    link.request("POST", f"/compute?seconds={BUSY}", json.dumps(prompts))
    return json.load(link.getresponse())


def main():
    dist.init_process_group("gloo")
    train()
    box = [generate(["two and two make"] * 16) if RANK == 0 else None]
    dist.broadcast_object_list(box, src=0)
    train()
    if RANK == 0:
        print("TRAINED", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
