"""Scripts that spawn processes at their top level, without a main guard."""

from __future__ import annotations

import ast
import re
from typing import Iterator

from ddpdoctor import Case
from ddpdoctor.scan import Place, PythonSource, Severity, Source, argument, scan_rule, text_of
from ddpdoctor.scan.source import FUNCTIONS, bound_by

from ..facts.torch_build import TorchBuild
from ..training.process_start import SPAWN_WITHOUT_MAIN_GUARD

SPAWNERS = ("torch.multiprocessing.spawn", "torch.multiprocessing.start_processes", "spawn.start_processes")
SYSTEMS_THAT_SPAWN = ("Windows", "Darwin")
ADVICE = (
    'move this line, and all that runs after it, under `if __name__ == "__main__":` at the end of the file. The '
    "functions, classes and values that the children use have to stay outside it."
)


@scan_rule("scan.main-guard", cues=("multiprocessing", "ddp_spawn"), probes=("torch",))
def spawning_is_guarded(source: Source, case: Case) -> Iterator[Place]:
    """No process is spawned while a script is being imported."""
    if not isinstance(source, PythonSource) or source.is_notebook:  # No child imports a notebook.
        return
    unguarded = {
        statement for call in _spawning_calls(source, case) for statement in _run_on_import(source, call, set())
    }
    if not unguarded:
        return
    start = min(statement.lineno for statement in unguarded)
    # What follows in the script waits for the processes or uses their results, so it has to move as well.
    moved = [statement for statement in source.tree.body if (statement.end_lineno or 0) >= start]
    while _is_main_guard(moved[-1]) and moved[-1] not in unguarded:
        moved.pop()
    severity: Severity = "error" if case.facts.get(TorchBuild) else "warning"
    reason = "Processes are spawned from the top level of a script."
    guarded = None if _children_need(source, moved) else _under_a_guard(source, moved)
    first, last = (moved[0].lineno, moved[-1].end_lineno or 0) if guarded else (start, 0)
    yield Place(SPAWN_WITHOUT_MAIN_GUARD, severity, first, guarded, reason, last, ADVICE)


def _children_need(source: PythonSource, moved: list[ast.stmt]) -> bool:
    """Whether the statements define a function or a class, or set a name that one of the file's reads."""
    nodes = [node for statement in moved for node in ast.walk(statement)]
    bound = {node.id for node in nodes if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load)}
    bound |= {bound_by(node) for node in nodes if isinstance(node, ast.alias)}
    needed = {"*"}.union(*map(_globals_read_in, filter(_is_definition, source.parents)))
    return any(map(_is_definition, nodes)) or bool(bound & needed)


def _under_a_guard(source: PythonSource, moved: list[ast.stmt]) -> tuple[str, ...] | None:
    """Return the statements' lines under a main guard, or None if they would read otherwise there."""
    nodes = ast.walk(ast.Module(moved, []))
    strings = (node for node in nodes if isinstance(node, (ast.Constant, ast.JoinedStr)))
    in_a_string = {number for node in strings for number in range(node.lineno + 1, (node.end_lineno or 0) + 1)}
    lines, numbers = source.lines, range(moved[0].lineno, (moved[-1].end_lineno or 0) + 1)
    indent = "\t" if re.search(r"(?m)^\t", source.text) else "    "
    body = [
        ("" if number in in_a_string or not lines[number - 1] else indent) + lines[number - 1] for number in numbers
    ]
    guarded = ('if __name__ == "__main__":', *body)
    try:
        parsed = ast.parse("\n".join(guarded)).body
    except SyntaxError:
        return None
    is_the_same = len(parsed) == 1 and list(map(ast.dump, getattr(parsed[0], "body", ()))) == list(map(ast.dump, moved))
    return guarded if is_the_same else None


def _globals_read_in(definition: ast.AST) -> set[str]:
    """Return the names that a function or a class reads, but for a function's own parameters."""
    parameters = {node.arg for node in ast.walk(getattr(definition, "args", ast.Pass())) if isinstance(node, ast.arg)}
    return {node.id for node in ast.walk(definition) if isinstance(node, ast.Name)} - parameters


def _spawning_calls(source: PythonSource, case: Case) -> Iterator[ast.Call]:
    """Yield the calls that start a process which imports the script again."""
    for call in source.calls(*SPAWNERS):
        method = argument(call, "start_method", 5)
        if method is None or text_of(method) in ("spawn", "forkserver"):
            yield call
    if _multiprocessing_spawns(source, case):
        if any(source.calls("Process")):
            yield from (call for call in source.calls("start") if not call.args and "Thread" not in source.text)
        yield from source.calls("multiprocessing.Pool")
    settings = (text_of(keyword.value) for call in source.calls("Trainer") for keyword in call.keywords)
    if any(setting.startswith("ddp_spawn") for setting in settings):
        yield from (call for call in source.calls("fit") if "trainer" in source.name_of(call.func).lower())


def _multiprocessing_spawns(source: PythonSource, case: Case) -> bool:
    """Whether the start method is spawn, by the file's choice or as the system's default."""
    chosen = [text_of(argument(call, "method", 0)) for call in source.calls("set_start_method", "get_context")]
    return "spawn" in chosen or (case.system in SYSTEMS_THAT_SPAWN and not any(chosen))


def _run_on_import(source: PythonSource, call: ast.Call, seen: set[str]) -> Iterator[ast.stmt]:
    """Yield the top-level statements that lead to this call, directly or through the file's own functions."""
    for parent, child in source.ancestors(call):
        if _is_main_guard(parent) or isinstance(parent, ast.Lambda):
            return
        if isinstance(parent, FUNCTIONS):
            if parent.name not in seen and parent in source.tree.body:
                seen.add(parent.name)
                callers = (caller for caller in source.calls(parent.name) if isinstance(caller.func, ast.Name))
                yield from (statement for caller in callers for statement in _run_on_import(source, caller, seen))
            return
        if isinstance(parent, ast.Module) and isinstance(child, ast.stmt):
            yield child


def _is_main_guard(node: ast.AST) -> bool:
    return isinstance(node, ast.If) and bool(re.search("__name__|current_process|parent_process", ast.dump(node.test)))


def _is_definition(node: ast.AST) -> bool:
    return isinstance(node, (*FUNCTIONS, ast.ClassDef))
