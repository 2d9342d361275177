"""Says how to make permanent what `--fix` changed. A patch that never fired needs nothing."""

from __future__ import annotations

import os
import re
from dataclasses import replace
from typing import Iterator, Mapping, Sequence

from ddpdoctor.diagnosis.remedies import steps_for, steps_over_ssh
from ddpdoctor.model.activity import Firing, JobActivity
from ddpdoctor.model.job import Interpreter
from ddpdoctor.model.problem import Case
from ddpdoctor.model.remedy import Change, Step
from ddpdoctor.output.edit_steps import replace_step
from ddpdoctor.plugins.catalog import Catalog
from ddpdoctor.plugins.patches import Patch
from ddpdoctor.run.decision import Decision
from ddpdoctor.run.processes import read_script

MIN_VALUE_LENGTH = 4
"""A shorter value, such as 1, stands in too many places to be found by its text."""


def steps_for_settings(decision: Decision, case: Case, activity: JobActivity) -> Iterator[Step]:
    """The steps for the variables, flags and init method that were changed.

    Where one line of the job's scripts holds an old value, the step names that line. It shows no more of it, since
    the line that starts a job often holds secrets.
    """
    job, change = decision.job, decision.change
    texts = {**activity.scripts, **(read_script(decision.location.path) if decision.location else {})}
    edits = _Edits(texts)
    flags = {flag: new for flag, new in change.launcher_args.items() if not edits.add(job.launcher_args.get(flag), new)}
    # Such a launcher sets the master's variables itself, from its flags.
    from_flags = [name for name in change.env if f"--{name.lower().replace('_', '-')}" in change.launcher_args]
    env = {
        name: new
        for name, new in change.env.items()
        if name not in from_flags and not edits.add(decision.before.get(name), new)
    }
    init_method = change.init_method and change.init_method.partition("?")[0]
    is_edited = edits.add((job.init_method or "").partition("?")[0], init_method)
    yield from edits.steps
    if init_method and not is_edited:
        where = f" at {shown(decision.location.path)}:{decision.location.line}" if decision.location else ""
        yield Step(f"Give init_process_group this init method{where}:", code=(f'init_method="{init_method}"',))
    yield from _lasting_steps(Change(env=env, launcher_args=flags), case)


def _lasting_steps(change: Change, case: Case) -> Iterator[Step]:
    """The steps for a Change's flags, and for its variables in a form that outlasts the shell."""
    yield from steps_for(Change(launcher_args=change.launcher_args), case)
    if change.env:
        python = case.facts.get(Interpreter)
        in_conda = python is not None and python.environment.startswith("conda")
        commands = tuple(case.shell.keep_variable(name, value, in_conda) for name, value in change.env.items())
        yield Step("For the shells that you open from now on, unless a script of yours sets it:", commands)
        yield from steps_over_ssh(Change(env=change.env), case)


def steps_for_patches(
    decisions: Sequence[Decision], case: Case, activity: JobActivity, catalog: Catalog
) -> Iterator[Step]:
    """The steps for each patch that fired."""
    patches = {patch.name: patch for patch in catalog.of(Patch)}
    fired = [_from_here(firing) for firing in activity.fired if firing.patch in patches]
    for permanent in dict.fromkeys(patches[firing.patch].permanent for firing in fired):
        its_own = [firing for firing in fired if patches[firing.patch].permanent is permanent]
        advice = permanent(case, its_own) if permanent else _other_remedies(decisions, its_own)
        for each in advice:
            yield from _lasting_steps(each, case) if isinstance(each, Change) else [each]


def _other_remedies(decisions: Sequence[Decision], fired: Sequence[Firing]) -> Iterator[Step]:
    """The steps of the best remedy that is no patch, for each finding that these patches fixed."""
    names = {firing.patch for firing in fired}
    for finding in (finding for decision in decisions for finding in decision.fixed):
        if any(remedy.change and names.intersection(remedy.change.patches) for remedy in finding.remedies):
            others = [each for each in finding.remedies if each.proof != "failed" and each.steps]
            yield from (step for each in others[:1] for step in (Step(each.summary), *each.steps))


def _from_here(firing: Firing) -> Firing:
    location = firing.location
    return replace(firing, location=location and replace(location, path=shown(location.path)))


def shown(path: str) -> str:
    """A path as its user would write it: from the working folder, if it is below that."""
    here = os.path.join(os.getcwd(), "")
    return path[len(here) :] if path.startswith(here) else path


class _Edits:
    """The steps that put new values in place of old ones in the job's scripts."""

    def __init__(self, texts: Mapping[str, str]) -> None:
        self._lines = {
            (path, number): line for path, text in texts.items() for number, line in enumerate(text.splitlines(), 1)
        }
        self.steps: list[Step] = []

    def add(self, old: str | None, new: str | None) -> bool:
        """Replace a value if it stands in exactly one place outside comments, and say whether it did."""
        if not (old and new and len(old) >= MIN_VALUE_LENGTH and re.fullmatch(r"[\w.:/=,@+-]+", new)):
            return False
        pattern = re.compile(rf"(?<![\w.]){re.escape(old)}(?![\w.])")
        places = [
            place
            for place, line in self._lines.items()
            for _ in pattern.findall(line)
            if not re.match(r"(?i)\s*(?:#|::|@?rem\b)", line)
        ]
        if len(places) == 1:
            path, number = places[0]
            self._lines[path, number] = pattern.sub(new, self._lines[path, number])
            self.steps.append(replace_step(shown(path), number, old, new))
        return len(places) == 1
