"""Whole logs, written by real jobs that fail."""

import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from ddpdoctor import free_port
from tests.lab.doctor import environment
from tests.logs.reading import explain

pytestmark = pytest.mark.lab

SCRIPT = """import datetime, os, signal, sys, time
import torch, torch.distributed as dist
def start(backend="gloo", seconds=60):
    dist.init_process_group(backend, timeout=datetime.timedelta(seconds=seconds))
    return dist.get_rank()
{}
"""
OTHERS_GO_ON = "\ndist.all_reduce(torch.ones(1))"
UNUSED = """start()
model = torch.nn.Linear(1, 1)
model.spare = torch.nn.Parameter(torch.ones(1))
model = torch.nn.parallel.DistributedDataParallel(model)
for _ in range(2): model(torch.ones(1)).sum().backward()"""
# For each: the end of the script, the code, and the ranks at fault.
FAILURES = {
    "own error": ("if start() == 1: {}['labels']" + OTHERS_GO_ON, "user-code-error", (1,)),
    "killed": ("if start() == 1: os.kill(os.getpid(), signal.SIGKILL)\ntime.sleep(30)", "host-oom-kill", (1,)),
    "silent exit": ("if start() == 1: os._exit(7)\ntime.sleep(30)", "no-cause-in-log", (1,)),
    "straggler": (
        "start()\ngroup = dist.new_group(timeout=datetime.timedelta(seconds=2))\n"
        "time.sleep(30 * dist.get_rank())\ndist.barrier(group)",
        "collective-timeout",
        (1,),
    ),
    "told to stop": ("start()\nos.kill(os.getppid(), signal.SIGTERM)\ntime.sleep(30)", "stopped-by-signal", ()),
    "hang-up": ("start()\nos.kill(os.getppid(), signal.SIGHUP)\ntime.sleep(30)", "sighup-terminal-closed", ()),
    # torchrun ends the other rank as soon as one exits, so they wait until both have printed the error.
    "unused parameter": ("import atexit; atexit.register(time.sleep, 3)\n" + UNUSED, "ddp-unused-parameters", ()),
}


def log_of(python, folder, body, *launcher, **variables):
    (folder / "train.py").write_text(SCRIPT.format(body))
    command = [str(python), *launcher, "train.py"]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.run(command, cwd=folder, env=environment(**variables), timeout=120, **pipes).stdout


def two_ranks(module="run"):
    return "-m", f"torch.distributed.{module}", "--nproc_per_node=2", f"--master_port={free_port()}"


@pytest.mark.parametrize("name", FAILURES)
def test_under_torchrun(name, tmp_path):
    body, code, ranks = FAILURES[name]
    log = log_of(sys.executable, tmp_path, body, *two_ranks())
    report = explain(log)
    assert [finding.code for finding in report.findings if finding.severity != "info"] == [code], log.decode()
    assert report.findings[0].ranks == ranks, log.decode()
    if ranks and code != "collective-timeout":
        assert report.facts["log"]["first_to_fail"] == f"rank {ranks[0]}"


# For each code: the script, and what its advice makes of it.
MENDED = {
    "checkpoint-mismatch": (
        "start()\nmodel = torch.nn.Linear(1, 1)\n"
        "state = torch.nn.parallel.DistributedDataParallel(model).state_dict()\n"
        "# advice\nmodel.load_state_dict(state)"
    ),
    "ranks-race-on-file": "start()\npath = 'runs'\nos.mkdir(path)  # advice",
    "checkpoint-unreadable": (
        "import argparse\npath = f'{start()}.pt'\ntorch.save(argparse.Namespace(), path)\ntorch.load(path)  # advice"
    ),
}


@pytest.mark.matrix
@pytest.mark.parametrize("code", MENDED)
def test_the_code_that_is_advised_mends_the_job(code, tmp_path):
    body = MENDED[code] + "\ndist.barrier()\nprint('Training finished')"
    log = log_of(sys.executable, tmp_path, body, *two_ranks())
    finding = explain(log).findings[0]
    assert finding.code == code, log.decode()
    advised = "\n".join(finding.remedies[0].steps[0].code)
    log = log_of(sys.executable, tmp_path, re.sub(r"(?m)^.*# advice$", lambda _: advised, body), *two_ranks())
    assert explain(log).facts["log"]["ending"] == "finished", log.decode()


AT_THE_LOCK = """from torch.utils.cpp_extension import load_inline
os.makedirs("build", exist_ok=True), open("build/lock", "w").close()
signal.signal(signal.SIGALRM, signal.default_int_handler), signal.alarm(3)
load_inline("fused", "", build_directory="build")"""


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("body", "variables", "code"),
    [
        ("dist.barrier() if start() else dist.all_reduce(torch.ones(1))",
         {"TORCH_DISTRIBUTED_DEBUG": "DETAIL"}, "collective-mismatch"),
        ("rank = start()\ndist.all_reduce(torch.ones(8 + 64 * rank))\ntime.sleep(30)", {}, "collective-mismatch"),
        ("start()\ntorch.save(torch.ones(10**6), '/dev/full')", {}, "disk-full"),
        ("path = f'{start()}.pt'\ntorch.save([1], path)\nos.truncate(path, 99)\ntorch.load(path)",
         {}, "checkpoint-unreadable"),
        ("start()\nimport zipfile\nzipfile.ZipFile(__file__)", {}, "uncaught-exception"),
        (AT_THE_LOCK, {}, "extension-lock-stale"),
    ],
    ids=["fingerprints", "sizes", "disk", "cut short", "library", "lock"],
)  # fmt: skip
def test_failures_of_distributed_jobs(body, variables, code, tmp_path):
    log = log_of(sys.executable, tmp_path, body, *two_ranks(), **variables)
    finding = explain(log).findings[0]
    assert finding.code == code, log.decode()
    assert code != "collective-mismatch" or finding.ranks == ()


def test_two_nodes(tmp_path):
    body, port = "if start() == 1: {}['labels']" + OTHERS_GO_ON, free_port()

    def node(rank):
        (tmp_path / str(rank)).mkdir()
        flags = ("--nnodes=2", f"--node_rank={rank}", f"--master_port={port}")
        return log_of(sys.executable, tmp_path / str(rank), body, "-m", "torch.distributed.run", *flags)

    with ThreadPoolExecutor() as pool:
        logs = list(pool.map(node, (0, 1)))
    assert explain(logs[0]).findings[0].code == "peer-died", logs[0].decode()
    together = explain(*logs)
    assert [finding.code for finding in together.findings if finding.severity != "info"] == ["user-code-error"]
    assert together.facts["log"]["first_to_fail"] == "rank 1"
    assert together.findings[0].ranks == (1,)


def test_a_healthy_job(tmp_path):
    # Without the barrier, one rank can leave while the other still connects to it.
    script = "start()\ndist.barrier()\ndist.destroy_process_group()\nprint('Training finished')"
    log = log_of(sys.executable, tmp_path, script, *two_ranks())
    assert explain(log).verdict == "ready", log.decode()


def test_two_runs_that_were_appended(tmp_path):
    alone = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "RANK": 0, "WORLD_SIZE": 1}
    body = "start(os.environ['BACKEND'])\nopen('data.csv')"
    log = b"".join(log_of(sys.executable, tmp_path, body, BACKEND=backend, **alone) for backend in ("nccl", "gloo"))
    assert "data.csv" in explain(log).findings[0].evidence[-1], log.decode()


def test_a_rank_that_leaves_with_a_message(tmp_path):
    body = "if start() == 1: sys.exit('no such dataset: imagenet')" + OTHERS_GO_ON
    log = log_of(sys.executable, tmp_path, body, *two_ranks())
    assert "no such dataset: imagenet" in explain(log).findings[0].evidence[-1], log.decode()


def test_an_error_that_was_logged_before_a_good_end(tmp_path):
    body = """import logging
for step in range(3): print(f"step {step} loss 0.5", flush=True)
try: open("metrics/upload")
except OSError: logging.exception("upload of metrics failed, ignored")
print("model written to out/model.pt")"""
    log = log_of(sys.executable, tmp_path, body)
    assert explain(log).verdict == "warnings", log.decode()


def test_a_busy_port(tmp_path):
    with socket.create_server(("", 0)) as taken:
        variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": taken.getsockname()[1], "RANK": 0, "WORLD_SIZE": 1}
        assert explain(log_of(sys.executable, tmp_path, "start()", **variables)).findings[0].code == "port-in-use"


@pytest.mark.parametrize(
    ("body", "launched", "code"),
    [
        ("import argparse; argparse.ArgumentParser().parse_args()", True, "local-rank-arg"),
        ("import no_such_module", True, "missing-module"),
        ("torch.multiprocessing.spawn(print)", False, "spawn-without-main-guard"),
        (
            "def work(rank): torch.ones(2) @ torch.ones(3)\n"
            "if __name__ == '__main__': torch.multiprocessing.spawn(work)",
            False,
            "user-code-error",
        ),
        ("dist.barrier()", False, "process-group-not-initialized"),
    ],
)
def test_on_old_torch(body, launched, code, tmp_path, lab_python):
    log = log_of(lab_python("linux-1.7.1"), tmp_path, body, *(two_ranks("launch") if launched else ()))
    assert [finding.code for finding in explain(log).findings] == [code], log.decode()


def test_on_windows(tmp_path, lab_python):
    report = explain(log_of(lab_python("windows-1.7.1"), tmp_path, "start('nccl')"))
    assert [finding.code for finding in report.findings] == ["rendezvous-handler-missing", "nccl-not-built"]
    assert report.facts["log"]["user_frame"] == {"path": "train.py", "line": 4, "function": "start"}
