"""Picks the excerpts of a long log that are worth reading closely.

The start and the end always are. In between, one pass over a block's letters shows whether it holds anything that a
signature needs. Most blocks that do only repeat an earlier line of the same rank, but for its numbers.
"""

from __future__ import annotations

import functools
import re
import string
from collections import Counter, deque
from typing import Callable, Iterable, Iterator, NamedTuple, Sequence

from ddpdoctor.logs.blocks import Block

BLOCKS_AT_EACH_END = 8
MAX_BLOCKS_PER_EXCERPT = 16
LOOKS_PER_LINE = 2
REPEATS_OF_A_ROUTINE_LINE = 1000
MAX_REMEMBERED_BYTES = 16 << 20
BYTES_PER_ENTRY = 100
SEAM_BYTES = 128
# Pieces of tracebacks and dumped stacks. The first are too common to be looked for in any case.
EXACT_CUES = (b"Error", b'File "', b"(idle)", b"(active")
CUES = ("Exception", "most recent call", "KeyboardInterrupt")
NAMES_A_RANK = re.compile(rb"(?i)(?:rank|default|trainer|worker|^\[\d+,|^) ?(\d{1,7})[\]:|]")

LOWER = bytes.maketrans(f"{string.ascii_uppercase}\r".encode(), f"{string.ascii_lowercase}\n".encode())
NOT_LETTERS = bytes(set(range(256)) - set(string.ascii_letters.encode()))
NOT_SHAPE = bytes(set(NOT_LETTERS + string.hexdigits.encode()) - set(b"\r\n"))


class Excerpt(NamedTuple):
    """Consecutive blocks that are read closely.

    The blocks on either side are only there so that a traceback or a message is seen whole.
    """

    before: Block | None
    blocks: list[Block]
    after: Block | None


def excerpts(blocks: Iterable[Block], prefilter: Prefilter) -> Iterator[Excerpt]:
    """Yield the excerpts of a log."""
    before = None
    run: list[Block] = []
    for block, wanted in _judged(blocks, prefilter):
        if run and (not wanted or len(run) == MAX_BLOCKS_PER_EXCERPT):
            yield Excerpt(before, run, block)
            before, run = run[-1], []
        if wanted:
            run.append(block)
        else:
            before = block
    if run:
        yield Excerpt(before, run, None)


def _judged(blocks: Iterable[Block], prefilter: Prefilter) -> Iterator[tuple[Block, bool]]:
    """Yield each block, with whether it is to be read closely."""
    last: deque[Block] = deque()
    for index, block in enumerate(blocks):
        if index < BLOCKS_AT_EACH_END:
            yield block, True
            continue
        last.append(block)
        if len(last) > BLOCKS_AT_EACH_END:
            middle = last.popleft()
            yield middle, prefilter.wants(middle.data)
    yield from ((block, True) for block in last)


class Prefilter:
    """Judges the blocks in the middle of a log. `needles` gives the texts to look for, and only a long log calls it.

    A line's shape is its letters, without those of hex numbers.
    """

    def __init__(self, needles: Callable[[], Iterable[str]]) -> None:
        self._needles = needles
        self._previous = b""
        self._is_dull: dict[bytes, bool] = {}
        self._looks: dict[tuple[bytes, bytes], int] = {}
        """For each alarming shape and each rank that has printed it: in how many blocks it was read."""
        self._repeats: Counter[bytes] = Counter()
        """For each alarming shape: how often it has come since it was last read."""
        self._remembered = 0

    def wants(self, data: bytes) -> bool:
        """Whether the next block has a line that may be part of an error, and that its rank has not often printed."""
        seam, self._previous = self._previous[-SEAM_BYTES:], data
        if not self._is_alarming(seam + data):
            return False
        if self._remembered > MAX_REMEMBERED_BYTES:
            self._is_dull, self._remembered = {}, 0
            self.forget()
        lines = data.replace(b"\r", b"\n").split(b"\n")
        shapes = data.translate(LOWER, NOT_SHAPE).split(b"\n")
        new = {shape: line for shape, line in zip(shapes, lines) if shape not in self._is_dull}
        self._is_dull.update((shape, not self._is_alarming(line)) for shape, line in new.items())
        alarming = [(shape, line) for shape, line in zip(shapes, lines) if not self._is_dull[shape]]
        printed = {
            (shape, _rank_in(line)) for shape, line in alarming if self._repeats[shape] < REPEATS_OF_A_ROUTINE_LINE
        }
        unread = [pair for pair in printed if self._looks.get(pair, 0) < LOOKS_PER_LINE]
        self._repeats.update(shape for shape, _ in alarming)
        for shape, rank in unread:
            self._looks[shape, rank] = self._looks.get((shape, rank), 0) + 1
            self._repeats[shape] = 0
        self._remembered += sum(len(kept) + BYTES_PER_ENTRY for kept in (*new, *(shape for shape, _ in unread)))
        # A message that was wrapped is alarming in none of its lines alone.
        return bool(unread) or (not alarming and bool(new) and not self._is_alarming(seam))

    def forget(self) -> None:
        """Have lines read again that have been read before, since a new run has started."""
        self._looks.clear()
        self._repeats.clear()

    def _is_alarming(self, text: bytes) -> bool:
        """Whether the text holds a piece of a traceback, or a needle."""
        find_cues, find_needles = self._finders
        return bool(find_cues(text) or find_needles(_letters(text)))

    @functools.cached_property
    def _finders(self) -> tuple[Callable[[bytes], object], ...]:
        needles = {_letters(needle.encode()) for needle in (*self._needles(), *CUES)}
        return _finder_of(EXACT_CUES), _finder_of(sorted(needles))


def _finder_of(needles: Sequence[bytes]) -> Callable[[bytes], object]:
    """Make a function whose result is true for a text that holds any of the needles."""
    if b"" in needles:
        return lambda text: True
    try:
        from ahocorasick_rs import BytesAhoCorasick, Implementation
    except ImportError:  # It comes with the extra `fast`.
        return lambda text: any(needle in text for needle in needles)
    return BytesAhoCorasick(needles, implementation=Implementation.DFA).find_matches_as_indexes


def _letters(text: bytes) -> bytes:
    return text.translate(LOWER, NOT_LETTERS)


def _rank_in(line: bytes) -> bytes:
    return b" ".join(NAMES_A_RANK.findall(line, 0, 200))
