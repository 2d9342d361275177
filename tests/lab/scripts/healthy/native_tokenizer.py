"""Rank 0 holds the GIL in one C call that joins native worker threads; the others sit in a barrier.
After: speechbrain/speechbrain, speechbrain/tokenizers/SentencePiece.py (_train_BPE)

A few lines of C stand in for the sentencepiece trainer.
"""

import ctypes
import os
import subprocess

import torch.distributed as dist
from common import train

BUSY = float(os.environ.get("BUSY_SECONDS", 20))
RANK = int(os.environ["RANK"])


CODE = r"""
#include <pthread.h>
#include <time.h>
static volatile unsigned counts[65536];
static double now(void) { struct timespec t; clock_gettime(CLOCK_MONOTONIC, &t); return t.tv_sec + t.tv_nsec / 1e9; }
static void *count_pairs(void *unused) {
    unsigned x = 1;
    for (long i = 0; i < 100000000; i++) { x = x * 1664525u + 1013904223u; counts[x >> 16]++; }
    return 0;
}
void fit(double seconds) {
    for (double end = now() + seconds; now() < end;) {
        pthread_t worker;
        if (pthread_create(&worker, 0, count_pairs, 0) == 0) pthread_join(worker, 0);
    }
}
"""


def fit_tokenizer():
    subprocess.run(
        ["gcc", "-O1", "-shared", "-fPIC", "-pthread", "-x", "c", "-", "-o", "pieces.so"],
        input=CODE,
        text=True,
        check=True,
        env={**os.environ, "TMPDIR": os.getcwd()},
    )
    ctypes.PyDLL("./pieces.so").fit(ctypes.c_double(BUSY))  # PyDLL keeps the GIL


def main():
    dist.init_process_group("gloo")
    train()
    if RANK == 0:
        fit_tokenizer()
    dist.barrier()
    train()
    if RANK == 0:
        print("TRAINED", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
