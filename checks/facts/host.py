"""The operating system and the hardware around the GPUs."""

from __future__ import annotations

import os
import platform
import socket
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Mapping

from ddpdoctor import Context, Section, count, probe, size

CONTAINER_SIGNS = {
    "kubernetes": ("KUBERNETES_SERVICE_HOST", "/var/run/secrets/kubernetes.io"),
    "apptainer": ("APPTAINER_CONTAINER", "/.singularity.d"),
    "podman": ("", "/run/.containerenv"),
    "docker": ("", "/.dockerenv"),
}
FIRST_WINDOWS_11_BUILD = 22000


@dataclass(frozen=True)
class Host(Section, id="host", title="Host", order=10):
    """The system, and the CPUs and memory that this process can see."""

    system: str
    """Linux, Windows or Darwin."""
    name: str
    hostname: str = ""
    kernel: str = ""
    machine: str = ""
    wsl: bool = False
    jetson: bool = False
    container: str = ""
    cpus: int = 1
    memory: int = 0

    def headline(self) -> str:
        return self.name

    def summary(self) -> str:
        inside = [f"in {place}" for place in ("WSL" if self.wsl else "", self.container.capitalize()) if place]
        return ", ".join([count(self.cpus, "CPU"), f"{size(self.memory)} of memory", *inside])

    def comparable(self) -> Mapping[str, str]:
        return {"system": f"{self.system} {self.machine}"}


@probe(Host)
def probe_host(context: Context) -> Host:
    import psutil

    return Host(
        system=platform.system(),
        name=_system_name(),
        hostname=socket.gethostname(),
        kernel=platform.release(),
        machine=platform.machine(),
        wsl=sys.platform == "linux" and "microsoft" in platform.release().lower(),
        jetson=os.path.exists("/etc/nv_tegra_release"),
        container=_container() if sys.platform == "linux" else "",
        cpus=len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1,
        memory=psutil.virtual_memory().total,
    )


def kernel_text(file: Path) -> str:
    """Return the text of a file in /proc or /sys, or "" if it is missing or can't be read."""
    try:
        return file.read_text(errors="replace").strip()
    except OSError:
        return ""


def _system_name() -> str:
    if sys.platform == "win32":
        return (
            "Windows 11" if sys.getwindowsversion().build >= FIRST_WINDOWS_11_BUILD else f"Windows {platform.release()}"
        )
    if sys.platform == "darwin":
        return f"macOS {platform.mac_ver()[0]}"
    import distro

    return f"{distro.name()} {distro.version()}".strip() or platform.system()


def _container() -> str:
    signs = CONTAINER_SIGNS.items()
    return next((name for name, (variable, path) in signs if variable in os.environ or os.path.exists(path)), "")
