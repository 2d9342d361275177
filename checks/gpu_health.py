"""Whether the GPUs are fit to train on."""

from __future__ import annotations

from typing import Iterator

from ddpdoctor import Case, Problem, Remedy, Signature


def _repair_the_gpu(case: Case) -> Iterator[Remedy]:
    yield Remedy("reset the GPU or power-cycle the machine. If it happens again, have the card replaced.")


def _use_less_memory(case: Case) -> Iterator[Remedy]:
    yield Remedy("see whether other processes hold the GPU's memory, or all ranks use GPU 0.", commands=("nvidia-smi",))
    yield Remedy("lower the batch size of each GPU, or use mixed precision or activation checkpointing.")
    yield Remedy(
        "if it fails before the first batch, shard the model with FSDP or ZeRO. Under DDP every GPU holds all of it."
    )


GPU_HARDWARE_FAULT = Problem(
    code="gpu-hardware-fault",
    title="A GPU has a hardware fault",
    why="No setting of torch or NCCL mends it.",
    signatures=[
        "uncorrectable ECC error encountered",
        "uncorrectable NVLink error detected",
        "Unable to determine the device handle for GPU",
        "has fallen off the bus",
        Signature(r"GPU is lost\. Reboot the system|failed: GPU is lost|GpuIsLost", "GPU is lost. Reboot the system"),
        Signature(r"NVRM: Xid \([^)]{1,30}\): (?:48|64|74|79|95),", "NVRM: Xid (PCI:0000:3b:00): 79, pid=0"),
    ],
    remedies=_repair_the_gpu,
    stage="device",
    explains=["no-gpu-visible", "too-many-ranks-for-gpus"],
)
CUDA_OOM = Problem(
    code="cuda-oom",
    title="A GPU ran out of memory",
    why="The model, its gradients, the optimiser's state and one batch's activations must all fit on each GPU.",
    signatures=[
        Signature(r"(?:CUDA|HIP|XPU) out of memory", "CUDA out of memory. Tried to allocate 20.00 MiB"),
        Signature(r"CUDA error: out of memory|cuda runtime error \(2\) : out of memory", "CUDA error: out of memory"),
        Signature(r"Cuda failure 2? 'out of memory'", "Cuda failure 2 'out of memory'"),
        "CUBLAS_STATUS_ALLOC_FAILED",
    ],
    remedies=_use_less_memory,
)
