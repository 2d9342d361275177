"""Turns the places in one file into edits that can all be made, in any order."""

from __future__ import annotations

from typing import Iterable, Iterator, NamedTuple, Sequence

from ddpdoctor.model.problem import Case
from ddpdoctor.output.edit_steps import has_secrets
from ddpdoctor.scan.files import check_syntax
from ddpdoctor.scan.rules import Place, ScanRule
from ddpdoctor.scan.source import Source

MAX_PLACES_COMBINED = 20
Found = Sequence["tuple[ScanRule, Place]"]


class Edit(NamedTuple):
    """A place, with the lines to replace and the text to put there, if an edit keeps the meaning."""

    source: Source
    place: Place
    first_line: int
    last_line: int
    replacement: tuple[str, ...] | None

    @property
    def may_be_garbled(self) -> bool:
        """Whether the replacement has characters that may have been misread, so that pasting it could do harm."""
        return self.source.encoding_is_guessed and not all(line.isascii() for line in self.replacement or ())

    @property
    def holds_a_secret(self) -> bool:
        """Whether a report would hide a part of the replacement, so that it can't be pasted from there."""
        return has_secrets(self.replacement or ())


def places_in(source: Source, rule: ScanRule, case: Case) -> list[Place]:
    """Apply a rule to a file."""
    return list(dict.fromkeys(rule.function(source, case)))


def edits_for(source: Source, found: Found, case: Case) -> list[Edit]:
    """Return an edit for each place in a file. If the file would not parse with them, none has a replacement."""
    edits = list(_replacing(source, [pair for pair in found if pair[1].replacement is not None], case))
    try:
        if edits:
            lines = list(source.lines)
            for first, last, replacement in replacements(edits):
                lines[first - 1 : last] = replacement
            check_syntax(source.with_text("\n".join(lines)))
    except (SyntaxError, ValueError):
        edits = [edit._replace(replacement=None) for edit in edits]
    in_words = (place for _, place in found if place.replacement is None)
    return [*edits, *(Edit(source, place, place.line, _end(place), None) for place in in_words)]


def replacements(edits: Iterable[Edit]) -> list[tuple[int, int, tuple[str, ...]]]:
    """The first line, the last line and the text of each replacement among a file's edits, from its end up."""
    distinct = {(edit.first_line, edit.last_line, edit.replacement) for edit in edits if edit.replacement is not None}
    return sorted(distinct, reverse=True)


def _replacing(source: Source, found: Found, case: Case) -> Iterator[Edit]:
    """Yield the edits. Places that share a line get one replacement between them, or one would undo the other."""
    groups: list[list[tuple[ScanRule, Place]]] = []
    end = 0
    for rule, place in sorted(found, key=lambda pair: pair[1].line):
        if place.line > end:
            groups.append([])
        groups[-1].append((rule, place))
        end = max(end, _end(place))
    for group in groups:
        first, last = group[0][1].line, max(_end(place) for _, place in group)
        replacement = _combined(source, group, first, last, case) if len(group) > 1 else group[0][1].replacement
        yield from (Edit(source, place, first, last, replacement) for _, place in group)


def _combined(source: Source, group: Found, first: int, last: int, case: Case) -> tuple[str, ...] | None:
    """One replacement for overlapping places: each rule is asked again, about the text as earlier ones left it."""
    if len(group) > MAX_PLACES_COMBINED:
        return None
    lines = list(source.lines)
    after = len(lines) - last
    for rule, original in group:
        try:
            again = places_in(source.with_text("\n".join(lines)), rule, case)
        except SyntaxError:
            return None
        within = (place for place in again if first <= place.line and _end(place) <= len(lines) - after)
        place = next((place for place in within if place.problem is original.problem), None)
        if place and place.replacement is None:
            return None
        if place:
            lines[place.line - 1 : _end(place)] = place.replacement or ()
    return tuple(lines[first - 1 : len(lines) - after])


def _end(place: Place) -> int:
    return max(place.line, place.last_line)
