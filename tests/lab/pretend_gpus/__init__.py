"""A whole machine with GPUs, in pretence: see sitecustomize.py."""

from pathlib import Path

from tests.lab.doctor import sabotage
from tests.lab.nvml import machine_with_cuda

# Pretend GPUs share this machine's few CPUs.
QUIET = ("--ignore", "too-few-cpus")


def pretend_machine(folder, *scenario, faults=(), build="cuda"):
    nvml = () if build == "cuda" else ("init error 12",)
    variables = {**machine_with_cuda(folder, *scenario, *nvml), **sabotage(*faults)}
    return {**variables, "PYTHONPATH": str(Path(__file__).parent), "PRETEND": build}


def gpus_touched(folder):
    contexts = folder / "scenario.contexts"
    return sorted(set(map(int, contexts.read_text().split()))) if contexts.exists() else []
