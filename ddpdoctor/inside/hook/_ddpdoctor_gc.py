"""Keeps the hook's thread from starting a garbage collection, and the job from noticing.

A collection there would run the job's finalizers in the wrong thread, and inside `sys._current_frames` it can deadlock
Python 3.11. Python has no switch for one thread, so the threshold of the whole process is raised while the hook's
thread works. The job's `gc.get_threshold` and `gc.set_threshold` deal only with the job's own value.

This module loads as Python starts, before the job can import those two by name.
"""

import gc

NEVER = (2**30,)

_get_threshold, _set_threshold = gc.get_threshold, gc.set_threshold
_thresholds = [_get_threshold()[0]]
"""The job's own threshold, and during a pause NEVER after it."""


def pause() -> None:
    """Start a pause. This allocates nothing that the collector counts."""
    _thresholds.extend(NEVER)
    _set_threshold(*NEVER)


def resume() -> None:
    """End the pause, if there is one."""
    del _thresholds[1:]
    _apply_thresholds()


def _apply_thresholds() -> None:
    """Set each in turn, so that the last holds. The loop runs in C, where no other thread can come between."""
    any(map(_set_threshold, _thresholds))


def get_threshold() -> "tuple[int, ...]":
    """Return the current collection thresholds."""
    return (_thresholds[0], *_get_threshold()[1:])


def set_threshold(*thresholds: int) -> None:
    """Set the collection thresholds."""
    _set_threshold(*thresholds)
    _thresholds[0] = int(thresholds[0])
    _apply_thresholds()


if __name__ == "_ddpdoctor_gc":
    vars(gc).update(get_threshold=get_threshold, set_threshold=set_threshold)
