"""Rank 0 is in input(), reading a terminal until a person types; the others wait in a broadcast.
After: deepseek-ai/DeepSeek-V3, inference/generate.py (interactive mode)

The service plays the person, at the other end of a pseudo-terminal.
"""

import http.client
import os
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
