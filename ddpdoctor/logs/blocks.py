"""A log's bytes, however they were saved, as small blocks of ASCII-compatible text."""

from __future__ import annotations

import codecs
import itertools
import re
from typing import Any, BinaryIO, Iterator, NamedTuple

from ddpdoctor.errors import UsageError

READ_BYTES = 1 << 18
BLOCK_BYTES = 1 << 14
SNIFFED_BYTES = 1 << 13
MOST_CONTROL_SHARE = 0.05
CONTROLS = bytes([*range(1, 7), *range(14, 27), *range(28, 32)])
WIDE_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or a checkpoint",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"%PDF-": "a PDF",
    b"\x89PNG": "a picture",
    b"\xff\xd8\xff": "a picture",
    b"\x7fELF": "a program",
}


class NotText(UsageError):
    """The stream holds something other than a log."""


class Block(NamedTuple):
    first_line: int
    data: bytes


class BlockReader:
    """Reads the stream once, front to back. A block ends at a line's end, unless the line is longer than it."""

    def __init__(self, name: str, stream: BinaryIO) -> None:
        self.name = name
        self.lines = 0
        self.is_blank = True
        self.is_wide = False
        """It was saved as UTF-16, as Windows PowerShell does."""
        self.is_cut_short = False
        self._stream = stream

    def __iter__(self) -> Iterator[Block]:
        number, data = 1, b""
        for data in _cut(self._text()):
            self.is_blank = self.is_blank and not data.strip()
            yield Block(number, data)
            number += len(data) - len(data.replace(b"\n", b""))  # Several times faster than count().
        self.lines = number - (data[-1:] in b"\n")

    def _text(self) -> Iterator[bytes]:
        head, chunks = _peek(self._read())
        if head.startswith((b"\x1f\x8b", b"BZh91AY", b"\xfd7zXZ")):
            head, chunks = _peek(self._unpacked(head, chunks))
        wide = _wide_encoding(head)
        if wide:
            self.is_wide = True
            head, chunks = _peek(text.encode() for text in codecs.iterdecode(chunks, wide, "replace"))
        self._refuse_binary(head)
        # Progress bars return the carriage too, but leave the numbering of lines alone.
        returns_end_lines = b"\r" in head and b"\n" not in head and b"%|" not in head
        for chunk in chunks:
            # A network file system can leave NULs, and so does UTF-16 that was appended to other text.
            text = chunk.replace(b"\0", b"")
            yield text.replace(b"\r", b"\n") if returns_end_lines else text

    def _read(self) -> Iterator[bytes]:
        try:
            yield from iter(lambda: self._stream.read(READ_BYTES), b"")
        except OSError as error:
            raise UsageError(f"can't read {self.name}: {error.strerror or error}") from error

    def _unpacked(self, head: bytes, chunks: Iterator[bytes]) -> Iterator[bytes]:
        """What a killed job's compressor managed to write is still read."""
        unpacker, errors = _unpacker(head)
        unpacked_any = False
        try:
            for packed in chunks:
                while True:
                    if unpacker.eof and packed:
                        unpacker, _ = _unpacker(head)
                    data = unpacker.decompress(packed, READ_BYTES)
                    unpacked_any = unpacked_any or bool(data)
                    yield data
                    packed = unpacker.unused_data if unpacker.eof else getattr(unpacker, "unconsumed_tail", b"")
                    if not packed and (unpacker.eof or not data):
                        break
        except errors:
            self.is_cut_short = True
        self.is_cut_short = self.is_cut_short or not unpacker.eof
        if self.is_cut_short and not unpacked_any:
            raise NotText(f"{self.name} is a damaged archive")

    def _refuse_binary(self, head: bytes) -> None:
        kind = next((kind for magic, kind in OTHER_FORMATS.items() if head.startswith(magic)), None)
        if kind:
            raise NotText(f"{self.name} is {kind}, not a text log")
        sample = head[:SNIFFED_BYTES]
        controls = len(sample) - len(sample.translate(None, CONTROLS))
        scattered_nuls = len(re.findall(rb"\0\0+[^\0]", sample))
        if controls + scattered_nuls > max(2, MOST_CONTROL_SHARE * len(sample)) or set(head) == {0}:
            raise NotText(f"{self.name} is binary, not a text log")


def decode(data: bytes) -> str:
    """Ranks and the programs that they call need not agree on an encoding, so each line has its own."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "\n".join(map(_decode_line, data.split(b"\n")))


def _decode_line(line: bytes) -> str:
    # An accent followed by a letter is valid GBK too, but everyday Chinese lies within GB 2312.
    for encoding in ("utf-8", "gb2312", *(("gbk",) if re.search(rb"[\x80-\xff]{4}", line) else ())):
        try:
            return line.decode(encoding)
        except UnicodeDecodeError:
            continue
    return line.decode("cp1252", "replace")


def _peek(chunks: Iterator[bytes]) -> tuple[bytes, Iterator[bytes]]:
    head = b""
    for chunk in chunks:
        head += chunk
        if len(head) >= SNIFFED_BYTES:
            break
    return head, itertools.chain([head], chunks)


def _wide_encoding(head: bytes) -> str | None:
    named = next((encoding for bom, encoding in WIDE_BOMS if head.startswith(bom)), None)
    even, odd = head[:SNIFFED_BYTES:2], head[1:SNIFFED_BYTES:2]
    for encoding, high, low in (("utf-16-le", odd, even), ("utf-16-be", even, odd)):
        if high.count(0) > 0.6 * len(high) and low.count(0) < 0.1 * len(low):
            return named or encoding
    return named


def _unpacker(head: bytes) -> tuple[Any, type[Exception]]:
    if head.startswith(b"BZh"):
        import bz2

        return bz2.BZ2Decompressor(), OSError
    if head.startswith(b"\xfd"):
        import lzma

        return lzma.LZMADecompressor(), lzma.LZMAError
    import zlib

    return zlib.decompressobj(zlib.MAX_WBITS | 16), zlib.error


def _cut(chunks: Iterator[bytes]) -> Iterator[bytes]:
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
