"""Argument parsers that don't take the launcher's spelling of the local rank."""

from __future__ import annotations

import ast
import re
from typing import Iterator

from ddpdoctor import Case
from ddpdoctor.scan import Place, PythonSource, Source, scan_rule, text_of

from ..facts.torch_build import TorchBuild
from ..remedies.edits import EditedFile, Unsafe
from ..training.process_start import LOCAL_RANK_ARG
from ._places import Fault

LEGACY_LAUNCH = r"-m[\s\"',]+torch\.distributed\.launch(?!.*--use.env)"
OTHER_LAUNCHERS = r"\btorchrun\b|torch\.distributed\.run\b|\b(?:deepspeed|accelerate launch) |--use.env"
SPELLINGS = ("--local_rank", "--local-rank")
"""Before torch 2.0, and since."""
SCRIPTS = ("sh", "cmd", "powershell")


@scan_rule("scan.local-rank", cues=("--local_rank", "--local-rank"), probes=("torch",))
def parser_takes_the_launchers_spelling(source: Source, case: Case) -> Iterator[Place]:
    """The parser takes the spelling that this torch's torch.distributed.launch passes."""
    if not isinstance(source, PythonSource):
        return
    build = case.facts.get(TorchBuild)
    passed, other = SPELLINGS if build and build.release < (2,) else SPELLINGS[::-1]
    flags = [flag for call in source.calls("add_argument", "add_option", "click.option") for flag in call.args]
    is_lenient = "parse_known_args" in source.text
    if passed in map(text_of, flags) or (is_lenient and "LOCAL_RANK" in source.text):
        return
    if not source.project.mentions(LEGACY_LAUNCH) and source.project.mentions(OTHER_LAUNCHERS, *SCRIPTS):
        return  # The project's launchers pass no argument.
    torch = f"torch {build.version}" if build else "torch 2.0 and newer"
    fate = "ignores, so that every rank takes the default" if is_lenient else "rejects"
    reason = f"The torch.distributed.launch of {torch} passes {passed}, which a parser with only {other} {fate}."
    fault = Fault(LOCAL_RANK_ARG, "error" if build and _is_launched(source) else "warning", reason)
    for flag in flags:
        if text_of(flag) == other:
            yield fault.edited(source, flag, f"add {passed} as a second name of this option.", _add_spelling, passed)


def _add_spelling(file: EditedFile, flag: ast.expr, spelling: str) -> None:
    written = file.source.segment(flag)
    line = file.source.lines[flag.lineno - 1].encode()
    # In parentheses of its own, the name would become a tuple.
    if text_of(flag) not in written or re.search(rb"[(,]\s*\(\s*$", line[: flag.col_offset]):
        raise Unsafe
    file.replace(flag, f"{written}, {written.replace(text_of(flag), spelling)}")


def _is_launched(source: Source) -> bool:
    """Whether a script starts this file with torch.distributed.launch.

    A parser in a file that is no program itself serves whichever program imports it.
    """
    if not source.project.mentions(LEGACY_LAUNCH, *SCRIPTS):
        return False
    name = re.split(r"[/\\]", source.name)[-1] if "__main__" in source.text else ""
    scripts = (script.text for script in source.project.sources if script.kind in SCRIPTS and name in script.text)
    return any(re.search(LEGACY_LAUNCH, re.sub(r"[\\^`]\n", " ", text)) for text in scripts)
