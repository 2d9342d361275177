"""Reads a Job from a launch command, and writes changed flags back into it."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
from dataclasses import dataclass, replace
from typing import Mapping, Sequence

from ddpdoctor.launchers import accelerate, deepspeed, torchrun
from ddpdoctor.launchers.ask import python_behind_py
from ddpdoctor.launchers.flags import Flag, read_flags
from ddpdoctor.model.errors import UsageError
from ddpdoctor.model.job import Job
from ddpdoctor.model.launcher import LAUNCHERS, NO_LAUNCHER

READERS = {
    "torchrun": torchrun.READER,
    "launch": torchrun.READER,
    "accelerate": accelerate.READER,
    "deepspeed": deepspeed.READER,
}
PYTHON = re.compile(r"(?:python|pypy)[\d.]*[tw]?", re.IGNORECASE)
PY_VERSION = re.compile(r"-(?:[23](?:\.\d+t?)?(?:-\w+)?|V:.+)")
"""The first argument of Windows' `py`, if it chooses a Python."""
MPI_HOST_FLAGS = re.compile(r"-H|--?(?:host|hostfile|machinefile)(?:=.*)?")
SHEBANG = rb"""(?:#!|'''exec' )(?:/usr/bin/env )?["']?([^\r\n"'\0]*python[\d.]*(?:\.exe)?)["']?(?:([ \t]+-)|\s|$)"""
"""How a console script names its Python, and the start of any option that it gives that Python."""
IGNORE_PYTHONPATH = set("IES")
"""Python's options that keep it from loading the hook."""
ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")


@dataclass(frozen=True)
class TypedCommand:
    """What the words of a command say, on whichever machine it runs."""

    is_python: bool = False
    python_options: str = ""
    """Its one-letter options, if it is a Python. `c` is among them for `python -c`."""
    launcher: str = NO_LAUNCHER
    flags: tuple[Flag, ...] = ()
    flags_start: int = 0
    script: str = ""
    """The word after Python's or the launcher's own."""

    @property
    def values(self) -> dict[str, str]:
        """The value of each of the launcher's flags. The last one counts."""
        return {flag.name: flag.value for flag in self.flags}


@dataclass(frozen=True)
class Command:
    """A launch command, and the job that it describes."""

    words: tuple[str, ...]
    variables: Mapping[str, str]
    """Assignments that stood before it, as in a shell."""
    job: Job
    typed: TypedCommand
    gpus: str | None = None
    """Those that the launcher will show to the job, if it chooses."""
    is_plain_python: bool = False
    """Whether it starts `job.python` with nothing in between, and with no option that could keep the hook out."""

    @property
    def is_readable(self) -> bool:
        """Whether its words say which Python and which of torchrun's settings the job will have."""
        is_python = self.job.python is not None and self.typed.is_python
        return self.job.launcher_info.is_torchrun or (is_python and self.job.launcher == NO_LAUNCHER)

    @property
    def ignores_pythonpath(self) -> bool:
        """Whether it is a Python that won't load the hook."""
        return bool(set(self.typed.python_options) & IGNORE_PYTHONPATH)

    @property
    def python_and_options(self) -> str:
        """Such as "python -I"."""
        return f"{program_name(self.words[0])} -{self.typed.python_options}"

    @property
    def runs_on_each_node(self) -> bool:
        """Whether a job on several nodes needs this same command on each. DeepSpeed starts the others over ssh."""
        return self.job.launcher_info.serves_store or "--no-ssh" in self.typed.values

    def with_flags(self, changes: Mapping[str, str | None], torch: tuple[int, ...] | None) -> list[str]:
        """The command's words with these launcher flags set, or with None removed."""
        launcher, flags, start = self.job.launcher_info, self.typed.flags, self.typed.flags_start
        touched = {launcher.spell(flag, None).replace("_", "-") for flag in changes}
        dropped = {index for flag in flags if flag.name in touched for index in range(flag.start, flag.end)}
        rest = [word for index, word in enumerate(self.words) if index >= start and index not in dropped]
        return [*self.words[:start], *launcher.words(changes, torch), *rest]


def read_command(given: Sequence[str], environment: Mapping[str, str]) -> Command:
    """Read the words of a command as far as they name a Python and a launcher."""
    words, variables = list(given), {}
    if words[:1] == ["env"] and ASSIGNMENT.match("".join(words[1:2])):
        words.pop(0)
    while words and ASSIGNMENT.match(words[0]):
        name, _, variables[name] = words.pop(0).partition("=")
    if not words:
        raise UsageError("name a command, as in: ddpdoctor run -- torchrun --nproc-per-node 2 train.py")
    environment = {**environment, **variables}
    program = shutil.which(words[0], path=environment.get("PATH"))
    if program is None:
        is_a_script = os.path.isfile(words[0])
        hint = "it is not executable; put `python` or `sh` before it" if is_a_script else "there is no such program"
        raise UsageError(f"can't run {words[0]!r}: {hint}")
    typed = read_words(words)
    python, is_plain = _python_of(program, words, typed, environment)
    job = Job(python=python, launcher=typed.launcher, script_folder=folder_of(typed.script))
    if typed.launcher == NO_LAUNCHER:
        gpus, job = None, replace(job, over_ssh="mpirun" if _is_open_mpi_on_hosts(program, words) else None)
    else:
        reader = READERS[typed.launcher]
        gpus, job = reader.gpus(typed.values, environment), reader.read(job, typed.values, environment)
    return Command(tuple(words), variables, job, typed, gpus, is_plain)


def read_words(words: Sequence[str]) -> TypedCommand:
    """Read what a command's words alone say. This touches no file and starts no process."""
    name = program_name(words[0])
    if PYTHON.fullmatch(name) or name.lower() == "py":
        options, module, start = pythons_own_arguments(words)
        launcher = next((known.name for known in LAUNCHERS if module and known.module == module), NO_LAUNCHER)
        typed = TypedCommand(True, options, script="" if module else "".join(words[start : start + 1]))
    else:
        start = 2 if list(words[1:2]) == ["launch"] else 1
        program = " ".join([name, *words[1:start]])
        launcher = next((known.name for known in LAUNCHERS if program in known.programs), NO_LAUNCHER)
        typed = TypedCommand()
    if launcher == NO_LAUNCHER:
        return typed
    flags, end = read_flags(words, start, READERS[launcher].switches, READERS[launcher].flags)
    return replace(
        typed, launcher=launcher, flags=tuple(flags), flags_start=start, script="".join(words[end : end + 1])
    )


def program_name(path: str) -> str:
    """A program's name, without its folder and without Windows' suffix."""
    return re.sub(r"(?i)\.(?:exe|bat|cmd)$", "", os.path.basename(path))


def _is_open_mpi_on_hosts(program: str, words: Sequence[str]) -> bool:
    """Whether this is Open MPI's mpirun with a list of hosts. MPICH's passes every variable on by itself."""
    folder, name = os.path.split(os.path.realpath(program))
    is_open_mpi = name in ("orterun", "mpirun", "mpiexec") and os.path.exists(os.path.join(folder, "ompi_info"))
    return is_open_mpi and any(map(MPI_HOST_FLAGS.fullmatch, words))


def folder_of(script: str) -> str | None:
    """What Python puts first on its path for a script, if that is a file."""
    return os.path.dirname(os.path.realpath(script)) if os.path.isfile(script) else None


def pythons_own_arguments(words: Sequence[str]) -> tuple[str, str, int]:
    """Return Python's one-letter options, the module that -m names, and where its arguments start."""
    options, index = "", 2 if PY_VERSION.fullmatch("".join(words[1:2])) else 1
    while index < len(words) and words[index].startswith("-"):
        found = re.fullmatch(r"-([^mcWX-]*)(?:([mcWX])(.*))?", words[index], re.DOTALL)
        index += 1
        if found is None:
            continue
        options, letter, value = options + found[1], found[2], found[3]
        if letter and not value:
            value, index = "".join(words[index : index + 1]), index + 1
        if letter in ("m", "c"):
            return (options, value, index) if letter == "m" else (f"{options}c", "", index)
    return options, "", index


def _python_of(
    program: str, words: Sequence[str], typed: TypedCommand, environment: Mapping[str, str]
) -> tuple[str | None, bool]:
    """The Python that a command runs, and the value of `Command.is_plain_python`.

    A console script names it in its first lines, or on Windows near its end. A launcher's shim has one beside it.
    """
    if PYTHON.fullmatch(program_name(program)):
        return program, not set(typed.python_options) & IGNORE_PYTHONPATH
    if typed.is_python:  # py reads the #! line only of a script that is its first argument.
        version = [word for word in words[1:2] if PY_VERSION.fullmatch(word)]
        return python_behind_py([program, *version], "".join(words[1:2]), environment), False
    with contextlib.suppress(OSError), open(program, "rb") as file:
        start = file.read(1024)
        is_exe = start.startswith(b"MZ") and os.path.getsize(program) < 1_000_000
        named = re.search(SHEBANG, start + file.read() if is_exe else start)
        if named and (python := shutil.which(os.fsdecode(named[1]))):
            return python, not named[2] and b"/env " not in named[0]  # The job's PATH may lead env to another Python.
    folder = os.path.dirname(program)
    nearby = os.pathsep.join([folder, os.path.dirname(folder)])
    return shutil.which("python", path=nearby) if typed.launcher != NO_LAUNCHER else None, False
