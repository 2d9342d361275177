"""How a Problem is recognised in a program's output.

Text is matched with all white space taken out and case ignored, since terminals wrap messages anywhere.
"""

from __future__ import annotations

import enum
import functools
import re
from dataclasses import dataclass
from typing import Callable, Mapping


class Tier(enum.IntEnum):
    """How close a finding is to the root cause."""

    CAUSE = 0
    SYMPTOM = 1
    """Says what failed but not why: a timeout, a crash."""
    ECHO = 2
    """Another process's failure, seen from a distance."""
    NOISE = 3
    """Looks alarming and is harmless."""


@dataclass(frozen=True)
class Signature:
    """A regular expression. Spaces in it are only for the reader; its named groups become the finding's details."""

    pattern: str
    example: str = ""
    """A message that it matches, for the problem reference and for tests."""
    tier: Tier | None = None
    """For a message that is weaker or stronger evidence than its Problem's others."""
    when: Callable[[Mapping[str, str]], bool] | None = None
    """A further condition on the named groups."""

    @classmethod
    def literal(cls, text: str) -> Signature:
        return cls(re.escape(squash(text)), example=text)

    def search(self, squashed: str) -> re.Match[str] | None:
        matches = _compile(self.pattern).finditer(squashed)
        return next((match for match in matches if self.when is None or self.when(groups(match))), None)


def squash(text: str) -> str:
    return "".join(text.split())


def groups(match: re.Match[str]) -> dict[str, str]:
    return {name: value for name, value in match.groupdict().items() if value is not None}


@functools.lru_cache(maxsize=None)
def _compile(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.VERBOSE | re.IGNORECASE)
