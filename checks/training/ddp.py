"""Misuse of DistributedDataParallel or of the process group."""

from __future__ import annotations

from typing import Iterator

from ddpdoctor import Case, Change, Problem, Remedy, Signature, Step, Tier

from ..remedies.device_id import device_id_steps
from ..remedies.frameworks import setting_step


def _fix_ddp_unused_parameters(case: Case) -> Iterator[Remedy]:
    """Advise finding the parameters, or having DDP look for them."""
    listing = "print([name for name, p in model.named_parameters() if p.requires_grad and p.grad is None])"
    yield Remedy(
        "find the parameters that get no gradient, then use, freeze or remove them.",
        steps=(Step("After the first backward():", code=(listing,)),),
    )
    summary = "if they are meant to be skipped in some steps, have DDP look for them, which slows every step."
    yield Remedy(summary, kind="workaround", steps=(setting_step(case, lambda framework: framework.unused_parameters),))


def _fix_ddp_marked_ready_twice(case: Case) -> Iterator[Remedy]:
    """Advise checkpointing that is not reentrant, or a static graph."""
    step = setting_step(case, lambda framework: framework.checkpointing)
    yield Remedy("with gradient checkpointing, use the kind that is not reentrant.", steps=(step,))
    yield Remedy(
        "if the model's graph is the same in every step, tell DDP so.",
        kind="workaround",
        steps=(setting_step(case, lambda framework: framework.static_graph),),
    )


def _fix_process_group_not_initialized(case: Case) -> Iterator[Remedy]:
    """Advise guarding the call, or starting a process group first."""
    if any(name.startswith("mm") for name in case.packages):
        yield Remedy("on one GPU, change SyncBN to BN in the config; on several, start with --launcher pytorch.")
    guard = "if torch.distributed.is_available() and torch.distributed.is_initialized():"
    yield Remedy(
        "to run in one process, guard the call, and use BatchNorm in place of SyncBatchNorm.",
        steps=(Step("", code=(guard,)),),
    )
    yield Remedy("to run in several, start them with a launcher, and call init_process_group before this line.")


def _fix_first_collective_failed(case: Case) -> Iterator[Remedy]:
    """Advise testing the exchange, and giving each rank its GPU."""
    yield Remedy("test the exchange without your model, on that machine.", commands=("ddpdoctor",))
    yield Remedy(
        "call torch.cuda.set_device(local_rank) first, and see that no rank is held up on its way to DDP.",
        steps=device_id_steps(case),
    )


DDP_UNUSED_PARAMETERS = Problem(
    code="ddp-unused-parameters",
    title="Some parameters got no gradient",
    why="DDP waits for a gradient for every parameter, and the last step left some out of the loss.",
    signatures=[
        "Expected to have finished reduction in the prior iteration",
        "has parameters that were not used in producing",
        "Parameter indices which did not receive grad",
    ],
    remedies=_fix_ddp_unused_parameters,
)
DDP_MARKED_READY_TWICE = Problem(
    code="ddp-marked-ready-twice",
    title="A parameter got its gradient twice in one step",
    why="Reentrant checkpointing does that, and so does using a parameter outside forward().",
    signatures=["Expected to mark a variable ready only once", "has been marked as ready twice"],
    remedies=_fix_ddp_marked_ready_twice,
)
CPU_TENSOR_ON_NCCL = Problem(
    code="cpu-tensor-on-nccl",
    title="A collective was given a tensor that NCCL can't take",
    why="NCCL works on dense tensors on a GPU, and on no others.",
    signatures=[
        "No backend type associated with device type cpu",
        "Tensors must be CUDA and dense",
        Signature(
            r"Expected tensor on cuda:\d+ but found tensor on cpu|ProcessGroupNCCL requires CUDA tensors"
            r"|output tensor on CUDA but found tensor on cpu",
            "Expected tensor on cuda:0 but found tensor on cpu",
        ),
    ],
    remedies=[
        Remedy("move the tensor, or the model, to this rank's GPU before the call."),
        Remedy(
            "on torch 2.0 or newer, let Gloo take the CPU's tensors.",
            kind="workaround",
            change=Change(backend="cpu:gloo,cuda:nccl"),
        ),
    ],
)
PROCESS_GROUP_NOT_INITIALIZED = Problem(
    code="process-group-not-initialized",
    title="The code uses torch.distributed without a process group",
    why="Code that was written for several ranks, such as SyncBatchNorm, ran before init_process_group or without it.",
    signatures=[
        Signature(
            "Default process group (?:has not been|is not) initialized",
            "Default process group has not been initialized, please make sure to call init_process_group.",
        )
    ],
    remedies=_fix_process_group_not_initialized,
)
FIRST_COLLECTIVE_FAILED = Problem(
    code="first-collective-failed",
    title="The ranks' first exchange went wrong",
    why="DDP starts by comparing the number of parameters. A count of 0, or an absurd one, was never delivered.",
    signatures=[
        Signature(
            r"expects same model across all ranks, but Rank \d+ has \d+ params, "
            r"while rank \d+ has inconsistent (?:0|-\d+|\d{7,}) params",
            "expects same model across all ranks, but Rank 2 has 363 params, while rank 0 has inconsistent 0 params",
            tier=Tier.SYMPTOM,
        )
    ],
    remedies=_fix_first_collective_failed,
    explains=["collective-timeout"],
)
MODELS_DIFFER = Problem(
    code="ddp-models-differ",
    title="The ranks built different models",
    why="DDP needs the same parameters, of the same shapes and in the same order, on every rank.",
    signatures=[
        Signature(
            r"expects same model across all ranks, but Rank \d+ has \d+ params, "
            r"while rank \d+ has inconsistent [1-9]\d{0,5} params",
            "DDP expects same model across all ranks, but Rank 1 has 4 params, while rank 0 has inconsistent 2 params",
            from_a_witness=True,
        ),
        Signature(
            r"appears not to match (?:sizes|strides) of the same param in process 0",
            "appears not to match sizes of the same param in process 0",
            from_a_witness=True,
        ),
    ],
    remedies=[Remedy("build and freeze the model in the same way on every rank, whatever its rank or its data.")],
)
