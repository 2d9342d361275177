"""Reads from NCCL's log which transports it chose."""

from __future__ import annotations

import contextlib
import ctypes
import re

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

CHANNEL = r"NCCL INFO (?:Channel|Ring) \d.* via (P2P|SHM|direct shared memory|NET/[\w -]*\w)(\S*)"
NVLS_CHANNELS = r"NCCL INFO .* [1-9]\d* nvls channels"
NETWORK = r"NCCL INFO Using network (\S.{0,60})"
NO_VERBS_LIBRARY = "Failed to open libibverbs"


def transports_in_log(log: str) -> list[str]:
    """Return the transports that NCCL's log names, such as P2P, NVLS or NET/IB with GPUDirect."""
    chosen = {
        kind.replace("direct shared memory", "SHM") + (" with GPUDirect" if "GDRDMA" in rest else "")
        for kind, rest in re.findall(CHANNEL, log)
    }
    return sorted(chosen | ({"NVLS"} if re.search(NVLS_CHANNELS, log) else set()))


def tell_transports(tell: Callable[..., None], device: Any) -> None:
    """Tell the transports in this rank's output, which doesn't itself leave its node.

    NCCL logs through C's buffered stdout, so that is flushed first.
    """
    ctypes.CDLL(None).fflush(None)
    with contextlib.suppress(OSError), open("/proc/self/fd/1", errors="replace") as output:
        log = output.read()
        network = re.search(NETWORK, log)
        tell(
            network=network and network[1], transports=transports_in_log(log), lacks_libibverbs=NO_VERBS_LIBRARY in log
        )
