"""Which devices and backend the trial's ranks get."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Iterable, Iterator, Mapping, Sequence

from ddpdoctor import (
    UNSAVED,
    Change,
    Context,
    EnvVar,
    Facts,
    Finding,
    Job,
    Problem,
    Section,
    backends_in,
    numbered,
    probe,
    size,
)

from .env import Variables
from .nvml import PROHIBITED, Gpu, Gpus
from .torch_build import TorchBuild
from .torch_devices import Device, Devices

CPU_RANKS = 2
MIB = 1024**2
ROOM_FOR_A_CONTEXT = 1024 * MIB
CUDA_START, GPU_COUNT = "CUDA's start", "the number of GPUs"
"""Topics that findings on GPUs share, where one can be the cause of the other."""
NONE_ON_PURPOSE = ("", "-1", "NoDevFiles", "none", "void")
# The empty file name outranks one in nccl.conf, so the log comes here and the user's own is not overwritten.
NCCL_LOGGING = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT,BOOTSTRAP,ENV", "NCCL_DEBUG_FILE": ""}
# With the job's own values, a trial would unlink its pipe, take its addresses and overwrite its dumps.
APART_FROM_THE_JOB = {
    "TORCH_NCCL_DEBUG_INFO_PIPE_FILE": None,
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_FR_DUMP_ON_TIMEOUT": "0",
    "NCCL_COMM_ID": None,
    "NCCL_RAS_ENABLE": "0",
    "NCCL_TOPO_DUMP_FILE": None,
    "NCCL_GRAPH_DUMP_FILE": None,
}
READ_BY_THE_PROCESS_GROUP = EnvVar(
    "TORCH_NCCL_DEBUG_INFO_PIPE_FILE|TORCH_(?:NCCL|FR)_DUMP_ON_TIMEOUT", read_after_import=True
)


@dataclass(frozen=True)
class Placement(Section, id="placement"):
    """The backend, the devices and the variables of the trial's ranks."""

    backend: str
    device: str
    device_indexes: tuple[int, ...]
    """One entry per rank on this node."""
    env: Mapping[str, str | None] = field(default_factory=dict, metadata=UNSAVED)
    cards: tuple[Device, ...] = field(default=(), metadata=UNSAVED)
    """The GPUs that the trial may use, by the indexes that it knows them by."""
    skipped: tuple[int, ...] = ()
    """The job's GPUs that the trial leaves alone, as nvidia-smi numbers them."""
    stands_in_for: str | None = None
    """The job's backend, if the trial has to do without its GPUs."""

    def uses(self, backend: str) -> bool:
        """Whether the job uses this backend, even if the trial has to do without it."""
        return backend in backends_in(self.stands_in_for or self.backend)

    @property
    def runs_nccl(self) -> bool:
        """Whether the trial runs NCCL on GPUs."""
        return bool(self.cards) and self.uses("nccl")

    @property
    def gpus(self) -> list[Gpu]:
        """The driver's view of the cards, or nothing unless it has all of them."""
        gpus = [card.gpu for card in self.cards if card.gpu]
        return gpus if len(gpus) == len(self.cards) else []

    def untested(self) -> Iterator[str]:
        if self.skipped:
            yield numbered("GPU", self.skipped)


def why_off_limits(gpu: Gpu | None) -> str | None:
    """Say why a trial must leave this GPU alone, or return None.

    A context takes several hundred MiB, which could push a job that runs there out of memory.
    """
    if gpu is None:
        return None
    if gpu.compute_mode == PROHIBITED:
        return "is closed to CUDA"
    if gpu.is_held_exclusively:
        return "is held exclusively"
    if gpu.memory_free is not None and gpu.memory_free < ROOM_FOR_A_CONTEXT:
        return f"has only {size(gpu.memory_free)} free"
    return None


def has_a_gpu_of_its_own(job: Job, devices: Devices) -> bool:
    """Whether Slurm shows this task just its own GPU, which is then no sign of too few."""
    return job.started_by == "slurm" and len(devices.devices) == 1


def place(job: Job, build: TorchBuild, devices: Devices) -> Placement:
    """Choose the backend and devices for the trial: the job's own, less the GPUs that are off limits."""
    native = "xccl" if devices.vendor == "intel" else "nccl"
    backend = job.backend or (native if devices.devices and native in build.backends else "gloo")
    needs_gpus = native in backends_in(backend)
    on_cpu = Placement(backend, "cpu", tuple(range(job.nproc_per_node or CPU_RANKS)))
    if not devices.devices:
        return _on_hidden_gpus(job, devices, on_cpu) if needs_gpus and devices.hidden else on_cpu
    ranks = 1 if has_a_gpu_of_its_own(job, devices) else job.nproc_per_node or len(devices.devices)
    can_use_gpus = backend.lower() in ("gloo", "ucc") and devices.vendor != "intel" and ranks <= len(devices.devices)
    return _on_free_gpus(ranks, devices, on_cpu, needs_gpus) if needs_gpus or can_use_gpus else on_cpu


def _on_hidden_gpus(job: Job, devices: Devices, on_cpu: Placement) -> Placement:
    """Ask for the GPUs that torch can't reach, or no remedy could be proved. So all of them must be free."""
    in_use = tuple(gpu.index for gpu in devices.hidden if why_off_limits(gpu))
    if in_use:
        return replace(on_cpu, backend="gloo", skipped=in_use)
    return Placement(on_cpu.backend, devices.device_type, tuple(range(job.nproc_per_node or 1)))


def _on_free_gpus(ranks: int, devices: Devices, on_cpu: Placement, needs_gpus: bool) -> Placement:
    """Take the ranks' GPUs that are not off limits. A rank that has no GPU stays, to fail as the job's would."""
    backend, missing = on_cpu.backend, max(0, ranks - len(devices.devices))
    cards = tuple(device for device in devices.devices[:ranks] if not why_off_limits(device.gpu))
    skipped = tuple(device.number for device in devices.devices[:ranks] if device not in cards)
    if not cards:
        return replace(on_cpu, backend="gloo", skipped=skipped, stands_in_for=backend if needs_gpus else None)
    # Hidden, and not just passed over, so that no change to the trial can reach them.
    env = devices.showing(cards) if skipped else {}
    indexes = tuple(range(len(cards) + missing))
    return Placement(backend, devices.device_type, indexes, env, cards=cards, skipped=skipped)


@probe(Placement)
def probe_placement(context: Context) -> Placement:
    """Place the trial's ranks, and have NCCL log the transports that it chooses."""
    placement = place(context.job, context.facts[TorchBuild], context.facts[Devices])
    if placement.device == "cpu" or not placement.uses("nccl"):
        return placement
    return replace(placement, env={**placement.env, **NCCL_LOGGING, **APART_FROM_THE_JOB})


def gpus_of_the_job(facts: Facts) -> Sequence[Gpu]:
    """Return the GPUs that the job would use. Where torch can't say which they are, all count."""
    devices = facts.get(Devices)
    if devices is None or not devices.devices:
        return () if hides_all_gpus(facts) else facts[Gpus].gpus
    seen = [device.gpu for device in devices.devices if device.gpu]
    # Unless the variable hides them, those that torch misses were meant to be there.
    missed = () if devices.variable in facts[Variables].values else devices.hidden
    return [*seen, *missed][: facts.job.nproc_per_node]


def hides_all_gpus(facts: Facts) -> bool:
    """Whether the user has hidden every GPU on purpose."""
    variable = (facts.get(Devices) or Devices()).variable
    return facts[Variables].values.get(variable) in NONE_ON_PURPOSE


def gpu_topics(numbers: Iterable[int]) -> list[str]:
    """Return the topics of a finding about these GPUs. `numbers` are nvidia-smi's."""
    return [f"GPU {number}" for number in numbers]


def ranks_on(facts: Facts, numbers: Sequence[int]) -> list[int]:
    """Return the local ranks that get these GPUs, where each takes the device that its local rank numbers.

    It is empty if that singles out no rank, or if the job's ranks may not be on GPUs. `numbers` are nvidia-smi's.
    """
    devices, placement = facts.get(Devices), facts.get(Placement)
    if devices is None or placement is None or placement.device == "cpu":
        return []
    used = devices.devices[: facts.job.nproc_per_node]
    ranks = [device.index for device in used if device.number in numbers]
    return ranks if len(ranks) < len(used) else []


def leaving_out(facts: Facts, numbers: Sequence[int]) -> Change | None:
    """Return the Change that runs the job on its other GPUs, if it has any. `numbers` are nvidia-smi's."""
    devices, placement = facts.get(Devices), facts.get(Placement)
    others = [card for card in placement.cards if card.number not in numbers] if placement else []
    if devices is None or not others or not numbers:
        return None
    return Change(env=devices.showing(others), nproc_per_node=len(others))


def no_gpu_training(problem: Problem, facts: Facts, summary: str, /, *evidence: str, **details: object) -> Finding:
    """Make the finding for a fault that stops any use of the GPUs.

    It is a warning if the job names Gloo or hides them, since it may not mean to use them. A trial on CPUs can't
    overrule it.
    """
    may_be_for_cpus = not facts.job.uses("nccl") and (facts.job.uses("gloo") or hides_all_gpus(facts))
    finding = problem.finding("warning" if may_be_for_cpus else "error", summary, *evidence, **details)
    placement = facts.get(Placement)
    trial_shows_it = placement is not None and (placement.device != "cpu" or placement.uses("nccl"))
    return finding if trial_shows_it else finding.at(None)
