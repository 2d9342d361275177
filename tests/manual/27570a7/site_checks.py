import os
from dataclasses import dataclass

from ddpdoctor import Problem, Remedy, Section, check, probe


@dataclass(frozen=True)
class Scratch(Section, id="scratch"):
    path: str
    exists: bool


@probe(Scratch)
def look(context):
    path = os.environ.get("SCRATCH", "/scratch")
    return Scratch(path, os.path.isdir(path))


def mount_it(case):
    yield Remedy("mount it.", commands=(case.shell.command("sudo", "mount", case.facts[Scratch].path),))


SCRATCH_MISSING = Problem("scratch-missing", "The scratch disk is not mounted", remedies=mount_it)


@check("scratch.mounted")
def scratch_is_mounted(facts):
    if not facts[Scratch].exists:
        yield SCRATCH_MISSING.error(f"{facts[Scratch].path} is no folder.")
