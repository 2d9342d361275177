"""The doctor itself on Windows Python, with official Windows wheels, under Wine."""

import contextlib
import time

import psutil
import pytest

from ddpdoctor import free_port
from tests.lab.doctor import sabotage, start
from tests.lab.jobs import TRAIN, assert_trained, printed_launcher_arguments
from tests.lab.windows import windows_path

lab, matrix = pytest.mark.lab, pytest.mark.matrix

SCRIPT = windows_path(TRAIN)
TORCHRUN = ["-m", "torch.distributed.run", "--nproc_per_node=2"]
PATIENT = "--budget=600"


@lab
def test_1_7_1_meets_in_a_file_also_when_the_temporary_folder_has_an_awkward_name(windows, tmp_path):
    (tmp_path / "José Ñ").mkdir()
    machine = windows("1.7.1")
    in_that_folder = (
        "import os, runpy, sys; os.environ['TEMP'] = os.environ['TMP'] = sys.argv.pop(1); "
        "runpy.run_module('ddpdoctor', run_name='__main__')"
    )
    run = machine.python("-c", in_that_folder, windows_path(tmp_path / "José Ñ"), "--json", "--no-redact", PATIENT)
    assert run.exit_code == 1
    assert run.codes == ["rendezvous-handler-missing", "nccl-not-built", "gloo-unsupported-operation"]
    change = run.proved("rendezvous-handler-missing")["change"]
    assert (change["backend"], change["init_method"][:8]) == ("gloo", "file:///")
    assert_trained(machine.python(SCRIPT, "--spawn", change["backend"], change["init_method"]))
    assert not list((tmp_path / "José Ñ").iterdir())
    assert 'init_method="file:///' in run.proved("nccl-not-built")["steps"][-1]["code"][0]


@matrix
def test_1_7_1_trains_under_fix_with_the_old_launcher(windows):
    machine = windows("1.7.1")
    command = [
        "-m",
        "torch.distributed.launch",
        "--nproc_per_node=2",
        f"--master_port={free_port()}",
        SCRIPT,
        "--ddp",
        "nccl",
    ]
    assert "No rendezvous handler for env://" in machine.python(*command).err
    assert_trained(machine.doctor("run", "--fix", PATIENT, "--", machine.executable, *command))


@matrix
def test_1_7_1_preflight_returns_what_works(windows, tmp_path):
    (tmp_path / "job.py").write_text(
        "import torch.distributed as dist, ddpdoctor\n"
        "report = ddpdoctor.preflight()\n"
        "dist.init_process_group(report.backend, report.init_method, rank=0, world_size=1)\n"
        "print(report.verdict, report.backend, report.init_method[:8])\n"
    )
    run = windows("1.7.1").python(
        windows_path(tmp_path / "job.py"), env={"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    )
    assert (run.exit_code, run.out.strip()) == (0, "warnings gloo file:///"), run.err


@lab
def test_killing_the_doctor_kills_its_ranks(windows, tmp_path):
    machine, stuck = windows("1.7.1"), tmp_path / "stuck"
    env = machine.environment(**sabotage({"does": "hang", "at": "import", "once": windows_path(stuck)}), MARK=tmp_path)
    doctor = start([machine.launcher, "-m", "ddpdoctor"], env)

    def pythons():
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.name() == "python.exe" and process.environ().get("MARK") == str(tmp_path):
                    found.append(process)
        return found

    while not stuck.exists():
        assert doctor.poll() is None
        time.sleep(0.1)
    family = pythons()
    assert len(family) >= 3
    doctor.kill()
    doctor.communicate()
    psutil.wait_procs(family, timeout=20)
    assert not pythons()


@matrix
def test_1_11_0_has_no_nccl_and_the_report_survives_cp1252(windows, tmp_path):
    run = windows("1.11.0").doctor("--backend=nccl", "-o", windows_path(tmp_path / "report é.json"))
    assert (run.exit_code, "tried here, and it works: Gloo" in run.out) == (1, True), run.out + run.err
    saved = windows("1.11.0").doctor("show", windows_path(tmp_path / "report é.json"), "--json")
    assert saved.codes == ["nccl-not-built", "gloo-unsupported-operation"]
    assert saved.proved("nccl-not-built")["change"]["backend"] == "gloo"


@matrix
def test_1_11_0_is_ready_only_for_gloo_and_the_report_ends_on_the_command(windows):
    run = windows("1.11.0").doctor(PATIENT)
    assert run.exit_code == 0
    assert "Ready for Gloo: 2 warnings." in run.out
    assert run.out.rstrip().endswith("python.exe -m ddpdoctor run --fix -- YOUR COMMAND"), run.out


@matrix
def test_1_11_0_trains_under_fix_with_spawn(windows):
    machine, command = windows("1.11.0"), [SCRIPT, "--spawn", "--ddp", "nccl", f"tcp://127.0.0.1:{free_port()}"]
    assert "doesn't have NCCL built in" in machine.python(*command).err
    assert_trained(machine.doctor("run", "--fix", PATIENT, "--", machine.executable, *command))


@matrix
def test_2_4_1_has_no_libuv_and_that_hides_nccl(windows):
    run = windows("2.4.1").examine("--backend=nccl", PATIENT)
    assert run.errors == ["libuv-not-built", "nccl-not-built"]
    proved = run.proved("libuv-not-built")
    assert (proved["change"]["env"], proved["change"]["backend"]) == ({"USE_LIBUV": "0"}, "gloo")
    assert "no launcher" in proved["proof_detail"]


@matrix
def test_2_4_1_under_torchrun_the_variable_alone_is_shown_to_fail(windows):
    machine = windows("2.4.1")
    run = machine.examine("--rdzv-backend=static", f"--master-port={free_port()}", "--backend=gloo", PATIENT)
    assert run.errors == ["libuv-not-built"]
    last = run.finding("libuv-not-built")["remedies"][-1]
    assert (last["change"]["env"], last["proof"]) == ({"USE_LIBUV": "0"}, "failed")
    proved = run.proved("libuv-not-built")
    assert_trained(
        machine.python(*TORCHRUN, *printed_launcher_arguments(proved), SCRIPT, "gloo", env=proved["change"]["env"])
    )


@matrix
def test_2_4_1_under_standalone_the_variable_does_work_and_the_proof_says_where(windows):
    """In this one release, torchrun's c10d store does without libuv by itself."""
    machine = windows("2.4.1")
    proved = machine.examine("--standalone", "--backend=gloo", PATIENT).proved("libuv-not-built")
    assert proved["proof_detail"].endswith("under torchrun --standalone")
    assert_trained(machine.python(*TORCHRUN, "--standalone", SCRIPT, "gloo", env=proved["change"]["env"]))


@matrix
def test_2_4_1_trains_under_fix_with_torchrun(windows):
    machine, command = windows("2.4.1"), [*TORCHRUN, f"--master_port={free_port()}", SCRIPT, "--ddp", "nccl"]
    assert machine.python(*command).exit_code != 0
    assert_trained(machine.doctor("run", "--fix", PATIENT, "--", machine.executable, *command))


@matrix
def test_2_9_1_has_no_gloo_transport(windows):
    run = windows("2.9.1").examine(PATIENT)
    assert run.errors == ["gloo-unsupported-device"]
    commands = [each for f in run.report["findings"] for remedy in f["remedies"] for each in remedy["commands"]]
    assert {command.split()[-1] for command in commands if "pip install" in command} == {"torch==2.16.0"}


@matrix
def test_2_14_1_has_no_error(windows):
    run = windows("2.14.1").examine(PATIENT)
    assert (run.exit_code, run.errors, run.report["trials"][0]["passed"]) == (0, [], True)
