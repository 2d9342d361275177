"""NCCL's settings, from the environment and from nccl.conf."""

from __future__ import annotations

import os
import re
import sys
from dataclasses import dataclass, field
from typing import Mapping, Sequence

from ddpdoctor import UNSAVED, Context, EnvVar, Facts, Section, probe, release

from .env import Variables, reportable, without_strays
from .torch_build import TorchBuild
from .torch_devices import Devices

NCCL_VARIABLES = EnvVar(r"NCCL_\w+", read_after_import=True)
"""NCCL reads its settings when the first communicator is made."""
SYSTEM_FILE = "/etc/nccl.conf"
LINE = re.compile(r"((?:TORCH_)?NCCL_\w+)=(.*)", re.DOTALL)
P2P_OFF = {"NCCL_P2P_DISABLE": ("1",), "NCCL_P2P_LEVEL": ("LOC", "0")}
FIRST_TO_READ_CONF_FILE = (2, 23)
FIRST_TO_READ_HOME = FIRST_TO_DROP_CARRIAGE_RETURNS = (2, 30)


@dataclass(frozen=True)
class Setting:
    """The value of one of NCCL's settings, and where it was set."""

    value: str
    file: str = ""
    """Empty for the environment."""

    @property
    def origin(self) -> str:
        """Words to put after the setting's name, such as " in /etc/nccl.conf"."""
        return f" in {self.file}" if self.file else ""


@dataclass(frozen=True)
class NcclSettings(Section, id="nccl"):
    """The settings that NCCL would see."""

    settings: Mapping[str, Setting] = field(default_factory=dict)
    """The value of each that wins."""
    bad_lines: tuple[str, ...] = ()
    """Where a file has a line that NCCL doesn't read as it was meant."""
    bad_files: tuple[str, ...] = field(default=(), metadata=UNSAVED)
    """The files with those lines."""

    def value(self, name: str) -> str:
        """Return a setting's value, or "" if it is not set."""
        return self.settings[name].value if name in self.settings else ""

    def comparable(self) -> Mapping[str, str]:
        from_files = Variables({name: setting.value for name, setting in self.settings.items() if setting.file})
        return {f"{name} in nccl.conf": value for name, value in from_files.comparable().items()}


def read_settings(variables: Mapping[str, str], files: Sequence[str], nccl: tuple[int, ...] = ()) -> NcclSettings:
    """Read the settings as this release of NCCL does: the environment wins, then the first line that names one.

    Nothing is trimmed or unquoted, except that recent releases take Windows line endings.
    """
    settings = {name: Setting(value) for name, value in variables.items() if LINE.fullmatch(f"{name}=")}
    line_end = r"\r?\n" if nccl >= FIRST_TO_DROP_CARRIAGE_RETURNS else r"\n"
    bad_lines, bad_files = [], []
    for file in files:
        try:
            with open(file, encoding="utf-8", errors="replace", newline="") as opened:
                lines = re.split(line_end, opened.read(1024**2))
        except OSError:
            continue
        for number, line in enumerate(lines, 1):
            found = LINE.fullmatch(line)
            if found:
                settings.setdefault(found[1], Setting(reportable(found[1], found[2]), file))
            if "NCCL_" in line and not line.lstrip().startswith("#") and not (found and _is_clean(found[2])):
                bad_lines.append(f"{file}, line {number}")
                bad_files.append(file)
    return NcclSettings(settings, tuple(bad_lines), tuple(bad_files))


def _is_clean(value: str) -> bool:
    return value == without_strays(value) and " #" not in value


@probe(NcclSettings)
def probe_settings(context: Context) -> NcclSettings:
    """Read the environment, then the user's nccl.conf, then the system's."""
    variables = context.facts[Variables].values
    named, home, listed_home = variables.get("NCCL_CONF_FILE"), os.environ.get("HOME"), _home_in_password_file()
    in_home, in_listed_home = (folder and os.path.join(folder, ".nccl.conf") for folder in (home, listed_home))
    if not any(file and os.path.exists(file) for file in (named, in_home, in_listed_home, SYSTEM_FILE)):
        return read_settings(variables, [])  # With no file to choose, there is no need to wait for torch.
    nccl = nccl_release(context.facts)
    if named and not is_before(nccl, FIRST_TO_READ_CONF_FILE):
        users_file: str | None = named
    else:
        users_file = in_listed_home if is_before(nccl, FIRST_TO_READ_HOME) else in_home
    return read_settings(variables, [users_file, SYSTEM_FILE] if users_file else [SYSTEM_FILE], nccl)


def _home_in_password_file() -> str | None:
    """Return the home that the system lists for this user. Under sudo and in containers it often isn't $HOME."""
    if sys.platform == "win32":
        return None
    import pwd

    try:
        return pwd.getpwuid(os.getuid()).pw_dir
    except KeyError:
        return None


def nccl_release(facts: Facts) -> tuple[int, ...]:
    """Return the release of the NCCL that torch loads or has built in, or () if that is unknown."""
    devices, build = facts.get(Devices), facts.get(TorchBuild)
    return release((devices and devices.nccl_version) or (build and build.nccl_version) or "") or ()


def is_before(nccl: tuple[int, ...], first: tuple[int, ...]) -> bool:
    """Whether a release of NCCL is older than `first`. An unknown one is taken for the newest."""
    return () < nccl < first


def settings_against_p2p(settings: NcclSettings) -> list[str]:
    """Return the names of the settings that turn off direct transfers between GPUs."""
    return [name for name, values in P2P_OFF.items() if settings.value(name).upper() in values]


def nccl_list_selects(value: str, name: str, port: int | None = None) -> bool:
    """Whether a list such as NCCL_SOCKET_IFNAME or NCCL_IB_HCA selects this interface, or this port of an adapter.

    The entries are prefixes, each with an optional :port. A leading ^ excludes them, and = makes them whole names.
    """
    excludes = value.startswith("^")
    value = value[1:] if excludes else value
    exact = value.startswith("=")
    entries = [(*entry.split(":"), "")[:2] for entry in (value[1:] if exact else value).split(",") if entry]
    listed = not entries or any(
        (name == prefix if exact else name.startswith(prefix)) and (port is None or number in ("", str(port)))
        for prefix, number in entries
    )
    return listed != excludes
