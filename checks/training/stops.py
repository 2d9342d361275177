"""Jobs that were ended from outside: by a person, by their scheduler, or with their node."""

from __future__ import annotations

from typing import Iterator

from ddpdoctor import Case, Problem, Remedy, Signature, Step, Tier
from ddpdoctor.logs import ExceptionRule

EFFECTS_OF_A_STOP = ("stopped-by-signal", "peer-died", "no-cause-in-log")
CANCELLED = (
    r"\*\*\* (?:JOB|STEP) (?P<slurm_job>\d{1,12})[\w.+]{0,20}? ON (?P<host>[\w.-]{1,100}?) CANCELLED AT [\dT:-]{19}"
)
RESUME = "save checkpoints as it goes, and have the script resume from the last one when it starts."


def _ask_slurm(case: Case, summary: str) -> Iterator[Remedy]:
    """Details: `slurm_job`, if the log gives the job's number."""
    if "slurm_job" in case.details:
        fields = "JobID,State%30,ExitCode,Elapsed,Timelimit,MaxRSS"
        yield Remedy(summary, commands=(f"sacct -j {case.details['slurm_job']} --format={fields}",))


def _fix_time_limit(case: Case) -> Iterator[Remedy]:
    """Advise more time or checkpoints, and to see whether the job was still at work."""
    flag = " with sbatch --time" if "slurm_job" in case.details else ""
    yield Remedy(f"ask for more time{flag}, or {RESUME}")
    step = Step("Put this before your command:", code=("ddpdoctor run --on-hang kill --",))
    yield Remedy("if its output stops long before the end, it hung: have the doctor say where.", steps=(step,))


def _fix_job_preempted(case: Case) -> Iterator[Remedy]:
    """Advise resuming, or a queue that keeps its jobs."""
    yield Remedy(RESUME)
    if "slurm_job" in case.details:
        yield Remedy("have Slurm start it again by itself.", steps=(Step("", code=("#SBATCH --requeue",)),))
    yield Remedy("or use a partition, a priority or machines that are not preempted.")


def _fix_node_failed(case: Case) -> Iterator[Remedy]:
    """Advise running again elsewhere. Details: `failed_node`. The node that a cancellation names only reports it."""
    node = case.details.get("failed_node")
    steps = (Step("", code=(f"#SBATCH --exclude={node}",)),) if node else ()
    yield Remedy("submit the job again, and tell the cluster's operators.", steps=steps)
    yield from _ask_slurm(case, "see what Slurm recorded.")


def _fix_stopped_by_signal(case: Case) -> Iterator[Remedy]:
    """Advise finding who sent the signal. Details: `type`, if it was a KeyboardInterrupt."""
    if "type" in case.details:
        summary = "if you pressed Ctrl-C because it seemed to hang, look at it first next time, from another terminal."
        yield Remedy(summary, commands=("ddpdoctor attach",))
        return
    yield from _ask_slurm(case, "see who cancelled it, and whether it had run out of memory.")
    yield Remedy("find who sent the signal: a person, a scheduler, an evicted pod, or another node whose rank failed.")


TIME_LIMIT = Problem(
    code="time-limit",
    title="The job ran into its time limit",
    why="The scheduler ended it. The errors after that come from its ranks being stopped.",
    signatures=[
        Signature(
            rf"(?:{CANCELLED})? DUE TO TIME LIMIT",
            "slurmstepd: error: *** JOB 5150 ON node1 CANCELLED AT 2025-06-12T03:10:00 DUE TO TIME LIMIT ***",
            ends_the_job=True,
        ),
        Signature(
            r"job killed: walltime \d+ exceeded limit|TERM_RUNLIMIT: job killed",
            "=>> PBS: job killed: walltime 3620 exceeded limit 3600",
            ends_the_job=True,
        ),
    ],
    remedies=_fix_time_limit,
    tier=Tier.SYMPTOM,
    explains=EFFECTS_OF_A_STOP,
)
JOB_PREEMPTED = Problem(
    code="job-preempted",
    title="The scheduler took the job's nodes away",
    why="It was preempted or requeued. Nothing was wrong with the job.",
    signatures=[
        Signature(
            rf"(?:{CANCELLED})? DUE TO (?:PREEMPTION|JOB REQUEUE)|TERM_PREEMPT: job killed",
            "slurmstepd: error: *** JOB 5150 ON node1 CANCELLED AT 2025-06-12T03:10:00 DUE TO PREEMPTION ***",
            ends_the_job=True,
        )
    ],
    remedies=_fix_job_preempted,
    tier=Tier.SYMPTOM,
    explains=EFFECTS_OF_A_STOP,
)
NODE_FAILED = Problem(
    code="node-failed",
    title="One of the job's nodes failed",
    why="The scheduler lost it. The ranks on the other nodes only report timeouts and lost connections.",
    signatures=[
        Signature(
            rf"(?:{CANCELLED})? DUE TO NODE FAILURE",
            "*** JOB 5150 ON node1 CANCELLED AT 2025-06-12T03:10:00 DUE TO NODE FAILURE, SEE SLURMCTLD LOG FOR DETAILS",
            ends_the_job=True,
        ),
        Signature(
            r"srun: error: Node failure on (?P<failed_node>[\w.,\[\]-]{1,200})",
            "srun: error: Node failure on node2",
            whole_line=True,
            from_a_witness=True,
        ),
    ],
    remedies=_fix_node_failed,
    explains=[*EFFECTS_OF_A_STOP, "collective-timeout"],
)
STOPPED_BY_SIGNAL = Problem(
    code="stopped-by-signal",
    title="The job was told to stop",
    why="A signal came from outside, and the log shows no failure before it.",
    signatures=[
        Signature(
            rf"{CANCELLED} (?:\*\*\*|DUE to SIGNAL)|TERM_OWNER: job killed",
            "slurmstepd: error: *** JOB 5150 ON node1 CANCELLED AT 2025-06-12T03:10:00 ***",
            ends_the_job=True,
        ),
        Signature(
            r"death signal, shutting down|SignalException: Process|Detected KeyboardInterrupt|Received SIGTERM: 15"
            r"|Main process received SIG(?:INT|TERM), exiting",
            "Received 15 death signal, shutting down workers",
            ends_the_job=True,
        ),
        Signature(
            r"failed \(exitcode: -(?:15|2)\)|(?:return code =|with exit code) -15"
            r"|terminated with signal SIG(?:TERM|INT)|died with <Signals\.SIG(?:TERM|INT)"
            r"|is killed by signal: (?:Terminated|Interrupt)",
            "failed (exitcode: -15) local_rank: 0",
            ends_the_job=True,
        ),
        # Ray's workers say this too when a job that goes on no longer needs them.
        Signature(r"\*\*\* SIG(?:TERM|INT) received at", "*** SIGTERM received at time=1755416551 on cpu 89 ***"),
        Signature(r"Terminated|.{1,200}: line \d+: \d+ Terminated.*", "Terminated", whole_line=True),
    ],
    remedies=_fix_stopped_by_signal,
    tier=Tier.ECHO,
)
INTERRUPTS = ExceptionRule(STOPPED_BY_SIGNAL, lambda raised: raised.type == "KeyboardInterrupt")
