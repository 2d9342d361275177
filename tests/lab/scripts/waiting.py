"""Healthy ways in which rank 0 keeps the others waiting: `waiting.py WAY`, for $BUSY_SECONDS.

Those that need another machine connect to tests/lab/service.py, on the port $SERVICE_PORT.
"""

import concurrent.futures
import gc
import hashlib
import multiprocessing
import os
import subprocess
import sys
import threading
import time
import urllib.request

SECONDS = float(os.environ["BUSY_SECONDS"])
SERVICE = f"http://127.0.0.1:{os.environ.get('SERVICE_PORT')}"
FORK = multiprocessing.get_context("fork")


def steps(pause):
    until = time.monotonic() + SECONDS
    while time.monotonic() < until:
        time.sleep(pause)
        yield


def write_shards(done=None):
    for _ in steps(0.2):
        with open("shard.bin", "wb") as shard:
            shard.write(bytes(250_000))
    if done:
        done.send("done")


def compute():
    for _ in steps(0.02):
        sum(range(300_000))


def polls_a_pool():
    """As `datasets.map(num_proc=2)` does."""
    with FORK.Pool(2) as pool:
        results = [pool.apply_async(write_shards) for _ in range(2)]
        while not all(result.ready() for result in results):
            time.sleep(0.05)


def polls_a_child():
    child = FORK.Process(target=write_shards)
    child.start()
    while child.is_alive():
        time.sleep(1)


def reads_a_pipe():
    mine, theirs = FORK.Pipe()
    FORK.Process(target=write_shards, args=(theirs,)).start()
    mine.recv()


def waits_for_a_future():
    with concurrent.futures.ThreadPoolExecutor() as pool:
        concurrent.futures.wait([pool.submit(compute)])


def waits_for_a_threads_event():
    done = threading.Event()
    threading.Thread(target=lambda: (compute(), done.set())).start()
    done.wait()


def uploads():
    shard = bytes(int(SECONDS * 1_000_000))
    urllib.request.urlopen(urllib.request.Request(f"{SERVICE}/sink?seconds={SECONDS}", shard, method="PUT")).read()


def asks_a_service():
    for _ in steps(0):
        urllib.request.urlopen(f"{SERVICE}/compute?seconds=1", b"").read()


def downloads_slowly():
    urllib.request.urlretrieve(f"{SERVICE}/blob?seconds={SECONDS}&piece=1000", "weights.bin")


def keeps_to_a_rate_limit():
    todo = list(range(int(SECONDS)))
    while todo:
        print("sent", todo.pop())
        time.sleep(1)


def takes_a_checksum():
    digest, until = hashlib.sha256(), time.monotonic() + SECONDS
    with open("/dev/zero", "rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
            if time.monotonic() > until:
                break


def runs_an_idle_child():
    subprocess.run(f"sleep {SECONDS}", shell=True, check=True)


def backs_off():
    time.sleep(SECONDS)


def waits_for_a_timer():
    done = threading.Event()
    threading.Timer(SECONDS, done.set).start()
    done.wait()


def waits_for_an_idle_childs_queue():
    results = FORK.Queue()
    FORK.Process(target=lambda: (time.sleep(SECONDS), results.put(1))).start()
    results.get()


def waits_for_an_idle_childs_named_pipe():
    os.mkfifo("stream")
    with subprocess.Popen(f"sleep {SECONDS}; echo > stream", shell=True), open("stream") as stream:
        stream.read()


def waits_for_a_store():
    import torch.distributed

    store = torch.distributed.FileStore("weights-store", -1)
    setter = f"import time, torch; time.sleep({SECONDS}); torch.distributed.FileStore('weights-store', -1).set('a', '')"
    os.system(f'{sys.executable} -c "{setter}" &')
    store.wait(["a"])


def waits_for_a_remote_result():
    """As for an RPC, the wait is a call into C that only reads like a collective's."""
    import torch

    future = torch._C.Future([])
    threading.Timer(SECONDS, future.set_result, [1]).start()
    future.wait()


def train(rank, way, /, **group):
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo", **group)
    dist.all_reduce(torch.ones(1))
    open(f"ready-{rank}", "w").close()
    if rank == 0 and way:
        way()
    dist.barrier()
    dist.all_reduce(torch.ones(1))
    print("TRAINED")
    dist.destroy_process_group()
    gc.freeze()  # Or the exit takes a third of the CPU time.


def forked_rank(rank):
    train(rank, polls_a_child, init_method=f"file://{os.path.abspath('store')}", rank=rank, world_size=2)


if sys.argv[1] == "forks_its_ranks":
    import torch.multiprocessing

    torch.multiprocessing.start_processes(forked_rank, nprocs=2, start_method="fork")
elif sys.argv[1] == "works_before_importing_torch":
    while os.environ["RANK"] == "0" and not os.path.exists("imported"):
        time.sleep(0.1)
    if os.environ["RANK"] == "0":
        write_shards()
    import torch.distributed

    open("imported", "w").close()
    train(int(os.environ["RANK"]), None)
else:
    train(int(os.environ["RANK"]), globals()[sys.argv[1]])
