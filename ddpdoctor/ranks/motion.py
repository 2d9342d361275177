"""Tells from a series of samples of a process whether it advances, works or is blocked."""

from __future__ import annotations

import re
from collections import Counter
from typing import Callable, Literal, NamedTuple, Sequence

from ddpdoctor.model.ranks import WAITS_FOR_RANKS, GpuView, Motion, StackSummary
from ddpdoctor.model.samples import Dump, Sample
from ddpdoctor.ranks.places import Stack, place_of, users_frames
from ddpdoctor.ranks.sources.work import Work

BUSY_SHARE_OF_A_CPU = 0.05
BUSY_BYTES_PER_SECOND = 100_000
MEMORY_NOISE_BYTES = 4 * 1024 * 1024
MAX_PLACES_OF_A_WAIT = 3
"""A loop that polls is seen on a few lines at most."""
MIN_SAMPLES_FOR_A_SHARE = 8
SELDOM, MOSTLY = 0.15, 0.7
COMPUTE_TOO = ("backward", "DDP's forward", "DDP's constructor", "")
"""The calls in which a rank may be computing, and not yet waiting."""
WAITS_FOR_A_THREAD = re.compile(r"concurrent/futures/|:(?:join|get|_bootstrap)$")
"""The frames that wait for another thread, and the one with which such a thread's own stack starts."""


class Measured(NamedTuple):
    """What was measured of a process that has not advanced."""

    place: StackSummary
    dumps: Sequence[Dump]
    work: Work
    is_busy: bool
    """It uses a CPU."""
    gpu_use: str
    may_wait_on_gpu: bool


# The first rule that holds decides, and without one the process is still.
MOTION_RULES: Sequence[tuple[str, Motion, Callable[[Measured], bool]]] = (
    ("imports in the rendezvous", "working", lambda seen: _imports_in_the_rendezvous(seen)),
    ("the store retries and logs", "still", lambda seen: seen.place.activity == "rendezvous"),
    ("its GPU computes", "working", lambda seen: seen.gpu_use == "computing"),
    ("sleeps or polls in a collective", "still", lambda seen: _only_waits_in_a_collective(seen)),
    ("moves data", "working", lambda seen: seen.place.activity != "collective" and moves_data(seen.work)),
    ("busy on several lines", "working", lambda seen: seen.is_busy and not _is_on_one_line(seen.dumps)),
    ("CUDA spins while it waits", "unknown", lambda seen: seen.is_busy and seen.may_wait_on_gpu),
    ("keeps the GIL", "spinning", lambda seen: seen.is_busy and all(dump.holds_gil for dump in seen.dumps)),
    ("busy in native code", "working", lambda seen: seen.is_busy),
    ("its descendants work", "working", lambda seen: _descendants_are_busy(seen.work)),
    ("on more lines than a poll", "working", lambda seen: _count_places(seen.dumps) > MAX_PLACES_OF_A_WAIT),
)


def has_advanced(before: Sample, after: Sample) -> bool:
    """Whether a rank got through a rendezvous, or into or through a collective, between two samples."""
    old, new = before.counters, after.counters
    if None not in (before.counts, after.counts) and before.counts != after.counts:
        return True
    gloo_woke = None not in (old.gloo_wakeups, new.gloo_wakeups) and old.gloo_wakeups != new.gloo_wakeups
    if gloo_woke and not _kept_the_gil(before, after):  # A thread that waits for the GIL wakes to ask again.
        return True
    if before.dump is None or after.dump is None:
        return False
    first, second = place_of(before.dump.stack), place_of(after.dump.stack)
    if first.activity == "rendezvous" and second.activity != "rendezvous":
        return True
    if "collective" not in (first.activity, second.activity):
        return False
    if (first.call, first.location) != (second.call, second.location):
        # With counts that don't move, a backward pass or a call that returns at once was only passed through.
        return before.counts is None or first.is_point_to_point or second.is_point_to_point
    # On a CPU the main thread sleeps until its collective is done. On a GPU it may poll.
    return old.wakeups != new.wakeups and before.counts is None and not new.uses_cuda


def _kept_the_gil(before: Sample, after: Sample) -> bool:
    """Whether one call held the GIL from one sample to the next. A page fault can put its thread to sleep meanwhile."""
    dumps = [sample.dump for sample in (before, after) if sample.dump]
    has_stayed = before.counters.wakeups == after.counters.wakeups or (len(dumps) == 2 and _is_on_one_line(dumps))
    return has_stayed and all(dump.holds_gil for dump in dumps)


def usual_stack(samples: Sequence[Sample]) -> Stack | None:
    """The stack that was seen most often, and of equals the latest."""
    seen = Counter(sample.dump.stack for sample in reversed(samples) if sample.dump)
    return seen.most_common(1)[0][0] if seen else None


def motion_of(
    samples: Sequence[Sample],
    work: Work,
    place: StackSummary | None,
    may_wait_on_gpu: bool = False,
    gpu: GpuView | None = None,
) -> Motion:
    """Judge a process that has not advanced. `place` is that of its usual stack.

    This says what the thread that is followed does. A rank that is "still" may yet have `signs_of_life`.
    """
    dumps = [sample.dump for sample in samples if sample.dump]
    is_busy = _cpu_seconds(work, place) > BUSY_SHARE_OF_A_CPU * work.seconds
    if not work.seconds:
        return "unknown"
    if place is None:
        return "unknown" if is_busy else "still"
    gpu_use = gpu.use if gpu else "unknown"
    has_an_idle_gpu = gpu_use == "idle" and place.activity == "code"
    seen = Measured(place, dumps, work, is_busy, gpu_use, may_wait_on_gpu and not has_an_idle_gpu)
    return next((motion for _, motion, holds in MOTION_RULES if holds(seen)), "still")


def share_of_waits(samples: Sequence[Sample]) -> Literal["seldom", "often", "mostly"] | None:
    """How much of its time a rank on a CPU sleeps in collectives. Waits for one other rank are a pipeline's own."""
    seen = [(place_of(sample.dump.stack), sample.counters) for sample in samples if sample.dump]
    if len(seen) < MIN_SAMPLES_FOR_A_SHARE or any(place.is_point_to_point for place, _ in seen):
        return None
    waits = [place.activity in WAITS_FOR_RANKS and not counters.main_is_running for place, counters in seen]
    share = sum(waits) / len(waits)
    return "seldom" if share <= SELDOM else "mostly" if share >= MOSTLY else "often"


def _is_on_one_line(dumps: Sequence[Dump]) -> bool:
    return len({dump.stack for dump in dumps}) == 1


def _count_places(dumps: Sequence[Dump]) -> int:
    return len({tuple(users_frames(dump.stack)) for dump in dumps})


def _imports_in_the_rendezvous(seen: Measured) -> bool:
    is_importing = any("importlib._bootstrap" in frame.path for dump in seen.dumps for frame in dump.stack)
    return seen.place.activity == "rendezvous" and seen.is_busy and is_importing


def _only_waits_in_a_collective(seen: Measured) -> bool:
    """Some backends poll, and so keep a CPU busy on one line."""
    computes = seen.is_busy and (seen.place.call in COMPUTE_TOO or not _is_on_one_line(seen.dumps))
    return seen.place.activity == "collective" and not computes


def _cpu_seconds(work: Work, place: StackSummary | None) -> float:
    """The CPU time of the thread that is followed, and of all others if its stack may be waiting for them."""
    if place is None or place.activity in ("code", "compiling"):
        return work.cpu_seconds
    frames = (f"{frame.path}:{frame.function}".replace("\\", "/") for frame in (*place.stack[:1], *place.stack[-4:]))
    return work.cpu_seconds if any(map(WAITS_FOR_A_THREAD.search, frames)) else work.main_cpu_seconds


def moves_data(work: Work) -> bool:
    """Whether it moves more data than polling or logging does."""
    has_grown = work.memory_growth > MEMORY_NOISE_BYTES
    return has_grown or work.file_bytes + work.socket_bytes > BUSY_BYTES_PER_SECOND * work.seconds


def _descendants_are_busy(work: Work) -> bool:
    computes = work.descendants_cpu_seconds > BUSY_SHARE_OF_A_CPU * work.seconds
    return computes or work.descendants_bytes > BUSY_BYTES_PER_SECOND * work.seconds
