"""Rank 0 waits on make, whose short-lived gcc children do the work; the others sit in a barrier.
After: NVIDIA/Megatron-LM, megatron/core/datasets/utils.py (compile_helpers)
"""

import math
import os
import pathlib
import subprocess
import time

import torch.distributed as dist
from common import train

BUSY = float(os.environ.get("BUSY_SECONDS", 20))
RANK = int(os.environ["RANK"])


def build():
    folder = pathlib.Path("helpers").resolve()
    folder.mkdir(exist_ok=True)
    (folder / "index.c").write_text(
        "".join(
            f"long f{i}(long *a, long n) {{ long s = 0; while (n--) s += a[n] * {i + 3} % (n + 7); return s; }}\n"
            for i in range(150)
        )
    )
    (folder / "Makefile").write_text(
        "all: $(addprefix unit,$(shell seq $(UNITS)))\n"
        "unit%:\n"
        "\t@if [ $$(date +%s%3N) -lt $(UNTIL) ]; then gcc -O2 -fPIC -shared index.c -o index.so; "
        "else touch built; false; fi\n"
    )
    (folder / "built").unlink(missing_ok=True)
    until = int((time.time() + BUSY) * 1000)
    # The recipe stops make at the deadline; "built" tells that from a compiler error.
    subprocess.run(
        ["make", "-s", "-C", str(folder), f"UNTIL={until}", f"UNITS={math.ceil(BUSY * 50) + 5}"],
        env={**os.environ, "TMPDIR": str(folder)},
        stderr=subprocess.DEVNULL,
    )
    assert (folder / "built").exists()


def main():
    dist.init_process_group("gloo")
    train()
    if RANK == 0:
        build()
    dist.barrier()
    train()
    if RANK == 0:
        print("TRAINED", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
