"""Whether `import torch` works, from the working folder."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Iterator

from ddpdoctor import (
    UNSAVED,
    Case,
    Context,
    Facts,
    Finding,
    Interpreter,
    Match,
    Problem,
    Remedy,
    Section,
    Signature,
    Tier,
    check,
    probe,
)
from ddpdoctor.logs import ExceptionRule, Raised

from ..remedies.install import install_torch, reinstall_torch

FRAME = re.compile(r'File "(.+?)", line')


@dataclass(frozen=True)
class TorchImport(Section, id="import"):
    """How `import torch` went in the examined interpreter."""

    ending: str
    """returned, raised, crashed or hung."""
    origin: str | None = None
    folder: str = ""
    error: str = ""
    stack: str = ""
    last_output: str = ""
    is_another_module: bool = False
    """What Python finds under the name torch is not torch."""
    matches: tuple[Match, ...] = field(default=(), metadata=UNSAVED)


@probe(TorchImport)
def probe_import(context: Context) -> TorchImport:
    """Import torch, and look for known problems in its error."""
    if not context.options.import_torch:
        return _looked_up()
    outcome = context.import_torch()
    failed = outcome.ending != "returned"
    return TorchImport(
        ending=outcome.ending,
        origin=outcome.told.get("origin"),
        folder=outcome.told.get("folder", ""),
        is_another_module=bool(outcome.told.get("is_another_module")),
        error=outcome.error,
        stack=outcome.stack,
        last_output="\n".join(outcome.output.strip().splitlines()[-5:]) if failed else "",
        matches=tuple(context.recognise(outcome.error, outcome.output)) if failed else (),
    )


def _looked_up() -> TorchImport:
    """Find torch without importing it, in the calling script's own process."""
    spec = find_spec("torch")
    if spec is None or spec.origin is None:
        return TorchImport("raised")
    if spec.submodule_search_locations is None:
        return TorchImport("raised", spec.origin, is_another_module=True)
    return TorchImport("returned", spec.origin)


def _fix_torch_missing(case: Case) -> Iterator[Remedy]:
    """Advise the environment that has torch, or installing it."""
    yield Remedy(
        "if torch is in another environment, activate that one, or point the doctor at it.",
        commands=("ddpdoctor --python PATH_OF_ITS_PYTHON",),
    )
    yield install_torch(case)


def _fix_torch_shadowed(case: Case) -> Iterator[Remedy]:
    """Advise renaming the user's file.

    Details: `path`, that file or folder.
    """
    path = case.details.get("path")
    if path is None:
        yield Remedy("rename your own torch.py or torch folder, or start the job from another folder.")
        return
    folder, name = os.path.split(path)
    move = {"powershell": ("Move-Item", "-LiteralPath"), "cmd": ("move",)}.get(case.shell.name, ("mv", "-i"))
    command = case.shell.command(*move, path, os.path.join(folder, f"my_{name}"))
    yield Remedy("rename it, or start the job from another folder.", commands=(command,))


def _fix_torch_import_failed(case: Case) -> Iterator[Remedy]:
    """Advise reinstalling torch, after what is cheaper to try.

    Details: `hung`, whether the import hung.
    """
    if case.details.get("hung"):
        yield Remedy("if the environment is on a slow network drive, allow more time with --timeout, or copy it.")
    if case.system == "Windows":
        yield Remedy(
            "if a DLL is missing, install Microsoft's runtime from https://aka.ms/vs/17/release/vc_redist.x64.exe"
        )
    yield reinstall_torch(case)


TORCH_MISSING = Problem(
    code="torch-missing",
    title="This Python has no torch",
    why="Each environment has its own packages, and the job may be started with another Python than you meant.",
    signatures=[Signature(r"No module named '?torch(?:'|\.distributed(?![\w.]*'))", "No module named 'torch'")],
    remedies=_fix_torch_missing,
    explains=["missing-module"],
)
TORCH_SHADOWED = Problem(
    code="torch-shadowed",
    title="One of your own files hides a module that torch needs",
    why="Python looks in the script's folder first, so a file there wins over the installed package of that name.",
    signatures=[
        Signature(
            r"No module named 'torch\.\w+'; 'torch' is not a package",
            "No module named 'torch.distributed'; 'torch' is not a package",
        ),
    ],
    remedies=_fix_torch_shadowed,
    explains=["missing-module", "torch-missing", "torch-import-failed"],
)
TORCH_IMPORT_FAILED = Problem(
    code="torch-import-failed",
    title="torch is installed but doesn't load",
    why="Its compiled libraries are damaged, lack a library that they need, or load another version of a library.",
    signatures=[
        Signature(
            r"Error loading \".{0,250}?torch\\+lib\\+\w+\.dll\" or one of its dependencies",
            'Error loading "C:\\env\\torch\\lib\\fbgemm.dll" or one of its dependencies',
        ),
        Signature(
            r"torch/lib/(?:\.\./)*[\w./]{1,80}\.so[.\d]*: undefined symbol: (?!nccl)",
            "torch/lib/libtorch_cpu.so: undefined symbol: iJIT_NotifyEvent",
        ),
        "Failed to load PyTorch C extensions",
    ],
    remedies=_fix_torch_import_failed,
    tier=Tier.SYMPTOM,
    stage="import",
)


def _could_not_load_its_libraries(raised: Raised) -> bool:
    """Whether `import torch` failed as it loaded its own compiled libraries."""
    paths = [frame.posix_path for frame in raised.frames if "/ctypes/" not in frame.posix_path]
    return raised.type in ("ImportError", "OSError") and any(path.endswith("/torch/__init__.py") for path in paths[-1:])


FAILED_IMPORTS = ExceptionRule(TORCH_IMPORT_FAILED, _could_not_load_its_libraries, tier=Tier.CAUSE)


@check("torch.import")
def torch_imports(facts: Facts) -> Iterator[Finding]:
    """torch can be imported from the working folder."""
    result, python = facts[TorchImport], facts[Interpreter]
    if result.ending == "returned":
        return
    intruder = _intruder(result)
    known = [match for match in result.matches if match.tier == Tier.CAUSE and match.problem.stage == "import"]
    if intruder:
        yield TORCH_SHADOWED.error(f"{intruder} is imported in place of the real module.", path=intruder)
    elif result.origin is None and result.ending == "raised":
        yield TORCH_MISSING.error(f"Examined {python.executable} ({python.chosen_because}).")
    elif known:
        yield known[0].problem.error("`import torch` failed.", result.error, **known[0].details)
    else:
        verb = {"raised": "failed", "crashed": "crashed", "hung": "hung"}[result.ending]
        last_frame = FRAME.findall(result.stack)[-1 if result.ending == "raised" else 0 :][:1]
        yield TORCH_IMPORT_FAILED.error(
            f"`import torch` {verb}: {result.error}",
            *(f"in {path}" for path in last_frame),
            result.last_output,
            hung=result.ending == "hung",
        )


def _intruder(result: TorchImport) -> str | None:
    """Return the user's own file or folder that took the place of torch, or of a module that it imports."""
    if result.origin:
        package = os.path.dirname(result.origin)
        is_package = os.path.basename(result.origin).startswith("__init__.")
        if result.is_another_module or (is_package and os.path.dirname(package) == result.folder):
            return package if is_package else result.origin
    named = [*FRAME.findall(result.stack), *re.findall(r"\((.+?\.py)\)", result.error)]
    return next((path for path in named if os.path.dirname(path) == result.folder), None)
