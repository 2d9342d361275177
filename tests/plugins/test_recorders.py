"""A plug-in judges a running job with one Recorder or Reducer and one check."""

import pytest

from tests.lab.doctor import DOCTOR, doctor
from tests.lab.hangs import Job, spawn
from tests.lab.jobs import TORCHRUN
from tests.lab.plugins import PRELUDE, install_plugin

RECORDERS = """
import sys

def seed(c10d):
    return lambda: {"seed": sys.modules["torch"].initial_seed()}

def cannot_start(c10d):
    raise KeyError("at the start")

def cannot_read(c10d):
    return lambda: 1 / 0

def too_large(c10d):
    return lambda: {"seed": "x" * 100_000}

def no_json(c10d):
    return lambda: {"seed": object()}
"""
SEEDS = """
from .inside import recorders

@dataclass(frozen=True)
class Seed:
    seed: int

SEED = Recorder("seeds", Seed, recorders.seed, across_nodes=True)

@check("seeds.differ", scope="records")
def seeds_differ(facts):
    seeds = {who.rank: record.seed for who, record in facts[RankRecords].of(SEED).items()}
    if len(set(seeds.values())) < len(seeds):
        yield ODD.warning(f"Seeds: {sorted(seeds.items())}")
"""
BROKEN = ("cannot_start", "cannot_read", "too_large", "no_json")
TRAIN = """
import os, sys, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
torch.manual_seed(7)
while len(sys.argv) > 1 and not os.path.exists(sys.argv[1]):
    time.sleep(0.1)
time.sleep(2)
dist.barrier()
dist.destroy_process_group()
"""
LINES = """
@dataclass(frozen=True)
class Line:
    function: str

def last_function(samples):
    stacks = [sample.dump.stack for sample in samples if sample.dump]
    return Line(stacks[-1][-1].function) if stacks else None

LINE = Reducer("lines", Line, last_function)
BROKEN = Reducer("broken", Line, lambda samples: 1 / 0)

@check("lines.shown", scope="records")
def lines_are_shown(facts):
    yield ODD.info(" ".join(sorted(f"{who.rank}:{line.function}" for who, line in facts[RankRecords].of(LINE).items())))
"""


def plugin(folder, source):
    (folder / "train.py").write_text(TRAIN)
    files = {"site_plugin/__init__.py": PRELUDE + source, "site_plugin/inside/recorders.py": RECORDERS}
    return install_plugin(folder, files)


def train(folder, source, *flags):
    job = [*TORCHRUN, "--standalone", "--nproc-per-node=2", "train.py"]
    command = ("run", "--passive", "--hang-timeout=30", "--json", *flags, "--", *job)
    return doctor(*command, env=plugin(folder, source), cwd=folder)


@pytest.mark.lab
def test_a_recorders_finding_is_printed_once_and_reported_though_other_recorders_fail(tmp_path):
    others = "".join(f'{name} = Recorder("{name}", Seed, recorders.{name})\n' for name in BROKEN)
    run = train(tmp_path, SEEDS + others)
    assert run.exit_code == 0
    assert run.finding("site-odd")["summary"] == "Seeds: [(0, 7), (1, 7)]"
    assert run.err.count("site-odd") == 1
    assert [record["name"] for record in run.report["facts"]["records"]["records"]] == ["seeds", "seeds"]
    for name in BROKEN:
        assert f"the recorder {name} was turned off" in " ".join(run.err.split())


@pytest.mark.lab
def test_a_recorder_that_is_skipped_does_not_run(tmp_path):
    run = train(tmp_path, SEEDS.replace("recorders.seed", "recorders.cannot_start"), "--skip=seeds")
    assert "turned off" not in " ".join(run.err.split())
    assert run.report["verdict"] == "ready"


@pytest.mark.lab
def test_records_are_compared_across_nodes_while_the_job_runs(network, tmp_path):
    env, hosts = plugin(tmp_path, SEEDS), [network.add(), network.add()]

    def node(number):
        flags = ["--nnodes=2", f"--node-rank={number}", "--master-addr=host0"]
        job = ["sh", "-c", '"$@"', "-", *TORCHRUN, *flags, "train.py", "end"]
        return Job([*hosts[number].enter, *DOCTOR, "run", "--passive", "--", *job], tmp_path, env, name=f"node{number}")

    with node(0) as first, node(1) as second:
        for job in (first, second):
            job.wait_until(lambda job=job: "Seeds: [(0, 7), (1, 7)]" in job.output)
        (tmp_path / "end").touch()
        assert first.finish() == 0
        assert second.finish() == 0


@pytest.mark.lab
def test_a_reducer_sums_up_the_samples_of_attach(tmp_path):
    with Job(spawn("lock", 1, ranks=2), tmp_path) as job:
        run = job.ready(2).attach(seconds=1, env=plugin(tmp_path, LINES))
    assert run.finding("site-odd")["summary"].startswith("0:_engine_run_backward 1:")
    assert run.report["findings"][0]["code"] == "rank-stuck"
    assert run.status("broken") == "crashed"


def test_a_record_that_is_no_dataclass_is_a_mistake(tmp_path):
    run = doctor("list", env=plugin(tmp_path, 'WRONG = Reducer("wrong", dict, len)'))
    assert "the record of wrong has to be a dataclass" in " ".join((run.out + run.err).split())
