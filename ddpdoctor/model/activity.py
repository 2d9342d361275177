"""What `ddpdoctor run` sees of the job while it runs."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Mapping, Optional, Tuple

from ddpdoctor.model.facts import Section
from ddpdoctor.model.problem import Location
from ddpdoctor.model.serialize import UNSAVED


@dataclass(frozen=True)
class Firing:
    """One place at which a Patch changed what the job did."""

    patch: str
    call: str
    """What the patch said that it changed, such as "init_process_group"."""
    location: Optional[Location] = None
    """The innermost line of the user's own code."""
    through: Tuple[str, ...] = ()
    """The import names of the installed packages between that line and torch, innermost first."""
    details: Mapping[str, Any] = field(default_factory=dict)
    """Whatever else the patch told."""
    called: str = ""
    """The installed module that the user's line called into, such as "lightning.fabric.fabric"."""


@dataclass(frozen=True)
class OneProcess:
    """A job that runs as a world of one, though something asked for more."""

    asked: int
    asked_by: str
    """A launcher's flag, or a variable that a launcher sets."""
    launcher: Optional[str] = None
    location: Optional[Location] = None
    """Where the code made its process group."""


@dataclass(frozen=True)
class PythonpathUse:
    """A line of a script that gives PYTHONPATH a default or uses it as a path, and so minds the hook being on it."""

    path: str
    line: int
    text: str
    is_a_default: bool


@dataclass(frozen=True)
class JobActivity(Section, id="activity"):
    """The section `activity`, which checks with `scope="run"` judge while the job runs and after its end."""

    fix: bool = False
    """Whether `--fix` was given."""
    examined: bool = False
    """Whether the doctor has examined the job, before its start or from inside it."""
    exit_code: Optional[int] = None
    """None while the job runs."""
    hook_saw_torch: bool = False
    """Whether any Python that loaded the hook has imported torch."""
    unhooked: Tuple[str, ...] = ()
    """The programs of the job's Pythons that didn't load the hook, such as "python -I train.py"."""
    fired: Tuple[Firing, ...] = ()
    group_made_through: Tuple[str, ...] = ()
    """The import names of the installed packages through which the job called `init_process_group`."""
    one_process: Optional[OneProcess] = None
    hook_is_on_pythonpath: bool = False
    """Whether the command's shell, if it has one, saw the hook there."""
    is_wrapped: bool = field(default=False, metadata=UNSAVED)
    """Whether the command is a wrapper, such as a shell script, and not Python or torchrun itself."""
    pythonpath_uses: Tuple[PythonpathUse, ...] = field(default=(), metadata=UNSAVED, repr=False)
    """Those found before the start kept the hook off PYTHONPATH."""
    scripts: Mapping[str, str] = field(default_factory=dict, metadata=UNSAVED, repr=False)
    """The text of each script that the command or one of its processes named, by path."""
