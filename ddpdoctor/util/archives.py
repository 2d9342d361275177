"""Recognises compressed data by its first bytes, and unpacks it."""

from __future__ import annotations

import importlib
import re
import sys
from typing import Iterable, Iterator

from ddpdoctor.util.streams import open_chunks

READ_BYTES = 1 << 18
ZSTD = (
    "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd" if sys.version_info >= (3, 9) else "pyzstd"
)
# For each archive's first bytes: the module that opens it. Each is imported on demand, since some Pythons lack lzma.
ARCHIVES = {
    rb"\x1f\x8b": "gzip",
    rb"BZh[1-9](?:1AY|\x17rE)": "bz2",
    rb"\xfd7zXZ": "lzma",
    rb"\x28\xb5\x2f\xfd": ZSTD,
}


class DamagedArchive(Exception):
    """The compressed data breaks off, or is not what its first bytes say."""


class MissingDecompressor(Exception):
    """This Python lacks the module for an archive. The message completes "The file is"."""


def archive_of(head: bytes) -> str | None:
    """The module that unpacks the data that starts with `head`, or None if it is not compressed."""
    return next((module for magic, module in ARCHIVES.items() if re.match(magic, head)), None)


def unpacked(archive: str, chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Decompress `chunks` with the module named `archive`. Yield all that can be read before any DamagedArchive."""
    import zlib

    try:
        module = importlib.import_module(archive)
    except ImportError as error:
        raise MissingDecompressor(f"compressed, and this Python lacks {archive}: decompress it first") from error
    own_error = getattr(module, "LZMAError", None) or getattr(module, "ZstdError", zlib.error)
    try:
        with module.open(open_chunks(chunks)) as file:
            # At a truncated end, read() would discard what it had already decompressed.
            yield from iter(lambda: file.read1(READ_BYTES), b"")
    except (EOFError, OSError, own_error) as error:
        raise DamagedArchive from error
