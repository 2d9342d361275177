"""Keeps the hook off PYTHONPATH where that would change what the job's scripts do.

No other variable makes the Python of a venv run code at its start. Most scripts only add to PYTHONPATH, and don't mind
the hook. One that gives it a default, or uses it as a path, has to see it as it was.
"""

from __future__ import annotations

import contextlib
import os
import re
import shutil
from typing import Iterator, Mapping, Sequence

from ddpdoctor.inside.hook._ddpdoctor_hook import ALONE_ON_PATH, HERE
from ddpdoctor.model.activity import PythonpathUse
from ddpdoctor.run.processes import MAKEFILES, MAX_SCRIPTS, SCRIPT_SUFFIXES, read_script, script_names

THE_COMMAND = "the command"
VALUE = r"(?:\$[{(]?(?:env:)?PYTHONPATH\b[})]?|[%!]PYTHONPATH[%!])"
"""As sh, make, PowerShell and cmd write it."""
COMMENT_OR_MESSAGE = re.compile(r"(?i)(?:(?<!\S)#|^\s*(?:::|@?rem\b)).*|\b(?:echo|printf|Write-Host)\b[^;|&]*")
DEFAULT = re.compile(r"""\$\{PYTHONPATH:?[-=](?!["']*\})|\bPYTHONPATH\s*\?=|setdefault\(["']PYTHONPATH["']""")
TEST = re.compile(r"(?i:^\s*@?(?:if|elif|ifn?def|ifn?eq|test|case)\b|\[ ).*PYTHONPATH")
ADDITION = re.compile(rf"PYTHONPATH\s*(?:\+=|:?=.*{VALUE})")
BRANCHES = re.compile(r"(?is)\s*@?(?:if|elif|case).*?(?:\b(?:fi|endif|esac)\b|\Z)|[^\n]*")
"""From a test to the end of its `if` or `case`, or else of its line."""
IN_A_PATH = re.compile(rf'(?:{VALUE}|\$\{{PYTHONPATH:?[-=][^}}]*\}})"?(?:/|\\\w)')
PASSED_ON = re.compile(rf"(?<![$%!{{(:])PYTHONPATH\b|[:;]{VALUE}|{VALUE}[:;]")
"""The value goes into a list, or the line names the variable that gets it."""
FILE_NAME = re.compile(r"[\w./\\-]{1,300}")
RUNS_A_SCRIPT = re.compile(r"(?<![^\s;&|(])(?:(?:source|\.|(?:ba|z)?sh|sbatch)\s|\./)")


def scripts_named_by(words: Sequence[str], variables: Mapping[str, str]) -> dict[str, str]:
    """The text of the command, of the scripts that it names, and of those that they name, by path."""
    scripts = {THE_COMMAND: " ".join(words)}
    program = shutil.which(words[0], path=variables.get("PATH")) or words[0]
    waiting = [*script_names(words), *_files_named_in(scripts[THE_COMMAND], ".")]
    with contextlib.suppress(OSError), open(program, "rb") as file:
        waiting += [program] if file.read(2) == b"#!" else []
    while waiting and len(scripts) < MAX_SCRIPTS:
        path = os.path.abspath(waiting.pop(0))
        if path not in scripts:
            scripts.update(read_script(path))
            waiting += _files_named_in("" if path.endswith(".py") else scripts.get(path, ""), os.path.dirname(path))
    return scripts


def _files_named_in(text: str, folder: str) -> Iterator[str]:
    """The paths that a script may mean. Any start of a name may be a variable's, as in `$ROOT/env.sh`."""
    for name in _names_in(text):
        parts = re.split(r"[/\\]", name)
        for start in range(len(parts)):
            rest = "/".join(parts[start:])
            yield from filter(os.path.isfile, (rest, os.path.join(folder, rest)))


def _names_in(text: str) -> Iterator[str]:
    for line in text.splitlines():
        code = COMMENT_OR_MESSAGE.sub("", line)
        runs_a_script = RUNS_A_SCRIPT.search(code)
        for word in FILE_NAME.findall(code):
            suffix = os.path.splitext(word)[1].lower()
            if word.lower() == "make":
                yield from MAKEFILES
            elif suffix in (*SCRIPT_SUFFIXES, ".py") or (runs_a_script and not suffix):
                yield word


def uses_of_pythonpath(scripts: Mapping[str, str], variables: Mapping[str, str]) -> tuple[PythonpathUse, ...]:
    """The lines that would do something else with the hook on PYTHONPATH, in a job that starts with these variables."""
    uses = (use for path, text in scripts.items() for use in _uses_in(path, text))
    return tuple(use for use in uses if not (use.is_a_default and variables.get("PYTHONPATH")))


def _uses_in(path: str, text: str) -> Iterator[PythonpathUse]:
    is_python = path.endswith(".py")
    lines = text.splitlines()
    is_a_list = False  # Once a script has added to it, it is not empty, and the script doesn't take it for one path.
    for number, line in enumerate(lines, 1):
        code = COMMENT_OR_MESSAGE.sub("", line) if "PYTHONPATH" in line else ""
        may_be_as_given = bool(code) and not (is_python or is_a_list)
        if (not is_python and IN_A_PATH.search(code)) or (may_be_as_given and _uses_the_bare_value(code)):
            yield PythonpathUse(path, number, line.strip(), is_a_default=False)
        elif DEFAULT.search(code) or (may_be_as_given and TEST.search(code) and not _adds(lines[number - 1 :])):
            yield PythonpathUse(path, number, line.strip(), is_a_default=True)
        elif ADDITION.search(code):
            is_a_list = True


def _uses_the_bare_value(line: str) -> bool:
    return bool(re.search(VALUE, line)) and not (PASSED_ON.search(line) or TEST.search(line))


def _adds(lines: Sequence[str]) -> bool:
    """Whether the test in the first line guards an addition, so that both of its branches do the same."""
    branches = BRANCHES.match("\n".join(lines))
    return bool(branches and ADDITION.search(branches[0]))


def sparing_pythonpath(
    hook: Mapping[str, str], uses: Sequence[PythonpathUse], variables: Mapping[str, str]
) -> dict[str, str]:
    """The hook's variables without PYTHONPATH. After a default, bash can still add the hook."""
    spared = {name: value for name, value in hook.items() if name not in ("PYTHONPATH", ALONE_ON_PATH)}
    if os.name == "posix" and all(use.is_a_default for use in uses) and "PYTHONDDPDOCTOR_BASH_ENV" not in variables:
        spared["PYTHONDDPDOCTOR_BASH_ENV"] = variables.get("BASH_ENV", "")
        spared["BASH_ENV"] = re.sub(r"([$`\\])", r"\\\1", os.path.join(HERE, "after_default.bash"))
    return spared
