"""Asks torch which devices it sees. This spoils a process for later forks, so it gets one of its own."""

from __future__ import annotations

from typing import Callable


def count_devices(tell: Callable[..., None]) -> int:
    import torch

    return int(torch.cuda.device_count()) if torch.cuda.is_available() else 0
