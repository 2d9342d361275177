"""Chooses which of a report's proved Changes `--fix` applies, and describes them."""

from __future__ import annotations

from dataclasses import replace
from typing import Iterator, Literal, NamedTuple

from ddpdoctor.cluster.transport.messages import may_be_asked
from ddpdoctor.model.init_method import InitMethod
from ddpdoctor.model.job import Job
from ddpdoctor.model.launcher import launcher_info
from ddpdoctor.model.problem import Finding
from ddpdoctor.model.remedy import Change
from ddpdoctor.model.report import Report
from ddpdoctor.model.shell import Shell
from ddpdoctor.plugins.variables import EnvRules

Moment = Literal["before", "launch", "import", "init"]
"""When the job is examined: before its command starts, or at one of the hook's moments inside it."""


class Fix(NamedTuple):
    """What `--fix` changes on this node, and the findings that this fixes."""

    change: Change
    fixed: list[Finding]


def can_apply(change: Change, job: Job, rules: EnvRules, moment: Moment = "before") -> bool:
    """Whether `--fix` can make this Change at that moment. The backend is the code's to name, the GPUs the user's."""
    if change.backend or change.launcher or change.nproc_per_node or any(map(rules.selects_gpus, change.env)):
        return False
    if change.init_method and not (moment == "init" and InitMethod.parse(change.init_method).scheme == job.init.scheme):
        return False
    if moment in ("import", "init") and rules.need_new_interpreter(change.env):
        return False
    if moment == "before" and job.over_ssh and change.env:  # They would reach only the command itself.
        return False
    launcher = job.launcher_info
    if moment == "launch" and launcher.serves_store:  # The hook changes the settings of the torchrun inside it.
        launcher = launcher_info(launcher.tried_as)
    takes_the_flags = all(map(launcher.takes, change.launcher_args))
    return takes_the_flags and all(can_apply(own, job, rules, moment) for own in change.per_node.values())


def choose_fix(report: Report, job: Job, rules: EnvRules, moment: Moment = "before") -> Fix:
    """Choose from what the report has proved.

    Settings change only if that fixes every error. Patches act only where a call needs them, so they always apply.
    """
    patched = [finding for finding in report.findings if _proved_patches(finding)]
    patches = sum((Change(patches=_proved_patches(finding)) for finding in patched), Change())
    only_patches = Fix(patches, [finding for finding in patched if finding.severity == "warning"])
    errors = [finding for finding in report.findings if finding.severity == "error"]
    change = (report.working.change if report.working else None) or Change()
    if errors and not (change and all(map(has_a_proved_remedy, errors))):
        return only_patches
    change += patches
    # Across nodes the report comes from node 0, which may not set just anything here.
    if not can_apply(change, job, rules, moment) or (
        job.nnodes > 1 and not may_be_asked(replace(change, patches=()), rules)
    ):
        return only_patches
    node = report.facts.get("job", {}).get("node_rank", job.node_rank)  # Under c10d, the roll call gave it.
    return Fix(replace(change, per_node={}) + change.on_node(node or 0), errors + only_patches.fixed)


def has_a_proved_remedy(finding: Finding) -> bool:
    return any(remedy.proof == "passed" for remedy in finding.remedies)


def _proved_patches(finding: Finding) -> tuple[str, ...]:
    proved = [remedy.change.patches for remedy in finding.remedies if remedy.change and remedy.proof == "passed"]
    return max(proved, key=len, default=()) if finding.severity != "info" else ()


def describe_fix(change: Change, job: Job, torch: tuple[int, ...] | None) -> Iterator[str]:
    """Say what each setting of the Change does, in words that follow "--fix"."""
    shell, where = Shell.detect(), " on this node" if job.over_ssh else ""
    for name, value in change.env.items():
        yield f"unsets {name}{where}" if value is None else f"sets {name}={shell.quote(value)}{where}"
    if change.init_method:
        yield f"gives init_process_group the init method {change.init_method}"
    for flag, value in change.launcher_args.items():
        launcher = job.launcher_info if job.launcher_info.takes(flag) else launcher_info("torchrun")
        if value is not None:
            yield f"gives {launcher.command} {' '.join(map(shell.quote, launcher.words({flag: value}, torch)))}"
        elif flag in job.launcher_args:
            yield f"takes {launcher.spell(flag, torch)} from {launcher.command}"
