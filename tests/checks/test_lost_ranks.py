import pytest

from tests.logs.reading import advice, codes, explain, launcher, traceback

WAITED = "RuntimeError: [1] is setting up NCCL communicator and retreiving ncclUniqueId from [0], but got error:"


@pytest.mark.parametrize(
    ("log", "code"),
    [
        (f"{WAITED} Socket Timeout", "slow-rank-timeout"),
        (f"{WAITED} Connection reset by peer", "peer-died"),
        ("RuntimeError: Timed out waiting 1800000ms for recv operation to complete", "collective-timeout"),
        ("[E a.cpp:1] NCCL watchdog thread terminated with exception: CUDA error: unknown error", "no-cause-in-log"),
        (
            "DistBackendError: NCCL error\nncclRemoteError: x\nLast error:\nConnection closed by remote peer",
            "peer-died",
        ),
        ("wandb: Network error (Connection reset by peer), entering retry loop.", None),
        ("[Rank 0] NCCL watchdog thread started! Timeout(ms)=600000", None),
        ("Process 7 exits with return code = 0", None),
    ],
)
def test_logs(log, code):
    assert codes(log) == [code] * bool(code)


@pytest.mark.parametrize(("sequence", "said"), [(2, "can talk at all"), (900, "899 collectives got through")])
def test_a_timeouts_advice_depends_on_how_far_the_job_got(sequence, said):
    report = explain(f"Watchdog caught collective operation timeout: WorkNCCL(SeqNum={sequence}, OpType=ALLREDUCE")
    assert said in advice(report.findings[0])


@pytest.mark.parametrize(
    ("log", "said", "unsaid"),
    [
        (launcher(), "@record", "NCCL_DEBUG"),
        (traceback("RuntimeError: NCCL error in: a.cpp:1, internal error") + launcher(), "NCCL_DEBUG=WARN", "@record"),
        ("slurmstepd: error: *** JOB 7 ON a CANCELLED AT 2025-03-01 DUE TO TIME LIMIT ***", "time limit", "NCCL"),
    ],
)
def test_how_to_get_a_cause(log, said, unsaid):
    text = advice(explain(log).findings[0])
    assert said in text and unsaid not in text
