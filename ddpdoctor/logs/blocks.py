"""Cuts a log into small blocks of UTF-8."""

from __future__ import annotations

from typing import Iterable, Iterator, NamedTuple

from ddpdoctor.logs.inputs import Input
from ddpdoctor.logs.json_logs import without_json

BLOCK_BYTES = 1 << 14


class Block(NamedTuple):
    """A piece of a log. It ends at a line's end, unless the line is longer than a block."""

    first_line: int
    data: bytes


class BlockReader:
    """Reads a log once, front to back. Its attributes are final once the last block has been taken."""

    def __init__(self, file: Input) -> None:
        self.file = file
        self.lines = 0
        self.is_blank = True

    def __iter__(self) -> Iterator[Block]:
        block = None
        for block in blocks_of(without_json(self.file)):
            self.is_blank = self.is_blank and not block.data.strip()
            yield block
        if block:
            self.lines = block.first_line + block.data.count(b"\n", 0, -1)


def blocks_of(chunks: Iterable[bytes]) -> Iterator[Block]:
    """Regroup UTF-8 text into numbered blocks of at most BLOCK_BYTES, cut at a line break or else at a space."""
    number, rest = 1, b""
    for chunk in chunks:
        data, start = rest + chunk, 0
        while len(data) - start > BLOCK_BYTES:
            limit = start + BLOCK_BYTES
            ends = (data.rfind(mark, start, limit) + 1 for mark in (b"\n", b"\r", b" "))
            piece = data[start : next(filter(None, ends), limit)]
            yield Block(number, piece)
            number += len(piece) - len(piece.replace(b"\n", b""))  # Several times faster than count().
            start += len(piece)
        rest = data[start:]
    if rest:
        yield Block(number, rest)
