"""Looks names up and tries the master's port. Any of it can hang, so it runs in a child."""

from __future__ import annotations

import contextlib
import errno
import os
import socket
import threading
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

LOOKUP_SECONDS = 6.0
CONNECT_SECONDS = 3.0
# Windows words its errors in the user's language, so only their numbers are read.
ERRORS = {
    "in-use": (errno.EADDRINUSE, 10048),
    "not-permitted": (errno.EACCES, errno.EPERM, 10013),
    "refused": (errno.ECONNREFUSED, 10061),
    "timed-out": (errno.ETIMEDOUT, 10060),
}


def look_up(names: dict[str, str | None]) -> dict[str, dict[str, Any]]:
    """Resolve the names side by side, under one deadline. None stands for what torchrun calls this machine."""
    results = {key: {"host": name or socket.gethostname(), "error": "timed-out"} for key, name in names.items()}

    def resolve(key: str) -> None:
        results[key] = _resolve(names[key] or socket.getfqdn())

    threads = [threading.Thread(target=resolve, args=(key,), daemon=True) for key in names]
    deadline = time.monotonic() + LOOKUP_SECONDS
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))
    return dict(results)


def _resolve(name: str) -> dict[str, Any]:
    try:
        # As bytes, since Python's own IDNA step would reject or change what torch passes on as it is.
        found = socket.getaddrinfo(os.fsencode(name), None, type=socket.SOCK_STREAM)
    except OSError as error:
        return {"host": name, "error": "no-answer" if error.errno in (socket.EAI_AGAIN, 11002) else "no-such-name"}
    addresses = list(dict.fromkeys(str(entry[4][0]) for entry in found))
    return {
        "host": name,
        "addresses": addresses,
        "own_addresses": list(filter(_is_own, addresses)),
        "source": _source_for(addresses[0]),
    }


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def _is_own(address: str) -> bool:
    with contextlib.suppress(OSError), socket.socket(_family(address)) as probe:
        probe.bind((address, 0))
        return True
    return False


def _source_for(address: str) -> str | None:
    """Return this machine's address on the route there. Connecting a UDP socket sends nothing."""
    with contextlib.suppress(OSError), socket.socket(_family(address), socket.SOCK_DGRAM) as probe:
        probe.connect((address, 9))
        return str(probe.getsockname()[0])
    return None


def examine(
    tell: Callable[..., None], names: dict[str, str | None], port: int, serves: bool | None, port_is_named: bool
) -> dict[str, Any]:
    """Look up the names, connect to loopback, and bind and connect to the master port if this machine `serves` it.

    With `serves` None, it serves the port if the master's address is its own. The result has fields of `Network`.
    """
    lookups = look_up(names)
    tell()
    found: dict[str, Any] = {**lookups, "loopback": _serve_and_connect(["127.0.0.1"], 0)}
    if serves or (serves is None and lookups["master"].get("own_addresses")):
        found["bind"] = _bind_result(port)
        found["owner"] = _owner(port) if found["bind"] == "in-use" else None
        tell()
        # A port that the job doesn't name, or can't have, is left to whoever wants it.
        tried = port if port_is_named and found["bind"] == "ok" else 0
        addresses = lookups["master"].get("addresses")
        found["dial"] = _serve_and_connect(addresses[:2], tried) if addresses else None
    return found


def _bound(port: int) -> socket.socket:
    """Return a socket that is bound as torch's store binds its own."""
    try:
        server = socket.socket(socket.AF_INET6)
        server.setsockopt(41, socket.IPV6_V6ONLY, 0)  # 41 is IPPROTO_IPV6, which old Pythons lack on Windows.
    except OSError:
        server = socket.socket(socket.AF_INET)
    if os.name != "nt":  # There it would allow binding over a listener.
        server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        server.bind(("", port))
    except OSError:
        server.close()
        raise
    return server


def _bind_result(port: int) -> str:
    try:
        _bound(port).close()
    except OSError as error:
        return classify(error)
    return "ok"


def _serve_and_connect(addresses: list[str], port: int) -> str:
    """Listen on the port, connect to it at each address until one works, and return how that went.

    `stranger` means that the connection was taken by something other than our own listener.
    """
    result = "unreachable"
    for address in addresses:
        try:
            with _bound(port) as server:
                server.listen()
                server.settimeout(1)
                with socket.create_connection((address, server.getsockname()[1]), CONNECT_SECONDS):
                    try:
                        server.accept()[0].close()
                    except socket.timeout:
                        return "stranger"
            return "ok"
        except OSError as error:
            result = classify(error)
    return result


def classify(error: OSError) -> str:
    """Name a socket's error: a key of ERRORS, or unreachable."""
    if isinstance(error, socket.timeout):
        return "timed-out"
    return next((name for name, numbers in ERRORS.items() if error.errno in numbers), "unreachable")


def _owner(port: int) -> str | None:
    """Name the process that holds the port, if it can be seen."""
    with contextlib.suppress(Exception):  # Other users' processes are hidden, and macOS hides all without root.
        import psutil

        holders = [tcp for tcp in psutil.net_connections("tcp") if tcp.laddr and tcp.laddr.port == port and tcp.pid]
        pid = min(holders, key=lambda holder: holder.status != psutil.CONN_LISTEN).pid
        return f"{psutil.Process(pid).name()} (pid {pid})"
    return None
