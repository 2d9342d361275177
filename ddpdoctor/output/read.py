"""Opens a report however it has been saved again on its way here."""

from __future__ import annotations

import contextlib
import json
import re
import sys
from typing import Any

from ddpdoctor.model.errors import UsageError
from ddpdoctor.model.report import SCHEMA_VERSION, Report
from ddpdoctor.model.serialize import ShapeError, from_json
from ddpdoctor.util.archives import DamagedArchive, MissingDecompressor, archive_of, unpacked
from ddpdoctor.util.streams import open_chunks
from ddpdoctor.util.text import decode

MAX_BYTES = 16 * 1024 * 1024
MAX_DEPTH = 64
# `schema_version` is a report's first key, and `backend` is if a tool has sorted the keys.
START = re.compile(r'\{\s*"(?:schema_version|backend)"')
BEFORE_THE_KEY = re.compile(r'^([^\n"{]{0,200})(?:\{ ?)?"schema_version"', re.MULTILINE)
LINES_OF_THE_SHORTEST_REPORT = 10


def read_report(path: str) -> tuple[Report, dict[str, Any]]:
    """Open a saved report. Return it, and its document with any keys that this version doesn't know.

    `-` is standard input.
    """
    name = "standard input" if path == "-" else repr(path)
    if path == "-" and sys.stdin is None:
        raise UsageError("standard input is closed")
    try:
        with contextlib.nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"can't read {name}: {error.strerror}") from error
    archive = archive_of(data)
    if archive and len(data) <= MAX_BYTES:
        try:
            data = open_chunks(unpacked(archive, [data])).read(MAX_BYTES + 1)
        except DamagedArchive as error:
            raise UsageError(f"{name} is an archive that is cut short or damaged") from error
        except MissingDecompressor as error:
            raise UsageError(f"{name} is {error}") from error
    if len(data) > MAX_BYTES:
        raise UsageError(f"{name} is larger than the {MAX_BYTES >> 20} MiB that a report may be")
    return report_in(decode(data), name)


def report_in(text: str, name: str) -> tuple[Report, dict[str, Any]]:
    """The report in the text of the file `name`, and its document."""
    document = _document_in(re.sub(r"\r\n?", "\n", text).replace("\ufeff", ""), name)
    version = document["schema_version"]
    if type(version) is int and version > SCHEMA_VERSION:
        raise UsageError(f"{name} is in format {version}, and this ddpdoctor reads up to {SCHEMA_VERSION}: upgrade it")
    try:
        if version != SCHEMA_VERSION:
            raise ShapeError("its schema_version is none that ever existed")
        return from_json(Report, document), document
    except ShapeError as error:
        raise UsageError(f"{name} is not a ddpdoctor report: {error}") from error


def _document_in(text: str, name: str) -> dict[str, Any]:
    """Decode the report's JSON object, whatever comes before and after it."""
    if not text.strip():
        raise UsageError(f"{name} is empty")
    if '"schema_version"' not in text and ("## ddpdoctor" in text or text.startswith("ddpdoctor ")):
        raise UsageError(f"{name} is a report for reading; the JSON one (-o report.json) is needed")
    document: dict[str, Any] = {}
    text = _without_prefixes(text)
    start = START.search(text) or re.search(r'\{\s*"', text)
    try:
        if start and '"schema_version"' in text:
            document, _ = json.JSONDecoder().raw_decode(text, start.start())
        _refuse_depth(document, MAX_DEPTH)
    except RecursionError:
        raise UsageError(f"{name} is nested deeper than the {MAX_DEPTH} levels that a report may be") from None
    except ValueError as error:
        raise UsageError(f"{name} is cut short or damaged: {error}") from error
    if "schema_version" not in document:
        raise UsageError(f"{name} is not a ddpdoctor report: it holds no JSON object with a schema_version")
    return document


def _without_prefixes(text: str) -> str:
    """Keep the lines of the process that printed the report, without what srun, kubectl or a quote put before each."""
    found = BEFORE_THE_KEY.search(text)
    prefix = found[1].rstrip() if found else ""
    # A time or a line's number changes from line to line. A rank's number doesn't, and tells its lines from others'.
    if text.count(f"\n{prefix}") >= LINES_OF_THE_SHORTEST_REPORT and not re.search(r"\d:\d\d", prefix):
        pattern = re.escape(prefix)
    else:
        pattern = r" *\d+".join(map(re.escape, re.split(r" *\d+", prefix)))
    # Browsers and mail programs indent with no-break spaces.
    return "\n".join(re.findall(rf"(?m)^{pattern}[ \u00a0]*(.*)", text))


def _refuse_depth(value: Any, levels: int) -> None:
    if isinstance(value, (dict, list)):
        if not levels:
            raise RecursionError
        for item in value.values() if isinstance(value, dict) else value:
            _refuse_depth(item, levels - 1)
