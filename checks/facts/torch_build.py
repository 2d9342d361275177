"""What this build of torch contains."""

from __future__ import annotations

import re
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Mapping

from ddpdoctor import Context, Interpreter, Section, Unavailable, probe, release
from ddpdoctor.model.serialize import from_json

from ..inside.build import read_build, read_flags

STORE_TIMEOUT = 30.0


@dataclass(frozen=True)
class TorchBuild(Section, id="torch", title="PyTorch", order=20):
    """The version, accelerator, backends and init methods of the examined torch."""

    version: str
    cuda_version: str | None = None
    rocm_version: str | None = None
    xpu_version: str | None = None
    distributed: bool = True
    backends: tuple[str, ...] = ()
    nccl_version: str | None = None
    handlers: tuple[str, ...] = ()
    """The schemes that an init method can have."""
    store_error: str | None = None
    """Why a TCPStore with default settings can't be made."""

    @property
    def has_nccl(self) -> bool:
        return "nccl" in self.backends

    @property
    def lacks_libuv(self) -> bool:
        """Whether torch refused to make a TCPStore, for being built without libuv."""
        return "libuv support" in (self.store_error or "")

    @property
    def release(self) -> tuple[int, ...]:
        return release(self.version) or ()

    @property
    def kind(self) -> str:
        """What it was built for, such as "CUDA 12.1" or "CPU"."""
        accelerators = {"CUDA": self.cuda_version, "ROCm": self.rocm_version, "XPU": self.xpu_version}
        return next((f"{name} {version}" for name, version in accelerators.items() if version), "CPU")

    def headline(self) -> str:
        return f"torch {self.version}"

    def summary(self) -> str:
        if not self.distributed:
            return f"{self.kind} build, without torch.distributed"
        backends = [f"Gloo {'yes' if 'gloo' in self.backends else 'no'}"]
        backends.append(f"NCCL {self.nccl_version or 'yes' if self.has_nccl else 'no'}")
        backends += [f"{name.upper()} yes" for name in self.backends if name not in ("gloo", "nccl")]
        return f"{self.kind} build; {', '.join(backends)}; {' '.join(f'{scheme}://' for scheme in self.handlers)}"

    def comparable(self) -> Mapping[str, str]:
        return {"torch": self.version, "torch build": self.kind, "NCCL": self.nccl_version or "none"}


@probe(TorchBuild)
def probe_build(context: Context) -> TorchBuild:
    """Ask the examined torch how it was built, and have it make a TCP store."""
    if not context.options.import_torch:
        return _without_importing(context.facts[Interpreter])
    outcome = context.read_in_target(read_build, timeout=context.options.timeout or STORE_TIMEOUT)
    if "version" not in outcome.told:
        outcome.result()
    return from_json(TorchBuild, outcome.told)


def _without_importing(python: Interpreter) -> TorchBuild:
    """Describe the torch that the calling script has imported, or else go by the official wheels."""
    if "torch.distributed" in sys.modules:
        return from_json(TorchBuild, read_flags(sys.modules["torch"]))
    spec = find_spec("torch")
    if spec is None or spec.origin is None:
        raise Unavailable("torch is not installed")
    try:
        source = Path(spec.origin).with_name("version.py").read_text()
    except OSError as error:
        raise Unavailable(f"torch's version.py can't be read: {error.strerror}") from error
    said = dict(re.findall(r"""(?m)^(\w+)(?::[^=\n]+)? *= *['"](.+?)['"]""", source))
    version, on_windows = said.get("__version__", ""), python.system == "Windows"
    number = release(version) or ()
    has_nccl = python.system == "Linux" and ("cuda" in said or "hip" in said)
    return TorchBuild(
        version,
        said.get("cuda"),
        said.get("hip"),
        said.get("xpu"),
        distributed=not on_windows or number >= (1, 7),
        backends=("gloo", "nccl") if has_nccl else ("gloo",),
        handlers=("file",) if on_windows and number < (1, 8) else ("env", "file", "tcp"),
    )
