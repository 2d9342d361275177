"""Which of the things in a log is the root cause."""

import gzip
import re

import pytest

from ddpdoctor import Case, Problem, Shell, Tier
from ddpdoctor.model.signature import squash
from tests.logs.reading import (
    FINISHED,
    NO_NCCL,
    OUT_OF_MEMORY,
    PEER_CLOSED,
    advice,
    catalog,
    codes,
    explain,
    launcher,
    prefixed,
    steps,
    traceback,
)

OWN_ERROR = traceback("ValueError: no samples", library=None, rank=1)
CHAINED = "\nThe above exception was the direct cause of the following exception:\n\n"
SOCKET_WARNING = "[W socket.cpp:401] [c10d] The server socket cannot be initialized on [::]:29500 (errno: 97 - No).\n"
OLD_DRIVER = (
    "a.py:1: UserWarning: CUDA initialization: The NVIDIA driver on your system is too old (found version 11070)\n"
)
TIMEOUT = "[rank0]:[E301 10:30:00.1 a.cpp:616] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=80,\n"
EXAMPLES = [
    (problem, signature)
    for problem in catalog().of(Problem)
    for signature in problem.all_signatures()
    if signature.example
]


@pytest.mark.parametrize(("problem", "signature"), EXAMPLES, ids=[problem.code for problem, _ in EXAMPLES])
def test_every_example_is_recognised_and_gets_advice(problem, signature):
    assert any(needle in squash(signature.example).lower() for needle in signature.needles())
    report = explain(signature.example)
    found = [each for each in report.findings if problem.code in (each.code, *each.problem.explains)]
    assert found and found[0].remedies and not report.checks


LAUNCHERS = r"torchrun|torch\.distributed\.(?:launch|run)\b|accelerate launch|deepspeed |mpirun|srun|sbatch|sacct"


# A launcher cures the first, and causes the second. The third has another cure under one that the log may lack.
ABOUT_A_LAUNCHER = ("missing-launcher-env", "numeric-hostname", "libuv-not-built")
OTHER_EXAMPLES = [(problem, each) for problem, each in EXAMPLES if problem.code not in ABOUT_A_LAUNCHER]


@pytest.mark.parametrize(("problem", "signature"), OTHER_EXAMPLES, ids=[problem.code for problem, _ in OTHER_EXAMPLES])
def test_advice_names_no_launcher_that_the_log_does_not_show(problem, signature):
    log = traceback(f"RuntimeError: {signature.example}")
    shown = re.search(
        r"(?i)slurm|srun|CANCELLED|torchrun|mpirun|local.rank|death signal|SignalException|closing sig", log
    )
    assert shown or re.findall(LAUNCHERS, advice(explain(log).findings[0])) == []


def test_the_cause_is_found_under_victims_and_wrappers():
    report = explain(traceback(PEER_CLOSED, rank=0) + traceback(OUT_OF_MEMORY, rank=3) + launcher(rank=0))
    (finding,) = report.findings
    assert (finding.code, report.exit_code()) == ("cuda-oom", 1)
    assert finding.summary.startswith("Rank 3 failed first: see line 16.")
    assert finding.evidence == (
        'line 12: File "/home/ada/project/engine/setup.py", line 17',
        f"line 16: {OUT_OF_MEMORY}",
    )


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        (SOCKET_WARNING + OWN_ERROR, ["user-code-error", "harmless-socket-warning"]),
        (SOCKET_WARNING + launcher(), ["no-cause-in-log", "harmless-socket-warning"]),
        (OLD_DRIVER + OWN_ERROR, ["user-code-error", "driver-too-old"]),
        (
            OLD_DRIVER + traceback("ValueError: ProcessGroupNCCL is only supported with GPUs, no GPUs found!"),
            ["driver-too-old"],
        ),
        (OLD_DRIVER + steps(5) + launcher(), ["no-cause-in-log", "driver-too-old"]),
        (traceback(PEER_CLOSED) + launcher(-9), ["host-oom-kill"]),
        ("apex is optional (ImportError: No module named 'apex')\n" + launcher(-9), ["host-oom-kill"]),
        (traceback(NO_NCCL) + CHAINED + OWN_ERROR.replace("[rank1]: ", ""), ["nccl-not-built"]),
        (traceback(PEER_CLOSED) + CHAINED + OWN_ERROR.replace("[rank1]: ", ""), ["peer-died"]),
        (TIMEOUT + launcher(-6), ["collective-timeout"]),
        (OWN_ERROR + TIMEOUT + launcher(-6), ["user-code-error"]),
        (traceback(NO_NCCL) + OWN_ERROR, ["nccl-not-built"]),
        (traceback("RuntimeError: CUDA error: misaligned address") + traceback(PEER_CLOSED), ["uncaught-exception"]),
        (
            traceback("OSError: x") + "\nDuring handling of the above exception, another\n\n" + traceback(NO_NCCL),
            ["nccl-not-built"],
        ),
        (
            "Exception ignored in: <function Loader.__del__>\n" + traceback("KeyError: 1", library=None) + launcher(),
            ["no-cause-in-log"],
        ),
        (traceback(OUT_OF_MEMORY) + steps(5) + OWN_ERROR, ["user-code-error", "cuda-oom"]),
        (traceback(OUT_OF_MEMORY) + steps(5) + launcher(), ["cuda-oom"]),
        (
            "Sending process 81 closing signal SIGTERM\nfailed (exitcode: 1)\nexitcode : -9 (pid: 81)\n",
            ["no-cause-in-log"],
        ),
        ("exits with return code = -9\n10 files were written\n", ["host-oom-kill"]),
    ],
)
def test_ranking(log, expected):
    assert codes(log) == expected


@pytest.mark.parametrize(
    "source", ['raise RuntimeError("CUDA out of memory. Tried to allocate")', 'if "Too many open files" in text:']
)
def test_a_source_line_is_not_an_error(source):
    assert codes(traceback("TypeError: not a string", "nn/modules/module.py", source)) == ["user-code-error"]
    assert codes(traceback("", source=source)) == ["no-cause-in-log"]


@pytest.mark.parametrize(
    "log",
    [
        steps(5),
        "E0000 00:00:17.1 81 cuda_dnn.cc:8310] Unable to register cuDNN factory\n" + steps(5),
        "top1 error: 0.25\nError: 0.1\nNo module named 'xformers'. Proceeding without it.\n",
        "gpu:81:81 [0] misc/ibvwrap.cc:63 NCCL WARN Failed to open libibverbs.so[.1]\n",
        prefixed(traceback("KeyError: 1", library=None), "W0301 10:00:00.1 81 torch/_dynamo/convert_frame.py:9] "),
    ],
)
def test_a_clean_log_says_so(log):
    assert codes(log) == []
    report = explain(log + FINISHED)
    assert (report.verdict, report.findings) == ("ready", ())


@pytest.mark.parametrize(
    "log",
    [
        "CUDA out of memory. Tried to allocate 1 GiB; skipping\n" + steps(5) + FINISHED,
        traceback(OUT_OF_MEMORY) + steps(1) + "Training finished\n",
    ],
)
def test_an_error_that_the_job_got_over_is_a_warning(log):
    assert explain(log).verdict == "warnings"


@pytest.mark.parametrize(
    ("ending", "code", "exit_code"),
    [
        (launcher(), "no-cause-in-log", 3),
        ("ERROR:root:it went wrong\n", "no-cause-in-log", 3),
        ("srun: error: node1: task 0: Exited with exit code 1\n", "no-cause-in-log", 3),
        ("ERROR:root:fit failed: KeyError: 'labels'\n", "user-code-error", 1),
        ("Killed\n", "host-oom-kill", 1),
        (" 20%|██ | 2/10 [00:01<00:04, 2.0it/s, loss=3]Killed\n", "host-oom-kill", 1),
        ("run.sh: line 3:  81 Killed       python train.py\n", "host-oom-kill", 1),
        ("KeyboardInterrupt\n", "stopped-by-signal", 1),
    ],
)
def test_a_job_that_ends_in_a_failure_is_never_ready(ending, code, exit_code):
    report = explain(steps(5) + ending)
    assert (report.findings[0].code, report.exit_code()) == (code, exit_code)
    assert report.findings[0].evidence[0].startswith("line 6: ")


@pytest.mark.parametrize(
    ("ending", "is_certain"),
    [("Killed\n", False), (launcher(-9), False), ("Killed\nDetected 1 oom_kill event\n", True)],
)
def test_a_bare_kill_is_only_most_often_for_memory(ending, is_certain):
    assert ("most often" not in explain(ending).findings[0].title) == is_certain


@pytest.mark.parametrize("log", ["", steps(5), b"\x7fELF\x02\x01"])
def test_a_job_known_to_have_failed(log):
    assert codes(log, failed=True) == ["no-cause-in-log"]


def test_a_live_case_replaces_the_logs_own():
    case = Case(Shell("cmd"), "Windows", packages={"pytorch-lightning": "1.5.9"})
    (finding,) = explain(traceback(NO_NCCL), case=case, also_used=["pytorch_lightning"]).findings
    assert 'set "PL_TORCH_DISTRIBUTED_BACKEND=gloo"' in advice(finding)
    assert "Lightning" not in advice(explain(traceback(NO_NCCL), case=case).findings[0])


@pytest.mark.parametrize("order", [1, -1])
def test_several_logs_give_one_diagnosis_in_any_order(order):
    logs = [traceback(PEER_CLOSED, rank=0) + launcher(), "torchrun --node_rank=1\n" + traceback(OUT_OF_MEMORY, rank=9)]
    (finding,) = explain(*logs[::order]).findings
    assert (finding.code, finding.nodes) == ("cuda-oom", (1,))
    assert f"node{int(order == 1)}.log:9: {OUT_OF_MEMORY}" in finding.evidence


def test_across_logs_the_earlier_failure_wins():
    later, earlier = OWN_ERROR + launcher(time="10:00:09"), traceback(OUT_OF_MEMORY) + launcher(time="10:00:01")
    assert codes(later, earlier) == ["cuda-oom"]


def test_an_empty_log_among_others_is_named():
    report = explain("", traceback(NO_NCCL))
    assert (report.verdict, report.untested) == ("not-ready", ("node0.log (empty)",))


def test_an_archive_that_was_cut_short_is_read_as_far_as_it_goes():
    report = explain(gzip.compress((traceback(NO_NCCL) + steps(900)).encode())[:-200])
    assert report.findings[0].code == "nccl-not-built"
    assert "cut short" in report.untested[0]


def on_windows(error, *folders, before=""):
    frames = "".join(f'  File "{folder}\\a.py", line 25, in f\n    call()\n' for folder in folders)
    return f"{before}Traceback (most recent call last):\n{frames}{error}\n"


LIGHTNING = r"C:\envs\a\lib\site-packages\pytorch_lightning\trainer"


@pytest.mark.parametrize(
    ("log", "present", "absent"),
    [
        (
            on_windows(NO_NCCL, LIGHTNING),
            ["$env:PL_TORCH", "in PowerShell:", 'set "PL_TORCH', "in cmd", "DDPStrategy", "before 1.2"],
            ["export", "YOLOX", "CUDA build"],
        ),
        (
            on_windows(NO_NCCL, LIGHTNING, before="pytorch-lightning==2.1.0\naccelerate==1.0\n"),
            ["DDPStrategy"],
            ["PL_", "accelerate"],
        ),
        (
            on_windows(NO_NCCL, LIGHTNING, before="(a) C:\\p>pip list\npytorch_lightning   1.5.9\n"),
            ['set "PL_'],
            ["DDPStrategy", "$env:"],
        ),
        (on_windows(NO_NCCL, LIGHTNING, before="PS C:\\p> python main.py\n"), ["$env:PL_"], ['set "PL_']),
        (on_windows("RuntimeError: No rendezvous handler for env://", "d:\\a"), ['"numpy<2"'], ["PowerShell"]),
        (on_windows(NO_NCCL, r"d:\work\yolox\core"), ["--dist-backend gloo"], ["Lightning"]),
        (on_windows(NO_NCCL, r"C:\envs\yolox\lib\site-packages\torch"), ["gloo"], ["--dist-backend"]),
        (traceback(NO_NCCL), ["CUDA build"], ["WSL"]),
        (traceback(NO_NCCL).replace("/home", "/Users"), ["gloo"], ["CUDA build", "WSL"]),
        (traceback("RuntimeError: Address already in use") + launcher(), ["torchrun", "port"], ["export MASTER_PORT"]),
    ],
)
def test_advice_fits_what_the_log_shows(log, present, absent):
    text = advice(explain(log).findings[0])
    assert [each for each in present if each not in text] == []
    assert [each for each in absent if each in text] == []


@pytest.mark.lab
def test_the_commands_for_a_windows_log_work_in_cmd(windows, tmp_path):
    log = on_windows("RuntimeError: No rendezvous handler for env://", LIGHTNING)
    steps = [step for finding in explain(log).findings for remedy in finding.remedies for step in remedy.steps]
    commands = [command for step in steps if "PowerShell" not in step.text for command in step.commands]
    (variable,) = (command for command in commands if "PL_TORCH" in command)
    (install,) = (command for command in commands if "pip install" in command)
    machine = windows("1.7.1")
    # `python -m pip` finds this file first, and so installs nothing.
    (tmp_path / "pip.py").write_text("import os, sys; print(os.environ['PL_TORCH_DISTRIBUTED_BACKEND'], *sys.argv)")
    lines = ["@echo off", variable, install.replace("python", machine.executable, 1), ""]
    (tmp_path / "paste.bat").write_text("\r\n".join(lines))
    printed = machine.python("-c", "import os; os.system('paste.bat')", cwd=tmp_path).out.split()
    assert printed[0] == "gloo"
    assert "numpy<2" in printed


def test_a_missing_handler_on_windows_foretells_nccl():
    findings = explain(on_windows("RuntimeError: No rendezvous handler for env://", r"d:\code\basicsr\utils")).findings
    assert [(each.code, each.severity) for each in findings] == [
        ("rendezvous-handler-missing", "error"),
        ("nccl-not-built", "warning"),
    ]
    assert r"d:\code\basicsr\utils\a.py line 25" in findings[0].summary


def test_a_rank_that_only_saw_another_die_is_not_blamed():
    report = explain(traceback(PEER_CLOSED, rank=0) + launcher(rank=0))
    assert (report.findings[0].tier, report.facts["log"]["first_to_fail"]) == (Tier.ECHO, None)


@pytest.mark.parametrize(
    ("ending", "is_quoted"), [("failed with exit code 1", True), ("terminated with signal SIGUSR1", False)]
)
def test_the_last_output_may_be_that_of_sys_exit_unless_a_signal_ended_the_job(ending, is_quoted):
    evidence = explain(f"no such dataset\nThe command {ending}\n").findings[0].evidence
    assert ("no such dataset" in evidence[-1]) == is_quoted
