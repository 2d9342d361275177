"""The list of public logs, and the clones that they are read from."""

from __future__ import annotations

import dataclasses
import json
import os
import re
import subprocess
from pathlib import Path

from ddpdoctor import Report

LIST = Path(__file__).with_name("logs.jsonl")
CLONES = Path(__file__).parents[2] / "public-logs"


class Unreadable(Exception):
    """git could not give a log."""


@dataclasses.dataclass
class PublicLog:
    """One row of the list. Its label, `accept` and `ranks`, is model-labelled."""

    id: str
    repo: str
    commit: str
    path: str
    accept: list[str]
    """Patterns, one of which must match the first finding's code. A healthy job has none, and must exit with 0."""
    ranks: list[int] | None = None
    """The ranks at fault, if the log shows them."""
    lines: list[int] | None = None
    """The first and the last line, if only one run of the file is meant."""
    answer: str = ""
    """What `explain` is expected to say."""
    known_miss: bool = False
    """That answer doesn't fit the label."""

    def read(self, clones: Path = CLONES) -> bytes:
        """The log. What the clone lacks is fetched: one commit's folders, and this one file."""
        clone = clones / self.repo
        if not clone.exists():
            clone.mkdir(parents=True)
            _git(clone, "init", "--bare")
            _git(clone, "remote", "add", "origin", f"https://github.com/{self.repo}")
        if not (clone / "refs" / "tags" / self.commit[:12]).exists():
            refspec = f"{self.commit}:refs/tags/{self.commit[:12]}"
            _git(clone, "fetch", "--depth=1", "--filter=blob:none", "--no-tags", "--no-auto-gc", "origin", refspec)
        data = _git(clone, "cat-file", "blob", f"{self.commit}:{self.path}")
        if self.lines is None:
            return data
        first, last = self.lines
        return b"\n".join(data.split(b"\n")[first - 1 : last]) + b"\n"

    def is_right(self, report: Report) -> bool:
        """Whether the report fits the label."""
        if not self.accept:
            return report.exit_code() == 0
        if report.exit_code() == 0 or not report.findings:
            return False
        first = report.findings[0]
        has_the_code = any(re.fullmatch(pattern, first.code) for pattern in self.accept)
        return has_the_code and self.ranks in (None, list(first.ranks))


def answer_in(report: Report) -> str:
    """The exit code and, unless that is 0, the first finding's code, ranks and line of the user's code."""
    words = [f"exit {report.exit_code()}"]
    if report.exit_code() and report.findings:
        first = report.findings[0]
        words.append(first.code)
        if first.ranks:
            words.append(f"ranks {' '.join(map(str, first.ranks))}")
        if first.location:
            words.append(f"{os.path.basename(first.location.path)}:{first.location.line}")
    return ", ".join(words)


def load() -> list[PublicLog]:
    return [PublicLog(**json.loads(row)) for row in LIST.read_text().splitlines()]


def save(logs: list[PublicLog]) -> None:
    rows = [{key: value for key, value in vars(log).items() if value not in (None, False)} for log in logs]
    LIST.write_text("".join(json.dumps(row) + "\n" for row in rows))


def _git(clone: Path, *arguments: str) -> bytes:
    environment = {**os.environ, "GIT_TERMINAL_PROMPT": "0"}  # GitHub asks for a password where a repository has gone.
    done = subprocess.run(["git", f"--git-dir={clone}", *arguments], capture_output=True, env=environment, check=False)
    if done.returncode:
        raise Unreadable(done.stderr.decode(errors="replace").strip())
    return done.stdout
