"""Tells from the name of a variable, field or flag whether its value is a secret."""

from __future__ import annotations

import enum
import functools
import re

# Every name that can be a secret's has one of these in it.
CUES = ("token", "secret", "pass", "pw", "cred", "key", "auth", "sig", "cookie", "session")
PASSWORDS = ("password", "passwd", "passphrase", "secret", "apikey", "accesskey", "secretkey", "privatekey")
OTHER_ENDINGS = ("passwords", "secrets", "credential", "credentials", "creds", "passcode", "authkey", "accountkey")
# Alone, these have other meanings too.
SHORT_WORDS = ("key", "pass", "pwd", "pw", "auth", "signature", "cookie", "sessionid")
# Last words of a name whose value describes a secret, or says where it is: `password_file`, `token_id`.
DESCRIPTIONS = frozenset(
    """authentication count dir enabled env error file format helper id ids idx index len length mask name path
    required size sock stdin type uri url var warning""".split()  # noqa: SIM905
)
# Words before "token" or "key" that make it a tokenizer's or a mapping's: `eos_token`, `sort_key`.
HARMLESS_KINDS = frozenset(
    """audio backward barrier blank bos cache cls dict end eod eos eot first forward image input label last mask max
    metric min missing monitor new next num output pad padding past per prev primary public sep sort special start
    state stop store target text unexpected unk video""".split()  # noqa: SIM905
)


class Holds(enum.Enum):
    """What a name says of its value."""

    NO_SECRET = enum.auto()
    MAYBE = enum.auto()  # A secret if it looks random.
    TOKEN = enum.auto()  # A secret unless it is a small number.
    PASSWORD = enum.auto()


def holds(name: str) -> Holds:
    """Judge a name in any style: `HF_TOKEN`, `--api-key`, `SecretAccessKey`, `PGPASSWORD`."""
    if not any(cue in name.lower() for cue in CUES):
        return Holds.NO_SECRET
    words = [word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name.rpartition(".")[2])]
    if not words or words[-1] in DESCRIPTIONS:
        return Holds.NO_SECRET
    *before, last = words
    pairs = ("".join(words[index : index + 2]) for index in range(len(words)))
    if last.endswith(OTHER_ENDINGS) or any(each.endswith(PASSWORDS) for each in (*words, *pairs)):
        return Holds.PASSWORD
    if re.fullmatch("(?:db|pg|sql|ssh|ftp|smtp|user|admin|root|key|store)(?:pass|pwd?)", last):
        return Holds.PASSWORD
    if not last.endswith("token") and last not in SHORT_WORDS:
        is_related = last.endswith(("key", "pass", "pwd", "sig")) or {"token", "tokens", "key", "keys"} & set(words)
        return Holds.MAYBE if is_related else Holds.NO_SECRET
    if before and before[-1] in HARMLESS_KINDS:
        return Holds.MAYBE
    if last in ("pass", "pwd", "pw") and (before or name.endswith(".pass")):
        return Holds.PASSWORD
    is_qualified = bool(before) or name.startswith("-") or (name.isupper() and last != "pwd")
    return Holds.TOKEN if is_qualified or last.endswith("token") else Holds.MAYBE


@functools.lru_cache(maxsize=4096)
def is_secrets_name(name: str) -> bool:
    """Whether the name alone is reason enough to hide its value."""
    return holds(name) in (Holds.TOKEN, Holds.PASSWORD)
