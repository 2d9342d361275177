"""Keeps the start and the end of what a job prints, which is where causes are, in bounded memory."""

from __future__ import annotations

import math
import threading
import time
from collections import deque
from typing import BinaryIO, Iterator

from ddpdoctor.util.streams import open_chunks

HEAD_BYTES = 1024 * 1024
TAIL_BYTES = 8 * 1024 * 1024
MAX_LINE_LENGTH = 64 * 1024
MAX_HELD_BYTES = 256 * 1024


class Transcript:
    """A job's output, without its middle once it is long."""

    def __init__(self) -> None:
        self._head = bytearray()
        self._tail: deque[bytearray] = deque([bytearray()])
        self._dropped_lines = 0
        self._unfinished: dict[object, bytes] = {}
        self._held: deque[tuple[float, object, bytes]] = deque()
        self._held_bytes = 0
        self._lock = threading.Lock()

    def add(self, source: object, data: bytes, written_after: float = math.inf) -> None:
        """Append what one stream, `source`, has written, after all that is held and known to be older."""
        with self._lock:
            while self._held and self._held[0][0] < written_after:
                self._release_oldest()
            self._append(source, data)

    def hold(self, source: object, data: bytes) -> None:
        """Keep standard error's data back until standard output has caught up with it.

        The two streams race. Steps that overtook a traceback would make it look like one that the job survived.
        """
        with self._lock:
            self._held.append((time.time(), source, data))
            self._held_bytes += len(data)
            while self._held_bytes > MAX_HELD_BYTES:
                self._release_oldest()

    def _release_oldest(self) -> None:
        _, source, data = self._held.popleft()
        self._held_bytes -= len(data)
        self._append(source, data)

    def _append(self, source: object, data: bytes) -> None:
        """Lines are kept whole, so that those of standard output and error don't cut into each other."""
        data = self._unfinished.get(source, b"") + data
        end = data.rfind(b"\n") + 1 or (len(data) if len(data) > MAX_LINE_LENGTH else 0)
        self._unfinished[source] = data[end:]
        (self._head if len(self._head) < HEAD_BYTES else self._tail[-1]).extend(data[:end])
        if len(self._tail[-1]) > MAX_LINE_LENGTH:
            self._tail.append(bytearray())
        if len(self._tail) > TAIL_BYTES // MAX_LINE_LENGTH // 2:
            self._dropped_lines += self._tail.popleft().count(b"\n")

    def open(self) -> BinaryIO:
        """The output so far, as a file with the job's own line numbers."""
        self.add(None, b"")
        return open_chunks(self._chunks())

    def _chunks(self) -> Iterator[bytes]:
        yield bytes(self._head)
        # Empty lines stand for those that were dropped, so that line numbers stay true.
        for start in range(0, self._dropped_lines, MAX_LINE_LENGTH):
            yield b"\n" * min(MAX_LINE_LENGTH, self._dropped_lines - start)
        yield from map(bytes, list(self._tail))
        yield from (line + b"\n" for line in list(self._unfinished.values()) if line)
