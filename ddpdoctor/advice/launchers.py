"""torchrun's flags as each launcher and version spells them."""

from __future__ import annotations

from typing import Mapping

RENAMED = {
    "accelerate": {
        "--master-addr": "--main_process_ip",
        "--master-port": "--main_process_port",
        "--nproc-per-node": "--num_processes",
    },
    "deepspeed": {"--nproc-per-node": "--num_gpus"},
}
COMMANDS = {"launch": "torch.distributed.launch", "accelerate": "accelerate launch"}


def launcher_name(launcher: str) -> str:
    return COMMANDS.get(launcher, launcher)


def spell_flag(flag: str, launcher: str, torch: tuple[int, ...] | None) -> str:
    """Underscores work everywhere; dashes, which the manual shows, only from torch 2.0."""
    flag = RENAMED.get(launcher, {}).get(flag, flag)
    dashes_work = launcher not in RENAMED and torch is not None and torch >= (2,)
    return flag if dashes_work else "--" + flag[2:].replace("-", "_")


def launcher_words(flags: Mapping[str, str | None], launcher: str, torch: tuple[int, ...] | None) -> list[str]:
    pairs = [(spell_flag(flag, launcher, torch), value) for flag, value in flags.items() if value is not None]
    return [word for pair in pairs for word in pair if word]
