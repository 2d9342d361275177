"""Tells from the name of a variable, field or flag whether its value is a secret."""

from __future__ import annotations

import enum
import functools
import re

# Every name that can be a secret's has one of these in it.
CUES = ("token", "secret", "pass", "pw", "cred", "key", "auth", "sig", "cookie", "session")
# Alone, these have other meanings too.
SHORT_WORDS = "key|pass|pwd|pw|auth|signature|cookie|sessionid"
# Last words of a name whose value describes a secret, or says where it is: `password_file`, `token_id`.
DESCRIPTIONS = (
    "authentication|count|dir|enabled|env|error|file|format|helper|id|ids|idx|index|len|length|mask|name|path"
    "|required|size|sock|stdin|type|uri|url|var|warning"
)
# Words before "token" or "key" that make it a tokenizer's or a mapping's: `eos_token`, `sort_key`.
HARMLESS_KINDS = (
    "audio|backward|barrier|blank|bos|cache|cls|dict|end|eod|eos|eot|first|forward|image|input|label|last|mask|max"
    "|metric|min|missing|monitor|new|next|num|output|pad|padding|past|per|prev|primary|public|sep|sort|special|start"
    "|state|stop|store|target|text|unexpected|unk|video"
)


class Holds(enum.Enum):
    """What a name says of its value."""

    NO_SECRET = enum.auto()
    MAYBE = enum.auto()  # A secret if it looks random.
    TOKEN = enum.auto()  # A secret unless it is a small number.
    PASSWORD = enum.auto()


# The first that is found in a name's words, in lower case with a space between them, decides.
RULES = (
    (rf"\b(?:{DESCRIPTIONS})$", Holds.NO_SECRET),
    (r"(?:pass ?(?:word|wd|phrase)|secret|(?:api|access|secret|private) ?key)\b", Holds.PASSWORD),
    (r"(?:passwords|secrets|credentials?|creds|passcode|authkey|accountkey)$", Holds.PASSWORD),
    (r"\b(?:db|pg|sql|ssh|ftp|smtp|user|admin|root|key|store)(?:pass|pwd?)$", Holds.PASSWORD),
    (rf"\b(?:{HARMLESS_KINDS}) (?:\w*token|{SHORT_WORDS})$", Holds.MAYBE),
    (r" (?:pass|pwd?)$", Holds.PASSWORD),
    (rf"token$| (?:{SHORT_WORDS})$", Holds.TOKEN),
    (r"(?:key|pass|pwd|sig)$|\b(?:token|key)s?\b", Holds.MAYBE),
)


@functools.lru_cache(maxsize=4096)
def holds(name: str) -> Holds:
    """Judge a name in any style: `HF_TOKEN`, `--api-key`, `SecretAccessKey`, `PGPASSWORD`."""
    if not any(cue in name.lower() for cue in CUES):
        return Holds.NO_SECRET
    words = " ".join(re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name.rpartition(".")[2])).lower()
    if words not in SHORT_WORDS.split("|"):
        return next((kind for pattern, kind in RULES if re.search(pattern, words)), Holds.NO_SECRET)
    if name.endswith(".pass"):
        return Holds.PASSWORD
    return Holds.TOKEN if name.startswith("-") or (name.isupper() and words != "pwd") else Holds.MAYBE


def is_secrets_name(name: str) -> bool:
    """Whether the name alone is reason enough to hide its value."""
    return holds(name) in (Holds.TOKEN, Holds.PASSWORD)
