"""What the doctor and its GPU tests need besides torch. It is read without tomllib, which came with Python 3.11."""

import ast
import re

from . import ROOT

FOR_THE_TESTS = ("pytest>=7", "jsonschema>=4", "nvidia-ml-py")
PIP = "pip==25.0.1"
"""The last that runs on Python 3.8. It travels with the wheels, since an environment may have none, or an old one."""


def requirements():
    """Return the doctor's dependencies and those of the GPU tests."""
    return [*dependencies(), *FOR_THE_TESTS]


def dependencies():
    listed = re.search(r"^dependencies = (\[.*?^\])", _project(), re.MULTILINE | re.DOTALL)
    return ast.literal_eval(listed[1])


def entry_points():
    """Return the doctor's plug-ins, in the form of an entry_points.txt."""
    table = re.search(r'^\[project\.entry-points\.(".*"\]\n(?:.+\n)+)', _project(), re.MULTILINE)
    return "[" + table[1].replace('"', "")


def _project():
    return (ROOT / "pyproject.toml").read_text(encoding="utf-8")
