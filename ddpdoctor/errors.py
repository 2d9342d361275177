"""Errors that are the user's to mend."""

from __future__ import annotations


class UsageError(ValueError):
    """Wrong usage or unreadable input. The message is one line that names the cause."""


def unknown_name(kind: str, name: str, known: list[str]) -> str:
    from difflib import get_close_matches

    close = get_close_matches(name, known, n=1)
    return f"there is no {kind} {name!r}; " + (f"did you mean {close[0]}?" if close else "see `ddpdoctor list`")
