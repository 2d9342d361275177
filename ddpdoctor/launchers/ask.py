"""Asks another program for what a command line leaves open."""

from __future__ import annotations

import os
import subprocess
import tempfile
from typing import Mapping, Sequence

SECONDS = 20
PRINT_EXECUTABLE = b"import sys; getattr(sys.stdout, 'buffer').write(sys.executable.encode('utf-8'))\n"


def python_behind_py(py: Sequence[str], script: str, variables: Mapping[str, str]) -> str | None:
    """The Python that Windows' `py` starts for a script. `py` has its path, and the version if one was given.

    It goes by the version, the script's #! line and its own settings, so it is given a script with that same line.
    """
    first_line = b""
    if os.path.isfile(script) and os.access(script, os.R_OK):
        with open(script, "rb") as file:
            first_line = file.readline(1024).strip()
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "which.py")
        with open(path, "wb") as file:
            file.write(first_line if first_line.startswith(b"#!") and b"python" in first_line else b"")
            file.write(b"\n" + PRINT_EXECUTABLE)
        python = output_of([*py, path], variables)
    return python if os.path.isfile(python) else None


def installed_version(python: str, package: str, variables: Mapping[str, str]) -> str:
    """The version of a package in a Python, or "" if that doesn't say."""
    return output_of([python, "-c", f"from importlib.metadata import version; print(version({package!r}))"], variables)


def count_gpus(variables: Mapping[str, str]) -> int:
    """The number of GPUs that nvidia-smi lists, whatever CUDA_VISIBLE_DEVICES says. It is 0 without that program."""
    return sum(line.startswith("GPU ") for line in output_of(["nvidia-smi", "--list-gpus"], variables).splitlines())


def output_of(words: Sequence[str], variables: Mapping[str, str]) -> str:
    """What a program prints, or "" if it can't be started or takes too long."""
    try:
        done = subprocess.run(words, env=variables, stdin=subprocess.DEVNULL, capture_output=True, timeout=SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return done.stdout.decode(errors="replace").strip()
