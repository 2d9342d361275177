"""What NVIDIA says to do about each Xid and each recovery action of the driver.

The facts are those of its Xid catalogue, https://docs.nvidia.com/deploy/xid-errors, for Ampere and later.
"""

from __future__ import annotations

import enum
from typing import NamedTuple


class Action(enum.Enum):
    """What it takes to make a GPU usable again, the least first. Each value ends the sentence "NVIDIA's action is"."""

    NONE = "none"
    FIX_THE_PROGRAM = "to start the program again"
    RECOVER_IMEX = "to recover the IMEX domain"
    RESET_WHEN_CONVENIENT = "a reset when that is convenient"
    RESET = "a reset"
    REBOOT = "a reboot"
    POWER_CYCLE = "to restart the machine"
    REPLACE = "a reset, and then its support"

    @property
    def level(self) -> int:
        """Its place in that order."""
        return list(Action).index(self)

    @property
    def is_about_the_hardware(self) -> bool:
        return self.level >= Action.RESET_WHEN_CONVENIENT.level

    @property
    def is_urgent(self) -> bool:
        """Whether the GPU can't be used until then."""
        return self.level >= Action.RESET.level


class Fault(NamedTuple):
    """What an Xid or NVML shows to be wrong with a GPU, as the end of a sentence, and what to do about it."""

    text: str
    action: Action


NVLINK_5_XIDS = range(144, 151)
"""Their lines say Fatal or Nonfatal."""
MEMORY_XIDS = (48, 94, 95)
RECOVER_IMEX_DOMAIN = 5
XIDS = {
    **dict.fromkeys((11, 25, 32, 69, 80), Fault("the GPU was sent invalid work", Action.FIX_THE_PROGRAM)),
    **dict.fromkeys(
        (37, 38, 44, 66, 67, 93, 106, 107, 121, 137, 141, 152, 153, 157, 160, 161),
        Fault("an error that doesn't stop the GPU", Action.NONE),
    ),
    13: Fault("a graphics exception", Action.FIX_THE_PROGRAM),
    31: Fault("a memory page fault", Action.FIX_THE_PROGRAM),
    43: Fault("the GPU stopped a program's work", Action.FIX_THE_PROGRAM),
    45: Fault("clean-up after another error, or a kill", Action.NONE),
    46: Fault("the GPU stopped processing", Action.RESET),
    48: Fault("a double-bit ECC error", Action.RESET),
    62: Fault("a microcontroller halted", Action.RESET),
    63: Fault("a memory row is to be remapped", Action.NONE),
    64: Fault("a memory row could not be remapped", Action.REPLACE),
    74: Fault("an NVLink error", Action.RESET),
    79: Fault("the GPU fell off the bus", Action.POWER_CYCLE),
    92: Fault("many single-bit ECC errors", Action.NONE),
    94: Fault("a contained memory error", Action.RESET_WHEN_CONVENIENT),
    95: Fault("an uncontained memory error", Action.RESET),
    109: Fault("a context switch timed out", Action.RESET),
    110: Fault("a security fault", Action.RESET),
    119: Fault("the GPU's firmware did not answer", Action.RESET),
    120: Fault("an error in the GPU's firmware", Action.RESET),
    136: Fault("link training failed", Action.RESET),
    140: Fault("an unrecovered ECC error", Action.RESET),
    143: Fault("the GPU failed to start", Action.RESET),
    **dict.fromkeys(NVLINK_5_XIDS, Fault("a fatal NVLink error", Action.RESET)),
    155: Fault("an NVLink error that software caused", Action.RESET),
    156: Fault("a part of the GPU was retired", Action.RESET),
    158: Fault("a fatal timeout", Action.RESET),
}
# By NVML's numbers. With 4 the GPU goes on working, with less of its memory.
RECOVERY_ACTIONS = {
    0: Action.NONE,
    1: Action.RESET,
    2: Action.REBOOT,
    3: Action.RESET,
    RECOVER_IMEX_DOMAIN: Action.RECOVER_IMEX,
    6: Action.REBOOT,
    7: Action.REBOOT,
}


def recovery_action(number: int) -> Action:
    """Return the action for one of NVML's numbers."""
    return RECOVERY_ACTIONS.get(number, Action.RESET_WHEN_CONVENIENT)


def meaning_of(xid: int, is_nonfatal: bool = False, recovery: int | None = None) -> Fault | None:
    """Return what an Xid means, if that is known. `recovery` is the action that Xid 154 names."""
    if recovery is not None:
        return Fault("the driver asks for a recovery", recovery_action(recovery))
    if is_nonfatal:
        return Fault("an NVLink error that was not fatal", Action.NONE)
    return XIDS.get(xid)
