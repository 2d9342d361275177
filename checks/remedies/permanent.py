"""What to write in the user's code so that a patch of `ddpdoctor run --fix` is no longer needed.

Each edit does at the call what the patch did there, so it holds wherever the value came from. Machines that have NCCL
keep using it. Where no edit is sure to be right, the advice is in words.
"""

from __future__ import annotations

import ast
from typing import Iterator, Sequence

from ddpdoctor import Case, Firing, Step
from ddpdoctor.scan import PythonSource

from .edits import EditedFile, Unsafe, has_unpacking, scope_of
from .frameworks import IF_LAUNCHED, Framework, backend_settings, framework_called, gloo_steps_for
from .install import upgrade_torch
from .rendezvous import file_store

DIST = "torch.distributed"
POSITIONS = {
    "init_process_group": {"backend": 0, "init_method": 1, "world_size": 3, "rank": 4},
    "new_group": {"backend": 2},
    "barrier": {"device_ids": 2},
}
MESH = "torch.distributed.device_mesh"
GLOO_FOR_A_MESH = '"cpu:gloo,cuda:gloo"'
"""Beside a GPU, a DeviceMesh over a group whose backend is plain "gloo" makes another group, with NCCL."""


def edit_the_code(case: Case, fired: Sequence[Firing]) -> Iterator[Step]:
    """Yield the lines as they should read, and then what can only be said in words."""
    files: dict[str, EditedFile] = {}
    in_words: list[Step] = []
    gloo = GLOO_FOR_A_MESH if any(firing.called == MESH for firing in fired) else '"gloo"'
    has_chosen_gloo = False
    for firing in sorted(fired, key=lambda firing: (firing.call != "init_process_group", _needs_a_file(firing))):
        if has_chosen_gloo and _follows_the_default_group(firing):
            continue
        try:
            if firing.location is None:
                raise Unsafe
            path = firing.location.path
            file = files[path] = files.get(path) or EditedFile.read(path)
            with file.all_or_none():
                _edit(case, file, firing, firing.location.line, gloo)
        except Unsafe:
            in_words += _in_words(case, firing, gloo)
        has_chosen_gloo = has_chosen_gloo or "backend" in firing.details
    for file in files.values():
        yield from file.steps()
    yield from in_words
    if any(_needs_a_file(firing) and not firing.through for firing in fired):
        yield Step("torch deletes that init method's file when a run ends well. After a crash, delete it yourself.")


def upgrade_steps(case: Case, at_least: str) -> list[Step]:
    """Return the steps that install a newer torch, for a patch that nothing else makes needless."""
    upgrade = upgrade_torch(case, f"Upgrade to torch {at_least} or newer.", at_least)
    return [Step(upgrade.summary, upgrade.commands), *upgrade.steps]


def _needs_a_file(firing: Firing) -> bool:
    return "from_variables" in firing.details


def _follows_the_default_group(firing: Firing) -> bool:
    """Whether a library asked for NCCL only because of the backend that the default group was given."""
    if firing.call == "new_group" and firing.called == MESH:
        return bool(firing.details["backend"] == "cpu:gloo,cuda:nccl")
    return firing.call == "barrier" and bool(firing.through)


def _edit(case: Case, file: EditedFile, firing: Firing, line: int, gloo: str) -> None:
    if firing.through:
        framework = framework_called(firing)
        if framework is None or firing.call != "init_process_group" or _needs_a_file(firing):
            raise Unsafe
        _switch_the_framework(case, file, framework)
    elif firing.called == MESH and firing.call == "init_process_group":
        _make_the_group_first(file, file.call_at(line, "init_device_mesh", "DeviceMesh"))
    elif firing.call == "ProcessGroupNCCL":
        _make_options_only_with_nccl(file, line)
    elif firing.call == "is_nccl_available":
        _accept_gloo_too(file, file.call_at(line, firing.call))
    elif firing.call == "TCPStore":
        call = file.call_at(line, firing.call)
        file.set_argument(call, "use_libuv", 8, "False", firing.details["given"])
    elif _needs_a_file(firing):
        given, from_variables = firing.details["given"], firing.details["from_variables"]
        if {"rank", "world_size"} - {*given, *from_variables}:  # It is part of the old URL.
            raise Unsafe
        use_a_file_store(file, file.call_at(line, firing.call), f'"{file_store(case)}"', from_variables, given)
    else:
        _use_gloo(file, file.call_at(line, firing.call), firing, gloo)


def _dist_at(file: EditedFile, call: ast.Call) -> str | None:
    """The name that torch.distributed has at that call, if it has one."""
    if isinstance(call.func, ast.Attribute) and file.source.name_of(call.func.value) == DIST:
        return file.source.segment(call.func.value)
    return file.name_for(DIST, call)


def _use_gloo(file: EditedFile, call: ast.Call, firing: Firing, gloo: str) -> None:
    """Name Gloo, and leave out what only NCCL takes, where there is no NCCL."""
    values = {"backend": gloo} if "backend" in firing.details else {}
    dist, given = _dist_at(file, call), firing.details["given"]
    as_written = "is_nccl_available()" if values else 'get_backend() != "gloo"'
    for name, value in {**values, **dict.fromkeys(firing.details["dropped"], "None")}.items():
        position = POSITIONS[firing.call].get(name)
        node = file.argument(call, name, position, given)
        written = file.source.segment(node) if node else "None"
        if isinstance(node, (ast.IfExp, ast.NamedExpr)):
            written = f"({written})"
        choice = f"{written} if {dist}.{as_written} else {value}" if dist else value
        file.set_argument(call, name, position, choice, given)


def use_a_file_store(
    file: EditedFile, call: ast.Call, url: str, from_variables: Sequence[str], given: Sequence[str] = ()
) -> None:
    """Give the call a file, and the rank and world size that env:// would have read from the launcher's variables."""
    positions = POSITIONS["init_process_group"]
    file.set_argument(call, "init_method", positions["init_method"], url, given)
    for name in sorted(from_variables):
        os = file.imported("os", call)
        file.set_argument(call, name, positions[name], f'int({os}.environ["{name.upper()}"])', given)


def _make_the_group_first(file: EditedFile, call: ast.Call) -> None:
    """A DeviceMesh makes the default group, with no backend, only if there is none yet."""
    dist = file.imported(DIST, call)
    file.insert_above(
        call,
        f"if not {dist}.is_nccl_available() and not {dist}.is_initialized():",
        f"    {dist}.init_process_group({GLOO_FOR_A_MESH})",
    )


def _accept_gloo_too(file: EditedFile, call: ast.Call) -> None:
    dist = _dist_at(file, call)
    if dist is None:
        raise Unsafe
    either = f"{file.source.segment(call)} or {dist}.is_gloo_available()"
    file.replace(call, either if isinstance(file.source.parents[call], ast.stmt) else f"({either})")


def _make_options_only_with_nccl(file: EditedFile, line: int) -> None:
    """Put `options = ProcessGroupNCCL.Options()` under a condition, with the lines after it that set its attributes."""
    source, call = file.source, file.call_at(line, "ProcessGroupNCCL.Options")
    parent, dist = source.parents[call], file.name_for(DIST, call)
    if dist is None:
        raise Unsafe
    if _is_pg_options(parent):
        file.replace(call, f"{source.segment(call)} if {dist}.is_nccl_available() else None")
        return
    if not (isinstance(parent, ast.Assign) and len(parent.targets) == 1 and isinstance(parent.targets[0], ast.Name)):
        raise Unsafe
    name = parent.targets[0].id
    last = _last_to_set_an_attribute(source, parent, name)
    uses = (node for node in ast.walk(scope_of(source, parent)) if isinstance(node, ast.Name) and node.id == name)
    block = range(parent.lineno, (last.end_lineno or 0) + 1)
    if not all(use.lineno in block or _is_pg_options(source.parents[use]) for use in uses):
        raise Unsafe
    file.insert_above(parent, f"{name} = None", f"if {dist}.is_nccl_available():")
    file.indent(parent, last)


def _last_to_set_an_attribute(source: PythonSource, first: ast.stmt, name: str) -> ast.stmt:
    """The last of the statements like `name.x = ...` that follow `first` without a gap, or else `first`."""
    last = first
    for sibling in ast.iter_child_nodes(source.parents[first]):
        if isinstance(sibling, ast.stmt) and sibling.lineno > first.lineno:
            if not (isinstance(sibling, ast.Assign) and source.segment(sibling.targets[0]).startswith(f"{name}.")):
                break
            last = sibling
    return last


def _is_pg_options(node: ast.AST) -> bool:
    return isinstance(node, ast.keyword) and node.arg == "pg_options"


def _switch_the_framework(case: Case, file: EditedFile, framework: Framework) -> None:
    """Set the framework's own argument, if the file has just one call that takes it."""
    settings = list(backend_settings(case, framework))
    if len(settings) != 1 or settings[0].argument is None:
        raise Unsafe
    takers, name, position = settings[0].argument
    calls = list(file.source.calls(*takers))
    if len(calls) != 1:
        raise Unsafe
    (call,), value = calls, '"gloo"'
    if settings[0].needs_a_launcher:
        os = file.imported("os", call)
        value = IF_LAUNCHED.replace("os.", f"{os}.")
    file.set_argument(call, name, position, value, given=[name] if has_unpacking(call) else [])


def _in_words(case: Case, firing: Firing, gloo: str) -> Iterator[Step]:
    place = f"{firing.location.path}:{firing.location.line}" if firing.location else "The job"
    framework = framework_called(firing)
    if firing.through and _needs_a_file(firing):
        yield Step(f"{place} has {firing.through[0]} make the group, with an init method that this torch lacks.")
        yield from upgrade_steps(case, "1.8")
    elif framework and firing.call == "init_process_group":
        yield Step(f"{place} asks for NCCL through {framework.name}.")
        yield from gloo_steps_for(case, framework)
    elif firing.through:
        yield Step(f"{place} needs --fix for {firing.call} inside {firing.through[0]}, until that package is changed.")
    elif firing.call == "ProcessGroupNCCL":
        yield Step(f"{place} uses ProcessGroupNCCL. Take that out, with the options that are made from it.")
    elif firing.call == "is_nccl_available":
        yield Step(f"{place} gives up without NCCL. Take that check out.")
    elif firing.call == "TCPStore":
        yield Step(f"{place} makes a TCPStore. Give it use_libuv=False.")
    elif _needs_a_file(firing):
        text = f"{place} leads to init_process_group. Give that call its rank and world_size as arguments, and:"
        yield Step(text, code=(f'init_method="{file_store(case)}"',))
    elif _follows_the_default_group(firing):
        yield Step(f"{place} makes a DeviceMesh, which adds NCCL to Gloo. Give init_process_group:", code=(gloo,))
    else:
        changes = [f"the backend has to be {gloo}"] if "backend" in firing.details else []
        changes += [f"{name} has to be left out" for name in firing.details["dropped"]]
        yield Step(f"{place} leads to {firing.call}. Where its arguments are set, {' and '.join(changes)}.")
