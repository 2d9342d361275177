"""Turns a log's bytes, however they were saved, into small blocks of UTF-8."""

from __future__ import annotations

import codecs
import itertools
import re
from typing import BinaryIO, Iterable, Iterator, NamedTuple

from ddpdoctor.logs.json_logs import without_json
from ddpdoctor.logs.unread import Unread
from ddpdoctor.model.errors import UsageError
from ddpdoctor.util.archives import DamagedArchive, MissingDecompressor, archive_of, unpacked
from ddpdoctor.util.text import SAMPLE_BYTES, encoding_of

READ_BYTES = 1 << 18
BLOCK_BYTES = 1 << 14
SNIFFED_BYTES = 1 << 13
MAX_CONTROL_SHARE = 0.05
CONTROLS = bytes([*range(1, 7), *range(14, 27), *range(28, 32)])
OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or a checkpoint",
    b"%PDF-": "a PDF",
    b"\x89PNG": "a picture",
    b"\xff\xd8\xff": "a picture",
    b"\x7fELF": "a program",
}


class NotText(UsageError):
    """The stream holds something other than a log."""

    def __init__(self, unread: Unread) -> None:
        super().__init__(str(unread))
        self.unread = unread


class Block(NamedTuple):
    """A piece of a log. It ends at a line's end, unless the line is longer than a block."""

    first_line: int
    data: bytes


class BlockReader:
    """Reads a log's stream once, front to back. Its attributes are final once the last block has been taken."""

    def __init__(self, name: str, stream: BinaryIO) -> None:
        self.name = name
        self.lines = 0
        self.is_blank = True
        self.encoding = "utf_8"
        self.is_cut_short = False
        self._stream = stream

    def __iter__(self) -> Iterator[Block]:
        block = None
        for block in blocks_of(self._text()):
            self.is_blank = self.is_blank and not block.data.strip()
            yield block
        if block:
            self.lines = block.first_line + block.data.count(b"\n", 0, -1)

    def _text(self) -> Iterator[bytes]:
        """Yield the log as chunks of UTF-8, or raise NotText."""
        head, chunks = _peek(self._read())
        archive = archive_of(head)
        if archive:
            head, chunks = _peek(self._unpacked(archive, chunks))
        kind = next((kind for magic, kind in OTHER_FORMATS.items() if head.startswith(magic)), None)
        if kind:
            raise NotText(Unread(self.name, f"{kind}, not a text log"))
        self.encoding = encoding_of(head)
        if self.encoding != "utf_8":
            head, chunks = _peek(text.encode() for text in codecs.iterdecode(chunks, self.encoding, "replace"))
        self._refuse_binary(head)
        # Progress bars return the carriage too, but leave the numbering of lines alone.
        returns_end_lines = b"\r" in head and b"\n" not in head and b"%|" not in head
        # A network file system can leave NULs, and so does UTF-16 that was appended to other text.
        chunks = (chunk.replace(b"\0", b"") for chunk in chunks)
        if returns_end_lines:
            chunks = (chunk.replace(b"\r", b"\n") for chunk in chunks)
        yield from without_json(self.name, *_peek(chunks))

    def _read(self) -> Iterator[bytes]:
        try:
            yield from iter(lambda: self._stream.read(READ_BYTES), b"")
        except OSError as error:
            raise UsageError(f"can't read {self.name}: {error.strerror or error}") from error

    def _unpacked(self, archive: str, chunks: Iterator[bytes]) -> Iterator[bytes]:
        """Decompress `chunks` with the module named `archive`, as far as a killed job's compressor wrote them."""
        unpacked_any = False
        try:
            for data in unpacked(archive, chunks):
                unpacked_any = True
                yield data
        except DamagedArchive:
            self.is_cut_short = True
        except MissingDecompressor as error:
            raise NotText(Unread(self.name, str(error), may_be_a_log=True)) from error
        if self.is_cut_short and not unpacked_any:
            raise NotText(Unread(self.name, "a damaged archive", may_be_a_log=True))

    def _refuse_binary(self, head: bytes) -> None:
        """Raise NotText if the start has more control characters than a terminal's output does."""
        sample = head[:SNIFFED_BYTES]
        controls = len(sample) - len(sample.translate(None, CONTROLS))
        scattered_nuls = len(re.findall(rb"\0\0+[^\0]", sample))
        if controls + scattered_nuls > max(2, MAX_CONTROL_SHARE * len(sample)) or set(head) == {0}:
            raise NotText(Unread(self.name, "binary, not a text log"))


def blocks_of(chunks: Iterable[bytes]) -> Iterator[Block]:
    """Cut UTF-8 text into numbered blocks."""
    number = 1
    for data in _cut(chunks):
        yield Block(number, data)
        number += len(data) - len(data.replace(b"\n", b""))  # Several times faster than count().


def _peek(chunks: Iterator[bytes]) -> tuple[bytes, Iterator[bytes]]:
    """Return the start of the chunks, and all of them again, since a pipe can't be wound back."""
    head = b""
    for chunk in chunks:
        head += chunk
        if len(head) > SAMPLE_BYTES:
            break
    return head, itertools.chain([head], chunks)


def _cut(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Regroup chunks into pieces of at most BLOCK_BYTES, cut at a line break or else at a space."""
    rest = b""
    for chunk in chunks:
        data, start = rest + chunk, 0
        while len(data) - start > BLOCK_BYTES:
            limit = start + BLOCK_BYTES
            ends = (data.rfind(mark, start, limit) + 1 for mark in (b"\n", b"\r", b" "))
            end = next(filter(None, ends), limit)
            yield data[start:end]
            start = end
        rest = data[start:]
    if rest:
        yield rest
