"""What `ddpdoctor run` and its start-up hook add to a job."""

import json
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.benchmarks.timing import DOCTOR, IMPORT_TORCH, medians, ratio, seconds

STARTS = 20
TORCHRUN = [str(Path(DOCTOR).with_name("torchrun")), "--nproc-per-node", "2", "empty.py"]
# It runs under the doctor, so that the Pythons which it times get the real hook, and it can take that away from others.
TIME_STARTS = f"""
import json, os, statistics, subprocess, sys, time
without = {{name: value for name, value in os.environ.items() if name != "PYTHONPATH"}}
def start(env):
    started = time.perf_counter()
    subprocess.run([sys.executable, "empty.py"], env=env, check=True)
    return time.perf_counter() - started
assert "PYTHONDDPDOCTOR_RUN" in os.environ
print(json.dumps(statistics.median(start(None) - start(without) for _ in range({STARTS}))))
"""


def figures():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "empty.py").touch()
        Path(folder, "starts.py").write_text(TIME_STARTS)
        Path(folder, "starts.sh").write_text(f"{sys.executable} starts.py\n")
        Path(folder, "train.sh").write_text(f"{shlex.join(TORCHRUN)}\n")

        def under_run(script):
            command = [DOCTOR, "run", "--", "sh", script]
            return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)

        assert "ddpdoctor: Ready" in under_run("train.sh").stderr
        times = medians(
            torch=lambda: seconds(IMPORT_TORCH),
            alone=lambda: seconds(["sh", "train.sh"], cwd=folder),
            direct=lambda: seconds([DOCTOR, "run", "--", *TORCHRUN], cwd=folder),
            wrapped=lambda: seconds([DOCTOR, "run", "--", "sh", "train.sh"], cwd=folder),
            hook=lambda: json.loads(under_run("starts.sh").stdout),
        )
    yield ratio("added to a Python's start by the hook / import torch", times["hook"], times["torch"], 0.03)
    for way, launch in (("direct", "torchrun"), ("wrapped", "torchrun in a shell script")):
        yield ratio(f"added by run to {launch} / import torch", times[way] - times["alone"], times["torch"], 0.7)
