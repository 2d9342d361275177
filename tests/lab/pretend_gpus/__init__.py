"""A whole machine with GPUs, in pretence: see sitecustomize.py."""

from pathlib import Path

from tests.lab.doctor import sabotage
from tests.lab.nvml import machine_with_cuda

# Pretend GPUs share this machine's few CPUs.
QUIET = ("--ignore", "too-few-cpus")
# The last release whose NCCL groups take the current GPU, and one whose groups are bound to a GPU as they are made.
BOTH_NCCL_BACKENDS = ("2.14.1", "2.16.0")


def pretend_machine(folder, *scenario, faults=(), build="cuda", torch=""):
    nvml = () if build == "cuda" else ("init error 12",)
    variables = {**machine_with_cuda(folder, *scenario, *nvml), **sabotage(*faults)}
    return {**variables, "PYTHONPATH": str(Path(__file__).parent), "PRETEND": build, "PRETEND_TORCH": torch}


def gpus_touched(folder):
    contexts = folder / "scenario.contexts"
    return sorted(set(map(int, contexts.read_text().split()))) if contexts.exists() else []
