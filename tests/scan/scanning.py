"""Scans made-up projects for made-up machines."""

import subprocess

from ddpdoctor import Case, Facts, Shell
from ddpdoctor.scan import Place, ScanRule, scan_rule
from ddpdoctor.scan.files import read_project
from ddpdoctor.scan.patch import patch_for
from ddpdoctor.scan.scanner import scan_project
from ddpdoctor_checks.facts.torch_build import TorchBuild
from ddpdoctor_checks.pytorch.backends import NCCL_NOT_BUILT
from tests.logs.reading import catalog

HANDLERS = ("env", "tcp", "file")
MACHINES = {
    "cuda": ("Linux", TorchBuild("2.5.1", "12.4", backends=("gloo", "nccl"), handlers=HANDLERS)),
    "cpu": ("Linux", TorchBuild("2.5.1", backends=("gloo",), handlers=HANDLERS)),
    "windows": ("Windows", TorchBuild("2.3.1", "12.1", backends=("gloo",), handlers=HANDLERS)),
    "windows-1.7": ("Windows", TorchBuild("1.7.1", backends=("gloo",), handlers=("file",))),
    "windows-1.11": ("Windows", TorchBuild("1.11.0", backends=("gloo",), handlers=HANDLERS)),
    "windows-2.4": ("Windows", TorchBuild("2.4.1", handlers=HANDLERS, store_error="was build without libuv support")),
    "no torch": ("Linux", None),
}


@scan_rule("scan.any-nccl")
def any_nccl(source, case):
    """A rule that edits files of every kind."""
    for number, line in enumerate(source.lines, 1):
        if "nccl" in line:
            yield Place(NCCL_NOT_BUILT, "error", number, (line.replace("nccl", "gloo"),), "It names NCCL.")


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def scan(folder, files, machine="cpu", rules=None, **packages):
    return scan_with_edits(folder, files, machine, rules, **packages).report


def scan_with_edits(folder, files, machine="cpu", rules=None, ignore=(), **packages):
    write(folder, files)
    system, build = MACHINES[machine]
    case = Case(Shell("sh"), system, packages=packages, facts=Facts.of(*filter(None, [build])))
    return scan_project(*read_project(str(folder)), rules or catalog().of(ScanRule), case, ignore=ignore)


def edits(report):
    """Each place's code, line and replacement, which is None if it has only advice."""
    assert [check for check in report.checks if check.status == "crashed"] == []
    places = report.facts["scan"]["places"]
    return [(each["code"], each["line"], each["replacement"] and "\n".join(each["replacement"])) for each in places]


def git_apply(folder, patch):
    done = subprocess.run(["git", "apply", "--whitespace=nowarn"], input=patch, cwd=folder, capture_output=True)
    assert done.returncode == 0, (done.stderr, patch)


def mend(folder, files, machine="cpu", **packages):
    """Scans the files and applies the patch with git. Returns the scan."""
    scanned = scan_with_edits(folder, files, machine, **packages)
    patch, left_out = patch_for(scanned.edits, str(folder))
    assert left_out == []
    if patch:
        git_apply(folder, patch)
    return scanned
