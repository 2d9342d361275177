"""Which devices and backend the trial's ranks get."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Mapping

from ddpdoctor import UNSAVED, Call, Context, Section, backends_in, probe

from .inside.devices import count_devices
from .torch_build import TorchBuild

CPU_RANKS = 2


@dataclass(frozen=True)
class Placement(Section, id="placement"):
    backend: str
    device: str
    device_indexes: tuple[int, ...]
    """One entry per rank on this node."""
    env: Mapping[str, str | None] = field(default_factory=dict, metadata=UNSAVED)
    extras: tuple[Call, ...] = field(default=(), metadata=UNSAVED)

    def uses(self, backend: str) -> bool:
        return backend in backends_in(self.backend)


@probe(Placement)
def probe_placement(context: Context) -> Placement:
    build, job = context.facts[TorchBuild], context.job
    gpus = context.in_patient(count_devices).result() if build.kind != "CPU" else 0
    backend = job.backend or ("nccl" if gpus and build.has_nccl else "gloo")
    return Placement(backend, "cuda" if gpus else "cpu", tuple(range(job.nproc_per_node or gpus or CPU_RANKS)))
