"""The places where a project asks for NCCL, on a machine that has none."""

from __future__ import annotations

import ast
import functools
import re
from typing import Iterator

from ddpdoctor import Case
from ddpdoctor.scan import Place, PythonSource, Source, scan_rule, text_of

from ..facts.torch_build import TorchBuild
from ..pytorch.backends import NCCL_NOT_BUILT, SYSTEMS_WITHOUT_NCCL
from ..remedies.edits import EditedFile, Unsafe
from ._frameworks_backend import left_to_a_framework
from ._guards import is_guarded
from ._has_nccl import imports_torch, nccl_test
from ._places import Fault

NCCL = r"(?:cpu:gloo, ?)?(?:cuda:)?nccl(?:, ?cpu:gloo)?"
NAMES_NCCL = re.compile(NCCL, re.IGNORECASE)
NAMES_A_BACKEND = r"(?i)backend|\binit_(?:process_group|dist\w*)$|new_group$"
TAKES_A_KEY_AND_A_DEFAULT = r"\.(?:get|getenv|pop|setdefault|DEFINE_string)$|^getattr$"
IN_A_SCRIPT = (
    r"(?i)(?:backend[\w\"']*(?:\s*[:?]?[=:]\s*|\s+|:-)|--[\w.-]*backend[\"']\s*,\s*)"
    rf"[\"']?(?:\$\{{\w+:-[\"']?)?{NCCL}(?![\w./-])"
)
IN_A_COMMAND = rf"(?i)--[\w.-]*backend(?:=|\s+)[\"']?{NCCL}(?![\w./-])"
SCRIPT_ASKS_THE_SYSTEM = r"(?i)uname|OSTYPE|%OS%|\$Is(?:Windows|Linux|MacOS)|is_nccl_available"
BARRIER_REFUSES_DEVICE_IDS = ((1, 8), (2, 0))
GLOO_IN_CODE = 'import torch, and write "nccl" if torch.distributed.is_nccl_available() else "gloo".'
GLOO_IN_SETTINGS = (
    "change nccl to gloo on this machine only. Don't commit that: machines that have NCCL should keep it."
)


@scan_rule("scan.backend", cues=("nccl", "ddp", "deepspeed", "lightning", "device_ids"), probes=("torch",))
def backend_exists(source: Source, case: Case) -> Iterator[Place]:
    """The code asks for NCCL only if this torch has it."""
    build, system = case.facts.get(TorchBuild), SYSTEMS_WITHOUT_NCCL.get(case.system)
    if build and build.has_nccl:
        return
    if build:
        reason = f"The code asks for NCCL, which torch {build.version} here lacks."
    else:
        lacking = f"no {system} build has" if system else "only its CUDA builds for Linux have"
        reason = f"The code asks for NCCL. This Python has no working torch, and {lacking} NCCL."
    fault = Fault(NCCL_NOT_BUILT, "error" if build else "warning", reason)
    if isinstance(source, PythonSource):
        yield from _named_in_python(source, case, fault)
        yield from _only_for_nccl(source, case, fault)
        yield from left_to_a_framework(source, case, fault)
    else:
        yield from _in_yaml(source, fault) if source.kind == "yaml" else _in_a_script(source, fault)


def _named_in_python(source: PythonSource, case: Case, fault: Fault) -> Iterator[Place]:
    """Yield the place of each unguarded "nccl" that is given as a backend."""
    for node in _nodes_that_name_nccl(source):
        if re.search(NAMES_A_BACKEND, _receiver(source, node)) and not is_guarded(source, node, case):
            advice = GLOO_IN_CODE if imports_torch(source) else GLOO_IN_SETTINGS
            yield fault.edited(source, node, advice, _to_gloo)


def _nodes_that_name_nccl(source: PythonSource) -> Iterator[ast.expr]:
    for node in source.parents if "nccl" in source.text.lower() else ():
        if isinstance(node, ast.Attribute):
            if node.attr == "NCCL" and source.name_of(node).endswith("distributed.Backend.NCCL"):
                yield node
        elif isinstance(node, ast.Constant) and NAMES_NCCL.fullmatch(text_of(node)):
            yield node


def _only_for_nccl(source: PythonSource, case: Case, fault: Fault) -> Iterator[Place]:
    """Yield the places that would fail next, once the backend is Gloo."""
    for call in source.calls("ProcessGroupNCCL.Options") if "ProcessGroupNCCL" in source.text else ():
        if not is_guarded(source, call, case):
            yield fault.in_words(call.lineno, "make and pass these options only if dist.is_nccl_available().")
    build, (first, fixed) = case.facts.get(TorchBuild), BARRIER_REFUSES_DEVICE_IDS
    for call in source.calls("distributed.barrier") if build and first <= build.release < fixed else ():
        if any(keyword.arg == "device_ids" for keyword in call.keywords) and not is_guarded(source, call, case):
            yield fault.in_words(call.lineno, "pass device_ids only on NCCL: this torch's Gloo refuses it.")


def _receiver(source: PythonSource, node: ast.AST) -> str:
    """Return the name of whatever takes the node as its value, or "" if it is only compared or printed."""
    parent = source.parents[node]
    if isinstance(parent, (ast.IfExp, ast.BoolOp)):
        return _receiver(source, parent)
    if isinstance(parent, (ast.Assign, ast.AnnAssign)):
        target = parent.targets[0] if isinstance(parent, ast.Assign) else parent.target
        return source.segment(target)
    if isinstance(parent, ast.Dict) and node in parent.values:
        return text_of(parent.keys[parent.values.index(node)])
    if isinstance(parent, ast.arguments):
        positional = zip(reversed([*parent.posonlyargs, *parent.args]), reversed(parent.defaults))
        named = zip(parent.kwonlyargs, parent.kw_defaults)
        return next(parameter.arg for parameter, default in (*positional, *named) if default is node)
    if isinstance(parent, ast.Return):
        return next((outer.name for outer, _ in source.ancestors(node) if isinstance(outer, ast.FunctionDef)), "")
    if isinstance(parent, ast.keyword):
        return _receiver_of_a_default(source, source.parents[parent]) if parent.arg == "default" else parent.arg or ""
    return _receiver_of_an_argument(source, parent, node) if isinstance(parent, ast.Call) else ""


def _receiver_of_an_argument(source: PythonSource, call: ast.Call, node: ast.AST) -> str:
    """The same for a node that a call is given by position."""
    function = source.name_of(call.func)
    if re.search(TAKES_A_KEY_AND_A_DEFAULT, function):
        return "" if call.args[0] is node else _receiver_of_a_default(source, call)
    if function.endswith("distributed.Backend"):
        return _receiver(source, call)
    return "" if "backend" in function.lower() else function


def _receiver_of_a_default(source: PythonSource, call: ast.AST) -> str:
    """A default is for the option or the key that the call names, or for what the call's result is given to."""
    return " ".join([*map(text_of, call.args), _receiver(source, call)]) if isinstance(call, ast.Call) else ""


def _to_gloo(file: EditedFile, node: ast.expr) -> None:
    """Put a choice in the node's place: NCCL where torch has it, and else Gloo."""
    written = file.source.segment(node)
    is_a_member = isinstance(node, ast.Attribute)  # Backend.NCCL
    gloo = re.sub("NCCL$", "GLOO", written) if is_a_member else NAMES_NCCL.sub("gloo", written)
    if gloo == written or "\n" in written:  # It is spelt in pieces, or with escapes.
        raise Unsafe
    choice = f"{written} if {nccl_test(file, node)} else {gloo}"
    is_an_operand = isinstance(file.source.parents[node], (ast.IfExp, ast.BoolOp))
    file.replace(node, f"({choice})" if is_an_operand else choice)


def _in_yaml(source: Source, fault: Fault) -> Iterator[Place]:
    """Yield the settings that name NCCL, and the commands that do, whole or as a list of arguments."""
    settings = source.settings()
    for before, setting in zip([None, *settings], settings):
        key = setting.keys[-1] if setting.keys else ""
        if before and key in ("-", "value"):  # It follows its flag, or the name of its variable.
            key = before.value if re.fullmatch(r"--[\w.-]+" if key == "-" else r"\w+", before.value) else ""
        if "backend" not in key.lower() or not NAMES_NCCL.fullmatch(setting.value):
            continue
        section = "".join(setting.keys[-2:-1])
        if section.isidentifier() and _is_read_only_under_slurm(source, section):
            reason = f"The code reads {section} only when Slurm launches it."
            yield Place(fault.problem, "info", setting.line, None, reason)
        else:
            yield fault.in_words(setting.line, GLOO_IN_SETTINGS)
    for number, code in source.code_lines():
        if re.search(IN_A_COMMAND, code):
            yield fault.in_words(number, GLOO_IN_SETTINGS)


def _is_read_only_under_slurm(source: Source, section: str) -> bool:
    """Whether Python code reads this section of the settings, and only under a test for Slurm that no script passes."""
    project, word = source.project, rf"\b{section}\b"
    if not project.mentions(word, "python") or project.mentions(r"launcher[= ]+[\"']?slurm", "sh"):
        return False
    readers = (file for file in project.sources if isinstance(file, PythonSource) and section in file.text)
    return all(_reads_only_under_slurm(reader, section) for reader in readers)


@functools.lru_cache(maxsize=64)
def _reads_only_under_slurm(reader: PythonSource, section: str) -> bool:
    code = reader.with_text(reader.text)
    readings = (node for node in code.parents if section in (text_of(node), getattr(node, "attr", "")))
    return all(_is_under_a_test_for_slurm(code, node) for node in readings)


def _is_under_a_test_for_slurm(code: PythonSource, node: ast.AST) -> bool:
    tests = (up.test for up, child in code.ancestors(node) if isinstance(up, ast.If) and child not in up.orelse)
    return any(re.match(r"(?s)[^=]*== *[\"']slurm[\"'](?!.*\bor\b)", code.segment(test)) for test in tests)


def _in_a_script(source: Source, fault: Fault) -> Iterator[Place]:
    if re.search(SCRIPT_ASKS_THE_SYSTEM, source.text) and "gloo" in source.text.lower():
        return
    pending = ""
    for number, code in source.code_lines() if "nccl" in source.text.lower() else ():
        only_tells = re.match(r"(?i)\s*@?(?:echo|printf|write-host|(?:el)?if)\b", code)
        if re.search(IN_A_SCRIPT, pending + code) and not only_tells:
            yield fault.in_words(number, GLOO_IN_SETTINGS)
        # The value can be on the line after its flag.
        flag = re.search(r"(?i)(--[\w.-]*backend[\"']?,?)\s*[\\^`]?$", code)
        pending = f"{flag[1]} " if flag else ""
