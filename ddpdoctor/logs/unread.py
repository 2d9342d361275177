"""The files that were given as logs, or lay among them, and were not read."""

from __future__ import annotations

from typing import Iterable, Iterator, NamedTuple

MAX_NAMED = 10


class Unread(NamedTuple):
    """A file or a folder that was not read."""

    path: str
    reason: str
    """What it is, such as "empty" or "source code"."""
    may_be_a_log: bool = False

    def __str__(self) -> str:
        return f"{self.path} is {self.reason}"


def describe(unread: Iterable[Unread]) -> Iterator[str]:
    """Yield a phrase for each reason, with the names of its files."""
    by_reason: dict[str, list[str]] = {}
    for file in unread:
        by_reason.setdefault(file.reason, []).append(file.path)
    for reason, paths in by_reason.items():
        more = f" and {len(paths) - MAX_NAMED} more" if len(paths) > MAX_NAMED else ""
        yield f"{', '.join(paths[:MAX_NAMED])}{more} ({reason})"
