"""Knows the calls that every rank of a job has to make: torch's collectives, and those inside frameworks."""

from __future__ import annotations

import ast
import re
from typing import NamedTuple

from ddpdoctor.scan import PythonSource, argument

from ._rank_tests import last_name

TORCH = {
    "barrier": ("barrier", 0),
    "monitored_barrier": ("barrier", 0),
    "broadcast": ("broadcast", 2),
    "broadcast_object_list": ("broadcast", 2),
    "all_reduce": ("reduce", 2),
    "reduce": ("reduce", 3),
    "reduce_scatter": ("reduce", 3),
    "reduce_scatter_tensor": ("reduce", 3),
    "all_gather": ("gather", 2),
    "all_gather_object": ("gather", 2),
    "all_gather_into_tensor": ("gather", 2),
    "gather": ("gather", 3),
    "gather_object": ("gather", 3),
    "scatter": ("scatter", 3),
    "scatter_object_list": ("scatter", 3),
    "all_to_all": ("scatter", 2),
    "all_to_all_single": ("scatter", 4),
}
"""The functions of torch.distributed, each with its family and the position of its `group`."""


class Method(NamedTuple):
    """Calls of a framework that are collectives, whichever way it distributes the model."""

    framework: str
    receiver: str
    """A pattern for the end of the name of what they are called on."""
    families: dict[str, str]
    needs_import: bool = True
    """Whether the receiver's name is so common that the file also has to name the framework."""


STRATEGY = {"barrier": "barrier", "broadcast": "broadcast", "all_gather": "gather", "all_reduce": "reduce"}
ACCELERATE = {
    **dict.fromkeys(("gather", "gather_for_metrics", "gather_object", "pad_across_processes"), "gather"),
    **dict.fromkeys(("broadcast", "broadcast_object_list"), "broadcast"),
    "wait_for_everyone": "barrier",
    "reduce": "reduce",
}
METHODS = (
    Method("Accelerate", r"accelerator|^accelerate(?:\.\w+)*", ACCELERATE, needs_import=False),
    Method("Accelerate", "", {"wait_for_everyone": "barrier"}, needs_import=False),
    Method("Lightning", "trainer", {"save_checkpoint": "barrier"}),
    Method("Lightning", "strategy", {**STRATEGY, "reduce": "reduce"}),
    Method("Lightning", "fabric", {**STRATEGY, "save": "barrier", "load": "barrier"}, needs_import=False),
    Method("Lightning", "^self|pl_module", {"all_gather": "gather", "log": "reduce", "log_dict": "reduce"}),
    Method("DeepSpeed", "engine|model", {"save_checkpoint": "barrier"}),
)
NAMES = frozenset({*TORCH, *(name for method in METHODS for name in method.families)})


class Collective(NamedTuple):
    """What a call is. Two of one family may be the two sides of the same exchange."""

    name: str
    family: str
    framework: str = ""
    """Whose method it is taken for, by its name. It is empty for a function of torch."""


def collective_of(call: ast.Call, source: PythonSource) -> Collective | None:
    """The collective over the whole job that this call is. One on a subgroup is none."""
    if last_name(call.func) not in NAMES or any(keyword.arg is None for keyword in call.keywords):
        return None
    receiver, _, name = source.name_of(call.func).rpartition(".")
    is_torch = receiver in ("torch.distributed", "deepspeed.comm") and name in TORCH
    group = argument(call, "group", TORCH[name][1] if is_torch else None)
    if group and last_name(group) != "WORLD" and getattr(group, "value", group) is not None:
        return None
    return Collective(name, TORCH[name][0]) if is_torch else _of_a_framework(call, receiver, name, source)


def _of_a_framework(call: ast.Call, receiver: str, name: str, source: PythonSource) -> Collective | None:
    syncs = getattr(argument(call, "sync_dist"), "value", None) is True
    if name in ("log", "log_dict") and (not syncs or argument(call, "rank_zero_only")):
        return None
    for method in METHODS:
        is_called = name in method.families and re.search(f"(?:{method.receiver})$", receiver)
        if is_called and (not method.needs_import or method.framework.lower() in source.text):
            return Collective(name, method.families[name], method.framework)
    return None
