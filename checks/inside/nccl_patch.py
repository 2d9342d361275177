"""The patch of `ddpdoctor run --fix` that gives Gloo to code which asks for NCCL.

It acts only where the job would have failed. Code that looks for NCCL and does without it is told the truth.
"""

from __future__ import annotations

import ast
import functools
import inspect
import linecache
import sys
import warnings
from types import FrameType, SimpleNamespace
from typing import Any, Callable, Iterator

Tell = Callable[..., None]
ONLY_FOR_NCCL = ("pg_options", "device_id")


class ProcessGroupNCCL:
    """A mock of torch's class, so that code can fill in options which Gloo then never sees."""

    class Options:
        def __init__(self, *_: Any, **named: Any) -> None:
            self.config = SimpleNamespace()
            vars(self).update(named)

    NCCLConfig = SimpleNamespace


def gloo_for_nccl(c10d: Any, folder: str, tell: Tell, after_import: Callable[..., None]) -> None:
    """Have process groups use Gloo where the code asks for NCCL, unless this torch has NCCL."""
    if c10d.is_nccl_available():
        return
    c10d.init_process_group = _making_gloo_groups(c10d.init_process_group, c10d, tell)
    c10d.new_group = _making_gloo_groups(c10d.new_group, c10d, tell)
    c10d.barrier = _without_refused_device_ids(c10d.barrier, tell)
    c10d.is_nccl_available = _true_where_demanded(c10d.is_nccl_available, tell)
    for module in (c10d, sys.modules["torch.distributed"]):
        _offer_the_proxy_for(module, tell)
    after_import("accelerate.state", lambda module: _let_accelerate_choose(module.PartialState, tell))


def _making_gloo_groups(function: Callable[..., Any], c10d: Any, tell: Tell) -> Any:
    """Wrap `init_process_group` or `new_group`."""
    signature, call = inspect.signature(function), function.__name__

    @functools.wraps(function)
    def with_gloo(*positional: Any, **named: Any) -> Any:
        try:
            arguments = dict(signature.bind(*positional, **named).arguments)
        except TypeError:
            pass  # torch says what is wrong with the call.
        else:
            backend = arguments.get("backend")
            is_default = call == "init_process_group" and backend in (None, "undefined")
            asks = _default_needs_nccl(c10d, arguments) if is_default else "nccl" in str(backend).lower()
            if asks and not _falls_back_to_gloo(_caller()):
                dropped = [] if arguments.get("device_id") is None else ["device_id"]
                tell(call, backend=backend and str(backend), given=list(arguments), dropped=dropped)
                positional, named = (), {name: arguments[name] for name in arguments if name not in ONLY_FOR_NCCL}
                named["backend"] = "gloo"
            elif isinstance(arguments.get("pg_options"), ProcessGroupNCCL.Options):
                positional, named = (), {**arguments, "pg_options": None}
        return function(*positional, **named)

    return with_gloo


def _default_needs_nccl(c10d: Any, arguments: dict[str, Any]) -> bool:
    """Whether a group that names no backend would be given NCCL, or nothing at all for the GPU that the job is on.

    torch 2.0, and 2.6 or newer on a CUDA build, choose NCCL unasked. Those between give CUDA tensors no backend.
    """
    if not hasattr(c10d, "BackendConfig"):  # Before 2.0 a backend has to be named.
        return False
    if getattr(arguments.get("device_id"), "type", None) == "cuda":
        return True
    backends = c10d.BackendConfig(c10d.Backend("undefined")).get_device_backend_map()
    return "nccl" in backends.values() or ("cuda" not in backends and sys.modules["torch"].cuda.is_initialized())


def _without_refused_device_ids(barrier: Callable[..., Any], tell: Tell) -> Any:
    """Wrap `barrier`. Old releases refuse `device_ids` for Gloo, before they send anything."""

    @functools.wraps(barrier)
    def tolerant(*positional: Any, **named: Any) -> Any:
        try:
            return barrier(*positional, **named)
        except RuntimeError as error:
            if "device_ids not supported" not in str(error):
                raise
        tell("barrier", given=["device_ids"], dropped=["device_ids"])
        return barrier(*positional[:2], **{**named, "device_ids": None})

    return tolerant


def _true_where_demanded(is_nccl_available: Callable[[], bool], tell: Tell) -> Any:
    """Wrap `is_nccl_available`, so that it is true just where a false answer would end the job."""

    @functools.wraps(is_nccl_available)
    def answer() -> bool:
        frame = _caller()
        if _is_torch(frame) or not _demands_nccl(frame.f_code.co_filename, frame.f_lineno):
            return False
        tell("is_nccl_available")
        return True

    return answer


def _offer_the_proxy_for(module: Any, tell: Tell) -> None:
    """Give a module `ProcessGroupNCCL` for code that takes it for granted. `hasattr` and `try` still find none."""

    def missing(name: str) -> Any:
        raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")

    otherwise = vars(module).get("__getattr__", missing)

    def find(name: str) -> Any:
        if name == "ProcessGroupNCCL":
            frame = _caller()
            if not _is_torch(frame) and _takes_for_granted(frame.f_code.co_filename, frame.f_lineno):
                tell(name)
                return ProcessGroupNCCL
        return otherwise(name)

    module.__getattr__ = find


def _let_accelerate_choose(state_class: Any, tell: Tell) -> None:
    """On CPUs accelerate refuses NCCL by itself, also for transformers, and never gets as far as torch."""
    initialise = state_class.__init__

    @functools.wraps(initialise)
    def initialise_or_retry(state: Any, *positional: Any, **named: Any) -> None:
        try:
            initialise(state, *positional, **named)
            return
        except ValueError as error:
            if "Your assigned backend nccl" not in str(error):
                raise
        tell("init_process_group", backend="nccl")
        state._reset_state()
        initialise(state, *positional, **{**named, "backend": None})

    state_class.__init__ = initialise_or_retry


def _caller() -> FrameType:
    """The innermost frame that is neither a patch's nor the hook's."""
    frame = sys._getframe()
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith((__name__, "_ddpdoctor_")):
        frame = frame.f_back
    return frame


def _is_torch(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] == "torch"


@functools.lru_cache(maxsize=None)
def _demands_nccl(path: str, line: int) -> bool:
    """Whether that line is an `assert`, or an `if` that gives up, which fails once `is_nccl_available()` is false."""
    statements = _statements_at(path, line)
    last = statements[-1] if statements else None
    if isinstance(last, ast.Assert):
        return _decides(last.test, False) and not _is_caught(statements, "AssertionError")
    if isinstance(last, ast.If) and not _is_caught(statements):
        branches = ((True, last.body), (False, last.orelse))
        return any(_gives_up(branch) and _decides(last.test, outcome) for outcome, branch in branches)
    return False


def _decides(test: ast.expr, outcome: bool) -> bool:
    """Whether the test has that outcome once it has called `is_nccl_available()` and got False."""
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        return _decides(test.operand, not outcome)
    if isinstance(test, ast.BoolOp):
        one_is_enough = isinstance(test.op, ast.Or) == outcome
        return any(_decides(each, outcome) for each in (test.values if one_is_enough else test.values[-1:]))
    return not outcome and isinstance(test, ast.Call) and _name(test.func) == "is_nccl_available"


@functools.lru_cache(maxsize=None)
def _takes_for_granted(path: str, line: int) -> bool:
    """Whether that line names `ProcessGroupNCCL` as an attribute or an import, with nothing to catch its absence."""
    statements = _statements_at(path, line)
    if not statements or _is_caught(statements, "AttributeError", "ImportError"):
        return False
    nodes = list(ast.walk(statements[-1]))
    if any(_text(node) == "ProcessGroupNCCL" for node in nodes):  # As hasattr and getattr are given it.
        return False
    return any("ProcessGroupNCCL" in (getattr(node, "attr", ""), getattr(node, "name", "")) for node in nodes)


def _falls_back_to_gloo(frame: FrameType) -> bool:
    """Whether the frame's line is in a `try` whose handler names Gloo."""
    if _is_torch(frame):
        return False
    handlers = _handlers(_statements_at(frame.f_code.co_filename, frame.f_lineno))
    nodes = (node for handler in handlers for node in ast.walk(handler))
    return any("gloo" in (_text(node).lower(), _name(node).lower()) for node in nodes)


def _statements_at(path: str, line: int) -> list[ast.AST]:
    """The statement at that line, after those around it in its function. There are none if the source is gone."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            node: ast.AST = ast.parse("".join(linecache.getlines(path)))
    except (SyntaxError, ValueError):
        return []
    statements: list[ast.AST] = []
    while True:  # Python 3.7 doesn't say where a statement ends, so it is the last that has begun.
        blocks = (getattr(node, name, ()) for name in ("body", "handlers", "orelse", "finalbody"))
        inner = [each for block in blocks for each in block if each.lineno <= line]
        if not inner or (isinstance(node, ast.If) and node.lineno == line):
            return statements
        node = inner[-1]
        statements = [] if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)) else [*statements, node]


def _handlers(statements: list[ast.AST]) -> Iterator[ast.ExceptHandler]:
    for outer, inner in zip(statements, statements[1:]):
        if isinstance(outer, ast.Try) and inner in outer.body:
            yield from outer.handlers


def _is_caught(statements: list[ast.AST], *errors: str) -> bool:
    """Whether a handler goes on after one of these errors, or if none is named, after any error."""
    for handler in _handlers(statements):
        caught = {_name(node) for node in ast.walk(handler.type)} if handler.type else {"Exception"}
        catches = caught & {"Exception", "BaseException", *errors} if errors else caught - {"KeyboardInterrupt", ""}
        if catches and not _gives_up(handler.body):
            return True
    return False


def _gives_up(block: list[ast.stmt]) -> bool:
    last = block[-1] if block else None
    exits = isinstance(last, ast.Expr) and isinstance(last.value, ast.Call) and _name(last.value.func) == "exit"
    return exits or isinstance(last, ast.Raise)


def _name(node: ast.AST) -> str:
    return str(getattr(node, "attr", None) or getattr(node, "id", ""))


def _text(node: ast.AST) -> str:
    """The value of a string literal, which Python 3.7 keeps under another name, and "" for anything else."""
    value = vars(node).get("value", vars(node).get("s"))
    return value if isinstance(value, str) else ""
