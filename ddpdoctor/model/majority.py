"""Says which ranks, nodes or GPUs differ from the rest."""

from __future__ import annotations

from collections import Counter
from typing import Hashable, Mapping, TypeVar

Member = TypeVar("Member")


def odd_ones_out(values: Mapping[Member, Hashable], group_size: int = 0) -> list[Member]:
    """The members whose value differs from the value of more than half of the group. Without such a majority, nobody.

    `group_size` is for a group with further members, whose values are unknown.
    """
    for usual, votes in Counter(values.values()).most_common(1):
        if 2 * votes > max(group_size, len(values)):
            return [member for member, value in values.items() if value != usual]
    return []
