"""Words an edit to the user's lines so that it can be followed, and shows none of their secrets."""

from __future__ import annotations

import re
from typing import Iterator, Sequence

from ddpdoctor.model.remedy import Step
from ddpdoctor.output.hiding import hide_secrets
from ddpdoctor.output.secrets import HIDDEN

WORDS = r"""["'][\w:./-]+["']|\w+|."""


def has_secrets(lines: Sequence[str]) -> bool:
    return hide_secrets(list(lines)) != list(lines)


def replace_step(path: str, line: int, old: str, new: str) -> Step:
    """The step that changes one part of a line, and shows nothing else of it."""
    return Step(f"At {path}:{line}, replace `{old}` with:", code=(new,))


def steps_for_edit(path: str, first_line: int, old: Sequence[str], new: Sequence[str]) -> list[Step]:
    """The steps that make `new` of the lines `old`: whole lines to paste, or if they hold a secret, what changes."""
    place = f"{path}:{first_line}" + (f"-{first_line + len(old) - 1} become" if len(old) > 1 else " becomes")
    if not has_secrets(new):
        return [Step(f"{place}:", code=tuple(new))]
    old, new = hide_secrets(list(old)), hide_secrets(list(new))
    if len(old) != len(new) or not all(map(_changes_between_secrets, old, new)):
        return [Step("\n".join([f"{place}, with the file's own text for each {HIDDEN}:", *new]))]
    return [
        replace_step(path, line, *parts)
        for line, (old_line, new_line) in enumerate(zip(old, new), first_line)
        for parts in _changed_parts(old_line, new_line)
    ]


def _changes_between_secrets(old: str, new: str) -> bool:
    """Whether a line keeps its secrets and its depth, and each change has some old text that names its place."""
    if old.count(HIDDEN) != new.count(HIDDEN) or len(old) - len(old.lstrip()) != len(new) - len(new.lstrip()):
        return False
    return all(part and old.count(part) == 1 for part, _ in _changed_parts(old, new))


def _changed_parts(old: str, new: str) -> Iterator[tuple[str, str]]:
    for old_stretch, new_stretch in zip(old.split(HIDDEN), new.split(HIDDEN)):
        if old_stretch != new_stretch:
            yield _narrowed(re.findall(WORDS, old_stretch), re.findall(WORDS, new_stretch), old)


def _narrowed(old: list[str], new: list[str], line: str) -> tuple[str, str]:
    """Drop the words that both start and end with, as far as the old text is then still found once in its line."""
    start = _equal_at_the_start(old, new)
    end = _equal_at_the_start(old[start:][::-1], new[start:][::-1])
    while True:
        old_part, new_part = ("".join(words[start : len(words) - end]) for words in (old, new))
        is_clear = line.count(old_part) == 1 and all(part and part == part.strip() for part in (old_part, new_part))
        if is_clear or not (start or end):
            return old_part.strip(), new_part.strip()
        start, end = (start - 1, end) if start else (start, end - 1)


def _equal_at_the_start(old: list[str], new: list[str]) -> int:
    return next((index for index, (a, b) in enumerate(zip(old, new)) if a != b), min(len(old), len(new)))
