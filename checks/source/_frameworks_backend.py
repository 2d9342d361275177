"""The calls in which Lightning or DeepSpeed picks NCCL whenever there is a GPU, without asking if it exists."""

from __future__ import annotations

import ast
from typing import Iterator

from ddpdoctor import Case
from ddpdoctor.scan import Place, PythonSource, argument, text_of

from ..facts.torch_build import TorchBuild
from ..remedies.edits import EditedFile, Unsafe
from ._guards import is_guarded
from ._has_nccl import ONLY_WITHOUT_NCCL, nccl_test
from ._places import Fault

BACKEND_VARIABLE = "PL_TORCH_DISTRIBUTED_BACKEND"
SETS_THE_VARIABLE = rf"(?<!getenv\(.)(?<!get\(.){BACKEND_VARIABLE}"
"""Any use but `getenv` and `environ.get`, which only read it."""
FIRST_WITH_STRATEGIES, FIRST_WITHOUT_THE_VARIABLE = (1, 6), (1, 8)
FIRST_DEEPSPEED_THAT_ASKS = (0, 14, 5)
GLOO = 'process_group_backend="gloo"'
STRATEGY_ARGUMENTS = {
    "ddp": "",
    "ddp_find_unused_parameters_true": ", find_unused_parameters=True",
    "ddp_find_unused_parameters_false": ", find_unused_parameters=False",
}


def left_to_a_framework(source: PythonSource, case: Case, fault: Fault) -> Iterator[Place]:
    """Yield the places of those calls, if this torch can use a GPU."""
    build = case.facts.get(TorchBuild)
    if build.kind == "CPU" if build else case.system != "Windows":
        return
    if (case.release("deepspeed") or FIRST_DEEPSPEED_THAT_ASKS) < FIRST_DEEPSPEED_THAT_ASKS:
        for call in source.calls("deepspeed.init_distributed"):
            if not _may_give(call, "dist_backend", 0) and not is_guarded(source, call, case):
                advice = f'pass dist_backend="gloo", {ONLY_WITHOUT_NCCL}.'
                yield fault.edited(source, call, advice, _adding, "dist_backend", '"nccl"')
    for call in source.calls("Trainer", "Fabric", "DDPStrategy"):
        if "lightning" in source.name_of(call.func) and not is_guarded(source, call, case):
            yield from _in_lightning(source, call, case, fault)


def _in_lightning(source: PythonSource, call: ast.Call, case: Case, fault: Fault) -> Iterator[Place]:
    name = source.name_of(call.func)
    lightning = case.release(name.partition(".")[0].replace("_", "-"))
    if lightning and lightning < FIRST_WITHOUT_THE_VARIABLE and source.project.mentions(SETS_THE_VARIABLE):
        return
    if name.endswith("DDPStrategy"):
        if not _may_give(call, "process_group_backend"):
            advice = f"pass {GLOO}, {ONLY_WITHOUT_NCCL}."
            yield fault.edited(source, call, advice, _adding, "process_group_backend", "None")
    elif _runs_ddp_on_gpus(call):
        # Up to 1.4 the strategy was called the accelerator.
        names_an_accelerator = text_of(argument(call, "accelerator")).startswith("ddp")
        if (lightning and lightning < FIRST_WITH_STRATEGIES) or names_an_accelerator:
            edit, advice = _setting_the_variable, f"set {BACKEND_VARIABLE}=gloo before this"
        else:
            edit, advice = _with_a_strategy, f"pass strategy=DDPStrategy({GLOO})"
        yield fault.edited(source, call, f"{advice}, {ONLY_WITHOUT_NCCL}.", edit)


def _runs_ddp_on_gpus(call: ast.Call) -> bool:
    """Whether a Trainer or a Fabric names DDP, or gets it for having several devices."""
    accelerator, strategy = text_of(argument(call, "accelerator")), argument(call, "strategy")
    if accelerator in ("cpu", "ddp_cpu", "tpu", "dp"):
        return False
    if text_of(strategy).startswith("ddp") or accelerator.startswith("ddp"):
        return True
    leaves_it_open = not _may_give(call, "strategy") or text_of(strategy) == "auto"
    return leaves_it_open and any(map(_is_several, (argument(call, "devices"), argument(call, "gpus"))))


def _is_several(devices: ast.expr | None) -> bool:
    if isinstance(devices, (ast.List, ast.Tuple)):
        return len(devices.elts) > 1
    return isinstance(devices, ast.Constant) and isinstance(devices.value, int) and devices.value > 1


def _adding(file: EditedFile, call: ast.Call, name: str, default: str) -> None:
    file.set_argument(call, name, None, f'{default} if {nccl_test(file, call)} else "gloo"')


def _setting_the_variable(file: EditedFile, call: ast.Call) -> None:
    os = file.imported("os", call)
    file.insert_above(call, f"if not {nccl_test(file, call)}:", f'    {os}.environ["{BACKEND_VARIABLE}"] = "gloo"')


def _with_a_strategy(file: EditedFile, call: ast.Call) -> None:
    """Spell out the strategy that the call names. Which one it gets without a name differs by release."""
    strategy, name = argument(call, "strategy"), file.source.name_of(call.func)
    if strategy is None or text_of(strategy) not in STRATEGY_ARGUMENTS:
        raise Unsafe
    package = name.partition(".")[0]
    if package == "lightning":
        package += ".fabric" if "Fabric" in name else ".pytorch"
    strategies = file.imported(f"{package}.strategies", call)
    with_gloo = f"{strategies}.DDPStrategy({GLOO}{STRATEGY_ARGUMENTS[text_of(strategy)]})"
    file.replace(strategy, f"{file.source.segment(strategy)} if {nccl_test(file, call)} else {with_gloo}")


def _may_give(call: ast.Call, name: str, position: int | None = None) -> bool:
    """Whether a call gives this argument, or may through **arguments."""
    return argument(call, name, position) is not None or any(keyword.arg is None for keyword in call.keywords)
