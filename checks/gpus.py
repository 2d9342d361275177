"""The NVIDIA GPUs, as the driver sees them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Mapping, Sequence

from ddpdoctor import Context, Section, count, probe

from .inside.nvml import read_gpus


@dataclass(frozen=True)
class Gpus(Section, id="gpus", title="GPUs", order=30):
    gpus: Sequence[Mapping[str, Any]] = ()
    driver_version: str | None = None
    cuda_version: str | None = None
    error: str | None = None

    def summary(self) -> str:
        return f"{count(len(self.gpus), 'GPU')}, driver {self.driver_version}" if self.gpus else "no NVIDIA driver"


@probe(Gpus)
def probe_gpus(context: Context) -> Gpus:
    return Gpus(**context.in_child(read_gpus).result())
