"""Hands the report to children that run the script again, and so make the same call of `preflight()`.

multiprocessing runs a script's top level in each process that it spawns, and Lightning the whole script in each further
rank. The parent is past its own call by then, so such a child must not examine or wait.
"""

from __future__ import annotations

import ast
import atexit
import contextlib
import hashlib
import importlib.util
import itertools
import json
import linecache
import multiprocessing
import os
import socket
import sys
from typing import TYPE_CHECKING

from ddpdoctor.cluster.local_ranks import is_own_file
from ddpdoctor.launchers.rank_variables import is_lightnings_child
from ddpdoctor.process.reaper import remove
from ddpdoctor.process.workspace import temporary_folder

if TYPE_CHECKING:
    from ddpdoctor.model.report import Report

LIGHTNING = ("lightning", "pytorch_lightning", "lightning_fabric")

_calls = itertools.count()
_calls_on_import = itertools.count()


def repeats_its_parent() -> bool:
    """Whether this process is such a child."""
    return _is_importing_the_script() or is_lightnings_child(os.environ)


def parents_report() -> Report | None:
    """The report that the parent got from this same call, if it kept one."""
    import psutil

    from ddpdoctor.model.report import Report
    from ddpdoctor.model.serialize import from_json

    if _is_importing_the_script():
        paths = [family_path(f"{next(_calls_on_import)}.json")]
    else:  # On Windows, a venv's python.exe stands between the two.
        call = next(_calls)
        paths = [_path_for_lightning(parent.pid, call) for parent in psutil.Process().parents()[:2]]
    for path in filter(is_own_file, paths):
        with contextlib.suppress(OSError, ValueError), open(path, encoding="ascii") as file:
            return from_json(Report, json.load(file))
    return None


def keep_report(report: Report, may_start_ranks: bool) -> None:
    """Save the report until this process exits, for any children that will make this call again."""
    if multiprocessing.parent_process() is not None:
        return
    if _runs_on_import():
        _save(report, family_path(f"{next(_calls_on_import)}.json"))
    if may_start_ranks and any(name in sys.modules or importlib.util.find_spec(name) for name in LIGHTNING):
        _save(report, _path_for_lightning(os.getpid(), next(_calls)))


def family_path(suffix: str) -> str:
    """A temporary path from the secret that multiprocessing gives a process and its children alone."""
    return _path(multiprocessing.current_process().authkey, suffix)


def _path_for_lightning(pid: int, call: int) -> str:
    return _path(ascii([socket.gethostname(), pid]).encode(), f"{call}.json")


def _path(key: bytes, suffix: str) -> str:
    digest = hashlib.sha256(b"ddpdoctor" + key).hexdigest()[:24]
    return os.path.join(temporary_folder(), f"ddpdoctor-{digest}.{suffix}")


def _save(report: Report, path: str) -> None:
    from ddpdoctor.model.serialize import to_json

    owner = os.getpid()
    remove(path)  # A process that was killed may have had this pid.
    only_if_new = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    with contextlib.suppress(OSError), open(os.open(path, only_if_new, 0o600), "w", encoding="ascii") as file:
        atexit.register(lambda: remove(path) if os.getpid() == owner else None)
        json.dump(to_json(report), file)


def _is_importing_the_script() -> bool:
    return bool(getattr(multiprocessing.current_process(), "_inheriting", False))


def _runs_on_import() -> bool:
    """Whether the statement of the main script that led here is outside `if __name__ == "__main__"`."""
    frame = sys._getframe()
    while frame.f_back and not (frame.f_globals.get("__name__") == "__main__" and frame.f_code.co_name == "<module>"):
        frame = frame.f_back
    if frame.f_globals.get("__name__") != "__main__" or "__file__" not in frame.f_globals:
        return False
    try:
        statements = ast.parse("".join(linecache.getlines(frame.f_globals["__file__"]))).body
    except (SyntaxError, ValueError):
        return True
    guards = [each for each in statements if isinstance(each, ast.If) and "__name__" in ast.dump(each.test)]
    return not any(each.lineno <= frame.f_lineno <= (each.end_lineno or 0) for each in guards)
