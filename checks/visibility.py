"""Whether torch sees the GPUs, and one for every rank."""

from __future__ import annotations

from typing import Iterator

from ddpdoctor import Case, Problem, Remedy, Signature


def _make_them_visible(case: Case) -> Iterator[Remedy]:
    yield Remedy("see that nvidia-smi lists GPUs there, and that CUDA_VISIBLE_DEVICES is unset or names them.")
    yield Remedy("start a Docker container with --gpus all; under Slurm, ask for GPUs with --gres=gpu:N.")


def _one_rank_a_gpu(case: Case) -> Iterator[Remedy]:
    yield Remedy("start no more ranks on a node than it has visible GPUs, and number them from 0 in the code.")


def _a_gpu_each(case: Case) -> Iterator[Remedy]:
    yield Remedy("call torch.cuda.set_device(LOCAL_RANK) before the first collective.")


NO_GPU_VISIBLE = Problem(
    code="no-gpu-visible",
    title="torch sees no GPU",
    why="NCCL, and any code that names a CUDA device, needs one.",
    signatures=[
        "ProcessGroupNCCL is only supported with GPUs, no GPUs found",
        Signature(r"No (?:CUDA|HIP) GPUs are available", "No CUDA GPUs are available"),
        "Found no NVIDIA driver on your system",
        "no CUDA-capable device is detected",
        "No supported gpu backend found",
    ],
    remedies=_make_them_visible,
    stage="device",
    explains=["too-many-ranks-for-gpus"],
)
TOO_MANY_RANKS_FOR_GPUS = Problem(
    code="too-many-ranks-for-gpus",
    title="More ranks than GPUs",
    why="Each rank takes the GPU that its local rank numbers, and the visible GPUs are always numbered from 0.",
    signatures=[
        "invalid device ordinal",
        Signature(
            r"You requested gpus?: \[[\d,]*\] (?:\\n)? But your machine only has: \[\d",
            "You requested GPUs: [0, 1] But your machine only has: [0]",
        ),
    ],
    remedies=_one_rank_a_gpu,
    stage="device",
    explains=["duplicate-gpu"],
)
DUPLICATE_GPU = Problem(
    code="duplicate-gpu",
    title="Two ranks are on one GPU",
    why="NCCL needs a GPU of its own for every rank.",
    signatures=["Duplicate GPU detected", "Multiple Ranks are using the same GPU"],
    remedies=_a_gpu_each,
    stage="process-group",
)
