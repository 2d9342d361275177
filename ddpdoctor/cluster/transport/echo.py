"""Connecting to another node's ephemeral port, with a small message and then larger ones."""

from __future__ import annotations

import contextlib
import ipaddress
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Sequence

from ddpdoctor.model.nodes import Dial
from ddpdoctor.util.sockets import LOOPBACK, classify, listen

CONNECT_SECONDS = 4.0
# Offloading can carry a long message over a link that drops single packets of the sizes in between.
MESSAGE_BYTES = (1400, 1448, 4000, 8000, 8948, 256 * 1024)
NAME_BYTES = 64
MAX_CONNECTIONS = 64


def name_of(call_id: str, node: int) -> bytes:
    """The name by which a node's listener is told from others: a loopback or bridge address can lead to any."""
    return f"{call_id}/{node}".encode()[:NAME_BYTES].ljust(NAME_BYTES)


class Echo:
    """Listens on an ephemeral port, and sends back what it gets from those who know its name."""

    def __init__(self, on_loopback: bool) -> None:
        self.name = b""
        self._listener = listen(0, LOOPBACK if on_loopback else None)
        self._listener.settimeout(0.2)
        self.port: int = self._listener.getsockname()[1]
        self._closed = False
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Stop listening."""
        self._closed = True
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self._listener.close()

    def _serve(self) -> None:
        while not self._closed:
            with contextlib.suppress(OSError):
                threading.Thread(target=self._answer, args=(self._listener.accept()[0],), daemon=True).start()

    def _answer(self, connection: socket.socket) -> None:
        with connection, connection.makefile("rb") as stream, contextlib.suppress(OSError):
            connection.settimeout(2 * CONNECT_SECONDS)
            if stream.read(NAME_BYTES) == self.name:
                connection.sendall(self.name)
                for size in MESSAGE_BYTES:
                    connection.sendall(stream.read(size))


def connect_all(dials: Sequence[Dial], call_id: str) -> tuple[Dial, ...]:
    """Make these connections side by side, and return them with their results."""
    with ThreadPoolExecutor(MAX_CONNECTIONS) as pool:
        return tuple(pool.map(lambda dial: replace(dial, result=_connect(dial, call_id)), dials[:MAX_CONNECTIONS]))


def _connect(dial: Dial, call_id: str) -> str:
    try:
        ipaddress.ip_address(dial.address.partition("%")[0])
        connection = socket.create_connection((dial.address, dial.port), CONNECT_SECONDS)
    except (ValueError, OverflowError):
        return "unreachable"
    except OSError as error:
        return classify(error)
    name, failure = name_of(call_id, dial.target), "stranger"
    with connection, connection.makefile("rb") as stream, contextlib.suppress(OSError):
        connection.sendall(name)
        if stream.read(NAME_BYTES) == name:
            failure = "large-lost"
            for size in MESSAGE_BYTES:
                connection.sendall(bytes(size))
                if len(stream.read(size)) < size:
                    return failure
            return "ok"
    return failure
