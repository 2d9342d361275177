"""The steps that install packages with the tool that manages the examined Python, so that it won't undo them."""

from __future__ import annotations

import json
from dataclasses import dataclass, replace
from pathlib import PurePath, PurePosixPath, PureWindowsPath
from typing import Iterator

from ddpdoctor import Case, Interpreter, Step

INDEXES = "https://download.pytorch.org/whl/"
CONDAS = ("conda", "mamba", "micromamba")
PROJECT_FLAGS = {"uv": "--project", "poetry": "--directory", "pdm": "--project", "pixi": "--manifest-path"}
DOWNLOADS, NEW_ENVIRONMENT = "torch-wheels", "torch-env"


@dataclass(frozen=True)
class Install:
    """Requirements that are installed together."""

    requirements: tuple[str, ...]
    build: str = ""
    """Such as "cu126", if they come from that index of PyTorch's."""
    constraints: tuple[str, ...] = ()
    """Further requirements, which the default index serves."""
    again: bool = False
    """Replace them even if these versions are installed."""
    pythons: str = ""
    """The versions of Python that have them, such as ">=3.9,<3.14"."""

    @property
    def everything(self) -> tuple[str, ...]:
        return (*self.requirements, *self.constraints)

    @property
    def index(self) -> tuple[str, str]:
        """The name and the URL of PyTorch's index for the build."""
        return f"pytorch-{self.build}", INDEXES + self.build

    @property
    def pip_arguments(self) -> tuple[str, ...]:
        return (*self.everything, *(("--extra-index-url", self.index[1]) if self.build else ()))

    @property
    def replaces_torch(self) -> bool:
        return self.requirements[0].startswith("torch==")


def install_steps(case: Case, install: Install) -> tuple[Step, ...]:
    """Return the steps for the case's installer. None of them removes anything before its replacement is at hand."""
    if case.installer in CONDAS and install.replaces_torch:
        return tuple(_in_place_of_condas(case, install))
    tools = {"uv": _with_uv, "poetry": _with_poetry, "pdm": _with_pdm, "pixi": _with_pixi}
    return tuple(tools.get(case.installer, _with_pip)(case, install))


def steps_with_another_python(case: Case, install: Install, python: str, name: str) -> tuple[Step, ...]:
    """Return the steps that install under another version of Python, in an environment that is called `name`."""
    command = case.shell.command
    if _is_a_project(case):
        move = {
            "uv": ("python", "pin", python),
            "poetry": ("env", "use", python),
            "pdm": ("use", python),
            "pixi": ("add", f"python={python}"),
        }
        text = f"Let the project require Python {python}, and move it there:"
        return (Step(text, (_tool(case, *move[case.installer]),)), *install_steps(case, install))
    if case.installer == "uv":
        make = command("uv", "venv", "--python", python, name)
        return (Step("Make a new environment:", (make,)), *install_steps(replace(case, python=name), install))
    commands: tuple[str, ...] = ()
    if case.installer in CONDAS or _interpreter(case).environment.startswith("conda"):
        conda = case.installer if case.installer in CONDAS else "conda"
        commands = (f"{conda} create --name {name} python={python} pip", f"{conda} activate {name}")
    there = command("python", "-m", "pip", "install", *install.pip_arguments)
    return Step(f"Make and activate an environment with Python {python}.", commands), Step("In it:", (there,))


def _interpreter(case: Case) -> Interpreter:
    """Return what is known of the examined Python. For a log that is next to nothing."""
    return case.facts.get(Interpreter) or Interpreter(case.python, case.python_version, case.system)


def _is_a_project(case: Case) -> bool:
    return case.installer in PROJECT_FLAGS and (case.installer != "uv" or bool(_interpreter(case).project))


def _tool(case: Case, *words: str) -> str:
    """Return a command of the project's tool that works from any folder, if the project's is known."""
    project = _interpreter(case).project
    return case.shell.command(case.installer, *words, *((PROJECT_FLAGS[case.installer], project) if project else ()))


def _where(case: Case) -> str:
    return "" if _interpreter(case).project else "In the project's folder:"


def _path(case: Case, path: str) -> PurePath:
    return (PureWindowsPath if case.system == "Windows" else PurePosixPath)(path)


def _pip(case: Case, *words: str) -> str:
    return case.shell.command(case.python, "-m", "pip", *words)


def _getting_pip(case: Case) -> tuple[str, ...]:
    return () if _interpreter(case).has_pip else (case.shell.command(case.python, "-m", "ensurepip"),)


def _with_pip(case: Case, install: Install) -> Iterator[Step]:
    arguments = ("install", *(("--force-reinstall",) if install.again else ()), *install.pip_arguments)
    if not _interpreter(case).externally_managed:
        yield Step("", (*_getting_pip(case), _pip(case, *arguments)))
        return
    inner = _path(case, NEW_ENVIRONMENT) / ("Scripts/python.exe" if case.system == "Windows" else "bin/python")
    make = case.shell.command(case.python, "-m", "venv", "--system-site-packages", NEW_ENVIRONMENT)
    yield Step(
        f"pip won't change the system's own Python, so make an environment on top of it, and run the job with {inner}. "
        "On Debian and Ubuntu that needs the package python3-venv.",
        (make, _pip(replace(case, python=str(inner)), *arguments)),
    )


def _in_place_of_condas(case: Case, install: Install) -> Iterator[Step]:
    """PyTorch no longer publishes conda packages, so wheels take their place."""
    python = _path(case, case.python)
    prefix = python.parent.parent if python.parent.name == "bin" else python.parent
    where = ("--prefix", str(prefix)) if python.is_absolute() else ()
    named = {"pytorch", *(requirement.partition("==")[0] for requirement in install.requirements)}
    replaced = [name for name in _interpreter(case).from_conda or ("pytorch",) if name in named]
    yield Step("", (*_getting_pip(case), _pip(case, "download", "--dest", DOWNLOADS, *install.pip_arguments)))
    yield Step(
        f"Only once that has succeeded, put the wheels in place of {case.installer}'s packages:",
        (
            case.shell.command(case.installer, "remove", *where, "--force", *replaced),
            _pip(case, "install", "--no-index", "--find-links", DOWNLOADS, *install.everything),
        ),
    )


def _with_uv(case: Case, install: Install) -> Iterator[Step]:
    again = ("--reinstall",) if install.again else ()
    if not _is_a_project(case):
        words = ("uv", "pip", "install", "--python", case.python, *again, *install.pip_arguments)
        yield Step("", (case.shell.command(*words),))
        return
    # `uv run` would undo `uv pip install`.
    commands = [_tool(case, "add", *again, *install.everything)]
    if install.build:  # `--index` becomes the only source of everything that is added with it.
        commands = [_tool(case, "add", *again, *install.requirements, "--index", "=".join(install.index))]
        commands += [_tool(case, "add", *install.constraints)] if install.constraints else []
    yield Step("", tuple(commands))


def _with_poetry(case: Case, install: Install) -> Iterator[Step]:
    # Poetry refuses a package unless it suits every Python that the project admits.
    add = ("add", *(("--python", install.pythons) if install.pythons else ()))
    commands = [_tool(case, *add, *install.everything)]
    if install.build:
        commands = [
            _tool(case, "source", "add", "--priority", "explicit", *install.index),
            _tool(case, *add, "--source", install.index[0], *install.requirements),
            *([_tool(case, *add, *install.constraints)] if install.constraints else []),
        ]
    if install.again:  # Poetry has no command for that.
        commands.append(_pip(case, "install", "--force-reinstall", "--no-deps", *install.pip_arguments))
    yield Step(_where(case), tuple(commands))


def _with_pdm(case: Case, install: Install) -> Iterator[Step]:
    if install.build:
        name, url = install.index
        yield Step("Add to pyproject.toml:", code=("[[tool.pdm.source]]", f'name = "{name}"', f'url = "{url}"'))
    again = (_tool(case, "sync", "--reinstall"),) if install.again else ()
    yield Step(_where(case), (_tool(case, "add", *install.everything), *again))


def _with_pixi(case: Case, install: Install) -> Iterator[Step]:
    from_conda = _interpreter(case).from_conda if install.replaces_torch else ()
    again = (_tool(case, "reinstall"),) if install.again else ()
    if not (install.build or from_conda):
        yield Step("", (_tool(case, "add", "--pypi", *install.everything), *again))
        return
    # `pixi add` takes no index, and `pixi remove` would act before the wheels are known to resolve.
    index = f", index = {json.dumps(install.index[1])}" if install.build else ""
    pins = [requirement.partition("==") for requirement in install.requirements]
    lines = [f'{name} = {{ version = "=={version}"{index} }}' for name, _, version in pins]
    lines += ['{} = "<{}"'.format(*constraint.split("<")) for constraint in install.constraints]
    drop = f"take {', '.join(from_conda)} out of [dependencies], and " if from_conda else ""
    yield Step(f"In pixi's manifest, {drop}have these under [pypi-dependencies]:", code=tuple(lines))
    yield Step("Then:", again or (_tool(case, "install"),))
