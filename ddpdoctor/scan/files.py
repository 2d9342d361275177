"""Finds a project's own source files and reads them."""

from __future__ import annotations

import ast
import contextlib
import io
import os
import re
import tokenize
from typing import Any, Iterator, Sequence

from ddpdoctor.logs.inputs import Input
from ddpdoctor.model.errors import UsageError
from ddpdoctor.scan.notebook import code_of
from ddpdoctor.scan.source import Project, PythonSource, Source, parsing
from ddpdoctor.util.text import encoding_of

MAX_FILES = 20_000
MAX_ENTRIES = 2_000_000
MAX_FILE_BYTES = 2 << 20
MAX_NOTEBOOK_BYTES = 64 << 20
"""Most of a notebook is its pictures."""
MAX_TEXTS_IN_A_FOLDER = 500
MAX_BYTES = 400 << 20
MAX_YAML_DEPTH = 200
MAX_TOKENS = 200_000
"""Line ends included. Each takes up to 1 kB of memory to parse, and only a file of data has so many."""
KINDS = {
    **dict.fromkeys((".py", ".pyw"), "python"),
    **dict.fromkeys((".yml", ".yaml"), "yaml"),
    **dict.fromkeys((".sh", ".bash", ".slurm", ".sbatch", ".pbs"), "sh"),
    **dict.fromkeys((".bat", ".cmd"), "cmd"),
    ".ps1": "powershell",
    ".ipynb": "notebook",
    **dict.fromkeys(
        (".json", ".jsonc", ".json5", ".jsonnet", ".toml", ".ini", ".cfg", ".conf", ".gin", ".env"), "text"
    ),
    **dict.fromkeys((".mk", ".zsh", ".fish", ".csh", ".lsf", ".sge", ".sub", ".job", ".dockerfile"), "text"),
}
NAMES_OF_TEXTS = ("makefile", "gnumakefile", "dockerfile", "justfile", ".env")
SKIPPED_FOLDERS = ("site-packages", "dist-packages", "node_modules", "__pycache__")
MARKS_OF_AN_ENVIRONMENT = ("pyvenv.cfg", "conda-meta")
NAMES_OF_KINDS = "Python, notebook, settings, shell or batch"


def read_project(path: str) -> tuple[Project, dict[str, str]]:
    """Read the source files at `path`. Return the project, and for each file that could not be parsed, why not."""
    if not os.path.exists(path):
        raise UsageError(f"there is no file or folder {path}")
    unread: dict[str, str] = {}
    named = _walk(path, unread) if os.path.isdir(path) else [path]
    paths = [each for each in named if _kind_of(each)]
    if not paths:
        reason = next(iter(unread.values()), None)
        raise UsageError(f"can't read {path}: {reason}" if reason else f"{path} holds no {NAMES_OF_KINDS} file")
    project, size = Project(), 0
    for each in paths:
        name = os.path.normpath(each)
        try:
            sources = _sources_in(name, project)
            check_syntax(sources[0])
        except OSError as error:
            unread[name] = error.strerror or str(error)
        except (SyntaxError, ValueError) as error:
            unread[name] = f"line {error.lineno}: {error.msg}" if isinstance(error, SyntaxError) else str(error)
        except (RecursionError, MemoryError):
            unread[name] = "it is nested too deeply"
        else:
            project.sources += sources
            size += len(sources[0].text)
        if size > MAX_BYTES:
            raise UsageError(f"{path} holds more than {MAX_BYTES >> 20} MB of source; name one project's folder")
    return project, unread


def _sources_in(path: str, project: Project) -> list[Source]:
    """Read a file. A notebook gives its Python code, and its commands."""
    kind, (text, encoding) = _kind_of(path), _text_of(path)
    if kind == "notebook":
        python, commands = code_of(text)
        return [PythonSource(path, "python", python, project), Source(path, "text", commands, project)]
    source = (PythonSource if kind == "python" else Source)(path, kind, text, project)
    source.encoding = encoding
    source.encoding_is_guessed = kind != "python" and (not encoding.startswith("utf") or "\ufffd" in text)
    return [source]


def may_hold(path: str, cues: Sequence[str]) -> bool:
    """Whether a file that was not parsed has one of these lower-case texts. One that can't be read may."""
    if not os.path.isfile(path):
        return os.path.isdir(path)
    if _kind_of(path) == "text" and os.path.getsize(path) > MAX_FILE_BYTES:  # It is data, which holds any word.
        return False
    if os.path.getsize(path) > MAX_BYTES:
        return True
    wanted, tail = [cue.encode() for cue in cues], b""
    try:
        with open(path, "rb") as stream:
            for chunk in Input(path, stream).chunks:
                tail = tail[-1000:] + chunk.lower()
                if any(cue in tail for cue in wanted):
                    return True
    except (OSError, UsageError):
        return True
    return False


def _kind_of(path: str) -> str:
    name = os.path.basename(path).lower()
    if name in NAMES_OF_TEXTS:
        return "text"
    return KINDS.get(os.path.splitext(name)[1], "") if "." in name else _kind_of_program(path)


def _kind_of_program(path: str) -> str:
    """The kind of an executable file without an extension, by its `#!` line."""
    if not (os.access(path, os.R_OK | os.X_OK) and os.path.isfile(path)):
        return ""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        program = re.match(rb"#!.*?[/ ](?:ba)?(sh\b|python)", file.readline(200))
        return program[1].decode() if program else ""
    return ""


def _without_data(folder: str, paths: list[str], unread: dict[str, str]) -> list[str]:
    """Leave out a folder's settings if they are so many that they are a data set."""
    code = [path for path in paths if _kind_of(path) != "text"]
    if len(paths) - len(code) <= MAX_TEXTS_IN_A_FOLDER:
        return paths
    unread[os.path.normpath(os.path.join(folder, "*"))] = f"{len(paths) - len(code)} files such as JSON, taken for data"
    return code


def _walk(root: str, unread: dict[str, str]) -> Iterator[str]:
    """Yield the project's source files, and note in `unread` the folders that can't be listed."""

    def note(error: OSError) -> None:
        unread[os.path.normpath(error.filename)] = error.strerror or str(error)

    ignores = {root: _inherited_ignores(root)}
    found = entries = 0
    for folder, folders, files in os.walk(root, onerror=note):
        rules = [*ignores.pop(folder), *_ignores_in(folder)]
        folders[:] = [name for name in sorted(folders) if _is_the_projects(os.path.join(folder, name), rules)]
        ignores.update({os.path.join(folder, name): rules for name in folders})
        named = filter(_kind_of, (os.path.join(folder, name) for name in sorted(files)))
        sources = _without_data(folder, [path for path in named if not _is_ignored(path, "", rules)], unread)
        found += sum(_kind_of(path) != "text" for path in sources)
        entries += len(files) + len(folders)
        if found > MAX_FILES or entries > MAX_ENTRIES:
            limit = f"{MAX_FILES} source files" if found > MAX_FILES else f"{MAX_ENTRIES} files"
            raise UsageError(f"{root} holds more than {limit}; name the folder with the project's code")
        yield from sources


def _is_the_projects(folder: str, rules: list[tuple[str, Any]]) -> bool:
    """Whether a folder holds the project's own files, and is neither hidden, ignored nor an environment."""
    name = os.path.basename(folder)
    if name.startswith(".") or name in SKIPPED_FOLDERS or _is_ignored(folder, "/", rules):
        return False
    return not any(os.path.exists(os.path.join(folder, mark)) for mark in MARKS_OF_AN_ENVIRONMENT)


def _inherited_ignores(root: str) -> list[tuple[str, Any]]:
    """The ignore rules of the repository around `root`, except those that ignore `root` itself."""
    folder, rules = os.path.abspath(root), list(_ignores_in(root, ".git/info/exclude"))
    while not os.path.exists(os.path.join(folder, ".git")):
        if folder == os.path.dirname(folder):
            return []
        folder = os.path.dirname(folder)
        rules[:0] = [*_ignores_in(folder, ".git/info/exclude"), *_ignores_in(folder)]
    return [rule for rule in rules if rule[0] == os.path.abspath(root) or not _is_ignored(root, "/", [rule])]


def _ignores_in(folder: str, name: str = ".gitignore") -> Iterator[tuple[str, Any]]:
    """Yield the folder with the patterns of its ignore file, if it has one."""
    try:
        text, _ = _text_of(os.path.join(folder, name))
    except (OSError, ValueError):
        return
    from pathspec import PathSpec

    valid: list[Any] = []
    for line in text.split("\n"):
        with contextlib.suppress(ValueError, IndexError, re.error):  # git passes over a pattern that it can't read.
            valid += PathSpec.from_lines("gitignore", [line]).patterns
    yield os.path.abspath(folder), [pattern for pattern in valid if pattern.include is not None]


def _is_ignored(path: str, suffix: str, rules: list[tuple[str, Any]]) -> bool:
    """Whether git ignores the path. The last pattern that matches, in the nearest file that has one, decides."""
    for folder, patterns in reversed(rules):
        relative_path = os.path.relpath(path, folder).replace(os.sep, "/") + suffix
        for pattern in reversed(patterns):
            if pattern.regex.search(relative_path):
                return bool(pattern.include)
    return False


def _text_of(path: str) -> tuple[str, str]:
    """Read a file. Return its text with line feeds, and its encoding."""
    if os.path.exists(path) and not os.path.isfile(path):
        raise ValueError("it is not a regular file")
    limit = MAX_NOTEBOOK_BYTES if _kind_of(path) == "notebook" else MAX_FILE_BYTES
    if os.path.getsize(path) > limit:
        raise ValueError(f"it is larger than {limit >> 20} MB")
    with open(path, "rb") as file:
        data = file.read(limit)
    if _kind_of(path) == "python":
        text, encoding = _python_text(data)
    else:
        encoding = encoding_of(data)
        text = data.decode(encoding, "replace")
    if "\0" in text:
        raise ValueError("it is not text")
    text = text.lstrip("\ufeff")
    return re.sub(r"\r\n?", "\n", text) if "\r" in text else text, encoding


def _python_text(data: bytes) -> tuple[str, str]:
    """Decode source as Python does: in UTF-8, unless a comment at its top declares another encoding."""
    try:
        encoding, _ = tokenize.detect_encoding(io.BytesIO(data).readline)
        return data.decode(encoding), encoding
    except (SyntaxError, UnicodeError, LookupError) as error:
        raise ValueError(f"Python can't decode it ({error}); save it as UTF-8") from error


def check_syntax(source: Source) -> None:
    """Raise if the file's syntax is wrong.

    The result is not kept, since most files are of no interest and their trees would fill the memory.
    """
    if source.kind == "python":
        if len(source.text) > MAX_TOKENS and sum(1 for _ in re.finditer(r"\w+|\S|\n", source.text)) > MAX_TOKENS:
            raise ValueError(f"it has more than {MAX_TOKENS:,} tokens, as data does")
        with parsing():
            ast.parse(source.text, source.name)
    elif source.kind == "yaml":
        import yaml

        if re.search(rf"[\[{{]{{{MAX_YAML_DEPTH}}}", source.text):
            raise RecursionError
        try:
            source.settings()
        except yaml.YAMLError as error:
            mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", "it is not YAML")
            raise ValueError(f"line {mark.line + 1}: {problem}" if mark else problem) from error
