"""Finds the JSON in a log, as one document or as a record on each row, and puts the job's own lines in its place."""

from __future__ import annotations

import itertools
import json
import re
from typing import Any, Iterable, Iterator

from ddpdoctor.logs.json_records import LineWriter, in_order_of_time, is_newest_first, records_in
from ddpdoctor.model.errors import UsageError

MAX_DOCUMENT_BYTES = 64 << 20
MAX_ROW_BYTES = 4 << 20
MAX_PREFIX_BYTES = 200
ROWS_THAT_SHOW_THE_ORDER = 200
LONGEST_LITERAL = 16
# An object that ends a row, after any prefix. fluent-bit closes a list after it.
ROW = rb'(?m)^([^\n{]{0,%d})(\{ ?".*\})[\], \t\r]*$' % MAX_PREFIX_BYTES
STARTS_A_DOCUMENT = rb'(?:\xef\xbb\xbf)?\s*(?:\[\s*)?\{\s*"'
DECODER = json.JSONDecoder(strict=False)


def without_json(name: str, head: bytes, chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Yield the log `name` with its JSON unwrapped. `chunks` are all of it, and `head` is its start."""
    if may_be_one_document(head) or (re.match(STARTS_A_DOCUMENT, head) and is_newest_first(_first_rows(head))):
        chunks = iter([_in_order(_whole(name, chunks))])
    writer = LineWriter()
    for rows in _whole_rows(chunks):
        yield _unwrapped(rows, writer) if b"{" in rows and (b'{"' in rows or b'{ "' in rows) else rows


def _in_order(data: bytes) -> bytes:
    """The text in a document, or in rows that have the newest first. The lines that are no JSON come after it."""
    document = parsed(data)
    if document is not None:
        records, plain = records_in(document), b""
    elif is_newest_first(_first_rows(data)):
        records = in_order_of_time(_rows_in(data))
        plain = re.sub(ROW + rb"\n?", lambda row: b"" if _record_in(row) else row[0], data)
    else:
        return data
    lines = [line for its_lines in LineWriter().lines_of(records) for line in its_lines]
    return "\n".join(lines).encode(errors="replace") + b"\n" + plain if lines else data


def may_be_one_document(head: bytes) -> bool:
    """Whether the start of a log is one JSON value, or the start of one."""
    if not re.match(STARTS_A_DOCUMENT, head):
        return False
    text = _text(head).strip()
    try:
        return DECODER.raw_decode(text)[1] == len(text)
    except json.JSONDecodeError as error:
        return error.msg.startswith("Unterminated") or error.pos > len(text) - LONGEST_LITERAL
    except (ValueError, RecursionError):
        return False


def _whole(name: str, chunks: Iterable[bytes]) -> bytes:
    """All of a log that can't be read front to back."""
    data = bytearray()
    for chunk in chunks:
        data += chunk
        if len(data) > MAX_DOCUMENT_BYTES:
            raise UsageError(
                f"{name} is JSON of over {MAX_DOCUMENT_BYTES >> 20} MiB that has to be read whole; "
                "export it with one record on each line, the oldest first"
            )
    return bytes(data)


def _first_rows(head: bytes) -> list[Any]:
    return list(itertools.islice(_rows_in(head), ROWS_THAT_SHOW_THE_ORDER))


def _rows_in(data: bytes) -> Iterator[Any]:
    return filter(None, map(_record_in, re.finditer(ROW, data)))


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


def _unwrapped(data: bytes, writer: LineWriter) -> bytes:
    """Replace each row that holds a record with its lines, parted by returns so that the rows keep their numbers."""
    rows = list(re.finditer(ROW, data))
    pieces, end = [], 0
    for row, lines in zip(rows, writer.lines_of(map(_record_in, rows))):
        if lines:
            pieces += [data[end : row.start()], b"\r".join(row[1] + line.encode(errors="replace") for line in lines)]
            end = row.end()
    return b"".join([*pieces, data[end:]])


def parsed(data: bytes) -> Any:
    """The JSON value that is all of `data`, or None."""
    try:
        return DECODER.decode(_text(data))
    except (ValueError, RecursionError):
        return None


def _text(data: bytes) -> str:
    return data.decode("utf-8-sig", "replace")
