"""What a trial is to run, and what became of it."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, Callable, Iterable, Literal, Mapping, Optional, Sequence, Tuple

from ddpdoctor.model.facts import Section
from ddpdoctor.model.job import Job, backends_in
from ddpdoctor.model.launcher import NO_LAUNCHER, launcher_info
from ddpdoctor.model.remedy import Change
from ddpdoctor.model.serialize import UNSAVED, saved_up_to
from ddpdoctor.model.words import count, numbered

STAGES = ("import", "device", "store", "process-group", "all-reduce", "shutdown")
STAGE_ACTIVITY = {
    "import": "importing torch",
    "device": "running a kernel on the device",
    "store": "connecting to the store",
    "process-group": "creating the process group",
    "all-reduce": "in the all-reduce",
    "shutdown": "shutting down",
}
BACKEND_NAMES = {"nccl": "NCCL", "gloo": "Gloo", "mpi": "MPI", "ucc": "UCC", "xccl": "XCCL"}


MAX_SAVED_RANKS = 64


def stage_order(stage: str | None, extra_stages: Sequence[str] = ()) -> float:
    """A stage's position in a trial. Those that plug-ins add come between the all-reduce and shutdown."""
    if stage is None:
        return -1
    if stage in STAGES:
        return STAGES.index(stage)
    position = extra_stages.index(stage) if stage in extra_stages else len(extra_stages)
    return STAGES.index("all-reduce") + (position + 1) / (len(extra_stages) + 2)


@dataclass(frozen=True)
class Call:
    """A function in a file that stands alone, to be called in a child as `function(tell, *arguments)`."""

    file: str
    function: str
    arguments: Tuple[Any, ...] = ()
    stage: Optional[str] = field(default=None, metadata=UNSAVED)
    """Among a Plan's `extras`, the name of the stage that it is."""

    @classmethod
    def to(cls, function: Callable[..., Any], *arguments: Any) -> Call:
        """The Call of a function at the top level of its file."""
        return cls(function.__code__.co_filename, function.__name__, arguments)


@dataclass(frozen=True)
class Plan:
    """What a trial is to run: the backend, the devices, and the rendezvous. `plan + change` applies a Change."""

    backend: str
    device: str = "cpu"
    device_indexes: Tuple[int, ...] = (0, 1)
    """One entry per rank on this node: the index of its device."""
    init_method: str = "env://"
    env: Mapping[str, Optional[str]] = field(default_factory=dict)
    """Without MASTER_PORT, here or inherited, the trial takes a free port."""
    launcher: str = NO_LAUNCHER
    launcher_args: Mapping[str, Optional[str]] = field(default_factory=dict)
    patches: Tuple[str, ...] = ()
    launchers_store: bool = False
    """Meet in the store that the launcher of this process already serves."""
    per_node: Mapping[str, Change] = field(default_factory=dict)
    extras: Tuple[Call, ...] = ()
    """Further stages for every rank, after the all-reduce. Each gets the device before its own arguments."""
    stands_in_for: Optional[str] = None
    """The job's real backend, if this trial can't use it. Such a trial proves and overrules nothing."""
    fresh: bool = False
    """Start new interpreters even where a fork would do."""
    stage_timeouts: Mapping[str, float] = field(default_factory=dict, compare=False)
    """Shorter deadlines, for stages that are already known to be broken."""
    change: Change = field(default_factory=Change, compare=False)
    """How this differs from the job."""

    @property
    def extra_stages(self) -> tuple[str, ...]:
        """The names of the stages between the all-reduce and shutdown, in order."""
        return tuple(call.stage for call in self.extras if call.stage)

    def __add__(self, change: Change) -> Plan:
        if not change:
            return self
        launcher = launcher_info(change.launcher).tried_as if change.launcher else self.launcher
        return replace(
            self,
            backend=change.backend or self.backend,
            init_method=change.init_method or self.init_method,
            device_indexes=tuple(range(change.nproc_per_node)) if change.nproc_per_node else self.device_indexes,
            env={**self.env, **change.env},
            launcher=launcher,
            launcher_args={} if launcher == NO_LAUNCHER else {**self.launcher_args, **change.launcher_args},
            patches=(Change(patches=self.patches) + change).patches,
            per_node=(Change(per_node=self.per_node) + change).per_node,
            stage_timeouts={},
            change=self.change + change,
        )

    def meeting_as(self, job: Job) -> Plan:
        """The same ranks, with the job's own rendezvous."""
        launcher = job.launcher_info.tried_as
        env = {name: value for name, value in self.env.items() if not name.startswith("MASTER_")}
        if launcher == NO_LAUNCHER:
            master = {"MASTER_ADDR": job.master_addr, "MASTER_PORT": job.master_port}
            env.update({name: str(value) for name, value in master.items() if value})
        return replace(
            self,
            init_method=job.init_method or "env://",
            env=env,
            launcher=launcher,
            launcher_args={} if launcher == NO_LAUNCHER else job.launcher_args,
            launchers_store=job.launcher_serves_store,
        )


@dataclass(frozen=True)
class Rank:
    """How one rank of a trial ended."""

    rank: int
    """-1 is the launcher."""
    stage: str
    outcome: Literal["passed", "raised", "wrong-sum", "crashed", "hung", "stopped"]
    """`stopped`: it was still at work when another rank failed."""
    error: str = ""
    stack: str = ""
    node: int = 0
    longest_wait: float = 0.0
    """Seconds that its node's ranks went without progress, once they had started."""
    notes: Mapping[str, Any] = field(default_factory=dict)
    """Whatever else the rank told."""
    output: str = field(default="", metadata=UNSAVED, repr=False)


@dataclass(frozen=True)
class Trial(Section, id="trial", title="All-reduce", order=60):
    """The result of a trial. That of the job as it is, is the section `trial`."""

    backend: str
    device: str
    launcher: str
    world_size: int
    passed: bool
    failed_stage: Optional[str] = None
    change: Optional[Change] = None
    init_method: str = "env://"
    rendezvous: Optional[str] = None
    """The launcher's: static, standalone or c10d."""
    nnodes: int = 1
    seconds: float = 0.0
    earlier_failure: str = ""
    """How the same trial failed just before it passed."""
    ranks: Tuple[Rank, ...] = field(default=(), metadata=saved_up_to(MAX_SAVED_RANKS))
    """Every rank, those most to blame first."""
    plan: Any = field(default=None, metadata=UNSAVED, repr=False)
    """The `Plan` that was run."""
    matches: Tuple[Any, ...] = field(default=(), metadata=UNSAVED, repr=False)
    """A `Match` for each known problem in the ranks' errors and output, best first."""
    at_fault: Tuple[int, ...] = ()
    """The ranks that caused the failure, where the evidence singles any out."""

    @property
    def is_the_real_thing(self) -> bool:
        """Whether it used the job's own backend, and so can prove or overrule anything."""
        return not (self.plan and self.plan.stands_in_for)

    def culprits(self) -> list[Rank]:
        """The ranks that failed in the same way and place as the one most to blame."""
        if self.passed:
            return []
        return [rank for rank in self.ranks if (rank.outcome, rank.stage) == (self.ranks[0].outcome, self.failed_stage)]

    def setup(self) -> str:
        """Describe what ran, as in "NCCL, 4 GPUs, under torchrun"."""
        backend = "+".join(BACKEND_NAMES.get(name, name) for name in backends_in(self.backend))
        ranks = count(self.world_size, "CPU rank" if self.device == "cpu" else "GPU")
        nodes = f" on {self.nnodes} nodes" if self.nnodes > 1 else ""
        # What works with one kind of rendezvous can fail with another.
        kind = {"standalone": " --standalone", "c10d": " with c10d rendezvous"}.get(self.rendezvous or "", "")
        launcher = "" if self.launcher == NO_LAUNCHER else f", under {self.launcher}{kind}"
        return f"{backend}, {ranks}{nodes}{launcher}"

    def result(self) -> str:
        """Describe how it ended, as in "rank 1 hung in the all-reduce"."""
        culprits = self.culprits()
        if not culprits:
            return "sums correct"
        who = "the launcher" if culprits[0].rank < 0 else numbered("rank", (rank.rank for rank in culprits))
        verb = {"raised": "failed", "wrong-sum": "got a wrong result"}.get(culprits[0].outcome, culprits[0].outcome)
        return f"{who} {verb} {STAGE_ACTIVITY.get(culprits[0].stage, f'in the {culprits[0].stage} stage')}"

    def summary(self) -> str:
        return f"{self.setup()}: {self.result()}"

    def tested(self) -> Iterable[str]:
        return [f"all-reduce ({self.setup()})"] if self.passed else []

    def untested(self) -> Iterable[str]:
        if self.device == "cpu":
            return ["any GPU"]
        return ["more than one GPU"] if self.world_size == 1 else []
