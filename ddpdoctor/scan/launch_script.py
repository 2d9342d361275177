"""A shell script, as the rules for launch scripts see it.

The readers are imported late, since every command loads the rules and only a scan needs them.
"""

from __future__ import annotations

import posixpath
import re
from functools import cached_property

from ddpdoctor.scan.launch import Allocation, Launch
from ddpdoctor.scan.source import Source

REMOTE_STARTERS = r"\b(?:srun|ssh|pdsh|clush|mpirun|mpiexec|ibrun|jsrun|aprun|horovodrun|sbatch|ray +start)\b"
CHORES = r"""^\s*echo\b[^|;&]*|\bsrun(?: +[-"$\d]\S*)* +(?:hostname|nvidia-smi|mkdir)\b"""
OTHER_SCRIPT = r"(?:(\bsource|(?<!\S)\.) +)?(?<!\S)(\S+\.sh)\b"


class LaunchScript:
    """The launches of a shell script. Nothing of it is run, and a file of another kind has none.

    Conditions are not decided: a command in a branch or a function is left out, and a variable that is set in a
    branch or a loop is unknown. A command in the background is left out too, unless srun starts it on all nodes.
    """

    def __init__(self, source: Source) -> None:
        self._source = source

    @cached_property
    def allocation(self) -> Allocation | None:
        """What its #SBATCH lines ask for, or None if it has none."""
        from ddpdoctor.scan.slurm import read_directives

        return read_directives(self._source.lines) if self._source.kind == "sh" else None

    @cached_property
    def launches(self) -> list[Launch]:
        """Its commands that start a launcher or Python, in order."""
        from ddpdoctor.scan.shell_walk import Walk

        return Walk(self.allocation, self.file_named).launches_of(self._source) if self._source.kind == "sh" else []

    def may_reach_other_nodes(self) -> bool:
        """Whether it may start processes on other nodes in a way that `launches` doesn't show.

        It, or a script that it runs, may name a program such as ssh. Or another script may start it on each node.
        """
        code = _code_of(self._source)
        for is_sourced, path in re.findall(OTHER_SCRIPT, code):
            other = self.file_named(re.sub(r".*[$})]\w*|[\"']", "", path))
            if re.search(REMOTE_STARTERS, _code_of(other)) if other else not is_sourced:
                return True
        name = re.escape(posixpath.basename(self._source.name.replace("\\", "/")))
        started = rf"\b(?:srun|ssh|pdsh|mpirun|mpiexec)\b.*\b{name}"
        return bool(re.search(REMOTE_STARTERS, code)) or self._source.project.mentions(started, "sh")

    def file_named(self, path: str) -> Source | None:
        """The project's file that a path in the script means, if only one fits or one is beside the script."""
        from ddpdoctor.scan.shell_values import UNKNOWN

        tail = posixpath.normpath(UNKNOWN.split(path)[-1]).lstrip("./")
        if not tail:
            return None
        sources = (source for source in self._source.project.sources if source.name.endswith(posixpath.basename(tail)))
        named = {source.name.replace("\\", "/"): source for source in sources}
        fitting = [source for name, source in named.items() if f"/{name}".endswith(f"/{tail}")]
        beside = posixpath.join(posixpath.dirname(self._source.name.replace("\\", "/")), tail)
        return fitting[0] if len(fitting) == 1 else named.get(beside)


def _code_of(script: Source) -> str:
    """A script's text without its comments, and without commands that only print or prepare."""
    return "\n".join(re.sub(CHORES, "", line) for _, line in script.code_lines())
