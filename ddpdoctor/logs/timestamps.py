"""Reads the times that logs state, and orders them even where the year is left out."""

from __future__ import annotations

import re
from typing import Iterable, NamedTuple

TIMESTAMP = (
    r"(?:\b[IWEF](?P<glog_year>\d{4})?(?P<glog_month>\d\d?)(?P<glog_day>\d\d) "
    r"|(?P<year>\d{4})[-/](?P<month>\d\d)[-/](?P<day>\d\d)[T _])"
    r"(?P<hour>\d\d):(?P<minute>\d\d):(?P<second>\d\d(?:[.,]\d+)?)"
)
MAX_COLUMN = 120
# Only the order of times matters, so every month may have 31 days.
SECONDS_PER_YEAR = 12 * 31 * 24 * 3600


class Timestamp(NamedTuple):
    """A time that a log states."""

    year: int | None
    """None for glog's stamps, such as E1231 23:59:58, which torch writes."""
    seconds: float
    """Since the year began."""

    def position(self, near: float) -> float:
        """A number that sorts by time. A missing year is taken to be the one that puts it nearest to `near`."""
        year = round((near - self.seconds) / SECONDS_PER_YEAR) if self.year is None else self.year
        return year * SECONDS_PER_YEAR + self.seconds


def first_time_in(lines: Iterable[str]) -> Timestamp | None:
    """The first date and time that one of the lines has near its start."""
    stamps = (re.search(TIMESTAMP, line[:MAX_COLUMN]) for line in lines if line.count(":", 0, MAX_COLUMN) > 1)
    found = next(filter(None, stamps), None)
    if not found:
        return None
    year, month, day = (found[name] or found[f"glog_{name}"] for name in ("year", "month", "day"))
    days = (int(month) - 1) * 31 + int(day) - 1
    minutes = (days * 24 + int(found["hour"])) * 60 + int(found["minute"])
    return Timestamp(int(year) if year else None, minutes * 60 + float(found["second"].replace(",", ".")))


def reference_position(stamps: Iterable[Timestamp]) -> float:
    """The position of one of a job's stamps, with a year if any has one, for placing those that have none."""
    reference = max(stamps, key=lambda stamp: stamp.year is not None, default=None)
    return reference.position(near=0) if reference else 0


def seconds_between(earlier: Timestamp | None, later: Timestamp | None) -> float:
    """How long after `earlier` it is `later`, or 0 unless both are known."""
    if earlier is None or later is None:
        return 0
    near = reference_position([earlier, later])
    return later.position(near) - earlier.position(near)
