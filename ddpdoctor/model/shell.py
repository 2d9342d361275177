"""Commands in the spelling of the user's shell, with every value quoted so that it stays a value."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import sys
from dataclasses import dataclass

SHELLS = {"sh": "your shell", "csh": "csh", "tcsh": "tcsh", "fish": "fish", "powershell": "PowerShell", "cmd": "cmd"}
C_SHELLS = ("csh", "tcsh")
UNIX_PROGRAMS = {
    **dict.fromkeys(("sh", "bash", "dash", "ksh", "zsh"), "sh"),
    "csh": "csh",
    "bsd-csh": "csh",
    "tcsh": "tcsh",
    "fish": "fish",
}
WINDOWS_PROGRAMS = {**UNIX_PROGRAMS, "powershell": "powershell", "pwsh": "powershell", "cmd": "cmd"}
CSH_LIMITS = {"-n": "descriptors", "-l": "memorylocked"}
# PowerShell takes typographic quotes for plain ones.
POWERSHELL_QUOTES = re.compile("['\u2018\u2019\u201a\u201b]")
NOT_BETWEEN_DOUBLE_QUOTES = '[$`"\u201c\u201d\u201e]'


@dataclass(frozen=True)
class Shell:
    """Writes commands for one shell: sh, csh, tcsh, fish, powershell or cmd."""

    name: str = "sh"

    @classmethod
    def detect(cls) -> Shell:
        """The shell that the doctor was started from, as far as its parent processes show it."""
        import psutil

        programs = WINDOWS_PROGRAMS if sys.platform == "win32" else UNIX_PROGRAMS
        with contextlib.suppress(Exception):
            for parent in psutil.Process().parents():
                name = programs.get(os.path.splitext(parent.name())[0].lower())
                if name:
                    return cls(name)
        if sys.platform != "win32":
            return cls("sh")
        return cls("cmd" if "PROMPT" in os.environ else "powershell")

    @property
    def title(self) -> str:
        """What to call it in a sentence."""
        return SHELLS[self.name]

    @property
    def is_unix(self) -> bool:
        """Whether it runs Unix's programs, such as `rm`."""
        return self.name not in ("powershell", "cmd")

    def quote(self, word: str) -> str:
        """Quote a word so that this shell passes it on as it is."""
        if self.name == "sh":
            return shlex.quote(word)
        if self.is_unix and re.fullmatch(r"[\w/.-][\w/.:=+@,-]*", word, re.ASCII):
            return word
        if self.name == "fish":
            return "'" + re.sub(r"['\\]", r"\\\g<0>", word) + "'"
        if self.name in C_SHELLS:
            # Quotes stop neither history substitution nor the end of a line.
            return "'" + re.sub(r"['!\\]", r"'\\\g<0>'", word).replace("\n", "\\\n") + "'"
        if self.name == "powershell":
            # A bare word that starts with one dash is split at a dot or a colon.
            bare = re.fullmatch(r"(?:--|[\w/\\.])[\w/\\.:=+-]*|-\w+", word, re.ASCII)
            if bare:
                return word
            # Double quotes work in cmd too, should the line be pasted there.
            return _powershell_string(word) if re.search(NOT_BETWEEN_DOUBLE_QUOTES, word) else f'"{word}"'
        if re.fullmatch(r"[\w/\\.:=+@-]+", word, re.ASCII):
            return word
        quoted = '"' + re.sub(r'(\\*)("|\Z)', lambda found: found[1] * 2 + ('\\"' if found[2] else ""), word) + '"'
        return _cmd_escaped(quoted) if re.search('[%"]', word) else quoted

    def command(self, *words: str) -> str:
        """A command line that runs these words."""
        line = " ".join(map(self.quote, words))
        return f"& {line}" if self.name == "powershell" and line.startswith(("'", '"')) else line

    def set_variable(self, name: str, value: str | None) -> str:
        """A command that sets an environment variable, or with None unsets it."""
        if self.name == "sh":
            return f"unset {self.quote(name)}" if value is None else f"export {self.quote(name)}={self.quote(value)}"
        if self.name in C_SHELLS:
            return self.command("unsetenv", name) if value is None else self.command("setenv", name, value)
        if self.name == "fish":
            return self.command("set", "-e", name) if value is None else self.command("set", "-gx", name, value)
        if self.name == "powershell":
            return f"$env:{name} = {'$null' if value is None else _powershell_string(value)}"
        assignment = f"{name}={value or ''}"
        return f"set {_cmd_escaped(assignment)}" if re.search('[%"]', assignment) else f'set "{assignment}"'

    def keep_variable(self, name: str, value: str | None, in_conda: bool = False) -> str:
        """A command that sets a variable, or with None unsets it, for the shells that are opened later.

        `in_conda` keeps it to the active conda environment.
        """
        if in_conda:
            change = ("unset", name) if value is None else ("set", f"{name}={value}")
            return self.command("conda", "env", "config", "vars", *change)
        if not self.is_unix:
            return self.command("setx", name, value or "")
        line = self.set_variable(name, value)
        prints = ("printf", r"%s\n") if "\\" in line else ("echo",)  # Some shells' echo reads backslashes.
        return f"{self.command(*prints, line)} >> {self._start_up_file()}"

    def ulimit(self, option: str, value: str) -> str:
        """A command that sets a limit. `option` is ulimit's -n or -l."""
        words = ("limit", CSH_LIMITS[option]) if self.name in C_SHELLS else ("ulimit", option)
        return self.command(*words, value)

    def _start_up_file(self) -> str:
        if self.name == "fish":
            return "$__fish_config_dir/config.fish"
        if self.name in C_SHELLS:  # A new ~/.tcshrc would keep tcsh from reading ~/.cshrc.
            return (
                "~/.tcshrc" if self.name == "tcsh" and os.path.exists(os.path.expanduser("~/.tcshrc")) else "~/.cshrc"
            )
        return "~/.zshrc" if os.environ.get("SHELL", "").endswith("zsh") else "~/.bashrc"


def _powershell_string(text: str) -> str:
    return "'" + POWERSHELL_QUOTES.sub(r"\g<0>\g<0>", text) + "'"


def _cmd_escaped(text: str) -> str:
    """Put a caret before cmd's special characters. Quotes don't stop it from expanding %NAME%, but a caret does."""
    return re.sub(r'[&|<>()^"%]', r"^\g<0>", text)
