"""Rank 0 trades lines over pipes with a long-lived scorer process; the others sit in a barrier.
After: salaniz/pycocoevalcap, meteor/meteor.py; caption scoring on rank 0 in salesforce/BLIP, train_caption.py

A Python child stands in for the Java scorer.
"""

import os
import subprocess
import sys
import time

import torch.distributed as dist
from common import train

BUSY = float(os.environ.get("BUSY_SECONDS", 20))
RANK = int(os.environ["RANK"])


SCORER = """
import difflib, sys
for line in sys.stdin:
    guess, truth = line.split("|")
    print(max(difflib.SequenceMatcher(None, guess[i % 9:], truth).ratio() for i in range(300)), flush=True)
"""


def score_captions():
    scores = []
    with subprocess.Popen(
        [sys.executable, "-c", SCORER],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        bufsize=1,
    ) as scorer:
        end = time.monotonic() + BUSY
        while time.monotonic() < end:
            scorer.stdin.write(f"a dog runs past {len(scores)} parked cars|a brown dog is running down a street\n")
            scores.append(float(scorer.stdout.readline()))
    return scores


def main():
    dist.init_process_group("gloo")
    train()
    if RANK == 0:
        score_captions()
    dist.barrier()
    train()
    if RANK == 0:
        print("TRAINED", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
