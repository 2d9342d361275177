"""Each Python example of the manual, taken from its page, does what the page says.

The folder 27570a7 has the examples of release 0.1.0 that read differently today. They are never to be edited.
"""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from ddpdoctor import free_port
from tests.lab.doctor import LAB, ROOT, doctor, examine, finish, run, start
from tests.lab.jobs import TORCHRUN, assert_trained
from tests.lab.manual import example, examples
from tests.lab.plugins import install_plugin
from tests.library.scripts import TRAINING, saved, the_answer

EXAMPLES = {
    "readme": ("README.md", "preflight("),  # tests/library/test_readme.py runs it under every launcher.
    "check": ("docs/plugins.md", "@probe(Scratch)"),
    "recorder": ("docs/plugins.md", "def record_anomaly_mode"),
    "recorder's check": ("docs/plugins.md", "Recorder("),
    "preflight": ("docs/preflight.md", "import ddpdoctor"),
    "worker": ("docs/preflight.md", "def worker("),
    "lightning": ("docs/preflight.md", "Trainer("),
    "diagnose": ("docs/preflight.md", "diagnose("),
    "comment": ("docs/scan.md", "ignore["),
    "scan rule": ("docs/scan.md", "@scan_rule"),
}
CODE = {name: example(*place) for name, place in EXAMPLES.items()}
RELEASED_CHECK = (Path(__file__).with_name("27570a7") / "site_checks.py").read_text()


@pytest.mark.parametrize("page", ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))])
def test_every_example_has_a_test(page):
    assert [code for code in examples(page) if code not in CODE.values()] == []


@pytest.mark.parametrize("source", [CODE["check"], RELEASED_CHECK], ids=["today", "0.1.0"])
def test_the_check_fires_only_without_the_disk(tmp_path, source):
    env = install_plugin(tmp_path, {"site_plugin.py": source})
    assert examine("--only=scratch", env={**env, "SCRATCH": tmp_path}).status("scratch.mounted") == "passed"
    missing = examine("--only=scratch", env={**env, "SCRATCH": "/no/such"})
    assert missing.exit_code == 1
    assert missing.finding("scratch-missing")["remedies"][0]["commands"] == ["sudo mount /no/such"]
    assert missing.report["facts"]["scratch"] == {"path": "/no/such", "exists": False}


def test_info_describes_the_checks_problem(tmp_path):
    done = doctor("info", "scratch-missing", env=install_plugin(tmp_path, {"site_plugin.py": CODE["check"]}))
    assert done.exit_code == 0, done.err
    assert "The scratch disk is not mounted" in done.out


@pytest.mark.lab
def test_once_pip_has_installed_the_check_it_is_listed_with_its_docstring(tmp_path):
    (tmp_path / "site_checks.py").write_text(CODE["check"])
    (tmp_path / "pyproject.toml").write_text(example("docs/plugins.md", "site-checks", "toml"))
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
    subprocess.run([*pip, "--target", tmp_path / "site", tmp_path], check=True)
    listed = doctor("list", env={"PYTHONPATH": tmp_path / "site"}).out
    assert "scratch.mounted The scratch disk is mounted." in " ".join(listed.split())


ANOMALY_ON_RANK_1 = """
import time, torch, torch.distributed as dist
dist.init_process_group("gloo")
torch.autograd.set_detect_anomaly(dist.get_rank() == 1)
time.sleep(2.5)
dist.barrier()
dist.destroy_process_group()
"""


@pytest.mark.lab
def test_the_recorder_finds_the_rank_with_anomaly_detection(tmp_path):
    files = {"site_plugin/inside/anomaly.py": CODE["recorder"], "site_plugin/__init__.py": CODE["recorder's check"]}
    job = [*TORCHRUN, "--standalone", "--nproc-per-node=2", saved(tmp_path, ANOMALY_ON_RANK_1)]
    done = doctor("run", "--passive", "--json", "--", *job, env=install_plugin(tmp_path, files))
    assert done.exit_code == 0
    assert done.finding("anomaly-mode")["ranks"] == [1]


def test_the_scan_rule_gives_its_replacement(tmp_path):
    problem = 'from ddpdoctor import Problem\nMY_PROBLEM = Problem("old-call", "An old call")\n'
    env = install_plugin(tmp_path, {"site_plugin.py": problem + CODE["scan rule"]})
    (tmp_path / "project").mkdir()
    (tmp_path / "project/train.py").write_text("loss = old_call(batch)\n")
    scanned = examine("scan", tmp_path / "project", env=env)
    assert scanned.errors == ["old-call"]
    assert [place["replacement"] for place in scanned.report["facts"]["scan"]["places"]] == [["loss = new_call(batch)"]]


def test_the_comment_silences_its_line_and_no_other(tmp_path):
    on_rank_0 = "if dist.get_rank() == 0:\n    "
    script = f"import torch.distributed as dist\n{on_rank_0}{CODE['comment']}{on_rank_0}dist.barrier()\n"
    (tmp_path / "train.py").write_text(script)
    places = examine("scan", tmp_path).report["facts"]["scan"]["places"]
    assert [(place["code"], place["line"]) for place in places] == [("collective-mismatch", 5)]


@pytest.mark.lab
def test_diagnose_prints_nothing_of_its_own(cpu_build):
    done = run([sys.executable, "-c", f"import ddpdoctor\n{CODE['diagnose']}"])
    assert done.out.startswith("['nccl-not-built'")
    assert done.out.count("\n") == 1
    assert done.err == ""


@pytest.mark.lab
def test_preflight_prints_one_line_and_the_job_trains(tmp_path):
    done = run([sys.executable, saved(tmp_path, f"import sys, torch\n{CODE['preflight']}{TRAINING}")])
    assert the_answer(done, ranks=1)[0] == "ready"
    assert done.err.count("ddpdoctor: Ready") == 1


SPAWNS_ONE_NODES_WORKERS = """
import sys, torch, torch.distributed as dist, ddpdoctor
{worker}
    total = torch.ones(1)
    dist.all_reduce(total)
    print(f"rank {{dist.get_rank()}} got {{int(total)}}\\n", end="", flush=True)
    dist.destroy_process_group()

if __name__ == "__main__":
    torch.multiprocessing.start_processes(worker, (int(sys.argv[1]), 2, 2), nprocs=2, start_method="fork")
"""


@pytest.mark.lab
def test_the_workers_of_two_nodes_make_one_group(tmp_path, network):
    script = saved(tmp_path, SPAWNS_ONE_NODES_WORKERS.format(worker=CODE["worker"]))
    hosts, master = [network.add(), network.add()], {"MASTER_ADDR": "host0", "MASTER_PORT": 29500}
    started = [start([*host.enter, sys.executable, script, node], master) for node, host in enumerate(hosts)]
    first, second = map(finish, started)
    assert sorted(first.out.splitlines()) == ["rank 0 got 4", "rank 1 got 4"], first.err
    assert sorted(second.out.splitlines()) == ["rank 2 got 4", "rank 3 got 4"], second.err


@pytest.mark.lab
def test_lightning_trains_on_the_backend_of_the_report(lab_python, tmp_path):
    on_two_cpus = 'Trainer = functools.partial(lightning.Trainer, accelerator="cpu", devices=2, max_epochs=1)'
    before, _, after = re.split(r"(?m)^(trainer = .*)$", (LAB / "scripts/with_lightning.py").read_text())
    script = saved(tmp_path, f"import functools, ddpdoctor\n{before}{on_two_cpus}\n{CODE['lightning']}{after}")
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    done = run([lab_python("launchers"), script, "unused"], env, tmp_path)
    assert_trained(done)
    assert done.err.count("ddpdoctor: Ready") == 1
