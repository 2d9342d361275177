"""Settings left over from debugging that keep NCCL off the fast transports, or slow every step."""

from __future__ import annotations

from typing import Iterator, Mapping

from ddpdoctor import Facts, Finding, Problem, Trial, check

from ..facts.env import Variables
from ..facts.nccl_config import NcclSettings, Setting, settings_against_p2p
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


def _transports_turned_off(facts: Facts, values: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Yield each setting that turns off a path which this machine has, with its cost."""
    gpus, several = gpus_of_the_job(facts), len(facts[Placement].cards) > 1
    if several and any(gpu.nvlinks for gpu in gpus):
        for name in settings_against_p2p(facts[NcclSettings]):
            yield name, "keeps NCCL off this machine's NVLinks"
    if len(gpus) > 2 and values.get("NCCL_NVLS_ENABLE") == "0" and all(gpu.fabric == "ready" for gpu in gpus):
        yield "NCCL_NVLS_ENABLE", "keeps the NVSwitches from doing the sums"
    if several and not any(gpu.nvlinks for gpu in gpus) and values.get("NCCL_SHM_DISABLE") == "1":
        yield "NCCL_SHM_DISABLE", "sends data between GPUs without P2P through the network stack"
    for name in _settings_that_force_tcp(facts):
        yield name, "makes NCCL use TCP, though an RDMA port is active"


def _debugging_turned_on(values: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Yield each setting that slows every step on any machine, with its cost."""
    subsystems = set(values.get("NCCL_DEBUG_SUBSYS", "").split(","))
    if values.get("NCCL_DEBUG") in ("INFO", "TRACE") and subsystems & {"ALL", "COLL"}:
        yield "NCCL_DEBUG_SUBSYS", "logs every collective"
    if values.get("CUDA_LAUNCH_BLOCKING") == "1":
        yield "CUDA_LAUNCH_BLOCKING", "waits for every kernel, so nothing overlaps with communication"
    if values.get("TORCH_DISTRIBUTED_DEBUG") == "DETAIL":
        yield "TORCH_DISTRIBUTED_DEBUG", "adds a check over Gloo to every collective"


@check("nccl.speed", needs="torch.import")
def no_setting_costs_speed(facts: Facts) -> Iterator[Finding]:
    """No setting turns off a fast path that this machine has, or slows every step."""
    if not facts[Placement].runs_nccl:
        return
    settings = {name: Setting(value) for name, value in facts[Variables].values.items()}
    settings.update(facts[NcclSettings].settings)
    values = {name: setting.value.upper() for name, setting in settings.items()}
    costs = dict([*_transports_turned_off(facts, values), *_debugging_turned_on(values)])
    if costs:
        yield NCCL_SLOW_SETTING.warning(
            *(f"{name}={settings[name].value}{settings[name].origin} {cost}." for name, cost in costs.items()),
            env=dict.fromkeys(name for name in costs if not settings[name].file),
            files=[settings[name].file for name in costs if settings[name].file],
            advice="remove it, and run the doctor again to see that the all-reduce still passes.",
        ).about(*costs)
