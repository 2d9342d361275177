"""Chooses which Python to examine."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from importlib.machinery import PathFinder
from pathlib import Path

from ddpdoctor.model.errors import UsageError

IN_AN_ENVIRONMENT = ("bin/python", "Scripts/python.exe", "python.exe")


def choose_python(asked: str | None) -> tuple[str, str]:
    """Return the interpreter to examine, and why it is that one."""
    if asked is not None:
        found = _in_environment(os.path.expanduser(asked)) or shutil.which(os.path.expanduser(asked))
        if not found:
            raise UsageError(f"{asked!r} is no Python: there is no such program")
        return found, "as asked"
    active = _active_environment()
    if not _user_chose(active) and ("torch" in sys.modules or _doctor_has_torch()):
        return sys.executable, "the doctor's own"
    if active:
        return active, "the active environment"
    for name in ("python", "python3"):
        found = shutil.which(name)
        if found and not _only_opens_the_store(found):
            return found, "first on PATH"
    return sys.executable, "the doctor's own"


def _active_environment() -> str | None:
    """The Python of the active venv or conda environment. If both are active, the one that the shell would run."""
    pythons = [_in_environment(os.environ.get(variable, "")) for variable in ("VIRTUAL_ENV", "CONDA_PREFIX")]
    return min(filter(None, pythons), key=lambda python: python != shutil.which("python"), default=None)


def _user_chose(active: str | None) -> bool:
    """Whether the user means the active environment. `python -m` or a script names a Python, and conda activates its
    base unasked."""
    typed_ddpdoctor = Path(sys.argv[0]).stem == "ddpdoctor"
    in_base = os.environ.get("CONDA_DEFAULT_ENV") == "base"
    base = _in_environment(os.environ.get("CONDA_PREFIX", "")) if in_base else None
    return typed_ddpdoctor and active not in (None, base)


def _only_opens_the_store(python: str) -> bool:
    """Whether this is Windows' placeholder, which has the same path as a real Python from the Store.

    Given arguments, the placeholder opens nothing and fails.
    """
    if "windowsapps" not in python.lower():
        return False
    try:
        done = subprocess.run([python, "-S", "-c", "pass"], stdin=subprocess.DEVNULL, capture_output=True, timeout=20)
    except (OSError, subprocess.TimeoutExpired):
        return True
    return done.returncode != 0


def _doctor_has_torch() -> bool:
    spec = PathFinder.find_spec("torch", [entry for entry in sys.path if entry not in ("", os.getcwd())])
    return bool(spec and spec.has_location)


def _in_environment(folder: str) -> str | None:
    candidates = (os.path.join(folder, *relative.split("/")) for relative in IN_AN_ENVIRONMENT)
    return next(filter(os.path.isfile, candidates), None) if folder else None
