"""The whole command on this machine, with real ranks."""

import json
import os
import pty
import re
import signal
import socket
import subprocess
import sys

import pytest

from ddpdoctor.cli.main import main
from tests.lab.doctor import DOCTOR, STEERING, doctor, environment, examine, finish, sabotage, start


def test_a_healthy_machine_is_ready_and_says_what_it_did_not_test(tmp_path):
    run = doctor(
        "-o", tmp_path / "report.json", env={"CUDA_VISIBLE_DEVICES": ""} if os.path.exists("/dev/nvidiactl") else {}
    )
    report = json.loads((tmp_path / "report.json").read_text())
    assert (run.exit_code, report["verdict"]) == (0, "ready"), run.out
    (trial,) = report["trials"]
    assert (trial["backend"], trial["device"], trial["world_size"], trial["passed"]) == ("gloo", "cpu", 2, True)
    assert "Not tested: any GPU, other machines." in " ".join(run.out.split())
    assert "\x1b" not in run.out
    assert socket.gethostname() not in report["facts"]["host"]["hostname"]


def test_nccl_on_a_cpu_build(cpu_build):
    run = examine("--backend", "nccl")
    assert (run.exit_code, run.codes) == (1, ["nccl-not-built"])
    assert run.proved("nccl-not-built")["change"]["backend"] == "gloo"
    assert any("CUDA" in remedy["summary"] for remedy in run.finding("nccl-not-built")["remedies"])
    assert [trial["failed_stage"] for trial in run.report["trials"]] == ["process-group", None, None]
    assert run.report["backend"] == "gloo"


def test_ignoring_a_code_leaves_it_out_and_says_so(cpu_build):
    run = examine("--backend=nccl", "--passive", "--ignore", "nccl-not-built")
    assert (run.exit_code, run.codes, run.report["ignored"], run.report["trials"]) == (0, [], ["nccl-not-built"], [])
    assert "an all-reduce" in run.report["untested"]


@pytest.mark.parametrize(("flags", "exit_code"), [((), 0), (("--strict",), 1)])
def test_strict_fails_on_a_warning(flags, exit_code):
    run = examine("--only", "network.stray-characters", *flags, env={"NCCL_DEBUG": "INFO\r"})
    assert (run.exit_code, run.report["verdict"], run.status("torch.import")) == (exit_code, "warnings", "skipped")


def test_a_rank_that_hangs_is_named_with_its_stage_and_stack():
    run = doctor(
        "--timeout=3",
        "--budget=0",
        "-v",
        env=sabotage({"does": "hang", "if": {"RANK": "1"}, "at": "init_process_group"}),
    )
    text = " ".join(run.out.split())
    assert run.exit_code == 1
    assert "rank-hung" in text
    assert "hung connecting to the store" in text
    assert re.search(r'rank 1, hung at store.*sitecustomize\.py", line \d+ in _do', text)


def test_a_rank_that_is_killed_names_the_signal():
    run = examine("--budget=0", env=sabotage({"does": "kill", "if": {"RANK": "1"}}))
    assert (run.exit_code, run.codes) == (1, ["native-crash"])
    assert "rank 1 crashed in the all-reduce" in run.finding("native-crash")["summary"]
    assert "SIGKILL" in run.finding("native-crash")["evidence"][0]


@pytest.mark.lab
def test_a_crash_under_torchrun_is_named_too():
    run = examine("--standalone", "--budget=0", env=sabotage({"does": "segfault", "if": {"RANK": "1"}}))
    assert run.codes == ["native-crash"]
    assert "SIGSEGV" in run.finding("native-crash")["evidence"][0]


def test_one_wrong_element_of_the_large_sum_is_found_and_no_guess_is_proved():
    run = examine(env=sabotage({"does": "wrong-sum", "if": {"RANK": "1"}, "elements": 2}))
    finding = run.finding("wrong-sum")
    assert (run.exit_code, run.codes, run.report["working"]) == (1, ["wrong-sum"], None)
    assert finding["evidence"][0].startswith("1 of 1048576 elements are wrong")
    assert {remedy["proof"] for remedy in finding["remedies"] if remedy["change"]} == {"failed"}


def test_an_unknown_failure_is_quoted_and_the_ladder_finds_what_helps():
    fault = {"does": "raise", "says": "the moon is [red]full", "unless": {"GLOO_SOCKET_IFNAME": "lo"}}
    run = examine(env=sabotage(fault))
    assert run.finding("trial-failed")["evidence"] == ["RuntimeError: the moon is [red]full"]
    assert run.proved("trial-failed")["commands"] == ["export GLOO_SOCKET_IFNAME=lo"]


def test_a_failure_that_goes_away_by_itself_proves_nothing(tmp_path):
    run = examine(
        env=sabotage({"does": "raise", "says": "once", "if": {"RANK": "0"}, "once": str(tmp_path / "struck")})
    )
    assert run.codes == ["trial-failed"]
    assert "passed" not in {remedy["proof"] for remedy in run.finding("trial-failed")["remedies"]}


def test_a_torch_that_prints_while_importing_is_healthy():
    run = examine(env=sabotage({"does": "sleep", "at": "import", "says": '{"returned": "noise"}\n' * 3500}))
    assert (run.exit_code, run.codes) == (0, [])


@pytest.mark.parametrize(("does", "told"), [("segfault", "SIGSEGV"), ("raise", "no good"), ("hang", "no progress")])
def test_a_torch_that_does_not_import(does, told):
    run = examine("--timeout=2", env=sabotage({"does": does, "at": "import", "says": "no good"}))
    assert (run.exit_code, run.codes) == (1, ["torch-import-failed"])
    assert told in run.finding("torch-import-failed")["summary"]
    assert run.status("trial.all-reduce") == "skipped"


def test_the_users_own_torch_py_is_named_and_not_run(tmp_path):
    (tmp_path / "torch.py").write_text("open('ran', 'w')")
    run = examine(cwd=tmp_path)
    assert (run.exit_code, run.codes) == (1, ["torch-shadowed"])
    assert not (tmp_path / "ran").exists()
    subprocess.run(run.finding("torch-shadowed")["remedies"][0]["commands"][0], shell=True, check=True)
    assert [path.name for path in tmp_path.iterdir()] == ["my_torch.py"]


def test_a_python_without_torch_in_a_folder_with_an_awkward_name(tmp_path):
    folder = tmp_path / "my env é"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    run = examine("--python", folder)
    assert (run.exit_code, run.codes) == (1, ["torch-missing"])
    assert any(
        f"'{folder}/bin/python' -m pip install" in command
        for remedy in run.finding("torch-missing")["remedies"]
        for command in remedy["commands"]
    )


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["--python", "/bin/sh"], "no Python"),
        (["--python", "/bin/true"], "no Python"),
        (["--python", "/no/such/python"], "no such program"),
        (["--python", __file__], "no Python"),
        (["--master-port", "99999"], "99999"),
        (["--rdzv-endpoint", "host:99999"], "99999"),
        (["--timeout", "-1"], "-1"),
        (["--timeout", "nan"], "nan"),
        (["--nproc_per_node", "0"], "'0'"),
        (["--nnodes", "2", "--node-rank", "2"], "node rank"),
        (["--nnodes", "2"], "--master-addr"),
        (["--only", "torch.ncl"], "did you mean torch.nccl"),
        (["--ignore", "nonsense"], "no problem 'nonsense'"),
        (["-o", "/no/such/folder/report.json"], "can't write"),
        (["-o", "report.xyz"], "names no format"),
        (["chek"], "no command"),
        (["info", "nccl-not-bilt"], "did you mean nccl-not-built"),
    ],
)
def test_wrong_usage_gets_one_clear_line(arguments, named, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)  # The tests' process keeps its own handlers.
    for name in filter(STEERING.fullmatch, list(os.environ)):
        monkeypatch.delenv(name)
    assert main(arguments) == 2
    out, err = capfd.readouterr()
    assert out == ""
    assert err.count("\n") == 1
    assert named in err


def test_wrong_usage_ends_the_real_process_with_2():
    run = doctor("--master-port", "99999")
    assert run.exit_code == 2
    assert run.out == ""
    assert re.fullmatch(r"ddpdoctor: .*99999.*\n", run.err)


def test_list_info_and_version():
    assert "torch.nccl" in doctor("list").out
    assert "Distributed package doesn't have NCCL built in" in doctor("info", "nccl-not-built").out
    assert re.fullmatch(r"ddpdoctor \d+\.\d+\.\d+\n", doctor("--version").out)


def on_a_terminal(*arguments, **variables):
    leader, follower = pty.openpty()
    env = environment(TERM="xterm", COLUMNS=80, **variables)
    process = subprocess.Popen([*DOCTOR, *arguments], stdout=follower, stderr=follower, env=env)
    os.close(follower)
    shown = b""
    with open(leader, "rb", buffering=0) as terminal:
        while True:
            try:
                shown += terminal.read(4096)
            except OSError:
                process.wait()
                return shown.decode()


def test_a_terminal_gets_progress_and_colour_unless_it_says_no():
    assert re.search(r"\x1b\[2K. Importing torch.*\x1b\[32m", on_a_terminal("--passive"), re.DOTALL)
    assert not re.search(r"\x1b\[[0-9;]*3\dm", on_a_terminal("--only=limits.shm", "--skip=placement", NO_COLOR=1))


@pytest.mark.lab
def test_four_doctors_at_once_do_not_disturb_each_other():
    for run in map(finish, [start([*DOCTOR, "--json"]) for _ in range(4)]):
        assert (run.exit_code, run.report["findings"]) == (0, [])
