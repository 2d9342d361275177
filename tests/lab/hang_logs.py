"""Runs the hangs of the `attach` tests to their timeout, and keeps their output: `python -m tests.lab.hang_logs`."""

import socket
import sys
import tempfile
from pathlib import Path

from tests.lab.doctor import ROOT
from tests.lab.hangs import HANGING, Job, spawn, torchrun

FOLDER = ROOT / "tests/logs/hangs"
SECONDS = 20
# How each is started, its scenario, the rank at fault, and the number of ranks.
RECORDED = [
    (spawn, "barrier", 0, 3),
    (torchrun, "barrier", 1, 3),
    (torchrun, "debugger", 2, 3),
    (spawn, "exits", 1, 3),
    (torchrun, "exits", 2, 3),
    (torchrun, "file", 0, 3),
    (torchrun, "input", 1, 3),
    (torchrun, "lock", 2, 3),
    (torchrun, "one-batch-less", 0, 3),
    (torchrun, "one-batch-more", 2, 3),
    (torchrun, "stopped", 1, 3),
    (torchrun, "worker", 1, 3),
    (spawn, "sleep", 0, 2),
    (torchrun, "gil-asleep", 0, 3),
    (torchrun, "late", 1, 3),
    (spawn, "late", 0, 3),
    (torchrun, "subgroup", 2, 3),
    (torchrun, "gil", 1, 2),
    (torchrun, "gil-wanted", 1, 2),
    (torchrun, "prints", 2, 3),
    (torchrun, "monitored", 1, 3),
    (torchrun, "size", 1, 3),
    (torchrun, "subgroup-mismatch", 3, 4),
]
# For each name: the command, and the rank at fault.
JOBS = {
    f"{scenario}-{start.__name__}": (start(scenario, culprit, ranks), culprit)
    for start, scenario, culprit, ranks in RECORDED
}


def log_of(command, folder):
    """The job's output, with paths that are the same on every machine."""
    with Job(command, folder, {"HANGING_TIMEOUT": SECONDS}) as job:
        job.finish()
        log = job.output
    for path, instead in ((HANGING.parent, "/project"), (sys.prefix, "/env"), (sys.base_prefix, "/usr")):
        log = log.replace(str(path), instead)
    return log.replace(str(folder), "/project").replace(socket.gethostname(), "node0")


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for name in sys.argv[1:] or JOBS:
        with tempfile.TemporaryDirectory() as scratch:
            (FOLDER / f"{name}.log").write_text(log_of(JOBS[name][0], Path(scratch)), encoding="utf-8")
