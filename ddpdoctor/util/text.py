"""Turns bytes into text. charset-normalizer names the encoding."""

from __future__ import annotations

import warnings

# From five short pieces, which is its default, the library can take UTF-8 with few local words for a code page.
SAMPLE_BYTES = 1 << 16
MAX_MESS = 0.1
# Given every encoding that it knows, the library takes the few local words of a log for Baltic or Korean.
# It prefers valid UTF-8 to a code page only once it has tried ASCII too.
ENCODINGS = ["ascii", "utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252", "cp1251", "gb18030", "cp932"]
# Its release 2.0.4, which conda long shipped, warns of every short text.
warnings.filterwarnings("ignore", "Trying to detect encoding", module="charset_normalizer")


def encoding_of(data: bytes) -> str:
    """Name the codec of a text: UTF-8, unless it reads well only in another."""
    from charset_normalizer import from_bytes

    best = from_bytes(
        data, steps=1, chunk_size=SAMPLE_BYTES, threshold=MAX_MESS, cp_isolation=ENCODINGS, preemptive_behaviour=False
    ).best()
    return best.encoding if best and best.encoding != "ascii" else "utf_8"


def decode(data: bytes) -> str:
    """Decode a whole text. What can't be read becomes U+FFFD."""
    return data.decode(encoding_of(data), "replace")
