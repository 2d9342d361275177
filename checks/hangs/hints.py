"""What source text and names suggest about ranks that were measured to wait.

A hint words a finding, chooses between two sides that disagree, or keeps a rank from being named. None makes an error.
"""

from __future__ import annotations

import re
from typing import Sequence

from ddpdoctor.model.ranks import SeenRank, StackSummary

TRAINING_STEP = ("backward", "DDP's forward")
NAMES_A_GROUP = re.compile(r"(?i)group|\bpg\b|mesh")
WRITTEN_ON_TWO_LINES = re.compile(r"barrier|broadcast|scatter|gather|reduce$|new_group")
"""The calls that one rank often makes from another line than the rest."""
BLOCKS_ON_A_GPU = re.compile(r"barrier|object")


def is_in_a_loop(rank: SeenRank) -> bool:
    place = rank.state.place
    return place is not None and (place.call in TRAINING_STEP or any(frame.loops for frame in place.stack))


def has_left_the_loop(one: StackSummary | None, other: StackSummary | None) -> bool:
    """Whether `one` is past the end of a loop that `other` is still in."""
    if one is None or other is None:
        return False
    for past, inside in zip(one.stack, other.stack):
        if past.file_and_line != inside.file_and_line:
            if past.function == inside.function and any(past.line > last for _, last in inside.loops):
                return True
            break
    return other.call in TRAINING_STEP and one.call == "destroy_process_group"


def may_be_right(odd: StackSummary, usual: StackSummary, is_uneven: bool) -> bool:
    """Whether a rank may rightly wait elsewhere than most. Stacks show neither a call's group nor a send's peer."""
    if odd.is_point_to_point or usual.is_point_to_point:
        return True
    if not is_uneven and NAMES_A_GROUP.search(odd.source) and not NAMES_A_GROUP.search(usual.source):
        return True  # It may wait there for a member that skipped the call.
    return odd.call == usual.call != "all_reduce" and bool(WRITTEN_ON_TWO_LINES.search(odd.call))


def may_wait_for_a_gpu(dumped: Sequence[SeenRank], waiting: Sequence[SeenRank]) -> bool:
    """Whether ranks on plain lines may be waiting for their GPUs: the others are in calls that block on NCCL too."""
    calls = (rank.state.place.call if rank.state.place else "" for rank in waiting)
    return all(rank.state.activity == "code" for rank in dumped) and all(map(BLOCKS_ON_A_GPU.search, calls))
