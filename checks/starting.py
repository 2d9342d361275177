"""How ranks are started, and how they stay alive."""

from __future__ import annotations

import ast
import re
from typing import Iterator

from ddpdoctor import Case, Problem, Remedy, Signature, Step, Tier
from ddpdoctor.scan import Place, PythonSource, Severity, Source, argument, scan_rule, text_of

from .torch_build import TorchBuild

LEGACY_LAUNCH = r"-m[\s\"',]+torch\.distributed\.launch(?!.*--use.env)"
OTHER_LAUNCHERS = r"\btorchrun\b|torch\.distributed\.run\b|\b(?:deepspeed|accelerate launch) |--use.env"
SCRIPTS = ("sh", "cmd", "powershell")
SPAWNERS = ("torch.multiprocessing.spawn", "torch.multiprocessing.start_processes", "spawn.start_processes")
SYSTEMS_THAT_SPAWN = ("Windows", "Darwin")


def _take_both_spellings(case: Case) -> Iterator[Remedy]:
    if case.details.get("scanned"):
        return
    code = 'parser.add_argument("--local_rank", "--local-rank", type=int, default=int(os.environ.get("LOCAL_RANK", 0)))'
    place = "In basicsr/utils/options.py, in" if "basicsr" in case.packages else "In"
    step = Step(f"{place} place of the parser's own --local_rank, if it has one:", code=("import os", code))
    yield Remedy("have the script take both spellings, and the variable that torchrun sets.", steps=(step,))


def _guard_the_script(case: Case) -> Iterator[Remedy]:
    if not case.details.get("scanned"):
        guard = Step("", code=('if __name__ == "__main__":', "    main()"))
        finder = Step("To find the line, in the project's folder:", ("ddpdoctor scan",))
        yield Remedy("move what the script does at its top level under a main guard.", steps=(guard, finder))


def _outlive_the_terminal(case: Case) -> Iterator[Remedy]:
    yield Remedy("start the job inside tmux or screen.", commands=("tmux new -s training",))
    step = Step("", code=("setsid nohup YOUR_COMMAND > train.log 2>&1 < /dev/null &",))
    if case.system != "Darwin":
        yield Remedy("or start it in a session of its own.", steps=(step,))


LOCAL_RANK_ARG = Problem(
    code="local-rank-arg",
    title="The script doesn't take the launcher's local rank argument",
    why="torch.distributed.launch passes --local-rank from torch 2.0 and --local_rank before it, as DeepSpeed does.",
    signatures=[
        Signature(r"unrecognized arguments: .{0,300}?--local[-_]rank", "error: unrecognized arguments: --local-rank=0"),
        Signature(
            r"(?:not used by the HfArgumentParser: .{0,300}?|No such option:? '?"
            r"|Unknown command line flag '|Override ')"
            r"-{0,2}local[-_]rank",
            "Some specified arguments are not used by the HfArgumentParser: ['--local-rank=0']",
        ),
    ],
    remedies=_take_both_spellings,
    explains=["user-code-error"],
)
SPAWN_WITHOUT_MAIN_GUARD = Problem(
    code="spawn-without-main-guard",
    title="The script starts processes while it is being imported",
    why="A spawned process imports the script again, and so would start processes of its own without end.",
    signatures=[
        "An attempt has been made to start a new process before",
        "current process has finished its bootstrapping phase",
    ],
    remedies=_guard_the_script,
)
FORK_AFTER_CUDA_INIT = Problem(
    code="fork-after-cuda-init",
    title="A process was forked after CUDA had started",
    why="CUDA doesn't survive a fork. An import or torch.cuda.is_available() can be enough to start it.",
    signatures=[
        "Cannot re-initialize CUDA in forked subprocess",
        Signature(
            r"(?:CUDA error:|cuda runtime error \(3\) :) initialization error",
            "CUDA error: initialization error",
            tier=Tier.SYMPTOM,
        ),
        Signature(
            r"CUDA (?:has been|was) initialized before|can't create new processes if CUDA is already initialized",
            "CUDA has been initialized before the `notebook_launcher` could create a forked subprocess",
        ),
    ],
    remedies=[
        Remedy("in a notebook, restart it, and move all that touches CUDA, imports too, into the launched function."),
        Remedy("in a script, start the ranks with torchrun or torch.multiprocessing.spawn, which don't fork."),
        Remedy("in a DataLoader worker, return CPU tensors from the dataset, and move them in the training loop."),
    ],
)
SIGHUP_TERMINAL_CLOSED = Problem(
    code="sighup-terminal-closed",
    title="The job ended when its terminal closed",
    why="torchrun handles SIGHUP itself and ends its ranks, so nohup alone doesn't protect it.",
    signatures=[
        Signature(r"Received (?:1|Signals\.SIGHUP) death signal", "Received 1 death signal, shutting down workers"),
        "closing signal SIGHUP",
        Signature(r"SignalException: Process \d+ got signal: 1(?!\d)", "SignalException: Process 7 got signal: 1"),
    ],
    remedies=_outlive_the_terminal,
)


@scan_rule("scan.local-rank", cues=("--local_rank", "--local-rank"), probes=("torch",))
def parser_takes_the_launchers_spelling(source: Source, case: Case) -> Iterator[Place]:
    if not isinstance(source, PythonSource):
        return
    build = case.facts.get(TorchBuild)
    passed, other = (
        ("--local_rank", "--local-rank") if build and build.release < (2,) else ("--local-rank", "--local_rank")
    )
    flags = [(call, flag) for call in source.calls("add_argument", "add_option", "click.option") for flag in call.args]
    if any(text_of(flag) == passed for _, flag in flags):
        return
    is_launched = source.project.mentions(LEGACY_LAUNCH, *SCRIPTS) and any(
        _is_started_by(script, source) for script in source.project.sources if script.kind in SCRIPTS
    )
    if not source.project.mentions(LEGACY_LAUNCH) and source.project.mentions(OTHER_LAUNCHERS, *SCRIPTS):
        return
    is_lenient = "parse_known_args" in source.text
    if is_lenient and "LOCAL_RANK" in source.text:
        return
    torch = f"torch {build.version}" if build else "torch 2.0 and newer"
    fate = "ignores, so that every rank takes the default" if is_lenient else "rejects"
    reason = f"The torch.distributed.launch of {torch} passes {passed}, which a parser with only {other} {fate}."
    for _, flag in flags:
        if text_of(flag) == other:
            both = source.replaced(flag, f"{source.segment(flag)}, {source.segment(flag).replace(other, passed)}")
            yield Place(LOCAL_RANK_ARG, "error" if build and is_launched else "warning", flag.lineno, both, reason)


def _is_started_by(script: Source, source: Source) -> bool:
    """A parser in a file that is no program itself serves whichever program imports it."""
    name = re.split(r"[/\\]", source.name)[-1]
    is_named = name in script.text or "__main__" not in source.text
    return is_named and bool(re.search(LEGACY_LAUNCH, re.sub(r"[\\^`]\n", " ", script.text)))


@scan_rule("scan.main-guard", cues=("multiprocessing", "ddp_spawn"), probes=("torch",))
def spawning_is_guarded(source: Source, case: Case) -> Iterator[Place]:
    if not isinstance(source, PythonSource):
        return
    unguarded = {
        statement for call in _spawning_calls(source, case) for statement in _run_on_import(source, call, set())
    }
    if not unguarded:
        return
    start, end = min(each.lineno for each in unguarded), max(each.end_lineno or 0 for each in unguarded)
    # What follows in the script waits for the processes or uses their results, so it has to move as well.
    for statement in source.tree.body:
        if statement.lineno > end and (_is_definition(statement) or _is_main_guard(statement)):
            break
        end = max(end, statement.end_lineno or 0)
    guarded = ('if __name__ == "__main__":', *(f"    {line}".rstrip() for line in source.lines[start - 1 : end]))
    severity: Severity = "error" if case.facts.get(TorchBuild) else "warning"
    reason = "Processes are spawned from the top level of a script."
    yield Place(SPAWN_WITHOUT_MAIN_GUARD, severity, start, guarded, reason, end)


def _spawning_calls(source: PythonSource, case: Case) -> Iterator[ast.Call]:
    for call in source.calls(*SPAWNERS):
        method = argument(call, "start_method", 5)
        if method is None or text_of(method) in ("spawn", "forkserver"):
            yield call
    chosen = [text_of(argument(call, "method", 0)) for call in source.calls("set_start_method", "get_context")]
    if "spawn" in chosen or (case.system in SYSTEMS_THAT_SPAWN and not any(chosen)):
        if any(source.calls("Process")):
            yield from (call for call in source.calls("start") if not call.args and "Thread" not in source.text)
        yield from source.calls("multiprocessing.Pool")
    if any(
        text_of(keyword.value).startswith("ddp_spawn") for call in source.calls("Trainer") for keyword in call.keywords
    ):
        yield from (call for call in source.calls("fit") if "trainer" in source.name_of(call.func).lower())


def _run_on_import(source: PythonSource, call: ast.Call, seen: set[str]) -> Iterator[ast.stmt]:
    """The top-level statements that lead to this call, directly or through the file's own functions."""
    for parent, child in source.ancestors(call):
        if _is_main_guard(parent) or isinstance(parent, ast.Lambda):
            return
        if isinstance(parent, (ast.FunctionDef, ast.AsyncFunctionDef)):
            if parent.name not in seen and parent in source.tree.body:
                seen.add(parent.name)
                callers = (each for each in source.calls(parent.name) if isinstance(each.func, ast.Name))
                yield from (statement for each in callers for statement in _run_on_import(source, each, seen))
            return
        if isinstance(parent, ast.Module) and isinstance(child, ast.stmt):
            yield child


def _is_main_guard(node: ast.AST) -> bool:
    return isinstance(node, ast.If) and bool(re.search("__name__|current_process|parent_process", ast.dump(node.test)))


def _is_definition(node: ast.AST) -> bool:
    return isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef))
