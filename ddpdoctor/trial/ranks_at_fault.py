"""Says which ranks of a failed trial are at fault. Naming none is better than naming one that only waited."""

from __future__ import annotations

import re
from typing import Callable, Iterable, Sequence

from ddpdoctor.model.trial import Rank, stage_order

OUTCOMES_BY_BLAME = ("wrong-sum", "crashed", "raised", "hung", "stopped", "passed")
SOLITARY_STAGES = ("import", "device")
"""The stages in which a rank waits for no other."""


def culprit_first(ranks: Iterable[Rank], extra_stages: Sequence[str] = ()) -> list[Rank]:
    """Sort ranks by how they ended, and then by how early. Equal ones keep their order."""
    return sorted(
        ranks, key=lambda rank: (OUTCOMES_BY_BLAME.index(rank.outcome), stage_order(rank.stage, extra_stages))
    )


def ranks_at_fault(culprits: Sequence[Rank], world_size: int, is_witness: Callable[[Rank], bool]) -> tuple[int, ...]:
    """The ranks that caused the failure, or none where the evidence doesn't single any out.

    `culprits` failed in the same way and stage, the earliest first. `is_witness` tells a rank that only reports a
    timeout or a lost connection.
    """
    if not culprits or culprits[0].rank < 0:
        return ()
    first = culprits[0]
    if first.stage in SOLITARY_STAGES:
        guilty = list(culprits)
    elif first.outcome == "wrong-sum":
        guilty = []  # Whoever spoilt the data, it is others that receive it.
    elif first.outcome in ("hung", "stopped"):
        guilty = [first] if len(culprits) == 1 else []  # Of several in one stage, some wait for the rest.
    else:
        # An error that comes later and is unlike the first may be an effect of it that no signature knows.
        by_error: dict[str, list[Rank]] = {}
        for rank in culprits:
            by_error.setdefault(re.sub(r"\d+", "", rank.error), []).append(rank)
        guilty = next((alike for alike in by_error.values() if not is_witness(alike[0])), [])
    is_everyone = len(guilty) == world_size
    return () if is_everyone else tuple(sorted(rank.rank for rank in guilty))
