"""What a job survived is no cause, and a log that merely stops is no success."""

import pytest

from ddpdoctor.output.text import verdict_sentence
from tests.logs.reading import FINISHED, OUT_OF_MEMORY, PEER_CLOSED, TORCH, codes, explain, launcher, steps, traceback

TIME_LIMIT = "slurmstepd: error: *** JOB 7 ON a CANCELLED AT 2025-03-01T11:00:00 DUE TO TIME LIMIT ***\n"
TALK = "".join(f"scoring file {number}\n" for number in range(400))
NUMPY = "A module that was compiled using NumPy 1.x cannot be run in\nNumPy 2.1.0 as it may crash.\n\n"


def printed_in(function, error, path="/p/data.py"):
    return f'Traceback (most recent call last):\n  File "{path}", line 31, in {function}\n    call()\n{error}\n'


CAUGHT = printed_in("load", "ValueError: a bad sample")


@pytest.mark.parametrize(
    "log",
    [
        CAUGHT + steps(5),
        CAUGHT + TALK,
        CAUGHT + "".join(f'127.0.0.1:5000{n} - "POST /v1/completions HTTP/1.1" 200 OK\n' for n in range(3)),
        'File "geometry.py", line 210:\ndef inside():\n\nNumbaTypeError: Unsupported array index type\n' + steps(4),
        CAUGHT + steps(1) + CAUGHT,
        NUMPY + traceback("AttributeError: _ARRAY_API not found"),
        NUMPY + traceback("a.py:20: UserWarning: Failed to initialize NumPy: _ARRAY_API not found"),
        printed_in("_run_finalizers", "OSError: [Errno 16] Device or resource busy: '.nfs01'"),
        printed_in("_bootstrap_inner", "BrokenPipeError: [Errno 32] Broken pipe", "/usr/lib/python3.10/threading.py"),
        "srun: error: ioctl(TIOCGWINSZ): Inappropriate ioctl for device\n" + steps(5),
        "a:9:9 [0] NCCL WARN socketProgress: Connection closed by remote peer 192.0.2.9<50112>\n" + steps(1),
        "size mismatch for fc.bias: copying a param with shape [1000]\n" + TALK[:400],
        "a:9:9 [0] NCCL WARN nvmlInit_v2() failed: Driver/library version mismatch\n" + TALK,
    ],
)
def test_the_job_went_on(log):
    assert explain(log).facts["log"]["ending"] == "none"


@pytest.mark.parametrize(
    ("log", "code"),
    [
        (CAUGHT, "user-code-error"),
        (CAUGHT + TALK[:400], "user-code-error"),
        (CAUGHT + steps(5) + launcher(), "user-code-error"),
        ("Error executing job with overrides: []\n" + CAUGHT + steps(5), "user-code-error"),
        ("CommandNotFoundError: Your shell has not been properly configured\n\n" + TIME_LIMIT, "time-limit"),
        (CAUGHT + TIME_LIMIT, "user-code-error"),
        (CAUGHT + steps(400) + TIME_LIMIT, "time-limit"),
        (CAUGHT + steps(400) + launcher(), "no-cause-in-log"),
        (CAUGHT + steps(5) + traceback(OUT_OF_MEMORY), "cuda-oom"),
        (NUMPY + traceback("AttributeError: _ARRAY_API not found") + traceback(OUT_OF_MEMORY), "cuda-oom"),
        (launcher(-9) + traceback("ValueError: closed file", None), "host-oom-kill"),
        (printed_in("_feed", "OSError: [Errno 28] No space left on device", f"{TORCH}/queues.py"), "disk-full"),
    ],
)
def test_the_job_failed(log, code):
    assert codes(log)[0] == code
    assert explain(log).exit_code() != 0


def test_of_one_kind_the_first_since_the_last_step_is_the_cause():
    errors = [traceback(f"ValueError: {name}", None) for name in ("survived", "fatal", "cleaning up")]
    assert explain(errors[0] + steps(5) + errors[1] + errors[2] + launcher()).findings[0].evidence[1].endswith("fatal")


SAVED = "model written to out/model.pt\n"
LOGGED = "ERROR:root:upload of metrics failed, ignored\n" + printed_in("<module>", "OSError: no route")


@pytest.mark.parametrize(
    "log",
    [
        steps(2),
        steps(5) + "Saved checkpoint to out/step-5.pt\n",
        steps(5) + SAVED + steps(5, first=5) + SAVED,
        steps(5) + "Download completed successfully.\n",
        "All done\n" + steps(1),
        "a:9:9 [0] NCCL WARN nvmlInit_v2() failed: Driver/library version mismatch\n" + steps(5),
    ],
)
def test_a_log_that_merely_stops_is_not_called_a_success(log):
    report = explain(log)
    assert report.facts["log"]["ending"] == "none"
    assert verdict_sentence(report).startswith("This log shows no failure, and no end")
    assert "ddpdoctor attach" in verdict_sentence(report)


@pytest.mark.parametrize(
    ("log", "exit_code"),
    [
        pytest.param("Dear diary, this is no log.\n" * 99, 3, id="no log"),
        pytest.param("Waiting for creating a placement group of GPUs\n" * 5, 3, id="stuck as it starts"),
        pytest.param(steps(1) + "Caught an unknown signal\nin a library\n", 3, id="one step, and then something else"),
        pytest.param(SAVED, 3, id="no training"),
        pytest.param(steps(2), 0, id="training"),
        pytest.param("".join(f"GPU 0 answered prompt {number}\n" for number in range(99)), 0, id="inference"),
    ],
)
def test_without_an_end_only_a_job_at_work_exits_with_0(log, exit_code):
    assert explain(log).exit_code() == exit_code


@pytest.mark.parametrize(
    "end", ["Training time 0:41:07\n", SAVED, "saved out/last.pt\n", "INFO:     Application shutdown complete.\n"]
)
def test_a_log_with_a_good_end_is_a_success(end):
    report = explain(steps(5) + end)
    assert report.exit_code() == 0
    assert verdict_sentence(report) == "No failure in this log."


@pytest.mark.parametrize("error", [LOGGED, CAUGHT])
@pytest.mark.parametrize("end", [SAVED, FINISHED])
def test_a_caught_error_before_a_good_end_is_a_warning(error, end):
    assert explain(steps(3) + error + end).verdict == "warnings"


@pytest.mark.parametrize(
    "rest",
    [
        LOGGED,
        LOGGED + "model saved to out/emergency.pt\n",
        LOGGED + SAVED + launcher(),
        LOGGED + "Job finished\n",
        printed_in("<module>", "OSError: no route") + SAVED,
    ],
)
def test_an_error_without_a_good_end_or_a_handler_is_a_failure(rest):
    assert explain(steps(3) + rest).verdict == "not-ready"


@pytest.mark.parametrize("rest", [traceback(PEER_CLOSED), steps(1) + traceback(PEER_CLOSED, rank=0), launcher()])
def test_what_a_rank_printed_as_it_left_is_quoted(rest):
    assert "line 1: no such dataset: imagenet" in explain("no such dataset: imagenet\n" + rest).findings[0].evidence


@pytest.mark.parametrize("rest", [traceback(OUT_OF_MEMORY), steps(9) + traceback(PEER_CLOSED), TIME_LIMIT])
def test_other_output_is_not_quoted(rest):
    assert "imagenet" not in " ".join(explain("reading imagenet\n" + rest).findings[0].evidence)


def arrived(*ranks):
    return "".join(f"Initializing distributed: GLOBAL_RANK: {rank}, MEMBER: {rank + 1}/4\n" for rank in ranks)


WAITING = "INFO:c10d:Waiting in store based barrier for rank: 0 (world_size=8, worker_count=4, timeout=0:30:00)\n"
RETRYING = "[W socket.cpp:1] [c10d] The server socket on [node0]:29500 has timed out, will retry.\n"


@pytest.mark.parametrize(
    ("logs", "expected"),
    [
        ([arrived(0, 1)], ["ranks-missing"]),
        ([arrived(0, 1), arrived(2, 3)], ["rendezvous-stalled"]),
        ([arrived(2, 3)], []),
        ([arrived(0, 1) + steps(1)], []),
        ([arrived(0, 1), steps(5)], []),
        ([WAITING * 3], ["ranks-missing"]),
        ([WAITING + steps(5)], []),
        ([RETRYING], ["store-connect-timeout"]),
        ([RETRYING, steps(5)], []),
    ],
)
def test_a_log_that_ends_while_ranks_wait_to_meet_is_not_clean(logs, expected):
    assert [each.code for each in explain(*logs).findings if each.severity == "error"] == expected


def test_the_ranks_that_never_came_are_told_but_not_blamed():
    (finding,) = explain(arrived(0, 1)).findings
    assert "Ranks 2, 3 of 4 were not seen" in finding.summary
    assert finding.ranks == ()


@pytest.mark.parametrize(("exits", "code"), [(3, "cuda-oom"), (1, "no-cause-in-log")])
def test_a_rank_did_not_survive_what_only_the_others_trained_on_after(exits, code):
    assert codes(traceback(OUT_OF_MEMORY, rank=3) + steps(400) + launcher(rank=exits))[0] == code


FATAL = traceback("KeyError: 'labels'", None)


@pytest.mark.parametrize(
    "log",
    [
        FATAL + "".join(f"step {step} loss 0.5\n" for step in range(450)),
        FATAL + steps(8) + "Finished training epoch 1\n",
        steps(3) + FATAL + "Training completed!\n",
        steps(3) + FATAL + "[launch.py:351:main] Process 4412 exits successfully.\n",
        steps(3)
        + "terminate called after throwing an instance of 'c10::DistBackendError'\nTraining finished at 10:20\n",
        steps(3) + "Timed out waiting 9ms for recv operation to complete\nTraining finished with exit code 134\n",
        "python: error while loading shared libraries: libpython3.10.so.1.0: cannot open shared object file\n",
        "Could not load library libcudnn_cnn_train.so.8. Error: undefined symbol: _ZN5cudnn\n",
        "OMP: Error #15: Initializing libiomp5md.dll, but found libiomp5md.dll already initialized.\n",
        steps(3) + "LLVM ERROR: out of memory\n",
        "slurm_script: line 9: ./train.sh: Permission denied\n",
        "FATAL Flags parsing error: Unknown command line flag 'foo'\n",
        steps(3) + "wandb: Waiting for W&B process to finish... (failed 1). Press Control-C to abort syncing.\n",
        steps(3) + "Status:  Failed\nReason:  Evicted\n",
    ],
    ids=range(14),
)
def test_nothing_that_follows_hides_a_fatal_error(log):
    assert explain(log).facts["log"]["ending"] == "failed"


@pytest.mark.parametrize(
    "ending",
    [
        "run.sh: line 20: 4410 Terminated              nvidia-smi dmon > gpu.log",
        "run.sh: line 20: 4410 Killed                  tensorboard --logdir runs",
        "slurmstepd: error: _cgroup_procs_check: failed on path (null)/cgroup.procs: No such file or directory",
        "RootMeanSquaredError: 0.21",
        "collect2: error: ld returned 1 exit status",
        "ERROR: ld.so: object 'libtcmalloc.so' from LD_PRELOAD cannot be preloaded: ignored.",
        printed_in("recv", "OSError: handle is closed", "/usr/lib/python3.10/multiprocessing/connection.py"),
    ],
)
def test_what_surrounds_a_good_end_is_no_failure(ending):
    assert explain(steps(3) + f"Training complete\n{ending}\n").exit_code() == 0


def test_what_is_raised_while_ctrl_c_is_handled_follows_from_it():
    interrupted = traceback("KeyboardInterrupt", None).replace(
        "KeyboardInterrupt", f'  File "{TORCH}/a.py", line 1, in f\n    g()\nKeyboardInterrupt'
    )
    chained = "\nDuring handling of the above exception, another exception occurred:\n\n"
    assert codes(interrupted + chained + traceback("AssertionError", None))[0] == "stopped-by-signal"


def test_a_launchers_own_kill_is_no_lack_of_memory():
    lightning = (
        "[rank: 1] Child process with PID 4412 terminated with code 1. Forcefully terminating all other processes"
    )
    assert codes(f"{lightning}\nrun.sh: line 3: 4411 Killed   python train.py\n") == ["no-cause-in-log"]
