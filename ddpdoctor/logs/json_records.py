"""Tells the job's own text in JSON log records from what a logger or a collector added, whatever their keys."""

from __future__ import annotations

import contextlib
import json
import re
from collections import Counter
from typing import Any, Callable, Iterable, Iterator, Sequence, Tuple

MAX_DEPTH = 12
MAX_FIELDS = 1000
MAX_VALUES_COUNTED = 1000
MAX_VALUES_WRITTEN = 100_000
DATE = r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d[\d.,]*(?:Z|[+-]\d\d:?\d\d)?"
SINCE_1970 = r"[12]\d{9}(?:\d{3}){0,3}(?:\.\d+)?"
# A number is taken for a time only under such a key, since a count of bytes or tokens looks the same.
TIME_KEY = r"(?i)^[@_]*(?:t|ts|time|date|datetime|created)$|timestamp|unixnano"
RANK_KEYS = ("rank", "global_rank")
LEVEL_KEYS = ("level", "levelname", "log.level")
TELLS_OF_THE_JOB = re.compile(r"(?i)(?:loss|epoch|step|iter|iteration|world_size|error|reason)$")

Path = Tuple[str, ...]


class LineWriter:
    """Writes records as lines. It learns from those of one log which fields hold the job's text."""

    def __init__(self) -> None:
        self._times_seen: Counter[Path] = Counter()
        self._values: dict[Path, set[int]] = {}
        """The hashes of the values of each field that has held several words."""
        self._written: set[int] = set()
        """The hashes of the values that were written though their fields hold mostly labels."""

    def lines_of(self, records: Iterable[Any]) -> list[list[str]]:
        """The lines of each record. One that holds no text has none."""
        flat = [list(_fields_of(record)) for record in records]
        for path, value in (field for fields in flat for field in fields):
            if isinstance(value, str):
                self._learn(path, value)
        text_fields = self._text_fields()
        return [_lines(fields, lambda path, value: self._is_the_jobs(path, value, text_fields)) for fields in flat]

    def _is_the_jobs(self, path: Path, value: str, text_fields: set[Path]) -> bool:
        """Whether a value is the job's text. In a field whose values repeat, each counts the first time it comes."""
        if path in text_fields or "\n" in value:
            return True
        if path not in self._values or hash(value) in self._written:
            return False
        if len(self._written) < MAX_VALUES_WRITTEN:
            self._written.add(hash(value))
        return True

    def _learn(self, path: Path, value: str) -> None:
        if path not in self._values and len(self._values) < MAX_FIELDS and _is_text(value):
            self._values[path] = set()
        if path in self._values and self._times_seen[path] < MAX_VALUES_COUNTED:
            self._times_seen[path] += 1
            self._values[path].add(hash(value))

    def _text_fields(self) -> set[Path]:
        """The field that varies most, and any other that is not in as many records with values that repeat."""
        variety = {path: len(values) for path, values in self._values.items()}
        most = max(variety.values(), default=0)
        records = max((self._times_seen[path] for path in variety if variety[path] == most), default=0)
        return {
            path
            for path, values in variety.items()
            if values == most or 2 * values > self._times_seen[path] or 2 * self._times_seen[path] <= records
        }


def records_in(document: Any) -> list[Any]:
    """The records of a document, the oldest first: a notebook's outputs, or the items with a time and the rest."""
    if isinstance(document, dict) and "nbformat" in document:
        outputs = (value for path, value in _items_of_lists(document) if path[-1:] == ("outputs",))
        return [_notebook_text(output) for output in outputs if isinstance(output, dict)]
    by_path: dict[Path, list[Any]] = {}
    for path, item in _items_of_lists(document):
        if _time_of(item):
            by_path.setdefault(path, []).append(item)
    records: list[Any] = max(by_path.values(), key=len, default=[])
    return [*in_order_of_time(records), _without(document, set(map(id, records)))]


def _without(value: Any, ids: set[int], depth: int = 0) -> Any:
    """A copy of a JSON value, without the items of lists that have these ids."""
    if isinstance(value, dict) and depth < MAX_DEPTH:
        return {key: _without(item, ids, depth + 1) for key, item in value.items()}
    if isinstance(value, list) and depth < MAX_DEPTH:
        return [_without(item, ids, depth + 1) for item in value if id(item) not in ids]
    return value


def is_newest_first(records: Sequence[Any]) -> bool:
    """Whether the times of the records fall more often than they rise."""
    times = [time for time in map(_time_of, records) if time]
    return sum((one > other) - (one < other) for one, other in zip(times, times[1:])) > 0


def in_order_of_time(records: Iterable[Any]) -> list[Any]:
    """Sort records by their times. Those of one moment stay in the order in which they were written."""
    listed = list(records)
    return sorted(reversed(listed) if is_newest_first(listed) else listed, key=_time_of)


def _lines(fields: Sequence[tuple[Path, Any]], is_the_jobs: Callable[[Path, str], bool]) -> list[str]:
    """A record's text, with its time, rank and level as the prefixes that a plain log has."""
    lines: list[str] = []
    notes, time, rank, level = [], "", "", ""
    for path, value in fields:
        key = path[-1].lower() if path else ""
        if isinstance(value, str) and is_the_jobs(path, value):
            lines += re.split(r"\r\n|[\r\n]", value.rstrip("\r\n"))
        elif key in RANK_KEYS and str(value).isdigit():
            rank = f"[rank{value}]: "
        elif key in LEVEL_KEYS and str(value).upper() in ("WARN", "WARNING"):
            level = "WARNING: "
        elif isinstance(value, str) and re.fullmatch(DATE, value):
            time = time or f"{value} "
        elif value and TELLS_OF_THE_JOB.search(key):
            notes.append(f"{key}={value}")
    if lines and notes:
        lines.insert(0, " ".join(notes))
    return [f"{time}{rank}{level}{line}" for line in lines]


def _fields_of(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yield each plain value with the keys that lead to it. A collector may have wrapped another's JSON as text."""
    if isinstance(value, str) and value.startswith('{"') and len(path) < MAX_DEPTH:
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(value)
    if isinstance(value, list) and path[-1:] == ("MESSAGE",) and all(each in range(256) for each in value):
        yield path, bytes(map(int, value)).decode(errors="replace")  # journald's form of a line with colours
    elif not isinstance(value, (dict, list)):
        yield path, value
    elif len(path) < MAX_DEPTH:
        # A short list, such as Loki's pair of a time and a line, has a field for each place.
        is_pair = isinstance(value, list) and len(value) <= 3 and bool(_time_of(value))
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _fields_of(item, (*path, str(key) if isinstance(value, dict) or is_pair else ""))


def _items_of_lists(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yield each item of each list, at any depth, with the keys that lead to its list."""
    if isinstance(value, dict) and len(path) < MAX_DEPTH:
        for key, item in value.items():
            yield from _items_of_lists(item, (*path, key))
    elif isinstance(value, list) and len(path) < MAX_DEPTH:
        for item in value:
            yield path, item
            yield from _items_of_lists(item, (*path, ""))


def _time_of(record: Any) -> str:
    """A record's first time, as text that sorts with those of its log, or ""."""
    if isinstance(record, list):  # Loki's pair of a time and a line
        record = {"time": record[0]} if record and isinstance(record[0], str) else {}
    for key, value in record.items() if isinstance(record, dict) else ():
        pattern = f"{DATE}|{SINCE_1970}" if re.search(TIME_KEY, key) else DATE
        if isinstance(value, (str, int, float)) and re.fullmatch(pattern, str(value)):
            return str(value)
    return ""


def _notebook_text(output: dict[str, Any]) -> str:
    """What a cell printed or raised. A notebook holds the former with its line breaks, and the latter without."""
    printed, raised = ([str(each) for _, each in _fields_of(output.get(key, []))] for key in ("text", "traceback"))
    return "".join(printed) + "\n".join(raised) + "\n"


def _is_text(value: str) -> bool:
    return (" " in value or "\n" in value) and not re.fullmatch(DATE, value)
