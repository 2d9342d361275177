"""`run` stops a job only for a fault that the job's own code can't undo, and then says how to go on."""

import json
import re
import socket
import sys

import pytest

from ddpdoctor import free_port
from ddpdoctor.diagnosis.verdict import build_report
from ddpdoctor.model.job import Job
from ddpdoctor.plugins.catalog import Catalog
from ddpdoctor.run.closing import examination_part
from ddpdoctor.run.decision import Decision
from ddpdoctor_checks.collectives.all_reduce import WRONG_SUM
from tests.lab.doctor import DOCTOR, doctor, run
from tests.lab.jobs import TORCHRUN

lab = pytest.mark.lab
SETS_ITS_OWN = """
import os
os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="{port}", GLOO_SOCKET_IFNAME="lo")
import torch.distributed as dist
dist.init_process_group("{backend}", rank=0, world_size=1)
print("trained")
"""
WITHOUT_A_TEMPORARY_FOLDER = (
    "for folder in /tmp /var/tmp; do mount --rbind $folder $folder; mount -o remount,bind,ro $folder; done; "
    'cd /proc; unset TMPDIR; exec "$@"'
)


@pytest.fixture
def busy_port():
    with socket.create_server(("", 0)) as listener:
        yield listener.getsockname()[1]


def script(folder, text):
    (folder / "job.py").write_text(text)
    return folder / "job.py"


def sets_its_own(folder, backend="gloo"):
    return script(folder, SETS_ITS_OWN.format(port=free_port(), backend=backend))


@pytest.mark.parametrize("env", [{"WORLD_SIZE": 2}, {"RANK": 0}, {"GLOO_SOCKET_IFNAME": "eth9"}], ids=str)
def test_a_script_that_only_prints_is_run(tmp_path, env):
    done = doctor("run", "--passive", "--", sys.executable, script(tmp_path, "print('ran')"), env=env)
    assert (done.exit_code, done.out) == (0, "ran\n")


def test_a_python_without_torch_is_run(tmp_path):
    run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"])
    done = doctor("run", "--", tmp_path / "venv/bin/python", script(tmp_path, "print('ran')"))
    assert (done.exit_code, done.out) == (0, "ran\n")


def test_standard_output_holds_one_report_of_a_job_that_goes_on_after_an_error():
    done = doctor("run", "--json", "--passive", "--only=network", "--", sys.executable, "-c", "", env={"RANK": 0})
    assert (done.exit_code, done.codes) == (0, ["missing-launcher-env"])


def test_an_error_is_a_warning_in_the_last_report_if_the_job_succeeded(tmp_path):
    command = ["--", sys.executable, script(tmp_path, "print('ran')")]
    done = doctor("run", "--json", "--passive", "--only=network", *command, env={"RANK": 0})
    assert json.loads(done.out)["verdict"] == "warnings"


@lab
@pytest.mark.parametrize(("interface", "verdict"), [("lo", "warnings"), ("ib9", "not-ready")])
def test_behind_a_wrapper_that_always_exits_with_0_the_process_group_decides(tmp_path, interface, verdict):
    job = f"import os, torch.distributed as d; os.environ['GLOO_SOCKET_IFNAME'] = '{interface}'"
    launch = [*TORCHRUN, "--standalone", script(tmp_path, f"{job}; d.init_process_group('gloo')")]
    command = ["--", "sh", "-c", '"$@"; true', "sh", *launch]
    done = doctor("run", "--json", "--budget=0", *command, env={"GLOO_SOCKET_IFNAME": "ib9"})
    assert json.loads(done.out)["verdict"] == verdict


def test_a_wrong_sum_stays_an_error_after_a_job_that_succeeded():
    report = build_report("check", [WRONG_SUM.error("Rank 1 got another sum.")], complete=True)
    part = examination_part(Decision("before", Job(), report), has_succeeded=True, catalog=Catalog.installed())
    assert part.report("check").verdict == "not-ready"


@lab
def test_a_script_that_sets_its_own_port_is_run(tmp_path, busy_port):
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": busy_port}
    done = doctor("run", "--budget=0", "--", sys.executable, sets_its_own(tmp_path), env=env)
    assert (done.exit_code, done.out) == (0, "trained\n")


@lab
@pytest.mark.parametrize("wrapper", [[], ["nice"]], ids=["directly", "behind a wrapper"])
def test_a_rank_that_sets_its_own_interface_is_run(tmp_path, wrapper):
    job = "import os, torch.distributed as d; os.environ['GLOO_SOCKET_IFNAME'] = 'lo'; d.init_process_group('gloo')"
    command = [*wrapper, *TORCHRUN, "--standalone", script(tmp_path, f"{job}; print('trained')")]
    done = doctor("run", "--budget=0", "--", *command, env={"GLOO_SOCKET_IFNAME": "ib9"})
    assert (done.exit_code, done.out) == (0, "trained\n")


@lab
def test_a_job_that_goes_on_after_an_error_still_gets_its_patches(tmp_path, cpu_build):
    done = doctor("run", "--fix", "--", sys.executable, sets_its_own(tmp_path, "nccl"), env={"RANK": 0})
    assert (done.exit_code, done.out) == (0, "trained\n")


@lab
def test_a_launcher_that_would_fail_is_stopped_and_the_flag_that_is_named_starts_it(tmp_path, busy_port):
    command = ["--budget=0", "--", *TORCHRUN, f"--master-port={busy_port}", script(tmp_path, "")]
    stopped = doctor("run", *command)
    assert "the job was not started" in stopped.err
    started = doctor("run", *re.search(r"--ignore [\w,-]+", stopped.err)[0].split(), *command)
    assert "Traceback" in started.err


def test_strict_stops_any_job_and_the_flag_that_is_named_starts_it(tmp_path):
    command = ["--strict", "--passive", "--only=network", "--", sys.executable, script(tmp_path, "print('ran')")]
    stopped = doctor("run", *command, env={"WORLD_SIZE": 2})
    assert stopped.exit_code == 1
    started = doctor("run", *re.search(r"--ignore [\w,-]+", stopped.err)[0].split(), *command, env={"WORLD_SIZE": 2})
    assert started.out == "ran\n"


@pytest.mark.parametrize("closed", [">&-", ">&- <&-"])
def test_a_job_runs_with_its_standard_output_closed(closed):
    done = run(["sh", "-c", f'"$@" {closed}', "sh", *DOCTOR, "run", "--", "sh", "-c", "echo out; echo ran >&2"])
    assert (done.exit_code, done.err.splitlines()[0]) == (0, "ran")


@pytest.mark.parametrize(
    "job", [["sh", "-c", "echo ran"], [sys.executable, "-c", "print('ran')"]], ids=["sh", "python"]
)
def test_a_job_runs_without_a_temporary_folder(job):
    done = doctor("run", "--", *job, within=["unshare", "-rm", "sh", "-ec", WITHOUT_A_TEMPORARY_FOLDER, "sh"])
    assert (done.exit_code, done.out) == (0, "ran\n")
    assert "set TMPDIR" in done.err
