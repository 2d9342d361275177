"""Asks torch which devices it sees, without making a context on any. This spoils a process for later forks."""

from __future__ import annotations

import ctypes
import os
import re
import sys
import warnings
from typing import Any, Callable

CAPABILITY_ATTRIBUTES = (75, 76)


def read_devices(tell: Callable[..., None], vendor: str) -> None:
    """Tell which devices torch sees, or why none, and for NVIDIA which libraries it loads."""
    import torch

    if vendor == "nvidia":
        tell(**_nccl(), arch_list=_arch_list(torch))
        tell(**_driver(tell))
    module = torch.xpu if vendor == "intel" else torch.cuda
    os.environ.pop("PYTORCH_NVML_BASED_CUDA_CHECK", None)  # With it, torch takes NVML's word and never asks CUDA.
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        available = module.is_available()
    said = [str(each.message) for each in warned if "initialization" in str(each.message)]
    tell(available=bool(available), error=re.split(r" \(Triggered| Please ", said[0])[0] if said else None)
    if available and vendor != "nvidia":
        tell(devices=[{"name": module.get_device_name(index)} for index in range(module.device_count())])


def _arch_list(torch: Any) -> list[str]:
    """Return the architectures that torch was built for.

    Older releases leave torch.cuda.get_arch_list() empty just when CUDA doesn't start.
    """
    flags = getattr(torch._C, "_cuda_getArchFlags", lambda: None)()
    return str(flags or "").split()


def _loaded(library: str) -> str | None:
    """Return the file that this process has loaded as that library."""
    try:
        with open("/proc/self/maps", errors="replace") as maps:
            found = re.search(rf" (/.*/{library}\.so[.\d]*)$", maps.read(), re.MULTILINE)
    except OSError:
        return None
    return found.group(1) if found else None


def _nccl() -> dict[str, Any]:
    """Return the path and the version of the NCCL that is loaded.

    torch.cuda.nccl.version() is the version that torch was compiled against, whatever is loaded.
    """
    path, version = _loaded("libnccl"), ctypes.c_int()
    get_version = getattr(ctypes.CDLL(path), "ncclGetVersion", None) if path else None
    if get_version is None or get_version(ctypes.byref(version)):
        return {"nccl_path": path}
    major, rest = divmod(version.value, 1000 if version.value < 10000 else 10000)
    return {"nccl_path": path, "nccl_version": f"{major}.{rest // 100}.{rest % 100}"}


def _driver(tell: Callable[..., None]) -> dict[str, Any]:
    """Return cuInit's status and CUDA's own list of devices.

    torch's device properties lack the bus id in most releases, and can make a context.
    """
    import uuid

    try:
        cuda = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return {}

    def call(function: str, *arguments: Any) -> int:
        return int(getattr(cuda, function)(*arguments)) if hasattr(cuda, function) else -1

    def number(function: str, *arguments: int) -> int:
        value = ctypes.c_int()
        call(function, ctypes.byref(value), *arguments)
        return value.value

    def text(function: str, device: int) -> str:
        buffer = ctypes.create_string_buffer(256)
        call(function, buffer, len(buffer), device)
        return buffer.value.decode(errors="replace")

    def describe(device: int) -> dict[str, Any]:
        identity = ctypes.create_string_buffer(16)
        has_uuid = call("cuDeviceGetUuid", identity, device) == 0
        return {
            "name": text("cuDeviceGetName", device),
            "uuid": f"GPU-{uuid.UUID(bytes=identity.raw)}" if has_uuid else None,
            "bus_id": text("cuDeviceGetPCIBusId", device).lower()[-12:] or None,
            "capability": [number("cuDeviceGetAttribute", each, device) for each in CAPABILITY_ATTRIBUTES],
        }

    tell(driver_path=_loaded("libcuda"), driver_cuda=number("cuDriverGetVersion"))
    status = call("cuInit", 0)
    ordinals = range(0 if status else number("cuDeviceGetCount"))
    return {"driver_status": status, "devices": [describe(number("cuDeviceGet", each)) for each in ordinals]}
