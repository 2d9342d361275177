"""Faults in how the job was started, as `ddpdoctor run` sees them while it runs, or `scan` in its scripts."""

from __future__ import annotations

import os
import re
from typing import Iterator, NamedTuple

from ddpdoctor import Case, Facts, Finding, JobActivity, Location, Problem, Remedy, Step, check
from ddpdoctor.output.edit_steps import steps_for_edit

COMMENT = r"(?i)\s*(?:#|::|@?rem\b)"
# For each way of writing it: an assignment that drops the old value, and the same with that value kept.
# In sh, `${NAME:+...}` leaves no empty entry, which Python would take for the working folder.
ASSIGNMENTS = {
    r"""(?i)(\$env:PYTHONPATH\s*=\s*)("[^"]*"|'[^']*'|\S+)""": r'\1\2 + ";$env:PYTHONPATH"',
    r'(?i)(\bset\s+"PYTHONPATH=[^"]*)"': r'\1;%PYTHONPATH%"',
    r"(?i)(\bset\s+PYTHONPATH=[^&|\r\n]*?)(\s*(?:[&|]|$))": r"\1;%PYTHONPATH%\2",
    r"""(\bPYTHONPATH=(?:"[^"]*"|'[^']*'|\$\([^)]*\)|`[^`]*`|[^\s;&|])+)""": r'\1"${PYTHONPATH:+:$PYTHONPATH}"',
}
MAKE_ASSIGNMENT = r"^((?:export\s+)?PYTHONPATH\s*):?=(\s*\S.*?)\s*$"
KEEPS_THE_OLD_VALUE = r"(?i)\$[{(]?PYTHONPATH|[%!]PYTHONPATH[%!]|=.*\$env:PYTHONPATH"
ISOLATED_PYTHON = (
    r"((?<![\w.-])(?:python[\d.]*(?:\.exe)?|py)\"?(?: +-[A-Za-z]+)*? +)-([a-zA-Z]*[IES][a-zA-Z]*) +(?!-c\b)"
)
EMPTIED = r"\bunset +PYTHONPATH\b|\benv +(?:-i|-u +PYTHONPATH)\b|(?i:\bset +\"?PYTHONPATH=\"?\s*$)"
ONLY_ADD = "don't depend on the value of PYTHONPATH. The doctor kept its hook off it so that this line works"


class Drop(NamedTuple):
    """A line of a script that keeps Python from loading the hook."""

    path: str
    line: int
    text: str
    replacement: str | None
    advice: str = "leave PYTHONPATH as it is"
    """For a line without a replacement."""


def _fix_hook_not_loaded(case: Case) -> Iterator[Remedy]:
    """Give each line that drops the hook as it should read. Details: `drops`, a list of `Drop`."""
    drops: list[Drop] = case.details.get("drops", [])
    steps = []
    for drop in drops:
        if drop.replacement:
            steps += steps_for_edit(os.path.basename(drop.path), drop.line, [drop.text], [drop.replacement])
        else:
            steps.append(Step(f"At {_place(drop)}, {drop.advice}."))
    yield Remedy("add to PYTHONPATH without replacing it, and start Python without -I, -E or -S.", steps=tuple(steps))


def _fix_not_distributed(case: Case) -> Iterator[Remedy]:
    """Advise by who made it one process. Details: `launcher`, or None if the code did."""
    if case.details.get("launcher") == "accelerate":
        step = Step("With your own script:", code=("env ACCELERATE_USE_CPU=true torchrun --nproc_per_node=2 train.py",))
        yield Remedy("on GPUs, give accelerate launch --multi_gpu. It needs two or more that torch can see.")
        yield Remedy("on CPUs, start the processes with torchrun or mpirun, since accelerate doesn't.", steps=(step,))
    else:
        yield Remedy("give init_process_group the rank and the world size that the launcher set, not 0 and 1.")


HOOK_NOT_LOADED = Problem(
    code="hook-not-loaded",
    title="The job's Python didn't load the doctor's hook",
    why="The hook comes through PYTHONPATH. Without it the doctor can't examine that Python, and --fix can't reach it.",
    remedies=_fix_hook_not_loaded,
)
NODES_NOT_JOINED = Problem(
    code="nodes-not-joined",
    title="The job's nodes don't train together",
    why="Nothing fails, but the other nodes are idle, or each trains a copy of its own and writes the same files.",
    remedies=[Remedy("or, if one node is enough, ask Slurm for only one.")],
)
NOT_DISTRIBUTED = Problem(
    code="not-distributed",
    title="The job runs as one process",
    why="It trains without an error, but on one device, and any other copies of it share no gradients.",
    remedies=_fix_not_distributed,
)


@check("activity.hook", scope="run")
def hook_was_loaded(facts: Facts) -> Iterator[Finding]:
    """Under `run`, the job's Pythons load the start-up hook."""
    activity = facts[JobActivity]
    drops = list(_drops(activity))
    has_ended_unseen = activity.exit_code is not None and not activity.hook_saw_torch and bool(drops)
    # A job that has been examined needs the hook only for --fix.
    if not (activity.unhooked or has_ended_unseen) or (activity.examined and not activity.fix):
        return
    ran = f"`{activity.unhooked[0]}` ran without it." if activity.unhooked else "No Python that uses torch reported."
    finding = HOOK_NOT_LOADED.finding(
        "error" if activity.fix and activity.exit_code else "warning",
        f"{ran} Nothing was changed there." if activity.fix else ran,
        *(f"{_place(drop)}: {drop.text}" for drop in drops),
        drops=drops,
    )
    yield finding.located(Location(drops[0].path, drops[0].line) if drops else None)


@check("activity.processes", scope="run")
def job_is_distributed(facts: Facts) -> Iterator[Finding]:
    """Under `run`, a job that was started for several processes makes a group of several."""
    one = facts[JobActivity].one_process
    if one is not None:
        did = f"{one.launcher} started one" if one.launcher else "the code made a process group of one"
        summary = f"{one.asked_by} asks for {one.asked} processes, and {did}."
        yield NOT_DISTRIBUTED.warning(summary, launcher=one.launcher).located(one.location)


def _drops(activity: JobActivity) -> Iterator[Drop]:
    """Yield the lines for whose sake the hook was kept off PYTHONPATH, and the lines that take it off."""
    if not activity.hook_is_on_pythonpath:
        yield from (Drop(use.path, use.line, use.text, None, ONLY_ADD) for use in activity.pythonpath_uses)
    for path, text in activity.scripts.items():
        yield from _drops_in(path, text)


def _drops_in(path: str, text: str) -> Iterator[Drop]:
    is_makefile = os.path.basename(path).lower().endswith(("makefile", ".mk"))
    for number, line in enumerate(text.splitlines(), 1):
        if re.match(COMMENT, line):
            continue
        kept = _without_isolation(_keeping_the_old_path(line, is_makefile))
        if re.search(EMPTIED, line):
            yield Drop(path, number, line.strip(), None)
        elif kept != line:
            yield Drop(path, number, line.strip(), kept.strip())


def _keeping_the_old_path(line: str, is_makefile: bool) -> str:
    """The line with PYTHONPATH's old value kept, if it replaces that."""
    if re.search(KEEPS_THE_OLD_VALUE, line):
        return line
    if is_makefile and re.match(MAKE_ASSIGNMENT, line):
        return re.sub(MAKE_ASSIGNMENT, r"\1:=\2:$(PYTHONPATH)", line)
    for pattern, kept in ASSIGNMENTS.items():
        if re.search(pattern, line):
            return re.sub(pattern, kept.replace("$", "$$") if is_makefile else kept, line)
    return line


def _without_isolation(line: str) -> str:
    """The line without the options with which Python ignores PYTHONPATH or sitecustomize."""

    def other_options(found: re.Match[str]) -> str:
        others = re.sub("[IES]", "", found[2])
        return f"{found[1]}-{others} " if others else found[1]

    return re.sub(ISOLATED_PYTHON, other_options, line)


def _place(drop: Drop) -> str:
    return f"{os.path.basename(drop.path)}:{drop.line}"
