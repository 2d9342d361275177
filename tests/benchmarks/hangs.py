"""How long `attach` takes, what watching costs a job, and how the merge grows with the ranks."""

import io
import json
import subprocess
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from ddpdoctor import Case, Options, RankStates, Shell
from ddpdoctor.model.ranks import by_state
from ddpdoctor.model.serialize import from_json, to_json
from ddpdoctor.output.terminal import write_report
from ddpdoctor.plugins.catalog import Catalog
from ddpdoctor.ranks.merge import merge_ranks
from ddpdoctor.ranks.report import hang_report
from tests.benchmarks.timing import DOCTOR, IMPORT_TORCH, Figure, medians, ratio, seconds
from tests.lab.hangs import Job, torchrun
from tests.lab.ranks import BACKWARD, at, called, job

WATCH_SECONDS = 10
RANKS_A_NODE = 8
# Two runs of one job differ by more than 1%. So this takes the CPU time of the hook's thread and of the whole doctor,
# which is the most that they can cost ranks that keep every core busy.
TIME_STEPS = """
import json, sys, time
import psutil, torch, torch.distributed as dist

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(8))))
batch, reporter = torch.ones(32, 64), sys.modules["_ddpdoctor_rank"]._reporter
doctor = psutil.Process().parent().parent()
assert "ddpdoctor" in " ".join(doctor.cmdline())

def cpu_seconds(process, thread):
    return int(open(f"/proc/{process}/task/{thread}/schedstat").read().split()[0]) / 1e9

def doctors_cpu_seconds():
    return sum(cpu_seconds(doctor.pid, each.id) for each in doctor.threads())

def clocks():
    return time.perf_counter(), cpu_seconds("self", reporter._gil._thread), doctors_cpu_seconds()

def train(steps):
    for _ in range(steps):
        model(batch).sum().backward()

train(2000)
before = clocks()
train(8000)
wall, hook, watcher = (now - then for now, then in zip(clocks(), before))
if dist.get_rank() == 0:
    print(json.dumps([wall, hook, watcher / dist.get_world_size()]))
"""


def attach_figure():
    with tempfile.TemporaryDirectory() as folder, Job(torchrun("worker", 5, ranks=8), Path(folder)) as hung:
        command = [DOCTOR, "attach", str(hung.ready(8).process.pid)]
        times = medians(3, attach=lambda: seconds(command, exit_code=3), torch=lambda: seconds(IMPORT_TORCH))
    return ratio(
        "attach on 8 ranks, beyond its 10 s of watching / import torch",
        times["attach"] - WATCH_SECONDS,
        times["torch"],
        1,
    )


def watching_figure():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "steps.py").write_text(TIME_STEPS)
        command = [
            DOCTOR,
            "run",
            "--",
            Path(DOCTOR).with_name("torchrun"),
            "--standalone",
            "--nproc-per-node=2",
            "steps.py",
        ]
        wall, hook, doctor = json.loads(subprocess.run(command, cwd=folder, capture_output=True, check=True).stdout)
    basis = f"({hook:.3f} s in the hook + {doctor:.3f} s in the doctor) / {wall:.1f} s"
    return Figure(
        "CPU time of run's watching, a rank / the time of its steps", (hook + doctor) / wall, 0.01, basis=basis
    )


def seconds_a_rank(ranks, catalog):
    """Read each node's message, merge them, judge and print."""
    everyone = job(*(replace(BACKWARD, groups=(called(9),)) for _ in range(ranks - 1)), at(11, "batch")).each()
    nodes = [everyone[first : first + RANKS_A_NODE] for first in range(0, ranks, RANKS_A_NODE)]
    messages = [json.dumps(to_json(RankStates(by_state(node), ranks, watched_seconds=10.0))) for node in nodes]
    started, screen = time.perf_counter(), io.StringIO()
    merged = merge_ranks([from_json(RankStates, json.loads(each)) for each in messages])
    report = hang_report(merged, Case(Shell()), Options(), catalog)
    write_report(report, screen)
    elapsed = time.perf_counter() - started
    assert report.findings[0].ranks == (ranks - 1,)
    return elapsed / ranks, len(screen.getvalue().splitlines())


def figures():
    yield attach_figure()
    yield watching_figure()
    catalog = Catalog.installed()
    times = medians(few=lambda: seconds_a_rank(256, catalog)[0], many=lambda: seconds_a_rank(4096, catalog)[0])
    basis = f"{times['many'] * 1e6:.0f} µs / {times['few'] * 1e6:.0f} µs"
    yield Figure("merging and judging, a rank: 4,096 ranks / 256", times["many"] / times["few"], 1.5, basis=basis)
    yield Figure("the report on 4,096 ranks", seconds_a_rank(4096, catalog)[1], 40, "lines")
