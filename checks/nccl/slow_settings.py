"""Settings left over from debugging that keep NCCL off the fast transports, or slow every step."""

from __future__ import annotations

from typing import Iterator

from ddpdoctor import Facts, Finding, Problem, Trial, check

from ..facts.env import Variables
from ..facts.nccl_config import NcclSettings, Setting
from ..facts.placement import Placement, gpus_of_the_job
from ..facts.rdma import Rdma, settings_against_rdma
from .settings import fix_nccl_settings

NCCL_SLOW_SETTING = Problem(
    code="nccl-slow-setting",
    title="A setting costs speed",
    why="Such settings get a job past a fault or help to find one, and tend to stay once it is gone.",
    remedies=fix_nccl_settings,
    explains=["nccl-slow-transport"],
)


def _settings_that_force_tcp(facts: Facts) -> list[str]:
    """Return those that keep a job on several nodes off an active RDMA port, unless the trial shows that they don't."""
    active = [port for port in facts[Rdma].ports if port.is_active]
    names = settings_against_rdma(facts[NcclSettings], active) if active and facts.job.nnodes > 1 else []
    trial = facts.get(Trial) if names else None
    has_a_faster_network = trial and any(rank.notes.get("network") not in (None, "Socket") for rank in trial.ranks)
    return [] if has_a_faster_network else names


def _costs(facts: Facts, settings: dict[str, Setting]) -> Iterator[tuple[str, str]]:
    """Yield each setting that costs speed, with its cost. One costs nothing if the machine lacks what it turns off."""
    gpus, value = gpus_of_the_job(facts), {name: setting.value.upper() for name, setting in settings.items()}.get
    several = len(facts[Placement].cards) > 1
    has_nvlink = several and any(gpu.nvlinks for gpu in gpus)
    if has_nvlink and value("NCCL_P2P_DISABLE") == "1":
        yield "NCCL_P2P_DISABLE", "keeps NCCL off this machine's NVLinks"
    if has_nvlink and value("NCCL_P2P_LEVEL") in ("LOC", "0"):
        yield "NCCL_P2P_LEVEL", "keeps NCCL off this machine's NVLinks"
    if len(gpus) > 2 and value("NCCL_NVLS_ENABLE") == "0" and all(gpu.fabric == "ready" for gpu in gpus):
        yield "NCCL_NVLS_ENABLE", "keeps the NVSwitches from doing the sums"
    if several and not has_nvlink and value("NCCL_SHM_DISABLE") == "1":
        yield "NCCL_SHM_DISABLE", "sends data between GPUs without P2P through the network stack"
    for name in _settings_that_force_tcp(facts):
        yield name, "makes NCCL use TCP, though an RDMA port is active"
    subsystems = set((value("NCCL_DEBUG_SUBSYS") or "").split(","))
    if value("NCCL_DEBUG") in ("INFO", "TRACE") and subsystems & {"ALL", "COLL"}:
        yield "NCCL_DEBUG_SUBSYS", "logs every collective"
    if value("CUDA_LAUNCH_BLOCKING") == "1":
        yield "CUDA_LAUNCH_BLOCKING", "waits for every kernel, so nothing overlaps with communication"
    if value("TORCH_DISTRIBUTED_DEBUG") == "DETAIL":
        yield "TORCH_DISTRIBUTED_DEBUG", "adds a check over Gloo to every collective"


@check("nccl.speed", needs="torch.import")
def no_setting_costs_speed(facts: Facts) -> Iterator[Finding]:
    """No setting turns off a fast path that this machine has, or slows every step."""
    if not facts[Placement].runs_nccl:
        return
    settings = {name: Setting(value) for name, value in facts[Variables].values.items()}
    settings.update(facts[NcclSettings].settings)
    costs = dict(_costs(facts, settings))
    if costs:
        yield NCCL_SLOW_SETTING.warning(
            *(f"{name}={settings[name].value}{settings[name].origin} {cost}." for name, cost in costs.items()),
            env=dict.fromkeys(name for name in costs if not settings[name].file),
            files=[settings[name].file for name in costs if settings[name].file],
            advice="remove it, and run the doctor again to see that the all-reduce still passes.",
        ).about(*costs)
