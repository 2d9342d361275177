"""What each launcher's flags say of the job."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, replace
from typing import Any, Callable, Mapping

from ddpdoctor.model.job import NO_LAUNCHER, STATIC_PORT, Job, port_number, whole_number
from ddpdoctor.trial.rendezvous import port_is_taken

Values = Mapping[str, str]

PROGRAMS = {"torchrun": "torchrun", "accelerate launch": "accelerate", "deepspeed": "deepspeed"}
MODULES = {
    "torch.distributed.run": "torchrun",
    "torch.distributed.launch": "launch",
    "accelerate.commands.launch": "accelerate",
    "deepspeed.launcher.runner": "deepspeed",
}
RENDEZVOUS_FLAGS = (
    *("--standalone", "--master-addr", "--master-port", "--local-addr"),
    *("--rdzv-backend", "--rdzv-endpoint", "--rdzv-conf"),
)
TORCHRUN_FLAGS = (*RENDEZVOUS_FLAGS[1:], "--nnodes", "--nproc-per-node", "--node-rank", "--rdzv-id")
TORCHRUN_SWITCHES = ("--standalone", "-m", "--module", "--no-python", "--run-path", "--use-env", "--virtual-local-rank")
ACCELERATE_SETTINGS = ("num_processes", "num_machines", "machine_rank", "main_process_ip", "main_process_port")
ACCELERATE_THROUGH_TORCHRUN = ("--multi-gpu", "--use-fsdp", "--use-deepspeed", "--use-megatron-lm")
ACCELERATE_SWITCHES = (
    *ACCELERATE_THROUGH_TORCHRUN,
    *("-q", "--quiet", "--cpu", "--tpu", "--enable-cpu-affinity", "--use-parallelism-config", "--same-network", "-m"),
    *("--dynamo-use-fullgraph", "--dynamo-use-dynamic", "--dynamo-use-regional-compilation", "--module", "--no-python"),
    *(
        "--tpu-cluster",
        "--no-tpu-cluster",
        "--tpu-use-sudo",
        "--downcast-bf16",
        "--fp8-use-autocast-during-eval",
        "--debug",
    ),
)
DEEPSPEED_SWITCHES = (
    *("--module", "--no-python", "--no-local-rank", "--no-ssh", "--no-ssh-check", "--force-multi", "--save-pid"),
    *("--elastic-training", "--bind-cores-to-rank", "-q", "--quiet"),
)


@dataclass(frozen=True)
class Syntax:
    switches: tuple[str, ...]
    flags: tuple[str, ...]
    read: Callable[[Job, Values, Values], Job]
    """From the flags and the variables."""
    gpus: Callable[[Values, Values], str | None] = lambda flags, variables: None
    """What the launcher will set CUDA_VISIBLE_DEVICES to."""


def _positive(text: object) -> int | None:
    number = whole_number(str(text))
    return number if number and number > 0 else None


def _torchrun(job: Job, flags: Values, variables: Values) -> Job:
    defaults = {flag: variables.get("PET_" + flag[2:].replace("-", "_").upper()) for flag in TORCHRUN_FLAGS}
    flags = {**{flag: value for flag, value in defaults.items() if value}, **flags}
    if variables.get("PET_STANDALONE", "0") != "0":
        flags["--standalone"] = ""
    ranks = flags.get("--nproc-per-node", "1")
    counts = [_positive(each) or 1 for each in flags.get("--nnodes", "1").split(":")]
    # The nodes of an elastic job come and go, so there is no roll to call.
    job = replace(job, nnodes=max(counts), others_take_part=min(counts) == max(counts))
    if flags.get("--rdzv-backend", "static") not in ("static", "c10d"):  # Such as etcd, which is not ours to dial.
        return replace(job, launcher=NO_LAUNCHER, nproc_per_node=_positive(ranks), others_take_part=False)
    is_static = flags.get("--rdzv-backend", "static") == "static"
    return replace(
        job,
        nproc_per_node=_positive(ranks),
        node_rank=whole_number(flags.get("--node-rank")) if is_static else None,
        launcher_args={flag: flags[flag] for flag in RENDEZVOUS_FLAGS if flag in flags},
    )


def _accelerate(job: Job, flags: Values, variables: Values) -> Job:
    config = _accelerate_config(flags.get("--config-file"), variables)
    settings = {name: flags.get("--" + name.replace("_", "-"), config.get(name)) for name in ACCELERATE_SETTINGS}
    processes, nnodes = _positive(settings["num_processes"]), _positive(settings["num_machines"]) or 1
    job = replace(job, nproc_per_node=processes and max(1, processes // nnodes))
    configured = config.get("distributed_type", "NO") not in ("NO", "MULTI_CPU", "XLA", False)
    by_default = not config and (processes or 0) > 1
    if "--cpu" in flags or not (configured or by_default or set(flags) & set(ACCELERATE_THROUGH_TORCHRUN)):
        return replace(job, launcher=NO_LAUNCHER)
    port = STATIC_PORT if settings["main_process_port"] is None else port_number(str(settings["main_process_port"]))
    # On one machine, a current accelerate falls back on --standalone when its port is taken.
    if nnodes == 1 and (port is None or port_is_taken(port)):
        return replace(job, launcher_args={"--standalone": ""})
    address = str(settings["main_process_ip"]) if nnodes > 1 and settings["main_process_ip"] else None
    node_rank = whole_number(str(settings["machine_rank"])) if nnodes > 1 else 0
    deepspeed = config.get("deepspeed_config")
    configured_spread = deepspeed.get("deepspeed_multinode_launcher") if isinstance(deepspeed, dict) else None
    spreads_itself = flags.get("--deepspeed-multinode-launcher", configured_spread) not in (None, "standard", "nossh")
    job = replace(job, nnodes=nnodes, node_rank=node_rank, master_addr=address, master_port=port)
    return replace(job, others_take_part=not spreads_itself)


def _accelerate_config(path: str | None, variables: Values) -> Mapping[str, Any]:
    """A file that can't be read is left for accelerate itself to complain of."""
    import yaml

    cache = variables.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    home = os.path.expanduser(variables.get("HF_HOME") or os.path.join(cache, "huggingface"))
    try:
        with open(path or os.path.join(home, "accelerate", "default_config.yaml"), "rb") as file:
            config = yaml.safe_load(file.read(1_000_000))
    except (OSError, ValueError, RecursionError, yaml.YAMLError):
        return {}
    return config if isinstance(config, dict) else {}


def _deepspeed(job: Job, flags: Values, variables: Values) -> Job:
    """With a hostfile it starts the other nodes itself, so no doctor runs there and only this one is examined."""
    included = _deepspeeds_gpus(flags, variables)
    ranks = _positive(flags.get("--num-gpus") or flags.get("--num-accelerators"))
    nnodes = _positive(flags.get("--num-nodes")) or (2 if "--hostfile" in flags or "-H" in flags else 1)
    return replace(
        job,
        nproc_per_node=included.count(",") + 1 if included else ranks,
        nnodes=nnodes,
        others_take_part="--no-ssh" in flags,
        node_rank=whole_number(flags.get("--node-rank")) if nnodes > 1 else 0,
        master_addr=flags.get("--master-addr") if nnodes > 1 else None,
        master_port=port_number(flags.get("--master-port", "")) or STATIC_PORT,
    )


def _deepspeeds_gpus(flags: Values, variables: Values) -> str | None:
    found = re.fullmatch(r"localhost:([\d,]+)", flags.get("--include") or flags.get("-i") or "")
    return found[1] if found else None


def _accelerates_gpus(flags: Values, variables: Values) -> str | None:
    listed = str(flags.get("--gpu-ids", _accelerate_config(flags.get("--config-file"), variables).get("gpu_ids")))
    return listed if re.fullmatch(r"[\d,]+", listed) else None


LAUNCHERS = {
    "torchrun": Syntax(TORCHRUN_SWITCHES, TORCHRUN_FLAGS, _torchrun),
    "launch": Syntax(TORCHRUN_SWITCHES, TORCHRUN_FLAGS, _torchrun),
    "accelerate": Syntax(ACCELERATE_SWITCHES, (), _accelerate, _accelerates_gpus),
    "deepspeed": Syntax(
        DEEPSPEED_SWITCHES,
        ("--num-gpus", "--num-nodes", "--master-port", "--master-addr"),
        _deepspeed,
        _deepspeeds_gpus,
    ),
}
