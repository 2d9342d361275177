"""Tells the job's own text in JSON log records from what a logger or a collector added."""

from __future__ import annotations

import contextlib
import json
import re
from typing import Any, Iterable, Iterator, Tuple

MAX_DEPTH = 12
MAX_FIELDS = 10_000
DATE = r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d[\d.,]*(?:Z|[+-]\d\d:?\d\d)?"
SINCE_1970 = r"[12]\d{9}(?:\d{3}){0,3}(?:\.\d+)?"
# In lower case. A number is taken for a time only under such a key, since a count of bytes looks the same.
TIME_KEY = r"^[@_]*(?:t|ts|time|date|datetime|created)$|timestamp|unixnano"
MESSAGE_KEYS = ("message", "msg", "log", "line", "textpayload")
RANK_KEYS = ("rank", "global_rank")
LEVEL_KEYS = ("level", "levelname", "log.level")
TELLS_OF_THE_JOB = re.compile(r"(?:loss|epoch|step|iter|iteration|world_size|error|reason)$")

Path = Tuple[str, ...]


class LineWriter:
    """Writes the records of one log as lines."""

    def __init__(self) -> None:
        self._last_values: dict[tuple[str, Path], int] = {}
        """For each rank, and each field of an unknown name that has held several words: the hash of its value."""
        self._labels: set[int] = set()
        """The hashes of the words that have stood beside a record's message."""

    def lines_of(self, record: Any) -> list[str]:
        """A record's text, with its time, rank and level as the prefixes that a plain log has."""
        fields = list(_fields_of(record))
        values = {path[-1]: str(value) for path, value in reversed(fields)}
        time = next((f"{value} " for value in values.values() if re.fullmatch(DATE, value)), "")
        rank = next((f"[rank{values[key]}]: " for key in RANK_KEYS if values.get(key, "").isdigit()), "")
        level = "WARNING: " if any(values.get(key, "").upper().startswith("WARN") for key in LEVEL_KEYS) else ""
        has_a_message = any(path[-1] in MESSAGE_KEYS and isinstance(value, str) for path, value in fields)
        lines, notes = [], []
        for path, value in fields:
            if isinstance(value, str) and self._is_the_jobs_text(rank, path, value, has_a_message):
                lines += re.split(r"\r\n|[\r\n]", value.rstrip("\r\n"))
            elif value and TELLS_OF_THE_JOB.search(path[-1]):
                notes.append(f"{path[-1]}={value}")
        if lines and notes:
            lines.insert(0, " ".join(notes))
        return [f"{time}{rank}{level}{line}" for line in lines]

    def _is_the_jobs_text(self, rank: str, path: Path, value: str, has_a_message: bool) -> bool:
        """Words under an unknown key count unless they repeat, as a collector's labels do."""
        if path[-1] in MESSAGE_KEYS or "\n" in value:
            return True
        if has_a_message:
            return " " in value and not re.fullmatch(DATE, value) and self._is_new(value)
        last = self._last_values.get((rank, path))
        if last is None and (" " not in value or re.fullmatch(DATE, value)):
            return False
        if last is not None or len(self._last_values) < MAX_FIELDS:
            self._last_values[rank, path] = hash(value)
        return last != hash(value)

    def _is_new(self, value: str) -> bool:
        """Whether these words have not been seen before."""
        is_new = hash(value) not in self._labels
        if len(self._labels) < MAX_FIELDS:
            self._labels.add(hash(value))
        return is_new


def records_in(document: Any) -> list[Any]:
    """The records of a document, the oldest first: a notebook's outputs, or the items with a time and the rest."""
    if isinstance(document, dict) and "nbformat" in document:
        return [_notebook_text(document)]
    timed: list[Any] = []
    rest = _without_timed_items(document, timed)
    # Those of one moment stay in the order in which they were written.
    return [*sorted(reversed(timed) if is_newest_first(timed) else timed, key=_time_of), rest]


def is_newest_first(records: Iterable[Any]) -> bool:
    """Whether the times of the records fall more often than they rise."""
    times = [time for time in map(_time_of, records) if time]
    return sum((one > other) - (one < other) for one, other in zip(times, times[1:])) > 0


def _notebook_text(notebook: Any) -> str:
    """What the cells printed or raised. A notebook holds the former with its line breaks, and the latter without."""
    line_ends = {("outputs", "text"): "", ("outputs", "traceback"): "\n"}
    outputs = ((path[-2:], text) for path, text in _fields_of(notebook))
    return "".join(f"{text}{line_ends[kind]}" for kind, text in outputs if kind in line_ends) + "\n"


def _without_timed_items(value: Any, timed: list[Any], depth: int = 0) -> Any:
    """A copy of a JSON value. The items of its lists that have a time go to `timed` instead."""
    if isinstance(value, dict) and depth < MAX_DEPTH:
        return {key: _without_timed_items(item, timed, depth + 1) for key, item in value.items()}
    if isinstance(value, list) and depth < MAX_DEPTH:
        timed += filter(_time_of, value)
        return [_without_timed_items(item, timed, depth + 1) for item in value if not _time_of(item)]
    return value


def _fields_of(value: Any, path: Path = ("",), depth: int = 0) -> Iterator[tuple[Path, Any]]:
    """Yield each plain value with the keys that lead to it, in lower case."""
    if isinstance(value, str) and value.startswith('{"'):  # A collector has wrapped another's JSON as text.
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(value)
    if isinstance(value, list) and path[-1] == "message" and all(byte in range(256) for byte in value):
        value = bytes(map(int, value)).decode(errors="replace")  # journald's form of a line with colours
    if isinstance(value, list) and len(value) <= 3 and _time_of(value):  # Loki's time, line and labels
        value = dict(zip(("time", "line", "labels"), value))
    if not isinstance(value, (dict, list)):
        yield path, value
    elif isinstance(value, dict) and depth < MAX_DEPTH:
        for key, item in value.items():
            yield from _fields_of(item, (*path, key.lower()), depth + 1)
    elif depth < MAX_DEPTH:
        for item in value:
            yield from _fields_of(item, path, depth + 1)


def _time_of(record: Any) -> str:
    """A record's first time, as text that sorts with those of its log, or ""."""
    if isinstance(record, list):  # Loki's pair of a time and a line
        record = {"time": record[0]} if record and isinstance(record[0], str) else {}
    for key, value in record.items() if isinstance(record, dict) else ():
        pattern = f"{DATE}|{SINCE_1970}" if re.search(TIME_KEY, key.lower()) else DATE
        if isinstance(value, (str, int, float)) and re.fullmatch(pattern, str(value)):
            return str(value)
    return ""
