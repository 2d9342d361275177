"""The places where a project asks for a rendezvous that this torch lacks."""

from __future__ import annotations

import ast
import json
import re
from typing import Iterator

from ddpdoctor import Case
from ddpdoctor.scan import Place, PythonSource, Source, argument, scan_rule, text_of

from ..facts.torch_build import TorchBuild
from ..network.init_method import MALFORMED_INIT_METHOD, RENDEZVOUS_HANDLER_MISSING
from ..network.libuv import LIBUV_NOT_BUILT
from ..remedies.edits import EditedFile, Unsafe, has_unpacking
from ..remedies.permanent import POSITIONS, use_a_file_store
from ..remedies.rendezvous import file_store
from ._guards import is_guarded
from ._places import Fault

URL_NAME = r"(?:init.?method|dist.?url|init.?url)"
NAMES_A_URL = rf"(?i){URL_NAME}"
INSPECTS_THE_URL = (
    rf"(?i){URL_NAME}[\w\"'\])]*\s*(?:[=!]=|\.(?!format)\w+\(|\[|\+|(?:not )?in\b)"
    rf"|(?:[=!]=|\bin|parse\()\s*[\w.\[\"']*{URL_NAME}"
)
IN_TEXT = rf"(?i)({URL_NAME}[\"']?(?:\s*[=:]\s*|\s+)[\"']?)(env|tcp)://([^\s\"']*)"
USE_A_FILE = "use {}, and have init_process_group given its rank and world_size, which a file can't supply."
PLAIN_ADDRESS = r"(?:[\w.:-]|\$\w+|\$\{\w+\}|%\w+%)*"
LIBUV_BY_DEFAULT_ON_WINDOWS = ((2, 4), (2, 7))
LAUNCHES = r"\btorchrun\b|torch\.distributed\.(?:run|launch)\b"
AVOIDS_THE_LAUNCHERS_STORE = r"store_type=file|ddpdoctor run"
READS_A_LAUNCHERS_VARIABLES = r"environ(?:\[|\.get\()[\"'](?:LOCAL_)?RANK[\"'](?!\] *=[^=])"


@scan_rule("scan.init-method", cues=("init_process_group", "env://", "tcp://"), probes=("torch",))
def init_method_has_a_handler(source: Source, case: Case) -> Iterator[Place]:
    """The code uses only init methods that this torch has a handler for."""
    build = case.facts.get(TorchBuild)
    if build and build.distributed:
        lacking = {"env", "tcp"}.difference(build.handlers)
        reason = f"torch {build.version} here knows only {', '.join(f'{scheme}://' for scheme in build.handlers)}."
        fault = Fault(RENDEZVOUS_HANDLER_MISSING, "error", reason)
    else:
        lacking = {"env", "tcp"} if build is None and case.system == "Windows" else set()
        reason = "This Python has no working torch. On Windows, torch before 1.8 knows only file://."
        fault = Fault(RENDEZVOUS_HANDLER_MISSING, "warning", reason)
    if lacking and isinstance(source, PythonSource):
        yield from _urls_in_python(source, case, lacking, fault)
    elif lacking:
        yield from _urls_in_text(source, file_store(case), fault)


def _urls_in_python(source: PythonSource, case: Case, lacking: set[str], fault: Fault) -> Iterator[Place]:
    url = file_store(case)
    for node, call in _init_methods(source):
        if _scheme(node) not in lacking or is_guarded(source, node, case, "file:.*"):
            continue
        if call is None and (_scheme(node) == "env" or _inspects_its_url(source)):
            yield fault.in_words(node.lineno, USE_A_FILE.format(url))
        else:
            yield fault.edited(source, node, USE_A_FILE.format(url), _to_a_file, url, call)


def _urls_in_text(source: Source, url: str, fault: Fault) -> Iterator[Place]:
    for number, code in source.code_lines():
        found = re.search(IN_TEXT, code)
        if found and found[2] == "tcp" and re.fullmatch(PLAIN_ADDRESS, found[3]) and not _inspects_its_url(source):
            line = source.lines[number - 1]
            with_a_file = line[: found.end(1)] + url + line[found.end() :]
            yield Place(fault.problem, fault.severity, number, (with_a_file,), fault.reason)
        elif found:
            yield fault.in_words(number, USE_A_FILE.format(url))


def _inspects_its_url(source: Source) -> bool:
    """Whether the project tests the URL. It then does something for env:// or tcp:// that a file would leave undone."""
    return source.project.mentions(INSPECTS_THE_URL, "python")


def _to_a_file(file: EditedFile, node: ast.expr, url: str, call: ast.Call | None) -> None:
    """Move an init method to a file, with its query."""
    _, mark, query = text_of(node).partition("?")
    if node is not call and "?" in file.source.segment(node) and not mark:
        raise Unsafe
    quoted = json.dumps(url + mark + query, ensure_ascii=False)
    if call is None or _scheme(node) == "tcp":
        file.replace(node, quoted)
        return
    given = {name: argument(call, name, POSITIONS["init_process_group"][name]) for name in ("rank", "world_size")}
    # env:// takes -1 to mean the variable's value.
    if has_unpacking(call) or (any(given.values()) and re.search(r"= ?-1\b", file.source.text)):
        raise Unsafe
    missing = [name for name, value in given.items() if value is None and f"{name}=" not in query]
    use_a_file_store(file, call, quoted, missing)


@scan_rule("scan.init-url", cues=("init_process_group",), probes=("torch",))
def init_method_is_usable(source: Source, case: Case) -> Iterator[Place]:
    """Each init method has a scheme, and needs no libuv that this torch lacks."""
    if not isinstance(source, PythonSource):
        return
    build, (first, fixed) = case.facts.get(TorchBuild), LIBUV_BY_DEFAULT_ON_WINDOWS
    asks_for_libuv = build is not None and build.lacks_libuv and first <= build.release < fixed
    asks_for_libuv = asks_for_libuv and not source.project.mentions("(?i)use_libuv")
    for node, call in _init_methods(source):
        if call and re.fullmatch(r"[\w.-]+:\d+", text_of(node)):
            reason = "An address without tcp:// is no init method."
            fault = Fault(MALFORMED_INIT_METHOD, "error" if build else "warning", reason)
            with_tcp = repr(f"tcp://{text_of(node)}")
            yield fault.edited(source, node, "put tcp:// before it.", EditedFile.replace, with_tcp)
        elif call and asks_for_libuv and _makes_a_tcp_store(source, node, case):
            reason = "The store that these calls make asks for libuv, which this torch lacks."
            fault = Fault(LIBUV_NOT_BUILT, "error", reason)
            yield fault.edited(source, call, "set USE_LIBUV=0 before this.", _without_libuv)


@scan_rule(
    "scan.launcher", cues=("torchrun", "distributed.run", "distributed.launch", "init_process_group"), probes=("torch",)
)
def launcher_can_start(source: Source, case: Case) -> Iterator[Place]:
    """The project doesn't rely on a torchrun whose own store asks for a libuv that this torch lacks."""
    build = case.facts.get(TorchBuild)
    if build is None or not build.lacks_libuv or source.project.mentions(AVOIDS_THE_LAUNCHERS_STORE):
        return
    reason = "torchrun's own store asks for libuv too, and no edit of the code reaches that."
    advice = "start it with `ddpdoctor run --fix --` before the command, or give torchrun a file rendezvous, as below."
    if source.kind in ("sh", "cmd", "powershell"):
        lines = (number for number, code in source.code_lines() if re.search(LAUNCHES, code))
        yield from (Fault(LIBUV_NOT_BUILT, "error", reason).in_words(line, advice) for line in lines)
    elif isinstance(source, PythonSource) and re.search(READS_A_LAUNCHERS_VARIABLES, source.text):
        guess = Fault(LIBUV_NOT_BUILT, "warning", f"{reason} Code that reads RANK is assumed to be started by it.")
        yield from (guess.in_words(call.lineno, advice) for call in source.calls("init_process_group"))


def _makes_a_tcp_store(source: PythonSource, node: ast.expr, case: Case) -> bool:
    """Whether an init method is env:// or tcp://, or is a variable in a project that names one of them."""
    is_a_variable = isinstance(node, (ast.Name, ast.Attribute, ast.Subscript))
    is_tcp = _scheme(node) or (is_a_variable and source.project.mentions("(?:env|tcp)://"))
    return bool(is_tcp) and not is_guarded(source, node, case, "file:.*")


def _without_libuv(file: EditedFile, call: ast.Call) -> None:
    """Set the variable before the call, which leaves the URL as the rest of the code expects it."""
    os = file.imported("os", call)
    file.insert_above(call, f'{os}.environ.setdefault("USE_LIBUV", "0")')


def _init_methods(source: PythonSource) -> Iterator[tuple[ast.expr, ast.Call | None]]:
    """Yield each expression that gives an init method, with its call if it is an argument.

    A call without one gives env://, and is its own expression.
    """
    for call in source.calls("init_process_group"):
        given = argument(call, "init_method", 1)
        may_be_handed_one = has_unpacking(call) and source.project.mentions("init_method")
        if given is not None:
            yield given, call
        elif argument(call, "store") is None and not may_be_handed_one:
            yield call, call
    for node in source.parents:
        if isinstance(node, ast.Assign) and re.search(NAMES_A_URL, source.segment(node.targets[0])):
            yield node.value, None
    for call in source.calls("add_argument"):
        default = argument(call, "default")
        if default and re.search(NAMES_A_URL, " ".join(map(text_of, call.args))):
            yield default, None


def _scheme(node: ast.expr) -> str:
    """Return env, tcp or "" for a literal, or what starts with one: an f-string, a sum, a % or a format()."""
    if isinstance(node, ast.Call):
        name = getattr(node.func, "attr", None) or getattr(node.func, "id", "")
        if name == "format" and isinstance(node.func, ast.Attribute):
            return _scheme(node.func.value)
        return "env" if name == "init_process_group" else ""
    if isinstance(node, ast.BinOp):
        return _scheme(node.left)
    found = re.match(
        "(env|tcp)://", text_of(node.values[0] if isinstance(node, ast.JoinedStr) and node.values else node)
    )
    return found[1] if found else ""
