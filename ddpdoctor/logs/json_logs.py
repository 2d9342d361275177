"""Puts the job's own lines in the place of a log's JSON, which is one document or has a record on each row."""

from __future__ import annotations

import itertools
import re
from typing import Any, Iterable, Iterator

from ddpdoctor.logs.inputs import MAX_WHOLE_BYTES, STARTS_A_DOCUMENT, Input, may_be_one_document, parsed
from ddpdoctor.logs.json_records import LineWriter, is_newest_first, records_in
from ddpdoctor.model.errors import UsageError

MAX_ROW_BYTES = 4 << 20
MAX_PREFIX_BYTES = 200
ROWS_THAT_SHOW_THE_ORDER = 200
# An object that ends a row, after any prefix. fluent-bit closes a list after it.
ROW = rb'(?m)^([^\n{]{0,%d})(\{ ?".*\})[\], \t\r]*$' % MAX_PREFIX_BYTES


def without_json(file: Input) -> Iterator[bytes]:
    """Yield a log with its JSON unwrapped. A line that is no JSON is passed on unchanged."""
    writer = LineWriter()

    def unwrapped(row: re.Match[bytes]) -> bytes:
        """Returns part the lines of one record, so that the rows keep their numbers."""
        lines = writer.lines_of(_record_in(row))
        return b"\r".join(row[1] + line.encode(errors="replace") for line in lines) or row[0]

    for rows in _whole_rows(_in_order(file)):
        yield re.sub(ROW, unwrapped, rows) if b"{" in rows and (b'{"' in rows or b'{ "' in rows) else rows


def _in_order(file: Input) -> Iterable[bytes]:
    """The log's chunks, unless it has to be read whole: a document, or rows that have the newest first."""
    if not (may_be_one_document(file.head) or _has_newest_first(file.head)):
        return file.chunks
    data = file.start(MAX_WHOLE_BYTES)
    if len(data) > MAX_WHOLE_BYTES:
        raise UsageError(
            f"{file.name} is JSON of over {MAX_WHOLE_BYTES >> 20} MiB that has to be read whole; "
            "export it with one record on each line, the oldest first"
        )
    if file.document is not None:
        lines = itertools.chain.from_iterable(map(LineWriter().lines_of, records_in(file.document)))
        return ["".join(f"{line}\n" for line in lines).encode(errors="replace") or data]
    if _has_newest_first(data):  # The lines that are no JSON come last.
        rows = [row[0] for row in re.finditer(ROW, data) if _record_in(row)]
        plain = re.sub(ROW + rb"\n?", lambda row: b"" if _record_in(row) else row[0], data)
        return [b"\n".join([*reversed(rows), plain])]
    return [data]


def _has_newest_first(data: bytes) -> bool:
    if not re.match(STARTS_A_DOCUMENT, data):
        return False
    return is_newest_first(map(_record_in, itertools.islice(re.finditer(ROW, data), ROWS_THAT_SHOW_THE_ORDER)))


def _record_in(row: re.Match[bytes]) -> Any:
    """A row's record, or None if it is no JSON, or is only the message of an exception."""
    return None if b"Error" in row[1] or b"Exception" in row[1] else parsed(row[2])


def _whole_rows(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Regroup chunks so that none ends inside a row that may be JSON."""
    rest = b""
    for chunk in chunks:
        data = rest + chunk
        start = data.rfind(b"\n") + 1
        may_be_json = len(data) - start <= MAX_PREFIX_BYTES or b"{" in data[start : start + MAX_PREFIX_BYTES + 1]
        end = start if may_be_json and len(data) - start < MAX_ROW_BYTES else len(data)
        yield data[:end]
        rest = data[end:]
    yield rest
