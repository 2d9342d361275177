"""The last rank awaits remote sandboxes, two at a time, in an event loop; the others wait to gather rewards.
After: huggingface/open-r1, src/open_r1/utils/code_providers.py (E2BProvider)
"""

import asyncio
import math
import os

import torch
import torch.distributed as dist
from common import train

BUSY = float(os.environ.get("BUSY_SECONDS", 20))
RANK = int(os.environ["RANK"])
PORT = int(os.environ["SERVICE_PORT"])


async def judge(slots, seconds):
    async with slots:
        reader, writer = await asyncio.open_connection("127.0.0.1", PORT)
        writer.write(f"POST /compute?seconds={seconds} HTTP/1.0\r\nContent-Length: 8\r\n\r\nprint(1)".encode())
        answer = await asyncio.wait_for(reader.read(), seconds + 30)
        writer.close()
        await writer.wait_closed()
        assert b" 200 " in answer
        return 1.0


async def rewards(seconds):
    rounds = max(1, math.ceil(seconds / 15))  # the real sandboxes are cut off at 30 s
    slots = asyncio.Semaphore(2)
    return await asyncio.gather(*(judge(slots, seconds / rounds) for _ in range(2 * rounds)))


def main():
    dist.init_process_group("gloo")
    train()
    world = dist.get_world_size()
    mine = torch.tensor(asyncio.run(rewards(BUSY if world - 1 == RANK else 0))).mean().reshape(1)
    dist.all_gather([torch.zeros(1) for _ in range(world)], mine)
    train()
    if RANK == 0:
        print("TRAINED", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
