"""Lines of JSON over TCP, between doctors. Nothing that arrives is ever more than bounded, parsed text."""

from __future__ import annotations

import contextlib
import json
import queue
import selectors
import socket
import threading
import time
from typing import Any

MOST_MESSAGE_BYTES = 2 * 1024 * 1024
HEARTBEAT_SECONDS = 2.0
SILENCE_SECONDS = 20.0
TICK_SECONDS = 0.25
# Small segments get through a path that loses large packets, which is one of the faults to be found.
SEGMENT_BYTES = 1000


def with_small_segments(connection: socket.socket) -> socket.socket:
    with contextlib.suppress(OSError, AttributeError):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, SEGMENT_BYTES)
    return connection


def encode(message: dict[str, Any]) -> bytes:
    return json.dumps(message, separators=(",", ":")).encode() + b"\n"


def decode(line: bytes) -> dict[str, Any] | None:
    try:
        message = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return message if isinstance(message, dict) else None


class Line:
    """One connection."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self.unread = bytearray()
        self.unsent = bytearray()
        self.heard = time.monotonic()
        self.open = True


class Switchboard:
    """Serves any number of lines from one thread, so that a slow or silent peer holds up no other."""

    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self._lines: set[Line] = set()
        self._listener: socket.socket | None = None
        self._greeting = b""
        self._events: queue.SimpleQueue[tuple[Line, dict[str, Any] | None]] = queue.SimpleQueue()
        self._lock = threading.RLock()
        self._waker, self._woken = socket.socketpair()
        self._waker.setblocking(False)
        self._selector.register(self._woken, selectors.EVENT_READ)
        self._closed = False
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def __enter__(self) -> Switchboard:
        return self

    def __exit__(self, *_: object) -> None:
        give_up = time.monotonic() + 2
        while time.monotonic() < give_up and any(line.unsent for line in list(self._lines)):
            time.sleep(0.01)
        self._closed = True
        self._wake()
        self._thread.join()
        self.stop_listening()
        for line in list(self._lines):
            self.drop(line)
        for resource in (self._selector, self._waker, self._woken):
            resource.close()

    def listen(self, listener: socket.socket, greeting: dict[str, Any]) -> None:
        with self._lock:
            listener.setblocking(False)
            self._listener, self._greeting = listener, encode(greeting)
            self._selector.register(listener, selectors.EVENT_READ)
        self._wake()

    def stop_listening(self) -> None:
        with self._lock:
            if self._listener:
                self._selector.unregister(self._listener)
                self._listener.close()
                self._listener = None
        self._wake()

    def attach(self, connection: socket.socket) -> Line:
        line = Line(connection)
        connection.setblocking(False)
        with contextlib.suppress(OSError):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with self._lock:
            self._lines.add(line)
            self._selector.register(connection, selectors.EVENT_READ, line)
        self._wake()
        return line

    def send(self, line: Line, message: dict[str, Any] | bytes) -> None:
        with self._lock:
            line.unsent += message if isinstance(message, bytes) else encode(message)
            self._write(line)
        if line.unsent:
            self._wake()

    def receive(self, timeout: float) -> tuple[Line | None, dict[str, Any] | None]:
        """A line and its message; a line and None once it has ended; or nothing in time."""
        try:
            return self._events.get(timeout=max(0, timeout))
        except queue.Empty:
            return None, None

    def drop(self, line: Line) -> None:
        with self._lock:
            if line.open:
                line.open = False
                line.unsent.clear()
                self._lines.discard(line)
                self._selector.unregister(line.connection)
                line.connection.close()
                self._events.put((line, None))

    def _wake(self) -> None:
        with contextlib.suppress(OSError):
            self._waker.send(b".")

    def _serve(self) -> None:
        next_beat = time.monotonic() + HEARTBEAT_SECONDS
        while not self._closed:
            try:
                ready = self._selector.select(TICK_SECONDS)
            except OSError:  # Where select() is used, a line was dropped during the call.
                continue
            for key, _ in ready:
                with self._lock:
                    if key.fileobj is self._woken:
                        self._woken.recv(4096)
                    elif key.fileobj is self._listener:
                        self._accept()
                    elif key.data:
                        self._write(key.data)
                        self._read(key.data)
            if time.monotonic() > next_beat:
                next_beat = time.monotonic() + HEARTBEAT_SECONDS
                for line in list(self._lines):
                    silent = time.monotonic() - line.heard > SILENCE_SECONDS
                    self.drop(line) if silent else self.send(line, b"\n")

    def _accept(self) -> None:
        assert self._listener is not None
        try:
            self.send(self.attach(self._listener.accept()[0]), self._greeting)
        except OSError:
            time.sleep(0.01)  # Out of descriptors, perhaps; the caller stays in the backlog.

    def _write(self, line: Line) -> None:
        if not line.open:
            line.unsent.clear()
            return
        try:
            if line.unsent:
                del line.unsent[: line.connection.send(line.unsent)]
        except BlockingIOError:
            pass
        except OSError:
            line.unsent.clear()  # Reading will find that it has ended, after what is still to be read.
        wanted = selectors.EVENT_READ | (selectors.EVENT_WRITE if line.unsent else 0)
        self._selector.modify(line.connection, wanted, line)

    def _read(self, line: Line) -> None:
        try:
            received = line.connection.recv(256 * 1024)
        except BlockingIOError:
            return
        except OSError:
            received = b""
        line.heard = time.monotonic()
        line.unread += received
        if b"\n" in received:
            *whole, line.unread = line.unread.split(b"\n")
            for text in filter(None, whole):
                message = decode(bytes(text)) if len(text) <= MOST_MESSAGE_BYTES else None
                if message is None:
                    self.drop(line)
                    return
                self._events.put((line, message))
        if not received or len(line.unread) > MOST_MESSAGE_BYTES:
            self.drop(line)
