"""The environment variables that steer distributed torch."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Mapping

from ddpdoctor import (
    Context,
    EnvVar,
    Section,
    probe,
)

LAUNCHERS_OWN = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
NUMBERS = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "NODE_RANK")
SETTINGS = re.compile(
    r"(?:NCCL|GLOO|TORCH_NCCL|TORCH_FR|TORCH_DISTRIBUTED)_\w+|TORCH_DIST_USE_NCCL2|USE_LIBUV|PL_TORCH_DISTRIBUTED_BACKEND"
)
SETTINGS_IN_REPORT = EnvVar(SETTINGS.pattern, in_report=True)
_NCCL_TEXT = """
ALGO CHECK_MODE COMM_ID CONF_FILE CTA_POLICY CUDA_PATH DEBUG DEBUG_FILE DEBUG_LEVELS DEBUG_SUBSYS DEBUG_TIMESTAMP_FORMAT
DEBUG_TIMESTAMP_LEVELS ENV_PLUGIN GIN_PLUGIN GRAPH_DUMP_FILE GRAPH_FILE HOME HOSTID IBVERBS_LIB IB_ADDR_FAMILY
IB_ADDR_RANGE IB_GDR_LEVEL IB_GID_INDEX IB_HCA INCLUDE_DIR LAUNCH_MODE LIB_DIR NET NETDEVS_POLICY NET_FORCE_MERGE
NET_GDR_LEVEL NET_MERGE_LEVEL NET_PLUGIN OOB_NET_IFNAME P2P_LEVEL PROFILER_PLUGIN PROTO RAS_ADDR RINGS RMA_PLUGIN ROOT
SOCKET_FAMILY SOCKET_IFNAME SYM_KERNEL TOPO_DUMP_FILE TOPO_FILE TUNER_CONFIG_PATH TUNER_PLUGIN VERSION
"""
TEXT_SETTINGS = (
    *(f"NCCL_{name}" for name in _NCCL_TEXT.split()),
    "GLOO_DEVICE_TRANSPORT",
    "GLOO_LOG_LEVEL",
    "GLOO_SOCKET_IFNAME",
    "PL_TORCH_DISTRIBUTED_BACKEND",
    "TORCH_DISTRIBUTED_DEBUG",
    "TORCH_FR_DUMP_TEMP_FILE",
    "TORCH_NCCL_DEBUG_INFO_PIPE_FILE",
    "TORCH_NCCL_DEBUG_INFO_TEMP_FILE",
    "USE_LIBUV",
)
"""The settings that take more than a number, and whose values a report may have."""
NUMBER_OR_SWITCH = r"(?i)(?:-?\d[\d.,]{0,11}[a-z]{0,3}|0x[\da-f]{1,8}|true|false|yes|no|on|off|[yn])?"
MIN_LIKENESS_OF_A_TYPO = 0.88
RANK_VARIABLES = EnvVar(
    "|".join(dict.fromkeys((*LAUNCHERS_OWN, *NUMBERS, "GROUP_RANK", "GROUP_WORLD_SIZE")))
    + r"|TORCHELASTIC_(?:USE_AGENT_STORE|RESTART_COUNT)"
    r"|PET_(?:NNODES|NODE_RANK|NPROC_PER_NODE|MASTER_ADDR|MASTER_PORT)",
    read_after_import=True,
    in_report=True,
)
SCHEDULER_VARIABLES = EnvVar(
    r"SLURM_(?:NNODES|NTASKS|NTASKS_PER_NODE|STEP_TASKS_PER_NODE|PROCID|LOCALID|NODEID|CPUS_PER_TASK|GPUS_PER_TASK)"
    r"|OMPI_COMM_WORLD_(?:RANK|SIZE|LOCAL_RANK|LOCAL_SIZE)|PMI_(?:RANK|SIZE)|MPI_LOCAL(?:RANKID|NRANKS)",
    in_report=True,
)
RUNTIME_VARIABLES = EnvVar(
    r"NVIDIA_DRIVER_CAPABILITIES|CUDA_(?:DEVICE_ORDER|HOME|PATH|LAUNCH_BLOCKING)|LD_LIBRARY_PATH|LD_PRELOAD"
    r"|OMP_NUM_THREADS|PYTORCH_(?:CUDA_)?ALLOC_CONF|TORCH_DISABLE_SHARE_RDZV_TCP_STORE",
    in_report=True,
)


LOCAL_SETTINGS = EnvVar(
    r"\w+_IFNAME|(?:TORCH_)?NCCL_(?:IB_HCA|HOSTID|DEBUG|TOPO_DUMP|GRAPH_DUMP|CONF_FILE)\w*|TORCH_FR_DUMP_TEMP_FILE",
    differs_by_node=True,
)
STRAYS = {
    "\r": "a carriage return, as a script with Windows line endings leaves",
    "\n": "a line break",
    "\t": "a tab",
    " ": "a space",
    "\u00a0": "a no-break space",
    "\u200b": "a zero-width space",
    "\ufeff": "a byte-order mark",
    **dict.fromkeys("\"'\u201c\u201d\u2018\u2019", "literal quotes"),
}


@dataclass(frozen=True)
class Variables(Section, id="variables"):
    """The environment variables that an `EnvVar` lets into the report."""

    values: Mapping[str, str]

    def comparable(self) -> Mapping[str, str]:
        return {name: value for name, value in self.values.items() if SETTINGS.fullmatch(name)}


@probe(Variables)
def probe_variables(context: Context) -> Variables:
    return Variables({name: reportable(name, value) for name, value in context.reported_variables().items()})


def reportable(name: str, value: str) -> str:
    """Return a variable's value if a report may have it, and otherwise "<hidden>".

    Anyone can give a variable a name that starts with NCCL_, so text is kept only for the settings known to take it,
    and for their misspellings, whose correction needs the value.
    """
    if not SETTINGS.fullmatch(name) or name in TEXT_SETTINGS or name.endswith("_IFNAME"):
        return value
    if re.fullmatch(NUMBER_OR_SWITCH, without_strays(value)) and not name.endswith("_PSK"):
        return value
    from difflib import get_close_matches

    spellings = (name.upper(), f"TORCH_{name}", name.replace("TORCH_", "", 1))
    is_misspelt = any(get_close_matches(spelling, TEXT_SETTINGS, 1, MIN_LIKENESS_OF_A_TYPO) for spelling in spellings)
    return value if is_misspelt else "<hidden>"


def without_strays(value: str) -> str:
    """Return the value without quotes or white space at its ends or around its commas."""
    return re.sub(r"\s*,\s*", ",", value.strip("".join(STRAYS)))
