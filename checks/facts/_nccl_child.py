"""Asks a real libnccl which interface it chooses. It needs no GPU, but can crash or hang, so it runs in a child."""

from __future__ import annotations

import ctypes
import os
import re
import tempfile
from typing import Callable

# These outrank nccl.conf. The empty file name sends the log to standard output, and spares a running job's own.
LOG_TO_STDOUT = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT,BOOTSTRAP", "NCCL_DEBUG_FILE": ""}
# NCCL starts CUDA to put a device's number in each line of its log, and with none visible can make no context.
# A plug-in may do anything as it loads, and the last two would open devices.
NOTHING_ELSE = {
    "CUDA_VISIBLE_DEVICES": "",
    "NCCL_ENV_PLUGIN": "none",
    "NCCL_NET_PLUGIN": "none",
    "NCCL_GDRCOPY_ENABLE": "0",
    "NCCL_IB_DISABLE": "1",
}
# An alias such as eth0:1 has a colon too, and always an IPv4 address. Old releases number their interfaces.
CHOSEN = r"Bootstrap ?: Using (?:\[0\])?(?:(\S+):([\d.]+\.\d+)|([^\s:]+):(\S+))<\d+>"
NONE_FOUND = "no socket interface found"


def ask(tell: Callable[..., None], library: str) -> dict[str, str | None]:
    """Return the interface and address that the library chooses, if any, and the settings by which it chose."""
    os.environ.update({**LOG_TO_STDOUT, **NOTHING_ELSE})
    libc = ctypes.CDLL(None)
    with tempfile.TemporaryFile() as output:
        os.dup2(output.fileno(), 1)
        # NCCL chooses first and checks its argument next. So without a buffer for the id it stops just short of
        # opening the socket on which it would wait for ranks.
        ctypes.CDLL(library).ncclGetUniqueId(None)
        libc.fflush(None)
        output.seek(0)
        log = output.read().decode(errors="replace")
    chosen = re.search(CHOSEN, log)
    if not chosen and NONE_FOUND not in log:
        raise RuntimeError("its log names no interface")
    interface, address = filter(None, chosen.groups()) if chosen else (None, None)
    # NCCL has copied nccl.conf into the C library's environment, which os.environ doesn't follow.
    libc.getenv.restype = ctypes.c_char_p
    ifname, family = (libc.getenv(name) or b"" for name in (b"NCCL_SOCKET_IFNAME", b"NCCL_SOCKET_FAMILY"))
    return {
        "interface": interface,
        "address": address,
        "ifname": ifname.decode(errors="replace"),
        "family": family.decode(errors="replace"),
    }
