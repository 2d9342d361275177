"""How many bytes each TCP connection has carried. A process's own I/O counters leave out `send` and `recv`.

Linux tells any user, through the netlink interface that `ss` reads: see sock_diag(7).
"""

from __future__ import annotations

import contextlib
import socket
import struct
import sys
from typing import Iterator

NETLINK_SOCK_DIAG = 4
SOCK_DIAG_BY_FAMILY = 20
DUMP_REQUEST = 0x301
INET_DIAG_INFO = 2
OPEN_STATES = 1 << 1 | 1 << 4 | 1 << 5 | 1 << 8
"""Established, and the three states in which one side has closed and the other may still send."""
REQUEST = struct.Struct("=IHH8xBBBxI48x")
"""An nlmsghdr and an inet_diag_req_v2."""
MESSAGE_HEADER = struct.Struct("=IH10x")
ATTRIBUTE_HEADER = struct.Struct("=HH")
SOCKET_INODE = struct.Struct("=68xI")
"""The inode that ends an inet_diag_msg."""
BYTE_COUNTS = struct.Struct("=120xQQ")
"""bytes_acked and bytes_received in a tcp_info."""


def bytes_by_socket() -> dict[int, int]:
    """The bytes sent and received on each connection of this network namespace, by its inode. Empty if unknown."""
    counts: dict[int, int] = {}
    for family in (socket.AF_INET, socket.AF_INET6):
        with contextlib.suppress(OSError, struct.error):
            for message in _connections(family):
                (inode,) = SOCKET_INODE.unpack_from(message)
                attributes = dict(_split(message[SOCKET_INODE.size :], ATTRIBUTE_HEADER))
                if INET_DIAG_INFO in attributes:
                    counts[inode] = sum(BYTE_COUNTS.unpack_from(attributes[INET_DIAG_INFO]))
    return counts


def _connections(family: int) -> Iterator[bytes]:
    """Yield the kernel's message on each connection."""
    if sys.platform != "linux":
        return
    wanted = (family, socket.IPPROTO_TCP, 1 << (INET_DIAG_INFO - 1), OPEN_STATES)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, NETLINK_SOCK_DIAG) as kernel:
        kernel.settimeout(1)
        kernel.send(REQUEST.pack(REQUEST.size, SOCK_DIAG_BY_FAMILY, DUMP_REQUEST, *wanted))
        while True:
            for kind, message in _split(kernel.recv(1 << 16), MESSAGE_HEADER):
                if kind != SOCK_DIAG_BY_FAMILY:  # The end of the list, or an error.
                    return
                yield message


def _split(data: bytes, header: struct.Struct) -> Iterator[tuple[int, bytes]]:
    """Yield the type and the payload of each message or attribute. Each starts at a multiple of four bytes."""
    start = 0
    while start + header.size <= len(data):
        length, kind = header.unpack_from(data, start)
        yield kind, data[start + header.size : start + length]
        start += max(header.size, (length + 3) & ~3)
