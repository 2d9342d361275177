"""Opens any file that a user gives: unpacks it, decodes it, and then names its kind by parsing it."""

from __future__ import annotations

import codecs
import enum
import functools
import itertools
import json
import os
import re
from typing import Any, BinaryIO, Iterator

from ddpdoctor.logs.unread import Unread
from ddpdoctor.model.errors import UsageError
from ddpdoctor.util.archives import DamagedArchive, MissingDecompressor, archive_of, unpacked
from ddpdoctor.util.text import encoding_of

READ_BYTES = 1 << 18
HEAD_BYTES = 1 << 16
MAX_WHOLE_BYTES = 64 << 20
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
STARTS_A_PICKLE = re.compile(rb"\x80[\x02-\x05]")
TRACEBACK = rb'Traceback \(most recent call last\)[^"]{0,400}File \\?"[^"\n]{1,400}", line \d'
# The longest start of a text that ends between two characters, in any encoding.
WHOLE_CHARACTERS = rb"(?s)(?:....)*...[\0- ]|.*[\0- ]|.*"
STARTS_A_DOCUMENT = rb'(?:\xef\xbb\xbf)?\s*(?:\[\s*)?\{\s*"'
DECODER = json.JSONDecoder(strict=False)
LONGEST_LITERAL = 16
KEYS_OF_A_REPORT_ON_RANKS = rb'"command": ?"attach"|"id": ?"ranks\.progress"'
KEYS_OF_A_FLIGHT_DUMP = rb"pg_config|pg_status|collective_seq_id|profiling_name|comm_lib_version"
KEYS_OF_A_DUMP = rb'"(?:schema_version|thread_id|comm_lib_version|collective_seq_id)"'


class Kind(enum.Enum):
    """What an input holds."""

    LOG = enum.auto()
    PICKLE = enum.auto()
    DUMP = enum.auto()
    """JSON on a job's ranks, which may be cut short: from py-spy, the flight recorder, `attach` or `run`."""
    OTHER_REPORT = enum.auto()
    """A report of the doctor's without ranks."""
    NO_TEXT = enum.auto()


class Input:
    """A file or a pipe, which is read once, front to back.

    `chunks` yields it as UTF-8, unless it is a pickle, and `head` is their start. `unread` says why it is no text.
    """

    head: bytes
    chunks: Iterator[bytes]

    def __init__(self, name: str, stream: BinaryIO) -> None:
        self.name = name
        self.encoding = "utf_8"
        self.is_cut_short = False
        self.unread: Unread | None = None
        self._read_from(self._chunks_of(stream))
        archive = archive_of(self.head)
        if archive:
            self._read_from(self._unpacked(archive, self.chunks))
        self._is_a_pickle = bool(STARTS_A_PICKLE.match(self.head))
        if not (self._is_a_pickle or self.unread):
            self.unread = self._decode()

    @functools.cached_property
    def kind(self) -> Kind:
        """What it holds. Only a text that is one JSON value, from its start to its end, can be other than a log."""
        if self._is_a_pickle or self.unread:
            return Kind.NO_TEXT if self.unread else Kind.PICKLE
        if self.document is not None:
            return _kind_of_document(self.document)
        has_a_dumps_keys = may_be_one_document(self.head) and re.search(KEYS_OF_A_DUMP, self.head)
        return Kind.DUMP if has_a_dumps_keys and may_be_one_document(self.start(MAX_WHOLE_BYTES)) else Kind.LOG

    @functools.cached_property
    def document(self) -> Any:
        """The JSON value that is all of the text, or None."""
        return parsed(self.start(MAX_WHOLE_BYTES)) if may_be_one_document(self.head) else None

    @property
    def may_hold_a_report(self) -> bool:
        """Whether a log may have a report of `attach` or `run` among its lines."""
        return self.kind is Kind.LOG and bool(re.search(KEYS_OF_A_REPORT_ON_RANKS, self.head))

    @property
    def is_a_flight_dump(self) -> bool:
        """Whether a pickle is the flight recorder's, and not some data."""
        return bool(re.search(KEYS_OF_A_FLIGHT_DUMP, self.head)) or "trace_rank" in os.path.basename(self.name)

    def start(self, size: int) -> bytes:
        """All of it if it has at most `size` bytes, and otherwise more than those. `chunks` still yields all."""
        data, self.chunks = _peek(self.chunks, size)
        return data

    def replace_start(self, data: bytes) -> None:
        """Put `data` in the place of what `start` has just returned."""
        next(self.chunks)
        self._read_from(itertools.chain([data], self.chunks))

    def _read_from(self, chunks: Iterator[bytes]) -> None:
        self.head, self.chunks = _peek(chunks, HEAD_BYTES)

    def _chunks_of(self, stream: BinaryIO) -> Iterator[bytes]:
        try:
            yield from iter(lambda: stream.read(READ_BYTES), b"")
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
            self.unread = Unread(self.name, str(error), may_be_a_log=True)
        if self.is_cut_short and not unpacked_any:
            self.unread = Unread(self.name, "a damaged archive", may_be_a_log=True)

    def _decode(self) -> Unread | None:
        """Turn the chunks into UTF-8, or say why they are no text."""
        for magic, other_format in OTHER_FORMATS.items():
            if self.head.startswith(magic):
                return Unread(self.name, f"{other_format}, not a text log")
        sample = self.head if len(self.head) <= HEAD_BYTES else re.findall(WHOLE_CHARACTERS, self.head[:HEAD_BYTES])[0]
        self.encoding = encoding_of(sample)
        if self.encoding != "utf_8":
            self._read_from(text.encode() for text in codecs.iterdecode(self.chunks, self.encoding, "replace"))
        if _is_binary(self.head):
            return Unread(self.name, "binary, not a text log")
        # A network file system can leave NULs, and so does UTF-16 that was appended to other text.
        self._read_from(chunk.replace(b"\0", b"") for chunk in self.chunks)
        # Progress bars return the carriage too, but end no line with it.
        if b"\r" in self.head and b"\n" not in self.head and b"%|" not in self.head:
            self._read_from(chunk.replace(b"\r", b"\n") for chunk in self.chunks)
        return None


def may_be_one_document(head: bytes) -> bool:
    """Whether the start of a text is one JSON value, or the start of one."""
    if not re.match(STARTS_A_DOCUMENT, head):
        return False
    text = head.decode("utf-8-sig", "replace").strip()
    try:
        return DECODER.raw_decode(text)[1] == len(text)
    except json.JSONDecodeError as error:
        return error.msg.startswith("Unterminated") or error.pos > len(text) - LONGEST_LITERAL
    except (ValueError, RecursionError):
        return False


def parsed(data: bytes) -> Any:
    """The JSON value that is all of `data`, or None."""
    try:
        return DECODER.decode(data.decode("utf-8-sig", "replace"))
    except (ValueError, RecursionError):
        return None


def _kind_of_document(document: Any) -> Kind:
    if isinstance(document, list):
        is_py_spys = isinstance(document[0], dict) and {"pid", "thread_id", "frames"} <= document[0].keys()
        return Kind.DUMP if is_py_spys else Kind.LOG
    if {"schema_version", "tool"} <= document.keys() and isinstance(document.get("facts"), dict):
        return Kind.DUMP if "ranks" in document["facts"] else Kind.OTHER_REPORT
    is_the_flight_recorders = "version" in document and document.keys() & {"comm_lib_version", "pg_config"}
    return Kind.DUMP if is_the_flight_recorders else Kind.LOG


def _is_binary(head: bytes) -> bool:
    """Whether the start has more control characters than a terminal's output does, and no traceback."""
    sample = head[:SNIFFED_BYTES]
    controls = len(sample) - len(sample.translate(None, CONTROLS))
    scattered_nuls = len(re.findall(rb"\0\0+[^\0]", sample))
    has_too_many = controls + scattered_nuls > max(2, MAX_CONTROL_SHARE * len(sample))
    return (has_too_many and not re.search(TRACEBACK, head)) or (bool(head) and not head.strip(b"\0"))


def _peek(chunks: Iterator[bytes], size: int) -> tuple[bytes, Iterator[bytes]]:
    """Return the chunks' start, of more than `size` bytes, and all of them again, since a pipe can't be wound back."""
    start = bytearray()
    for chunk in chunks:
        start += chunk
        if len(start) > size:
            break
    data = bytes(start)
    return data, itertools.chain([data], chunks)
