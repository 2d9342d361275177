"""Runs the real command, as a user would."""

import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from jsonschema import Draft202012Validator

LAB = Path(__file__).parent
ROOT = LAB.parent.parent
SCHEMA = json.loads((ROOT / "reports/schema.json").read_text())
DOCTOR = [sys.executable, "-m", "ddpdoctor"]
STEERING = re.compile(
    r"(MASTER|NCCL|GLOO|CUDA|SLURM|OMPI|PMI|MPI|PET|TORCH\w*)_.*|(LOCAL_|NODE_)?RANK|.*WORLD_SIZE|USE_LIBUV"
    r"|DDPDOCTOR_TOKEN|MAKE(FLAGS|OVERRIDES|LEVEL)"
)


def environment(**variables):
    """The tests' own, less whatever would steer torch, and what make passes on."""
    inherited = {name: value for name, value in os.environ.items() if not STEERING.fullmatch(name)}
    return {**inherited, **{name: str(value) for name, value in variables.items()}}


def sabotage(*faults):
    """The variables that inflict these faults; see sabotage/sitecustomize.py."""
    return {"PYTHONPATH": str(LAB / "sabotage"), "SABOTAGE": json.dumps(faults)}


@dataclass
class Run:
    exit_code: int
    out: str
    err: str

    @cached_property
    def report(self):
        """Every report that a test reads is checked against the published schema."""
        assert self.out.startswith("{"), self.out + self.err
        report = json.loads(self.out)
        Draft202012Validator(SCHEMA).validate(report)
        return report

    @property
    def codes(self):
        """Of the errors and warnings, in order."""
        return [finding["code"] for finding in self.report["findings"] if finding["severity"] != "info"]

    @property
    def errors(self):
        return [finding["code"] for finding in self.report["findings"] if finding["severity"] == "error"]

    def finding(self, code):
        found = [finding for finding in self.report["findings"] if finding["code"] == code]
        assert found, f"no {code} among {json.dumps(self.report['findings'], indent=1)}"
        return found[0]

    def proved(self, code):
        """The first remedy of that finding that passed its trial."""
        remedies = self.finding(code)["remedies"]
        passed = [remedy for remedy in remedies if remedy["proof"] == "passed"]
        assert passed, json.dumps([remedies, self.report["trials"]], indent=1)
        return passed[0]

    def status(self, check_id):
        return next(check["status"] for check in self.report["checks"] if check["id"] == check_id)


def start(command, env=None, cwd=None, stdin=subprocess.DEVNULL):
    words = [str(word) for word in command]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(words, env=environment(**env or {}), cwd=cwd, stdin=stdin, **pipes)


def finish(process, stdin=None, timeout=240):
    try:
        out, err = process.communicate(stdin, timeout=timeout)
    finally:
        process.kill()
    return Run(process.returncode, out.decode(errors="replace"), err.decode(errors="replace"))


def run(command, env=None, cwd=None, stdin=b"", timeout=240):
    return finish(start(command, env, cwd, subprocess.PIPE), stdin, timeout)


def doctor(*arguments, within=(), **options):
    """`within` is a command prefix, such as one that enters a namespace."""
    return run([*within, *DOCTOR, *arguments], **options)


def examine(*arguments, **options):
    return doctor(*arguments, "--json", "--no-redact", **options)
