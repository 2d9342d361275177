"""What the sampler reads of a running process at one moment."""

from __future__ import annotations

from typing import Hashable, Mapping, NamedTuple

from ddpdoctor.model.frames import Frame


class ProcessCounters(NamedTuple):
    """What the system tells of a process. What it doesn't give is None."""

    is_stopped: bool
    wakeups: int | None = None
    """How often the main thread has gone to sleep."""
    gloo_wakeups: int | None = None
    """The same of Gloo's workers, which torch names from 2.4 on."""
    uses_cuda: bool = False
    main_is_running: bool = False


class Dump(NamedTuple):
    """The Python stacks of a process, each from the outermost frame in."""

    stack: tuple[Frame, ...]
    """The stack that tells most: the main thread's, unless that only waits for another thread."""
    holds_gil: bool | None = None
    is_running: bool | None = None
    numbers: Mapping[str, int] = {}
    """What its local variables say of its place in the job. No other variable is kept."""
    other_stacks: tuple[tuple[Frame, ...], ...] = ()


class Sample(NamedTuple):
    """One rank at one moment."""

    time: float
    """By the doctor's `time.monotonic()`."""
    counters: ProcessCounters
    dump: Dump | None = None
    """None if its stacks could not be read that time."""
    counts: Hashable = None
    """Its counts of collectives, where they are known. They change with each collective."""
