"""A script that minds the hook on PYTHONPATH, and that `ddpdoctor run` could not find before the job started."""

from __future__ import annotations

import os
from typing import Iterator

from ddpdoctor import Facts, Finding, JobActivity, Location, Problem, Remedy, check

HOOK_CHANGED_PYTHONPATH = Problem(
    code="hook-changed-pythonpath",
    title="The doctor's hook on PYTHONPATH may have changed what a script does",
    why="With the hook on it, PYTHONPATH is neither empty nor one path. If a module or a file is not found now, that "
    "is the doctor's doing, and no fault of the job.",
    remedies=[Remedy("give `ddpdoctor run` the flag --no-hook, which leaves PYTHONPATH alone.")],
)


@check("activity.pythonpath", scope="run")
def scripts_saw_their_own_pythonpath(facts: Facts) -> Iterator[Finding]:
    """Under `run`, no script that depends on the value of PYTHONPATH gets it with the hook added."""
    activity = facts[JobActivity]
    uses = activity.pythonpath_uses
    if uses and activity.hook_is_on_pythonpath:
        lines = [f"{os.path.basename(use.path)}:{use.line}: {use.text}" for use in uses]
        finding = HOOK_CHANGED_PYTHONPATH.warning("This script came into view only after the job had started.", *lines)
        yield finding.located(Location(uses[0].path, uses[0].line))
