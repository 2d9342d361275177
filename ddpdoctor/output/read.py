"""Opens a report however it has been saved again on its way here."""

from __future__ import annotations

import contextlib
import itertools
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
MAX_STARTS_TRIED = 20
# A report starts a line, also inside a fence or among a launcher's messages.
START = re.compile(r'^[ \t]*(?:`+(?:json)?[ \t]*)?(\{)\s*(?:"|\Z)', re.MULTILINE)

PREFIXED_KEY = re.compile(r'^([^\n"{]{0,200})(?:\{ ?)?"schema_version"', re.MULTILINE)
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
    """Find the report's JSON object in text that may be quoted, fenced or among other output."""
    if not text.strip():
        raise UsageError(f"{name} is empty")
    unquoted = _without_prefix(re.sub(r"(?m)^> ?", "", text))
    # Browsers and mail programs indent with no-break spaces.
    text = re.sub("(?m)^[ \u00a0]+", "", unquoted) if "\u00a0" in unquoted else unquoted
    failure = "it holds no JSON object with a schema_version"
    for start in itertools.islice(START.finditer(text), MAX_STARTS_TRIED):
        try:
            document, _ = json.JSONDecoder().raw_decode(text, start.start(1))
        except RecursionError:
            raise UsageError(f"{name} is nested deeper than the {MAX_DEPTH} levels that a report may be") from None
        except ValueError as error:
            if '"schema_version"' in text[start.start() :]:
                raise UsageError(f"{name} is cut short or damaged: {error}") from error
            continue
        if "schema_version" in document:
            if _is_too_deep(document):
                raise UsageError(f"{name} is nested deeper than the {MAX_DEPTH} levels that a report may be")
            return dict(document)
    if "## ddpdoctor" in text or text.startswith("ddpdoctor "):
        failure = "it is a report for reading; the JSON one (-o report.json) is needed"
    raise UsageError(f"{name} is not a ddpdoctor report: {failure}")


def _without_prefix(text: str) -> str:
    """Keep the lines of the process that printed the report, without what srun, kubectl or the like put before each."""
    found = PREFIXED_KEY.search(text)
    prefix = found[1].rstrip() if found else ""
    if not prefix.strip("`json \t\u00a0"):
        return text
    # A time or a line's number changes from line to line. A rank's number doesn't, and tells its lines from others'.
    is_constant = text.count(f"\n{prefix}") >= LINES_OF_THE_SHORTEST_REPORT
    start = re.escape(prefix) if is_constant and not re.search(r"\d:\d\d", prefix) else _with_any_numbers(prefix)
    return "\n".join(re.findall(rf"(?m)^{start}(.*)", text))


def _with_any_numbers(prefix: str) -> str:
    return r" *\d+".join(map(re.escape, re.split(r" *\d+", prefix)))


def _is_too_deep(document: dict[str, Any]) -> bool:
    level: list[Any] = [document]
    for _ in range(MAX_DEPTH):
        inside = (item for each in level for item in (each.values() if isinstance(each, dict) else each))
        level = [item for item in inside if isinstance(item, (dict, list))]
    return bool(level)
