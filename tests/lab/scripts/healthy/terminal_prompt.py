"""Rank 0 is in input(), reading a terminal until a person types; the others wait in a broadcast.
After: deepseek-ai/DeepSeek-V3, inference/generate.py (interactive mode)

The service plays the person, at the other end of a pseudo-terminal.
"""

import os

import torch.distributed as dist
from common import ask_service, train

BUSY = float(os.environ.get("BUSY_SECONDS", 20))
RANK = int(os.environ["RANK"])


def prompt():
    terminal = os.open(ask_service("/terminal", seconds=BUSY), os.O_RDONLY | os.O_NOCTTY)
    os.dup2(terminal, 0)
    os.close(terminal)
    return input("you> ")


def main():
    dist.init_process_group("gloo")
    train()
    box = [prompt() if RANK == 0 else None]
    dist.broadcast_object_list(box, src=0)
    if RANK == 0:
        print(box[0])
    train()
    if RANK == 0:
        print("TRAINED", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
