"""Reads the GPUs through NVML, which can hang or crash on a sick machine."""

from __future__ import annotations

from typing import Any, Callable


def read_gpus(tell: Callable[..., None]) -> dict[str, Any]:
    import pynvml as nvml

    def text(value: Any) -> str:
        return value.decode() if isinstance(value, bytes) else str(value)

    try:
        nvml.nvmlInit()
    except nvml.NVMLError as error:
        return {"gpus": [], "error": str(error)}
    cuda = nvml.nvmlSystemGetCudaDriverVersion()
    handles = map(nvml.nvmlDeviceGetHandleByIndex, range(nvml.nvmlDeviceGetCount()))
    return {
        "driver_version": text(nvml.nvmlSystemGetDriverVersion()),
        "cuda_version": f"{cuda // 1000}.{cuda % 1000 // 10}",
        "gpus": [
            {
                "name": text(nvml.nvmlDeviceGetName(handle)),
                "memory": nvml.nvmlDeviceGetMemoryInfo(handle).total,
                "capability": nvml.nvmlDeviceGetCudaComputeCapability(handle),
                "bus_id": text(nvml.nvmlDeviceGetPciInfo(handle).busId),
            }
            for handle in handles
        ],
    }
