"""The ways in which a log numbers a process, and when such a number is known to be the global rank."""

from __future__ import annotations

import enum
import sys
from typing import NamedTuple


class RankKind(enum.Enum):
    """What a process's number counts. Each value is the noun that a report uses."""

    GLOBAL = "rank"
    LOCAL = "local rank"
    """Within one node, or the index that `multiprocessing.spawn` gave."""
    TASK = "task"
    """srun's, which is a whole node's if each task runs torchrun."""
    GROUP = "group rank"
    """Within one process group, which need not be the default one."""


class RankId(NamedTuple):
    """A process, as one line of a log numbers it."""

    kind: RankKind
    number: int

    def __str__(self) -> str:
        return f"{self.kind.value} {self.number}"


class RankNumbering:
    """Learns from the lines of one log that give a process two numbers how those relate to global ranks."""

    def __init__(self) -> None:
        self.highest = -1
        """The highest global rank seen."""
        self.lowest = sys.maxsize
        self._offsets: dict[RankKind, set[int]] = {RankKind.LOCAL: set(), RankKind.TASK: set()}
        self._has_several_tasks = False

    @property
    def seen(self) -> range:
        """From the lowest global rank seen to the highest."""
        return range(self.lowest, self.highest + 1)

    def learn(self, global_rank: int, other: RankId) -> None:
        """Note that `other` is a number of the process with this global rank."""
        self.highest, self.lowest = max(self.highest, global_rank), min(self.lowest, global_rank)
        offsets = self._offsets.get(other.kind)
        if offsets is not None and len(offsets) < 2:  # Two already show that there is no one rule.
            offsets.add(global_rank - other.number)
        if other.kind is RankKind.TASK and other.number:
            self._has_several_tasks = True

    def resolve(self, rank: RankId) -> RankId:
        """The process's global rank if the log shows it, and otherwise `rank` itself."""
        offsets = self._offsets.get(rank.kind, set())
        # A node's ranks are consecutive. Task 0 holds rank 0 however many ranks a task has, so it alone shows nothing.
        if rank.kind is RankKind.LOCAL and len(offsets) == 1:
            return RankId(RankKind.GLOBAL, rank.number + min(offsets))
        if rank.kind is RankKind.TASK and offsets == {0} and self._has_several_tasks:
            return RankId(RankKind.GLOBAL, rank.number)
        return rank
