"""Gives a finding its remedies, each with the steps that apply its Change."""

from __future__ import annotations

import json
import re
from dataclasses import replace
from typing import Iterator, Mapping

from ddpdoctor.diagnosis.doctor_commands import as_typed
from ddpdoctor.diagnosis.launch_settings import launch_settings
from ddpdoctor.model.init_method import InitMethod
from ddpdoctor.model.launcher import Launcher, launcher_info
from ddpdoctor.model.problem import Case, Finding
from ddpdoctor.model.remedy import Change, Remedy, Step
from ddpdoctor.model.report import CheckResult
from ddpdoctor.model.words import count, numbered

NAME_THE_MASTER = ("MASTER_ADDR", "MASTER_PORT", "--master-addr", "--master-port", "--rdzv-endpoint")
"""The settings that all nodes have to change together, though only one has the fault."""


def advise(finding: Finding, case: Case) -> Finding:
    """The finding with its Problem's remedies for this case, each with its steps.

    A remedy that needs a flag which the user's launcher lacks is left out.
    """
    if finding.problem is None:
        return finding
    case = replace(case, details=finding.details)
    offered = finding.problem.remedies
    if finding.caveat and finding.caveat.next_step:
        finding = replace(finding, caveat=replace(finding.caveat, next_step=as_typed(finding.caveat.next_step, case)))
    remedies = offered(case) if callable(offered) else offered
    possible = (remedy for remedy in remedies if _can_be_made(remedy, case))
    return replace(finding, remedies=tuple(_spelled_out(remedy, case) for remedy in possible))


def advise_safely(finding: Finding, case: Case, checks: list[CheckResult]) -> Finding:
    """Advise, and add a crash to `checks` if the remedies raise. That costs the advice, and not the finding."""
    try:
        return advise(finding, case)
    except Exception as error:
        checks.append(CheckResult(f"remedies.{finding.code}", "crashed", f"{type(error).__name__}: {error}"))
        return finding


def best_remedies_first(finding: Finding) -> Finding:
    """The finding after its proof: remedies that were tried in vain come last, and untried guesses are dropped."""

    def in_vain(remedy: Remedy) -> tuple[bool, bool]:
        return remedy.proof == "failed", remedy.proof == "not-tried" and bool(remedy.proof_detail)

    shown = [remedy for remedy in finding.remedies if remedy.proof != "not-tried" or not remedy.guess]
    return replace(finding, remedies=tuple(sorted(map(_with_the_call_that_passed, shown), key=in_vain)))


def _with_the_call_that_passed(remedy: Remedy) -> Remedy:
    """A proof can add another fault's fix to the Change, and both may be arguments of `init_process_group`."""
    if not (remedy.proof == "passed" and remedy.change and remedy.change.init_method):
        return remedy
    call = _init_step(remedy.change)
    return replace(remedy, steps=tuple(call if step._is_the_init_call else step for step in remedy.steps))


def _launcher_for(remedy: Remedy, case: Case) -> Launcher:
    """The launcher that a remedy moves the job to, or else the user's. `when` only supposes one."""
    supposed = None if case.job.users_launcher or not case.launcher.is_torchrun else remedy.when.launcher
    name = (remedy.change.launcher if remedy.change else None) or supposed
    return launcher_info(name) if name else case.launcher


def _can_be_made(remedy: Remedy, case: Case) -> bool:
    changes = (remedy.change, *remedy.change.per_node.values()) if remedy.change else ()
    return all(launch_settings(change, case, _launcher_for(remedy, case)).is_complete for change in changes)


def _spelled_out(remedy: Remedy, case: Case) -> Remedy:
    steps = [Step("", remedy.commands)] if remedy.commands else []
    steps = [as_typed(step, case) for step in (*steps, *remedy.steps)]
    if remedy.change:
        steps += steps_for(remedy.change, case, _launcher_for(remedy, case))
    return replace(remedy, steps=tuple(steps), commands=tuple(line for step in steps for line in step.commands))


def steps_for(change: Change, case: Case, launcher: Launcher | None = None) -> Iterator[Step]:
    """The steps that apply a Change: for all nodes, and then for those with a Change of their own."""
    launcher = launcher or case.launcher
    yield from _steps_on(None, change, case, launcher)
    nodes_by_change: dict[str, list[int]] = {}
    for node, its_change in change.per_node.items():
        nodes_by_change.setdefault(its_change.describe(), []).append(int(node))
    for nodes in nodes_by_change.values():
        yield from _steps_on(numbered("node", nodes), change.on_node(nodes[0]), case, launcher)


def _steps_on(nodes: str | None, change: Change, case: Case, launcher: Launcher) -> Iterator[Step]:
    """The steps for the nodes that `nodes` names, or with None for all that the finding concerns."""
    is_for_all = not case.of_one_node or any(name in NAME_THE_MASTER for name in (*change.env, *change.launcher_args))
    where = f" on {nodes}" if nodes else " on every node" if case.job.nnodes > 1 and is_for_all else ""
    settings = launch_settings(change, case, launcher)
    if settings.env:
        yield from _variable_steps(replace(change, env=settings.env), case, where, on_some_nodes=bool(nodes))
    if change.backend or change.init_method:
        yield _init_step(change)
    if change.nproc_per_node and not (case.job.users_launcher and settings.flags):
        yield Step(f"Start {count(change.nproc_per_node, 'rank')}{where or ' on this node'}.")
    if settings.flags:
        yield _launcher_step(where, settings.flags, case, launcher)


def _variable_steps(change: Change, case: Case, where: str, on_some_nodes: bool) -> Iterator[Step]:
    assignments = tuple(case.shell.set_variable(name, value) for name, value in change.env.items())
    if on_some_nodes and case.job.over_ssh:
        text = f"Since {case.job.over_ssh} gives all nodes the same variables, begin the shell's start-up file"
        yield Step(f"{text}{where} with:", code=assignments)
    else:
        shell = "" if case.shell.name == "sh" else f", in {case.shell.title}"
        yield Step(f"Before you start the job{'' if case.job.over_ssh else where}{shell}:", assignments)
        yield from steps_over_ssh(change, case)


def steps_over_ssh(change: Change, case: Case) -> Iterator[Step]:
    """The steps that take a Change's variables to the ranks that are started over ssh, if the job has such ranks."""
    from_flags = [flag[2:].replace("-", "_").upper() for flag in change.launcher_args]
    values = {name: value for name, value in change.env.items() if value is not None and name not in from_flags}
    unset = " and ".join(name for name, value in change.env.items() if value is None)
    if case.job.over_ssh == "deepspeed":
        if values:
            # DeepSpeed puts a value between double quotes, for the other node's shell.
            lines = tuple(re.sub(r'[$`"\\]', r"\\\g<0>", f"{name}={value}") for name, value in values.items())
            text = "For the ranks that DeepSpeed starts over ssh, end .deepspeed_env in the working folder with:"
            yield Step(text, code=lines)
        if unset:
            yield Step(f"Take {unset} out of any .deepspeed_env, in the working folder and in your home folder.")
    elif case.job.over_ssh == "mpirun":
        if values:
            words = " ".join(f"-x {case.shell.quote(name)}" for name in values)
            yield Step("For the ranks on other nodes, give mpirun:", code=(words,))
        if unset:
            yield Step(f"Take {unset} out of any -x that you give mpirun.")


def _init_step(change: Change) -> Step:
    named = {"backend": change.backend, "init_method": change.init_method}
    arguments = [f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in named.items() if value]
    if InitMethod.parse(change.init_method).scheme != "env":
        arguments += ["rank=rank", "world_size=world_size"]
    call = f"dist.init_process_group({', '.join(arguments)})"
    return Step("Where the code calls torch.distributed itself:", code=(call,), _is_the_init_call=True)


def _launcher_step(where: str, flags: Mapping[str, str | None], case: Case, launcher: Launcher) -> Step:
    dropped = " and ".join(flag for flag, value in flags.items() if value is None)
    words = [word for pair in flags.items() if pair[1] is not None for word in pair if word]
    if not words:
        return Step(f"Take {dropped} from {launcher.command}{where}.")
    instead = f", in place of {dropped}" if dropped else ""
    line = " ".join(map(case.shell.quote, words))
    return Step(f"Give {launcher.command} these arguments{where}{instead}:", code=(line,))
