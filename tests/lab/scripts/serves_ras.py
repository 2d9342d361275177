"""A rank that sleeps, and as rank 0 answers as NCCL's RAS does. Its argument names the answers. See test_ras.py."""

import itertools
import json
import os
import socket
import sys
import threading
import time
from pathlib import Path

import torch

SCENARIO = sys.argv[1]
HERE, ELSEWHERE = "127.0.0.1", "192.0.2.7"


def json_answer(pids, counts, missing=()):
    ranks = [
        {"rank": rank, "host": HERE, "pid": pid, "collective_counts": {"AllReduce": count}}
        for rank, (pid, count) in enumerate(zip(pids, counts))
    ]
    communicator = {"hash": "0x27", "size": len(ranks) + len(missing), "ranks": ranks, "missing_ranks": missing}
    return "OK\nOK\n" + json.dumps({"communicators": [communicator]})


def text_answer(pids, is_behind):
    mismatch = f"""#0-0 (27a079b828ff1a75) MISMATCH
  Communicator ranks have different AllReduce operation counts
  Rank 0 has launched up to operation 6 -- GPU 0 managed by process {pids[0]} on node {HERE}
  Rank 1 has launched up to operation 5 -- GPU 1 managed by process {pids[1]} on node {HERE}
"""
    return "OK\nWarnings\n========\n\n" + (mismatch if is_behind else "")


def answer(number, pids):
    if SCENARIO == "behind-once":
        return text_answer(pids, is_behind=number == 0)
    if SCENARIO == "behind-in-turns":
        return text_answer(pids, is_behind=number % 2)
    if SCENARIO == "dead-peer":
        status = {"unresponsive": True, "considered_dead": True}
        return json_answer(pids, [5, 5], [{"rank": 2, "host": ELSEWHERE, "pid": pids[0], "status": status}])
    launched = 5 if SCENARIO == "still" else 5 + number
    return json_answer(pids, [launched, launched - 1])


def serve(port):
    time.sleep(4 if SCENARIO == "late" else 0)  # NCCL starts to listen at the job's first collective.
    listener = socket.create_server((HERE, port))
    for number in itertools.count():
        with listener.accept()[0] as connection:
            assert connection.recv(100).endswith(b"STATUS\n")
            pids = [int(Path(f"ready-{rank}").read_text()) for rank in (0, 1)]
            connection.sendall(f"{answer(number, pids)}\n".encode())


if os.environ["RANK"] == "0":
    port = int(os.environ["NCCL_RAS_ADDR"].partition(":")[2])
    threading.Thread(target=serve, args=[port], daemon=True).start()
if SCENARIO == "dead-peer":  # The ranks wait in torch, for the third.
    store = torch.distributed.FileStore("store", 2)
    torch.distributed.init_process_group("gloo", store=store, rank=int(os.environ["RANK"]), world_size=2)
    Path(f"ready-{os.environ['RANK']}").write_text(str(os.getpid()))
    torch.distributed.recv(torch.ones(1), 1 - int(os.environ["RANK"]))
Path(f"ready-{os.environ['RANK']}").write_text(str(os.getpid()))
threading.Event().wait()
