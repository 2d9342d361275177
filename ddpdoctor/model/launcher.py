"""What the doctor knows of each launcher. `ddpdoctor.launchers` reads their flags."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Mapping

NO_LAUNCHER = "none"
"""The `job.launcher` of a job whose ranks no launcher starts."""
FIRST_TORCH_WITH = {
    **dict.fromkeys(("--standalone", "--rdzv-backend", "--rdzv-endpoint", "--rdzv-conf", "--rdzv-id"), (1, 9)),
    "--local-addr": (2, 0),
}
"""The flags that torch's own launcher hasn't always had."""
ACCELERATE_FLAGS = {
    "--master-addr": "--main_process_ip",
    "--master-port": "--main_process_port",
    "--nproc-per-node": "--num_processes",
    "--nnodes": "--num_machines",
    "--node-rank": "--machine_rank",
}


@dataclass(frozen=True)
class Launcher:
    """A program that starts a job's ranks. The doctor names every launcher's flags as torchrun does, with dashes."""

    name: str
    command: str
    """What its user calls it."""
    programs: tuple[str, ...] = ()
    """The commands that start it in a shell."""
    module: str | None = None
    """What `python -m` runs to start it."""
    tried_as: str = NO_LAUNCHER
    """The launcher that starts a trial's ranks in its place."""
    serves_store: bool = False
    """It makes a TCP store of its own, before any rank does."""
    flags: Mapping[str, str] | None = None
    """Its own names for those of torchrun's flags that it has, or None if it has them all."""
    include_flag: str | None = None
    """Its flag that names the GPUs of each host, if it sets CUDA_VISIBLE_DEVICES itself."""
    excluded_by_include: tuple[str, ...] = ()
    """Its flags that can't stand beside that one."""
    log_marks: tuple[str, ...] = ()
    """Texts that show it in a log, in lower case and with forward slashes."""

    @property
    def is_torchrun(self) -> bool:
        """Whether it is torchrun or torch.distributed.launch, which share their flags."""
        return self.flags is None

    def takes(self, flag: str, torch: tuple[int, ...] | None = None) -> bool:
        """Whether it has an equivalent of this flag of torchrun's. An unknown torch is taken to be recent."""
        if self.serves_store and torch is not None and torch < FIRST_TORCH_WITH.get(flag, ()):
            return False
        return self.flags is None or flag in self.flags

    def spell(self, flag: str, torch: tuple[int, ...] | None) -> str:
        """A flag that it takes, in its own spelling. torchrun has dashes from torch 2.0, and always underscores."""
        if self.flags is not None:
            return self.flags[flag]
        return flag if torch is not None and torch >= (2,) else "--" + flag[2:].replace("-", "_")

    def words(self, flags: Mapping[str, str | None], torch: tuple[int, ...] | None) -> list[str]:
        """Flags as words of this launcher's command line. A switch has the value "", and None leaves a flag out."""
        pairs = [(self.spell(flag, torch), value) for flag, value in flags.items() if value is not None]
        return [word for pair in pairs for word in pair if word]


# A launcher comes before those that it runs, since a log then shows both.
LAUNCHERS = (
    Launcher(
        "accelerate",
        "accelerate launch",
        programs=("accelerate launch", "accelerate-launch"),
        module="accelerate.commands.launch",
        tried_as="torchrun",
        serves_store=True,
        flags={**ACCELERATE_FLAGS, "--rdzv-backend": "--rdzv_backend", "--rdzv-conf": "--rdzv_conf"},
        log_marks=("accelerate/commands/launch.py", "accelerate launch "),
    ),
    # Its ranks connect as if they had been started by hand.
    Launcher(
        "deepspeed",
        "deepspeed",
        programs=("deepspeed", "ds", "deepspeed.pt"),
        module="deepspeed.launcher.runner",
        flags={
            "--master-addr": "--master_addr",
            "--master-port": "--master_port",
            "--nproc-per-node": "--num_gpus",
            "--nnodes": "--num_nodes",
            "--node-rank": "--node_rank",
        },
        include_flag="--include",
        excluded_by_include=("--num_gpus", "--num_nodes", "--exclude"),
        log_marks=("deepspeed/launcher/", ":sigkill_handler]", "[runner.py:"),
    ),
    Launcher(
        "launch",
        "torch.distributed.launch",
        module="torch.distributed.launch",
        tried_as="launch",
        serves_store=True,
        log_marks=("torch/distributed/launch.py", "-m torch.distributed.launch"),
    ),
    Launcher(
        "torchrun",
        "torchrun",
        programs=("torchrun",),
        module="torch.distributed.run",
        tried_as="torchrun",
        serves_store=True,
        log_marks=("torch/distributed/run.py", "distributed/elastic/", "torch.distributed.elastic", "torchrun "),
    ),
    # On several machines, accelerate can run DeepSpeed's launcher in place of torchrun.
    Launcher(
        "accelerate-deepspeed",
        "accelerate launch",
        flags=ACCELERATE_FLAGS,
        include_flag="--deepspeed_inclusion_filter",
        excluded_by_include=("--deepspeed_exclusion_filter",),
    ),
    Launcher(NO_LAUNCHER, NO_LAUNCHER, flags={}),
)


def launcher_info(name: str) -> Launcher:
    """The record of the launcher with this name. One that the doctor doesn't know is taken to be like torchrun."""
    known = (launcher for launcher in LAUNCHERS if launcher.name == name)
    return next(known, Launcher(name, name, module="torch.distributed.run", tried_as=name, serves_store=True))


def pet_variable(flag: str) -> str:
    """The variable from which torchrun takes a flag's default: PET_LOCAL_ADDR for --local-addr."""
    return "PET_" + flag[2:].replace("-", "_").upper()


def rendezvous_of(flags: Mapping[str, str | None]) -> str:
    """The kind of rendezvous that these launcher flags ask for: standalone, static or c10d."""
    return "standalone" if flags.get("--standalone") is not None else flags.get("--rdzv-backend") or "static"


def uses_file_store(flags: Mapping[str, str | None]) -> bool:
    """Whether these flags have the launcher's own rendezvous use a file, in place of a TCP store."""
    return "store_type=file" in (flags.get("--rdzv-conf") or "")
