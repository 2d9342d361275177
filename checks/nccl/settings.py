"""NCCL settings that are misspelt, renamed or in a form that NCCL doesn't read."""

from __future__ import annotations

import re
from typing import Iterator, Mapping, NamedTuple

from ddpdoctor import (
    Case,
    Change,
    Facts,
    Finding,
    Interpreter,
    Problem,
    Remedy,
    Signature,
    check,
    release,
)

from ..facts.env import MIN_LIKENESS_OF_A_TYPO, Variables
from ..facts.nccl_config import NcclSettings, Setting
from ..network.socket_ifname import nccl_interface_findings
from .known_names import NCCL_NAMES, OLD_TORCH_NAMES, OTHERS_NAMES, TORCH_NAMES

FIRST_TORCH_WITH_NEW_NAMES = (2, 2)
NAMES_BEFORE_2_2 = {f"TORCH_{name}": name for name in OLD_TORCH_NAMES}
INVENTED_TIMEOUTS = ("NCCL_TIMEOUT", "NCCL_SOCKET_TIMEOUT", "TORCH_NCCL_TIMEOUT")
# The default NCCL backend of these releases has neither a heartbeat monitor nor the old backend's checks.
TORCHES_WITH_A_BARE_NCCL2 = ((2, 15), (2, 16))
OF_THE_OLD_BACKEND = {
    "TORCH_NCCL_NAN_CHECK": "; TORCH_DIST_NAN_CHECK=1 takes its place",
    "TORCH_NCCL_DESYNC_DEBUG": "",
    "TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC": "",
    "TORCH_NCCL_ENABLE_MONITORING": "",
    "TORCH_NCCL_DEBUG_INFO_PIPE_FILE": "",
}
SWITCH_WORDS = {"true": "1", "yes": "1", "on": "1", "false": "0", "no": "0", "off": "0"}


def fix_nccl_settings(case: Case) -> Iterator[Remedy]:
    """Advise changing the variables, and editing the files that hold the other settings.

    Details: `env`, the Change's variables; `advice`, its summary; `files`, the paths of those files.
    """
    if not case.details:
        yield Remedy("correct or remove the setting, in the environment or in nccl.conf.")
    if case.details.get("env"):
        yield Remedy(case.details["advice"], change=Change(env=case.details["env"]))
    for file in dict.fromkeys(case.details.get("files", ())):
        yield Remedy(f"edit {file}. Each line is NAME=value, with no export, quotes, spaces or comment after it.")


NCCL_SETTING_IGNORED = Problem(
    code="nccl-setting-ignored",
    title="An NCCL setting has no effect",
    why="Neither NCCL nor torch complains of a name or a value that it doesn't know.",
    remedies=fix_nccl_settings,
)
NCCL_SETTING_RENAMED = Problem(
    code="nccl-setting-renamed",
    title="An NCCL setting has a newer name",
    why="torch 2.2 put TORCH_ before the settings that it reads itself. The old names still work, with a warning.",
    remedies=fix_nccl_settings,
)
NCCL_NET_UNAVAILABLE = Problem(
    code="nccl-net-unavailable",
    title="NCCL can't use the network that it was told to",
    why="With NCCL_NET set, NCCL tries no other network if the adapter or the plug-in of that name is missing.",
    signatures=[
        "Failed to initialize any NET plugin",
        Signature(r"Error: network [\w-]{1,30} not found\.", "Error: network IB not found."),
    ],
    remedies=[
        Remedy("leave the choice to NCCL. See that nccl.conf doesn't set it.", change=Change(env={"NCCL_NET": None})),
        Remedy("if the job needs that network, install its plug-in or driver where the job runs."),
    ],
    stage="process-group",
)


class BadSetting(NamedTuple):
    """A setting that has no effect, with the variables that would have the one that was meant."""

    name: str
    why: str
    correction: Mapping[str, str] = {}
    is_certain: bool = True


def _judge_setting(name: str, setting: Setting, torch: tuple[int, ...]) -> BadSetting | None:
    """Return what is wrong with one setting under this release of torch, or None."""
    if name in INVENTED_TIMEOUTS:
        return BadSetting(name, "is read by neither NCCL nor torch; the timeout is an argument of init_process_group")
    if name in NCCL_NAMES:
        digit = SWITCH_WORDS.get(setting.value.lower()) if name.endswith(("_DISABLE", "_ENABLE")) else None
        why = f"is {setting.value!r}, and NCCL reads only numbers there"
        return BadSetting(name, why, {name: digit}) if digit else None
    if name not in TORCH_NAMES and name not in OLD_TORCH_NAMES:
        return None if OTHERS_NAMES.fullmatch(name) else _unknown_setting(name, setting.value)
    if setting.file:
        return BadSetting(name, "is torch's setting, and only NCCL reads that file")
    old_name = NAMES_BEFORE_2_2.get(name)
    if old_name and () < torch < FIRST_TORCH_WITH_NEW_NAMES:
        return BadSetting(name, f"is {old_name} before torch 2.2", {old_name: setting.value})
    return None


def _unknown_setting(name: str, value: str) -> BadSetting:
    """Describe a name that nothing is known to read, with the name that was probably meant."""
    from difflib import get_close_matches

    known = NCCL_NAMES | TORCH_NAMES
    spellings = (re.sub("^TORCH_", "", name), f"TORCH_{name}", name.upper())
    meant = [spelling for spelling in spellings if spelling in known]
    meant = meant or get_close_matches(name, sorted(known), n=1, cutoff=MIN_LIKENESS_OF_A_TYPO)
    if meant:
        return BadSetting(name, f"doesn't exist; {meant[0]} does", {meant[0]: value})
    return BadSetting(name, "is unknown to NCCL up to 2.32, though a plug-in or a later release may read it", {}, False)


def _settings_of_the_old_backend(facts: Facts, torch: tuple[int, ...]) -> list[BadSetting]:
    """Return the settings that are on, and that the NCCL backend of this torch doesn't read."""
    variables = facts[Variables].values
    keeps_the_old = torch[:2] == (2, 15) and variables.get("TORCH_DIST_USE_NCCL2") == "0"
    if torch[:2] not in TORCHES_WITH_A_BARE_NCCL2 or keeps_the_old:
        return []
    return [
        BadSetting(name, f"is read only by torch's NCCL backend from before 2.15{instead}", is_certain=False)
        for name, instead in OF_THE_OLD_BACKEND.items()
        if variables.get(name, "0") != "0"
    ]


@check("nccl.names")
def settings_are_read(facts: Facts) -> Iterator[Finding]:
    """Every NCCL setting has a name and a form that NCCL or torch reads."""
    nccl, torch = facts[NcclSettings], release(facts[Interpreter].packages.get("torch", "")) or ()
    judged = [_judge_setting(name, setting, torch) for name, setting in nccl.settings.items()]
    judged += _settings_of_the_old_backend(facts, torch)
    bad_settings = [bad for bad in judged if bad and not _is_also_set_correctly(bad, nccl)]
    if bad_settings or nccl.bad_lines:
        yield _ignored(sorted(bad_settings, key=lambda bad: not bad.is_certain), nccl)
    if torch >= FIRST_TORCH_WITH_NEW_NAMES:
        yield from _renamed(nccl)


def _is_also_set_correctly(bad: BadSetting, nccl: NcclSettings) -> bool:
    """Whether the right name is set beside the wrong name, as scripts do that serve several releases."""
    return any(name != bad.name and name in nccl.settings for name in bad.correction)


def _ignored(bad_settings: list[BadSetting], nccl: NcclSettings) -> Finding:
    sentences = [f"{place} is not a plain NAME=value." for place in nccl.bad_lines]
    files = list(nccl.bad_files)
    env: dict[str, str | None] = {}
    for bad in bad_settings:
        setting = nccl.settings[bad.name]
        sentences.append(f"{bad.name}{setting.origin} {bad.why}.")
        if bad.is_certain and setting.file:
            files.append(setting.file)
        elif bad.is_certain:
            env.update({bad.name: None, **bad.correction})
    # Frameworks do read some of the names that NCCL lacks, so a variable is a warning only if it has a correction.
    matters = files or any(bad.correction for bad in bad_settings)
    report = NCCL_SETTING_IGNORED.warning if matters else NCCL_SETTING_IGNORED.info
    return report(*sentences, env=env, files=files, advice="correct the settings.")


def _renamed(nccl: NcclSettings) -> Iterator[Finding]:
    variables = [name for name, setting in nccl.settings.items() if not setting.file]
    old = [name for name in variables if name in OLD_TORCH_NAMES and f"TORCH_{name}" not in nccl.settings]
    if old:
        env = {**dict.fromkeys(old), **{f"TORCH_{name}": nccl.value(name) for name in old}}
        sentences = [f"{name} is now TORCH_{name}." for name in old]
        yield NCCL_SETTING_RENAMED.info(*sentences, env=env, advice="use the new names.")


@check("network.nccl-conf")
def interface_in_the_file_exists(facts: Facts) -> Iterator[Finding]:
    """NCCL_SOCKET_IFNAME in nccl.conf matches an interface."""
    if any(setting.file for setting in facts[NcclSettings].settings.values()):
        yield from nccl_interface_findings(facts, in_a_file=True)
