"""Finds a name that is known to be a user's or a host's, wherever else it occurs."""

from __future__ import annotations

import re
from typing import Iterator

from ddpdoctor.output.names import Name, NameKind, is_private_host

# These are in paths and logs everywhere, and to replace them there would hide nothing.
GENERIC_NAMES = frozenset(
    """accelerate admin administrator all anaconda and app base check cluster code compute conda container cpu cuda
    data ddp ddpdoctor debian deepspeed default desktop dev docker doctor env error file gloo gpu head home host lab
    lib lightning linux local login main master megatron model nccl nobody node not nvidia packages port public
    python pytorch rank root run runner server shared site slurm store system tcp test the tmp torch torchrun train
    trainer transformers ubuntu user usr venv vllm windows work worker
    """.split()  # noqa: SIM905
)
# Advice needs these words, as in `max_split_size_mb`. In a path they are names.
ALSO_WORDS = frozenset(
    """agent attach batch build cache checkpoint client cloud collective dataset datasets device driver explain
    gateway idle install job jobs kubernetes launch launcher machine mamba manager mark max memory models network
    none notebook page pip pod poetry process project ray scan scratch script service spawn ssh storage tools
    training triton unknown will wsl
    """.split()  # noqa: SIM905
)
BEFORE_A_NAME = r"(?i)(?:://|(?:name|address|user) '|addr[= ]|(?:user|name|host)=)$"
AFTER_A_NAME = r":\d{4,5}\b|:\d+:\d"
ALIAS_OR_WORD = re.compile(r"<[a-z]+(?:-[\d.]+)?>|[^\W_]+")
MAX_LENGTH = 255


class KnownNames:
    """The names of users and hosts that have been seen, in any case."""

    def __init__(self) -> None:
        self._kinds: dict[str, NameKind] = {}
        self._lengths_by_first_word: dict[str, set[int]] = {}

    def add(self, kind: NameKind, name: str) -> None:
        """Remember a name, and for a host also its short one. A public host or an alias is none."""
        name = name.lstrip("_")
        if not name or name.startswith("<") or not is_private_host(name):
            return
        for spelling in (name, name.partition(".")[0]) if kind == "host" else (name,):
            self._kinds.setdefault(spelling.lower(), kind)
            first_word = ALIAS_OR_WORD.match(spelling)
            if first_word and len(spelling) <= MAX_LENGTH:
                self._lengths_by_first_word.setdefault(first_word[0].lower(), set()).add(len(spelling))

    def kind_of(self, name: str) -> NameKind | None:
        return self._kinds.get(name.lower())

    def found_in(self, text: str) -> Iterator[Name]:
        """Yield each place where a name has no letter or digit beside it, as in `ada_env` or `gpu-07.log`."""
        for word in ALIAS_OR_WORD.finditer(text):
            for length in self._lengths_by_first_word.get(word[0].lower(), ()):
                start, end = word.start(), word.start() + length
                kind = self.kind_of(text[start:end])
                if kind and not text[end : end + 1].isalnum() and not _is_an_ordinary_word(text, start, end):
                    yield Name(start, end, kind)


def _is_an_ordinary_word(text: str, start: int, end: int) -> bool:
    """Whether a name is very short or is listed above, and nothing marks it as a name here, as `torch:29500` does."""
    name, before, after = text[start:end].lower(), text[max(0, start - 80) : start], text[end : end + 8]
    is_generic = len(name) <= 2 or name in GENERIC_NAMES or (name.isdigit() and len(name) < 6)
    if not is_generic and (name not in ALSO_WORDS or re.search(r"[/\\][\w.-]*$", before)):
        return False
    is_part_of_a_word = re.search(r"\w[.-]*$", before) or re.match(r"[.-]*\w", after)
    return bool(is_part_of_a_word) or not (re.search(BEFORE_A_NAME, before) or re.match(AFTER_A_NAME, after))
