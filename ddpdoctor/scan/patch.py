"""Writes a scan's edits as a patch for `git apply`, in each file's own encoding and line endings."""

from __future__ import annotations

import codecs
import difflib
import functools
import io
import os
import re
from typing import Iterator, Sequence

from ddpdoctor.output.edit_steps import has_secrets
from ddpdoctor.output.hiding import hide_secrets
from ddpdoctor.scan.edits import Edit, replacements
from ddpdoctor.scan.source import Source

# With the byte order named, a codec leaves the mark in the text, and so writes it back.
BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}


def shows_a_secret(edit: Edit) -> bool:
    """Whether any patch with this edit has a secret. `git apply` needs the old lines, and the one after them."""
    lines = edit.source.lines
    shown = slice(edit.first_line - 1, edit.last_line + 1)
    return edit.replacement is not None and _hidden_lines(edit.source)[shown] != lines[shown]


@functools.lru_cache(maxsize=1)
def _hidden_lines(source: Source) -> list[str]:
    return hide_secrets(list(source.lines))


def patch_for(edits: Sequence[Edit], folder: str) -> tuple[bytes, list[str]]:
    """Return a patch to apply in `folder`, and the files that were left out since it might damage them."""
    parts, left_out = [], []
    by_source: dict[Source, list[Edit]] = {}
    for edit in edits:
        if edit.replacement is not None:
            by_source.setdefault(edit.source, []).append(edit)
    for source in sorted(by_source, key=lambda source: source.name):
        try:
            with open(source.name, "rb") as file:
                old = file.read()
            new = _edited_bytes(old, source, by_source[source])
        except (OSError, ValueError):
            left_out.append(source.name)
        else:
            # git won't write through a link.
            name = os.path.relpath(os.path.realpath(source.name), os.path.realpath(folder))
            part = _diff(name.replace(os.sep, "/"), old, new, is_brief=_hidden_lines(source) != source.lines)
            # For git, a file with only carriage returns is one line.
            if name.split(os.sep)[0] == os.pardir or has_secrets(part.decode("latin-1").splitlines()):
                left_out.append(source.name)
            else:
                parts.append(part)
    return b"".join(dict.fromkeys(parts)), left_out


def _edited_bytes(old: bytes, source: Source, edits: Sequence[Edit]) -> bytes:
    """Make the edits, or raise ValueError if any other byte of the file could change with them."""
    encoding = next((name for mark, name in BYTE_ORDER_MARKS.items() if old.startswith(mark)), source.encoding)
    text = old.decode(encoding)
    body = text.lstrip("\ufeff")
    if text.encode(encoding) != old or re.sub(r"\r\n?", "\n", body) != source.text:
        raise ValueError("it doesn't read as it did")
    lines = [*io.StringIO(body, newline=""), ""]
    usual = _ending_of(lines[0]) or "\n"
    for first, last, replacement in replacements(edits):
        endings = [_ending_of(line) for line in lines[first - 1 : last]]
        inner = [*endings[:-1], *[endings[-1] or usual] * len(replacement)][: max(0, len(replacement) - 1)]
        lines[first - 1 : last] = [line + ending for line, ending in zip(replacement, [*inner, endings[-1]])]
    return (text[: len(text) - len(body)] + "".join(lines)).encode(encoding)


def _ending_of(line: str) -> str:
    return line[len(line.rstrip("\r\n")) :]


def _diff(name: str, old: bytes, new: bytes, is_brief: bool) -> bytes:
    """A unified diff. As for git, only the byte of a line feed ends a line."""
    a, b = (_quoted(os.fsencode(f"{side}/{name}")) for side in "ab")
    old_lines, new_lines = io.BytesIO(old).readlines(), io.BytesIO(new).readlines()
    lines = list(difflib.diff_bytes(difflib.unified_diff, old_lines, new_lines, a, b))
    if is_brief:
        lines[2:] = _brief_hunks(old_lines, new_lines)
    return b"".join(line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n" for line in lines)


def _brief_hunks(old: list[bytes], new: list[bytes]) -> Iterator[bytes]:
    """Hunks with one line of context, after the change. Without it, git would look only at the end of the file."""
    for kind, start, end, new_start, new_end in difflib.SequenceMatcher(None, old, new, False).get_opcodes():
        if kind != "equal":
            context = old[end : end + 1]
            sizes = end - start + len(context), new_end - new_start + len(context)
            yield b"@@ -%d,%d +%d,%d @@\n" % (start + 1, sizes[0], new_start + 1, sizes[1])
            yield from (b"-" + line for line in old[start:end])
            yield from (b"+" + line for line in new[new_start:new_end])
            yield from (b" " + line for line in context)


def _quoted(name: bytes) -> bytes:
    """A file's name as git quotes one with unusual bytes."""
    escaped = re.sub(rb'[^ -~]|["\\]', lambda found: b"\\%03o" % found[0][0], name)
    return name if escaped == name and b" " not in name else b'"%s"' % escaped
