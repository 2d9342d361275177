"""Logs in which ranks wait for, or lose, one whose own failure is out of sight."""

from __future__ import annotations

import re
from typing import Iterator

from ddpdoctor import NO_LAUNCHER, Case, Change, Finding, Problem, Remedy, Signature, Step, Tier
from ddpdoctor.logs import Foresight, Inconclusive, KnownPackages

from .advice.frameworks import SWITCHES
from .backends import NCCL_NOT_BUILT

COLLECTIVES_AT_START_UP = 3


def _find_the_straggler(case: Case) -> Iterator[Remedy]:
    sequence = int(case.details.get("sequence", 0))
    if sequence <= COLLECTIVES_AT_START_UP:
        when = "it was among the first collectives, so" if sequence else "if it was the first collective,"
        yield Remedy(f"{when} test whether the ranks can talk at all, on that machine.", commands=("ddpdoctor",))
    worked = f"{sequence - 1} collectives got through first, so the network works. " * (
        sequence > COLLECTIVES_AT_START_UP
    )
    yield Remedy(
        "make every rank call the same collectives in the same order.",
        steps=(Step(f"{worked}Look for unequal numbers of batches, a skipped step, and work that only rank 0 does."),),
    )
    if case.job.backend != "gloo":
        yield Remedy(
            "on torch 2.4 or newer, record which rank stayed behind.",
            change=Change(env={"TORCH_NCCL_TRACE_BUFFER_SIZE": "2000", "TORCH_NCCL_DUMP_ON_TIMEOUT": "1"}),
        )


def _wait_longer(case: Case) -> Iterator[Remedy]:
    if "transformers" in case.packages:
        code = "TrainingArguments(ddp_timeout=7200)"
    elif "accelerate" in case.packages:
        code = "Accelerator(kwargs_handlers=[InitProcessGroupKwargs(timeout=datetime.timedelta(hours=2))])"
    elif "pytorch-lightning" in case.packages or "lightning" in case.packages:
        code = "Trainer(strategy=DDPStrategy(timeout=datetime.timedelta(hours=2)))"
    else:
        code = "dist.init_process_group(..., timeout=datetime.timedelta(hours=2))"
    yield Remedy("do rank 0's slow work, such as downloading or tokenising, before the job starts.")
    yield Remedy("let the others wait longer.", kind="workaround", steps=(Step("", code=(code,)),))
    yield Remedy("if rank 0 had nothing slow to do, read its own log: it may have died.")


def _get_every_ranks_output(case: Case) -> Iterator[Remedy]:
    yield Remedy(
        "explain the whole output, standard error included, of every node together.",
        steps=(Step("", code=("ddpdoctor explain node0.log node1.log",)),),
    )


def _find_the_first_to_fail(case: Case) -> Iterator[Remedy]:
    yield from _get_every_ranks_output(case)
    if case.system not in ("Windows", "Darwin"):
        yield Remedy("if no rank left an error, see whether the kernel killed one for memory.", commands=("dmesg -T",))


def _get_a_cause(case: Case) -> Iterator[Remedy]:
    error = f"{case.details.get('type', '')} {case.details.get('error', '')}"
    if "stopped" in case.details or "KeyboardInterrupt" in error:
        yield Remedy("the job was told to stop: look at its time limit, its scheduler, and its other nodes' logs.")
    if "nccl" in case.details or re.search("(?i)nccl", error):
        yield Remedy("run again so that NCCL says what failed.", change=Change(env={"NCCL_DEBUG": "WARN"}))
    elif re.search("CUDA|CUBLAS|cuDNN|CUDNN", error):
        summary = "run again with synchronous kernels, so that the traceback shows the true line."
        yield Remedy(summary, change=Change(env={"CUDA_LAUNCH_BLOCKING": "1"}))
    if not case.live:
        yield from _get_every_ranks_output(case)
    if case.job.launcher not in (NO_LAUNCHER, "deepspeed") and "type" not in case.details:
        code = ("from torch.distributed.elastic.multiprocessing.errors import record", "@record", "def main(): ...")
        yield Remedy("have the launcher repeat the rank's own error in its summary.", steps=(Step("", code=code),))
    yield Remedy(
        "run again so that no output is lost and a crash prints its stack.",
        change=Change(env={"PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"}),
    )


def _nccl_fails_next(case: Case) -> Iterator[Finding]:
    if case.system == "Windows" and case.job.backend != "gloo":
        yield NCCL_NOT_BUILT.warning(
            "Once the ranks can meet, NCCL will fail next if the code asks for it, as most does."
        )


COLLECTIVE_TIMEOUT = Problem(
    code="collective-timeout",
    title="A collective timed out",
    why="Some rank never joined it. A longer timeout helps only if that rank was busy, and not if it was stuck.",
    signatures=[
        Signature(
            r"caught collective operation timeout(?:: Work[NX]CCL\(SeqNum=(?P<sequence>\d{1,12}))?",
            "Watchdog caught collective operation timeout: WorkNCCL(SeqNum=808, OpType=ALLREDUCE",
        ),
        Signature(
            r"Timed out waiting \d+ms for (?:recv|send) operation to complete",
            "Timed out waiting 1800000ms for recv operation to complete",
        ),
        Signature(r"failed to pass monitoredBarrier", "Rank 1 failed to pass monitoredBarrier in 2000 ms"),
        Signature(
            r"failure detected by watchdog at work sequence id|Some NCCL operations have failed or timed out"
            r"|\(either an error or timeout\) detected by watchdog|Timeout at NCCL work"
            r"|(?:Received|Observed) (?:a|flight recorder) dump signal",
            "Some NCCL operations have failed or timed out",
            tier=Tier.ECHO,
        ),
    ],
    remedies=_find_the_straggler,
    tier=Tier.SYMPTOM,
)
SETTING_UP_NCCL = r"is setting up NCCL communicator and retr(?:ie|ei)ving ncclUniqueId from"
LOST_THE_STORE = r"Connection reset|Broken pipe|failed to recv|Connection closed|Connection was likely closed"
SLOW_RANK_TIMEOUT = Problem(
    code="slow-rank-timeout",
    title="The other ranks gave up waiting for rank 0",
    why="They wait at their first collective while rank 0 prepares something alone. The network is not at fault.",
    signatures=[
        Signature(
            rf"{SETTING_UP_NCCL}(?!.{{0,300}}?(?:{LOST_THE_STORE}))",
            "[1] is setting up NCCL communicator and retrieving ncclUniqueId from [0] via c10d key-value store",
        )
    ],
    remedies=_wait_longer,
    tier=Tier.SYMPTOM,
    explains=["collective-timeout"],
)
PEER_DIED = Problem(
    code="peer-died",
    title="Another rank died first",
    why="This rank only lost its connection to that one, whose own log has the cause. Network settings won't help.",
    signatures=[
        Signature(r"Connection closed by (?:remote )?peer", "pair.cc:598] Connection closed by peer [10.0.0.1]:61606"),
        Signature(
            rf"(?:(?:Read error|write error) .{{0,80}}?|{SETTING_UP_NCCL}.{{0,300}}?|(?:Runtime|DistNetwork)Error: )"
            rf"(?:{LOST_THE_STORE})",
            "Read error [10.0.0.1]:2043: Connection reset by peer",
        ),
        Signature(
            r"remote process exited or there was a network error|Failed to recv, got 0 bytes"
            r"|Call to (?:recv|send) .{0,80}?failed : (?:Broken pipe|Connection reset)",
            "Failed to recv, got 0 bytes. Connection was likely closed.",
        ),
    ],
    remedies=_find_the_first_to_fail,
    tier=Tier.ECHO,
)
NO_CAUSE_IN_LOG = Problem(
    code="no-cause-in-log",
    title="The job failed, and the log doesn't say why",
    why="Launchers only report that a rank ended, and NCCL's own errors are vague. Any specific fix would be a guess.",
    signatures=[
        Signature(
            r"ChildFailedError|ProcessRaisedException|ProcessExitedException|CalledProcessError|RayTaskError"
            r"|Root Cause \(first observed failure\)|error_file: <N/A>|terminated with the following error",
            "torch.distributed.elastic.multiprocessing.errors.ChildFailedError:",
        ),
        Signature(
            r"exitcode ?: -?[1-9]|(?:exits|failed) with return code =? -?[1-9]|returned non-zero exit status"
            r"|(?:ed with exit code|ed with exit status|exited with code|exited with status) -?[1-9]"
            r"|terminated with signal|exited on signal|exited with non-zero status",
            "failed (exitcode: 1) local_rank: 0",
        ),
        Signature(
            r"(?P<stopped>death signal, shutting down|SignalException: Process|DUE TO TIME LIMIT|DUE TO PREEMPTION"
            r"|\d CANCELLED AT \d)",
            "Received 15 death signal, shutting down workers",
        ),
        Signature(
            r"closing signal SIG|srun: error:|slurmstepd: error:|\(core dumped\)|Fatal Python error"
            r"|server socket has failed to listen|connectFullMesh failed",
            "Sending process 484383 closing signal SIGTERM",
        ),
        Signature(
            r"DataLoader worker .{0,60}?exited unexpectedly|Engine core initialization failed"
            r"|Engine process failed to start|WorkerProc initialization failed|EngineDeadError|ActorDiedError"
            r"|RayActorError",
            "DataLoader worker (pid(s) 12) exited unexpectedly",
        ),
        Signature(
            r"(?P<nccl>ncclSystemError:|ncclInternalError:|ncclUnhandledCudaError:|ncclRemoteError:"
            r"|ncclInvalid(?:Usage|Argument):|NCCL failure"
            r"|NCCL error(?: \d|:| in:)|NCCL WARN Cuda failure|NET/IB ?: Got completion)",
            "ncclSystemError: System call (e.g. socket, malloc) or external library call failed",
            tier=Tier.SYMPTOM,
        ),
    ],
    remedies=_get_a_cause,
    tier=Tier.ECHO,
)
WITHOUT_A_CAUSE = Inconclusive(NO_CAUSE_IN_LOG)
FRAMEWORKS_IN_LOGS = KnownPackages(name for switch in SWITCHES for name in switch.packages)
NCCL_AFTER_RENDEZVOUS = Foresight("rendezvous-handler-missing", _nccl_fails_next)
NCCL_AFTER_LIBUV = Foresight("libuv-not-built", _nccl_fails_next)
