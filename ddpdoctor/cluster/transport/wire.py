"""Lines of JSON over TCP, between doctors. Nothing that arrives is ever more than bounded, parsed text."""

from __future__ import annotations

import contextlib
import hmac
import json
import queue
import selectors
import socket
import sys
import threading
import time
from typing import Any, Iterator

from ddpdoctor.util.sockets import loopback_address

MAX_MESSAGE_BYTES = 2 * 1024 * 1024
HEARTBEAT_SECONDS = 2.0
SILENCE_SECONDS = 20.0
TICK_SECONDS = 0.25
# Small segments get through a path that loses large packets, which is one of the faults to be found.
SEGMENT_BYTES = 1000
FLUSH_SECONDS = 2.0
ACCEPTED: dict[str, Any] = {}
"""What `receive` gives, as this very object, for a connection that the listener has just accepted."""


def with_small_segments(sock: socket.socket) -> socket.socket:
    """Limit the size of the socket's TCP segments, where the system allows it."""
    with contextlib.suppress(OSError, AttributeError):
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, SEGMENT_BYTES)
    return sock


def encode(message: dict[str, Any]) -> bytes:
    """A message as a line."""
    return json.dumps(message, separators=(",", ":")).encode() + b"\n"


def decode(line: bytes) -> dict[str, Any] | None:
    """The JSON object on a line, or None if it holds anything else."""
    try:
        message = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return message if isinstance(message, dict) else None


class Signer:
    """Signs one end's lines and checks the other's. Lines are counted, so none can be repeated or left out."""

    def __init__(self, sending_key: bytes, receiving_key: bytes) -> None:
        self._sending_key, self._receiving_key = sending_key, receiving_key
        self._sent = self._received = 0

    def sign(self, line: bytes) -> bytes:
        """The line with its signature before it."""
        self._sent += 1
        return _signature(self._sending_key, self._sent, line.rstrip(b"\n")) + b" " + line

    def verify(self, signed: bytes) -> bytes:
        """The line without its signature, or nothing if that is wrong."""
        self._received += 1
        signature, _, line = signed.partition(b" ")
        return line if hmac.compare_digest(signature, _signature(self._receiving_key, self._received, line)) else b""


def _signature(key: bytes, number: int, line: bytes) -> bytes:
    return hmac.digest(key, b"%d %s" % (number, line), "sha256").hex().encode()


class Connection:
    """One socket, with what is still to be read from it and sent on it."""

    def __init__(self, sock: socket.socket, address: str = "") -> None:
        self.sock = sock
        self.address = address
        """Of the other end, if that is another machine which connected to this one."""
        self.signer: Signer | None = None
        self.is_garbled = False
        self.unread = bytearray()
        self.unsent = bytearray()
        self.heard = time.monotonic()
        self.open = True


class ConnectionSet:
    """Serves any number of connections from one thread, so that a slow or silent peer holds up no other."""

    def __init__(self, listener: socket.socket | None = None) -> None:
        """It accepts connections from `listener`, which is its own to close from here on."""
        self._selector = selectors.DefaultSelector()
        self._open: set[Connection] = set()
        self._listener = listener
        self._events: queue.SimpleQueue[tuple[Connection, bytes | None]] = queue.SimpleQueue()
        """A line; or an empty one for a connection that is new, and None for one that has ended."""
        self._lock = threading.RLock()
        self._waker, self._woken = socket.socketpair()
        self._waker.setblocking(False)
        self._selector.register(self._woken, selectors.EVENT_READ)
        if listener:
            listener.setblocking(False)
            self._selector.register(listener, selectors.EVENT_READ)
        self._closed = False
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def __enter__(self) -> ConnectionSet:
        return self

    def __exit__(self, *_: object) -> None:
        give_up = time.monotonic() + FLUSH_SECONDS
        while time.monotonic() < give_up and any(connection.unsent for connection in list(self._open)):
            time.sleep(0.01)
        self._closed = True
        self._wake()
        self._thread.join()
        self.stop_listening()
        for connection in list(self._open):
            self.drop(connection)
        for resource in (self._selector, self._waker, self._woken):
            resource.close()

    def stop_listening(self) -> None:
        """Release the port. The connections stay."""
        with self._lock:
            if self._listener:
                self._selector.unregister(self._listener)
                self._listener.close()
                self._listener = None
        self._wake()

    def attach(self, sock: socket.socket, address: str = "") -> Connection:
        """Serve a socket that is already connected."""
        connection = Connection(sock, address)
        sock.setblocking(False)
        with contextlib.suppress(OSError):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with self._lock:
            self._open.add(connection)
            self._selector.register(sock, selectors.EVENT_READ, connection)
        self._wake()
        return connection

    def send(self, connection: Connection, message: dict[str, Any] | bytes) -> None:
        """Queue a message, or one that is already encoded. It never blocks."""
        line = message if isinstance(message, bytes) else encode(message)
        with self._lock:
            self._queue(connection, connection.signer.sign(line) if connection.signer else line)

    def receive(self, timeout: float) -> tuple[Connection | None, dict[str, Any] | None]:
        """Wait for a connection and its next message, which is None once it has ended. Both are None at the timeout.

        A line that is no JSON object, or is wrongly signed, ends its connection.
        """
        try:
            connection, line = self._events.get(timeout=max(0, timeout))
        except queue.Empty:
            return None, None
        if line is None or connection.is_garbled:
            return connection, None
        if not line:
            return connection, ACCEPTED
        message = decode(connection.signer.verify(line) if connection.signer else line)
        if message is None:
            connection.is_garbled = True
            self.drop(connection)
        return connection, message

    def is_drained(self) -> bool:
        """Whether all that has arrived has been received."""
        return self._events.empty()

    def drop(self, connection: Connection) -> None:
        """Hang up. `receive` then gives the connection's end."""
        with self._lock:
            if connection.open:
                connection.open = False
                connection.unsent.clear()
                self._open.discard(connection)
                self._selector.unregister(connection.sock)
                connection.sock.close()
                self._events.put((connection, None))

    def _queue(self, connection: Connection, data: bytes) -> None:
        with self._lock:
            if connection.open:
                connection.unsent += data
                self._write(connection)
        if connection.unsent:
            self._wake()

    def _wake(self) -> None:
        with contextlib.suppress(OSError):
            self._waker.send(b".")

    def _serve(self) -> None:
        next_beat = time.monotonic() + HEARTBEAT_SECONDS
        while not self._closed:
            try:
                ready = self._selector.select(TICK_SECONDS)
            except OSError:  # Where select() is used, a connection was dropped during the call.
                continue
            for key, _ in ready:
                with self._lock:
                    if key.fileobj is self._woken:
                        self._woken.recv(4096)
                    elif key.fileobj is self._listener:
                        self._accept()
                    elif key.data and key.data.open:
                        self._write(key.data)
                        self._read(key.data)
            if time.monotonic() > next_beat:
                next_beat = time.monotonic() + HEARTBEAT_SECONDS
                for connection in list(self._open):
                    if time.monotonic() - connection.heard > SILENCE_SECONDS:
                        self.drop(connection)
                    else:
                        self._queue(connection, b"\n")

    def _accept(self) -> None:
        assert self._listener is not None
        try:
            sock, source = self._listener.accept()
            address = source[0].replace("::ffff:", "")  # A dual-stack socket's spelling of an IPv4 address.
            self._events.put((self.attach(sock, "" if loopback_address(address) else address), b""))
        except OSError:
            time.sleep(0.01)  # Out of descriptors, perhaps; the caller stays in the backlog.

    def _write(self, connection: Connection) -> None:
        try:
            if connection.unsent:
                del connection.unsent[: connection.sock.send(connection.unsent)]
        except BlockingIOError:
            pass
        except OSError:
            connection.unsent.clear()  # Reading will find that it has ended, after what is still to be read.
        wanted = selectors.EVENT_READ | (selectors.EVENT_WRITE if connection.unsent else 0)
        self._selector.modify(connection.sock, wanted, connection)

    def _read(self, connection: Connection) -> None:
        try:
            received = connection.sock.recv(256 * 1024)
        except BlockingIOError:
            return
        except OSError:
            received = b""
        connection.heard = time.monotonic()
        connection.unread += received
        if b"\n" in received:
            *whole, connection.unread = connection.unread.split(b"\n")
            for line in filter(None, whole):  # An empty line is a heartbeat.
                if len(line) > MAX_MESSAGE_BYTES:
                    self.drop(connection)
                    return
                self._events.put((connection, bytes(line)))
        if not received or len(connection.unread) > MAX_MESSAGE_BYTES:
            self.drop(connection)


@contextlib.contextmanager
def room_for(connections: int) -> Iterator[None]:
    """Raise the limit on open files for a while: node 0 holds a connection to every node, and 1,024 is usual."""
    if sys.platform == "win32":
        yield
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 2 * connections + 256
    with contextlib.suppress(ValueError, OSError):
        if 0 <= soft < wanted:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
