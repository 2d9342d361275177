"""Independent jobs, on which the tests try what the doctor prints."""

import re
import shlex
import sys

from tests.lab.doctor import LAB

TRAIN = LAB / "train.py"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]


def assert_trained(*runs, ranks=2):
    """Every rank reached the end, with the same weights."""
    assert [run.exit_code for run in runs] == [0] * len(runs), "".join(run.out + run.err for run in runs)
    weights = dict(re.findall(r"rank (\d+) trained to (\[\[.*?\]\])", "".join(run.out for run in runs)))
    assert len(weights) == ranks, weights
    assert len(set(weights.values())) == 1, weights


def after_pasting(commands, command):
    """A command line that runs `command` in a shell into which `commands` were pasted."""
    return ["sh", "-ec", "\n".join([*commands, "exec " + shlex.join(map(str, command))])]


def printed_launcher_arguments(remedy):
    (step,) = [step for step in remedy["steps"] if "these arguments" in step["text"]]
    return shlex.split(step["code"][0])
