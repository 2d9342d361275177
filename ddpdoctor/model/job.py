"""What the user means to run, and the interpreter that would run it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, Mapping, Optional, Tuple

from ddpdoctor.model.facts import Section
from ddpdoctor.model.init_method import InitMethod
from ddpdoctor.model.launcher import NO_LAUNCHER, Launcher, launcher_info, uses_file_store
from ddpdoctor.model.serialize import UNSAVED

STATIC_PORT = 29500


@dataclass(frozen=True)
class Slot:
    """A process's position among the ranks of its job. A field that is None is not known."""

    rank: Optional[int] = None
    world_size: Optional[int] = None
    local_rank: Optional[int] = None
    local_size: Optional[int] = None
    node: Optional[int] = None


@dataclass(frozen=True)
class RankInfo(Slot):
    """The doctor's own slot, of which enough is known to join the others. A doctor alone on its node has its rank."""

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    source: str = "flags"
    """flags, torchrun, slurm, mpi, kubeflow, variables, arguments or process-group."""
    local_size_is_assumed: bool = field(default=False, metadata=UNSAVED)
    """Only a loopback master suggests that all ranks are here. Other machines may know it by another address."""


@dataclass(frozen=True)
class Job(Section, id="job"):
    """What the user means to run. A field that is None was not given."""

    python: Optional[str] = None
    script_folder: Optional[str] = None
    """What Python will put first on its path, if not the working folder."""
    backend: Optional[str] = None
    init_method: Optional[str] = None
    nproc_per_node: Optional[int] = None
    nnodes: int = 1
    node_rank: Optional[int] = 0
    """None under c10d rendezvous, which numbers the nodes itself."""
    master_addr: Optional[str] = None
    master_port: Optional[int] = None
    launcher: str = NO_LAUNCHER
    """The launcher that will start the ranks: none, torchrun, launch, accelerate or deepspeed."""
    rendezvous: Optional[str] = None
    """That launcher's kind of rendezvous: static, standalone or c10d."""
    launcher_args: Mapping[str, str] = field(default_factory=dict)
    """Its rendezvous flags, in torchrun's spelling with dashes. A flag that takes no value has ""."""
    others_take_part: bool = True
    """False where other nodes can't be counted on to run the doctor too. Only this one is then examined."""
    can_be_patched: bool = False
    """It runs under `ddpdoctor run --fix`."""
    place: Optional[RankInfo] = None
    """Set if other processes of the job take part in the examination."""
    launcher_serves_store: bool = False
    """The launcher that started this process already listens on the master port."""
    rdzv_id: Optional[str] = field(default=None, metadata=UNSAVED)
    """The --rdzv-id in the command that will start the ranks."""
    typed_launcher: Optional[str] = None
    """The launcher whose flags the user writes, where that is known to differ from `launcher`."""
    over_ssh: Optional[Literal["deepspeed", "mpirun"]] = None
    """The program that starts ranks on other nodes, which then lack the variables of the user's shell."""
    gpus_by_host: Mapping[str, Tuple[int, ...]] = field(default_factory=dict, metadata=UNSAVED)
    """What DeepSpeed's launcher gives each node, in their order and under its names for them."""

    @property
    def started_by(self) -> str | None:
        """What made this process one of the job's own, if anything did."""
        return self.place.source if self.place and self.place.source != "flags" else None

    @property
    def output_is_gathered(self) -> bool:
        """Whether what started this process shows the output of all the job's processes in one place."""
        return self.started_by in ("torchrun", "slurm", "mpi")

    @property
    def launcher_info(self) -> Launcher:
        """What the doctor knows of the job's launcher."""
        return launcher_info(self.launcher)

    @property
    def users_launcher(self) -> str | None:
        """The launcher whose flags the user writes, or None if that is unknown. Under mpirun or srun it is none."""
        if self.typed_launcher or self.launcher != NO_LAUNCHER:
            return self.typed_launcher or self.launcher
        if self.started_by in ("torchrun", "kubeflow"):
            return "torchrun"
        return NO_LAUNCHER if self.started_by else None

    @property
    def init(self) -> InitMethod:
        """The parts of the job's init method, which is env:// if it names none."""
        return InitMethod.parse(self.init_method)

    @property
    def uses_file_store(self) -> bool:
        """Whether the launcher's own rendezvous uses a file, in place of a TCP store."""
        return uses_file_store(self.launcher_args)

    def uses(self, backend: str) -> bool:
        """Whether the job names this backend, alone or in the form `cpu:gloo,cuda:nccl`."""
        return backend in backends_in(self.backend or "")


def backends_in(backend: str) -> list[str]:
    """The backends that a string such as `cpu:gloo,cuda:nccl` names. `nccl2` and `nccl-legacy` count as `nccl`."""
    names = [part.rpartition(":")[2].strip() for part in backend.lower().split(",")]
    return ["nccl" if name.startswith("nccl") else name for name in names if name]


@dataclass(frozen=True)
class Interpreter(Section, id="python", order=15):
    """The section `python`: the examined interpreter, and what is installed in it."""

    executable: str
    version: str
    system: str
    """Linux, Windows or Darwin."""
    chosen_because: str = ""
    environment: str = ""
    """Such as "conda: base" or "venv"."""
    installer: str = "pip"
    """What manages torch here: pip, uv, poetry, pdm, pixi, conda, mamba or micromamba."""
    packages: Mapping[str, str] = field(default_factory=dict, metadata=UNSAVED, repr=False)
    """The versions of all its distributions, by normalised name."""
    project: str = ""
    """The folder whose lock file decides what is installed, if that is known."""
    from_conda: Tuple[str, ...] = ()
    """Which of pytorch, torchvision and torchaudio are conda packages."""
    has_pip: bool = True
    externally_managed: bool = False
    """It is a system's own Python, into which pip refuses to install."""

    def headline(self) -> str:
        return f"Python {self.version}" + (f" ({self.environment})" if self.environment else "")

    def comparable(self) -> Mapping[str, str]:
        return {"Python": ".".join(self.version.split(".")[:2])}
