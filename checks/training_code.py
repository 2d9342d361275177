"""Failures that look like the cluster's and lie in the training code or its packages."""

from __future__ import annotations

import re
from typing import Iterator

from ddpdoctor import Case, Change, Problem, Remedy, Signature, Step, Tier
from ddpdoctor.logs import ExceptionRule, Raised

# Where a library raises one of these, it has been given something wrong.
MISTAKES = (
    r"(?:Type|Value|Key|Index|Attribute|Name|UnboundLocal|Assertion|ZeroDivision|FileNotFound|FileExists|Syntax"
    r"|Indentation|Tab|IsADirectory|NotADirectory|Unicode\w+|JSONDecode|Unpickling|Pickling|Recursion|Overflow)Error$"
)
ABOUT_THE_MACHINE = (
    r"(?i)nccl|gloo|cuda(?!:\d|\.\w+Tensor)|cudnn|cublas|cufft|cusolver|cusparse|nvml|nvidia|\bhip\b|rocm|\bgpus?\b|c10d"
    r"|tcpstore|rendezvous|socket|connect|timed? ?out|broken pipe|\bpeer\b|\bsignal\b|\.so\b|\bdll\b|allocate"
    r"|out of memory|no space left|quota|input/output error|world.size|process.?group"
)
MACHINE_ERRORS = (
    r"(?i)dist\w+error|::|memory|timeout|connection|brokenpipe|eof|interrupt|exit|accelerator|^ray\.|^socket\."
)
MACHINERY = r"torch/(?:distributed|cuda|multiprocessing)/|/multiprocessing/|/(?:socket|subprocess|selectors)\.py"
RELAYED = r"(?i)(?:nccl|cuda|hip|gloo|cudnn) (?:error|failure)"
NAMES = r"'[^']*'|\"[^\"]*\"|/\S*"
TENSOR_CODE = r"/torch/(?:nn|autograd|optim|functional|_?tensor|utils/data/_utils/collate)|/modeling_\w+\.py"
DISTRIBUTIONS = {
    "cv2": "opencv-python",
    "PIL": "pillow",
    "yaml": "pyyaml",
    "sklearn": "scikit-learn",
    "skimage": "scikit-image",
}


def _is_a_mistake_in_the_code(raised: Raised) -> bool:
    """An error about the machine is not the code's fault, even where the code's own call is the last frame."""
    last = raised.frames[-1] if raised.frames else None
    is_mistake = bool(re.search(MISTAKES, raised.type))
    message = raised.message.partition("\n")[0][:1000]
    if last and last.is_users and (is_mistake or re.match(r"raise [\w.]+\(", raised.source)):
        return not re.search(RELAYED, message) and not re.search("Interrupt|Exit", raised.type)
    # In a mistake, a quoted name or a path is the user's own word: 'Namespace' object has no attribute 'gpu'.
    is_about_the_machine = re.search(ABOUT_THE_MACHINE, re.sub(NAMES, "", message) if is_mistake else message)
    if is_about_the_machine or re.search(MACHINE_ERRORS, raised.type):
        return False
    if last is None or last.is_users:
        return is_mistake or last is not None
    if re.search(MACHINERY, last.posix_path):
        return is_mistake and (raised.type.endswith(("TypeError", "PicklingError")) or "pickle" in raised.message)
    return is_mistake or (raised.type == "RuntimeError" and bool(re.search(TENSOR_CODE, last.posix_path)))


def _install_it(case: Case) -> Iterator[Remedy]:
    module = case.details.get("module", "")
    package, _, inner = module.partition(".")
    if inner:
        yield Remedy(f"{package} is there but has no {inner}: install the version and build that the project asks for.")
        return
    if package in DISTRIBUTIONS:
        command = case.shell.command(case.python, "-m", "pip", "install", DISTRIBUTIONS[package])
        yield Remedy("install it for the Python that runs the ranks, on every node.", commands=(command,))
    else:
        # A module's name need not be its distribution's, and a stranger may own that name on PyPI.
        yield Remedy(
            f"install the package that provides {package or 'it'} for the Python that runs the ranks, on every node. "
            "If it is part of your own project, put the project's folder on PYTHONPATH."
        )
    yield Remedy(
        "if it is installed, the launcher belongs to another Python. Start it through the right one.",
        steps=(Step("In place of torchrun:", code=("python -m torch.distributed.run",)),),
    )


def _find_the_unused(case: Case) -> Iterator[Remedy]:
    listing = "print([name for name, p in model.named_parameters() if p.requires_grad and p.grad is None])"
    yield Remedy(
        "find the parameters that get no gradient, then use, freeze or remove them.",
        steps=(Step("After the first backward():", code=(listing,)),),
    )
    if "pytorch-lightning" in case.packages or "lightning" in case.packages:
        code = "Trainer(strategy=DDPStrategy(find_unused_parameters=True))"
    elif "transformers" in case.packages:
        code = "TrainingArguments(ddp_find_unused_parameters=True)"
    elif "accelerate" in case.packages:
        code = "Accelerator(kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=True)])"
    elif "mmengine" in case.packages or "mmcv" in case.packages:
        code = "find_unused_parameters = True"
    else:
        code = "DistributedDataParallel(model, find_unused_parameters=True)"
    summary = "if they are meant to be skipped in some steps, have DDP look for them, which slows every step."
    yield Remedy(summary, kind="workaround", steps=(Step("", code=(code,)),))


def _checkpoint_without_reentry(case: Case) -> Iterator[Remedy]:
    code = "checkpoint(function, *inputs, use_reentrant=False)"
    if "transformers" in case.packages:
        code = 'model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})'
    yield Remedy("with gradient checkpointing, use the kind that is not reentrant.", steps=(Step("", code=(code,)),))
    yield Remedy(
        "if the model's graph is the same in every step, tell DDP so.",
        kind="workaround",
        steps=(Step("", code=("DistributedDataParallel(model, static_graph=True)",)),),
    )


def _check_the_indexes(case: Case) -> Iterator[Remedy]:
    yield Remedy("keep labels from 0 to one below the number of classes, and token ids below the embedding's size.")
    yield Remedy(
        "to get the true line in the traceback, run once with synchronous kernels, or on the CPU.",
        change=Change(env={"CUDA_LAUNCH_BLOCKING": "1"}),
    )


def _start_a_group(case: Case) -> Iterator[Remedy]:
    if any(name.startswith("mm") for name in case.packages):
        yield Remedy("on one GPU, change SyncBN to BN in the config; on several, start with --launcher pytorch.")
    guard = "if torch.distributed.is_available() and torch.distributed.is_initialized():"
    yield Remedy(
        "to run in one process, guard the call, and use BatchNorm in place of SyncBatchNorm.",
        steps=(Step("", code=(guard,)),),
    )
    yield Remedy("to run in several, start them with a launcher, and call init_process_group before this line.")


USER_CODE_ERROR = Problem(
    code="user-code-error",
    title="The training code raised an error",
    why="This is about the code, its arguments or its data. The launcher's errors after it only pass it on.",
    signatures=[
        Signature(
            r"The size of tensor a \(\d+\) must match the size of tensor b",
            "The size of tensor a (3) must match the size of tensor b (288)",
        ),
        "mat1 and mat2 shapes cannot be multiplied",
        Signature(r"size mismatch for [\w.]{1,200}: copying a param", "size mismatch for fc.bias: copying a param"),
        "Error(s) in loading state_dict",
        "Expected all tensors to be on the same device",
        "has been modified by an inplace operation",
        "does not require grad and does not have a grad_fn",
        Signature(
            r": error: (?:the following arguments are required|argument -"
            r"|unrecognized arguments: (?!.{0,300}--local.rank))",
            "train.py: error: the following arguments are required: --config",
        ),
        Signature(
            r"is invalid for input of size|Sizes of tensors must match|expected input\[|stack expects each tensor"
            r"|expected scalar type \w{1,12} but found|must have the same dtype|Input type \(.{1,40}\) and weight type"
            r"|Trying to backward through the graph a second time|Expected input batch_size",
            "shape '[2, 3]' is invalid for input of size 8",
        ),
        Signature(r": can't open file '", "python: can't open file 'train.py'"),
    ],
    remedies=[Remedy("mend what the error names. One process, without the launcher, is easier to debug.")],
)
OWN_EXCEPTIONS = ExceptionRule(USER_CODE_ERROR, _is_a_mistake_in_the_code)
MISSING_MODULE = Problem(
    code="missing-module",
    title="A module is missing",
    why="The Python that runs the ranks can't find it.",
    signatures=[
        Signature(
            r"(?:ModuleNotFound|Import)Error ?:? No module named (?:'(?P<module>[\w.]{1,200})')?",
            "ModuleNotFoundError: No module named 'tensorboard'",
            unraised=Tier.ECHO,
        ),
        Signature(r"python[\d.]{0,5}(?:\.exe)?: No module named", "/usr/bin/python3: No module named deepspeed"),
    ],
    remedies=_install_it,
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
    remedies=_find_the_unused,
)
DDP_MARKED_READY_TWICE = Problem(
    code="ddp-marked-ready-twice",
    title="A parameter got its gradient twice in one step",
    why="Reentrant checkpointing does that, and so does using a parameter outside forward().",
    signatures=["Expected to mark a variable ready only once", "has been marked as ready twice"],
    remedies=_checkpoint_without_reentry,
)
DEVICE_SIDE_ASSERT = Problem(
    code="device-side-assert",
    title="A GPU kernel rejected its input",
    why="That is nearly always an index or a label out of range. NCCL only passes the error on.",
    signatures=[
        "device-side assert triggered",
        Signature(
            r"\], thread: \[[\d,]{5,20}\] Assertion", "block: [0,0,0], thread: [0,0,0] Assertion `t >= 0` failed."
        ),
        Signature(r"t >= 0 && t < n_classes|srcIndex < srcSelectDimSize", "srcIndex < srcSelectDimSize"),
    ],
    remedies=_check_the_indexes,
)
CPU_TENSOR_ON_NCCL = Problem(
    code="cpu-tensor-on-nccl",
    title="A collective was given a tensor that NCCL can't take",
    why="NCCL works on dense tensors on a GPU, and on no others.",
    signatures=["No backend type associated with device type cpu", "Tensors must be CUDA and dense"],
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
    remedies=_start_a_group,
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
    remedies=[
        Remedy("test the exchange without your model, on that machine.", commands=("ddpdoctor",)),
        Remedy("call torch.cuda.set_device(local_rank) first, and see that no rank is held up on its way to DDP."),
    ],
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
        ),
        "appears not to match sizes of the same param in process 0",
        "appears not to match strides of the same param in process 0",
    ],
    remedies=[Remedy("build and freeze the model in the same way on every rank, whatever its rank or its data.")],
)
