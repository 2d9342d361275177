"""Looks through the job's processes for the scripts that they run, and for Pythons that didn't load the hook."""

from __future__ import annotations

import contextlib
import os
import time
from typing import Callable, Iterator, Sequence

import psutil

from ddpdoctor.launchers.command import PYTHON, program_name, pythons_own_arguments
from ddpdoctor.util.text import decode

MAX_SCRIPTS = 50
MAX_SCRIPT_BYTES = 256 * 1024
SECONDS_TO_LOAD_THE_HOOK = 1.0
SHELLS = ("sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh", "fish", "cmd", "powershell", "pwsh", "sbatch")
SCRIPT_SUFFIXES = (".sh", ".bash", ".slurm", ".sbatch", ".bat", ".cmd", ".ps1", ".mk", ".env")
MAKEFILES = ("GNUmakefile", "makefile", "Makefile")


class ProcessSurvey:
    """What has been seen so far of the doctor's descendants."""

    def __init__(self, has_loaded_the_hook: Callable[[int], bool]) -> None:
        self.scripts: dict[str, str] = {}
        self.unhooked: dict[str, None] = {}
        self._has_loaded_the_hook = has_loaded_the_hook
        self._first_seen: dict[psutil.Process, float] = {}

    def look(self) -> None:
        """Go through the processes once."""
        family = psutil.Process().children(recursive=True)
        self._first_seen = {process: self._first_seen.get(process, time.monotonic()) for process in family}
        for process in family:
            with contextlib.suppress(psutil.Error, OSError):
                words = process.cmdline()
                if words and PYTHON.fullmatch(program_name(words[0])):
                    self._look_at_python(process, words)
                elif words:
                    self.read_scripts(words, process.cwd())

    def read_scripts(self, words: Sequence[str], folder: str) -> None:
        """Keep the text of the scripts that a command names."""
        for name in script_names(words):
            path = os.path.normpath(os.path.join(folder, name))
            if path not in self.scripts and len(self.scripts) < MAX_SCRIPTS:
                self.scripts.update(read_script(path))

    def _look_at_python(self, process: psutil.Process, words: list[str]) -> None:
        if time.monotonic() - self._first_seen[process] < SECONDS_TO_LOAD_THE_HOOK:
            return
        options, module, start = pythons_own_arguments(words)
        # Only the interpreter's options and the program, since a script's own arguments can hold secrets.
        shown = " ".join([program_name(words[0]), *words[1 : start if module else start + 1]])
        if "c" in options or shown in self.unhooked or self._has_loaded_the_hook(process.pid):
            return
        # A fork has its parent's hook, and a doctor that the hook started runs its trials without one.
        if any(_is_twin_or_doctor(parent, words) for parent in process.parents() if parent in self._first_seen):
            return
        # On Windows, a venv's python.exe only starts the real one.
        if not any(self._has_loaded_the_hook(child.pid) for child in process.children()) and _has_torch(process):
            self.unhooked[shown] = None


def read_script(path: str) -> dict[str, str]:
    """The path with its text, if it is a small text file."""
    with contextlib.suppress(OSError):
        if os.path.isfile(path) and os.path.getsize(path) <= MAX_SCRIPT_BYTES:
            with open(path, "rb") as file:
                text = decode(file.read())
            return {} if "\0" in text else {path: text}
    return {}


def script_names(words: Sequence[str]) -> Iterator[str]:
    program = program_name(words[0])
    if program == "make":
        yield from MAKEFILES
    yield from (word for word in words if word.lower().endswith(SCRIPT_SUFFIXES))
    if program in SHELLS:
        yield from [word for word in words[1:] if not word.startswith("-")][:1]


def _is_twin_or_doctor(parent: psutil.Process, words: list[str]) -> bool:
    command = parent.cmdline()
    is_fork = command == words and os.name != "nt"
    return is_fork or any("ddpdoctor.run.in_job" in word for word in command)


def _has_torch(process: psutil.Process) -> bool:
    """Whether it has loaded torch. Where the system doesn't tell, as on macOS, it counts as not having."""
    maps = process.memory_maps() if hasattr(process, "memory_maps") else ()
    return any("torch_python" in each.path for each in maps)
