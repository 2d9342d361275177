"""Report files, written whole or not at all."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import socket

from ddpdoctor.model.errors import UsageError
from ddpdoctor.model.frontend import Role

FORMATS_BY_SUFFIX = {".json": "json", ".md": "markdown", ".markdown": "markdown", ".txt": "text", ".log": "text"}
# How a report starts as text, which FORCE_COLOR makes bold, as Markdown and as JSON.
START_OF_A_REPORT = re.compile(rb'\A(\x1b\[1m)?ddpdoctor \d+\.|\A## ddpdoctor: |"tool":\s*\{\s*"name":\s*"ddpdoctor"')


def format_of(path: str) -> str | None:
    """The format that a file's suffix names."""
    return FORMATS_BY_SUFFIX.get(os.path.splitext(path)[1].lower())


def path_for_node(path: str | None, role: Role, node: int | None) -> str | None:
    """The file that this node writes, if any. Nodes may share a disk, so only node 0 writes `path` itself.

    One that is cut off adds its number to the name, or its host name if it has no number.
    """
    if path is None or role is Role.FOLLOWER:
        return None
    if role is Role.LEADER:
        return path
    stem, suffix = os.path.splitext(path)
    name = f"node{node}" if node is not None else re.sub(r"[^\w.-]", "_", socket.gethostname())
    return f"{stem}.{name}{suffix}"


def refuse_unwritable(path: str) -> None:
    """Raise UsageError if `path` can't be written, or holds anything but an earlier report.

    Call it before the work starts, so that none is lost.
    """
    if not os.path.basename(path) or os.path.isdir(path):
        raise UsageError(f"can't write {path!r}: it is a folder, not a file")
    if os.path.exists(path) and not os.access(path, os.W_OK):
        raise UsageError(f"can't write {path!r}: it is read-only")
    if not _is_device(path):
        try:
            open(_draft_of(path), "xb").close()
            os.remove(_draft_of(path))
            if not _may_be_replaced(path):
                raise UsageError(f"can't write {path!r}: it is not a report. Delete it, or choose another name")
        except OSError as error:
            raise UsageError(f"can't write {path!r}: {error.strerror}") from error


def _may_be_replaced(path: str) -> bool:
    if not os.path.exists(path):
        return True
    with open(path, "rb") as file:
        start = file.read(1024)
    return not start.strip() or START_OF_A_REPORT.search(start) is not None


def write_atomically(path: str, text: str) -> None:
    """Write a file whole or not at all."""
    draft = path if _is_device(path) else _draft_of(path)
    try:
        with open(draft, "wb") as file:
            file.write(text.encode("utf-8", "backslashreplace"))
        if draft != path:
            if os.path.exists(path):
                shutil.copymode(path, draft)
            os.replace(draft, os.path.realpath(path))
    except OSError as error:
        raise UsageError(f"can't write {path!r}: {error.strerror}") from error
    finally:
        if draft != path:
            with contextlib.suppress(OSError):
                os.remove(draft)


def _is_device(path: str) -> bool:
    """Whether it is such as /dev/stdout or a pipe, which must be written to and not replaced."""
    return path.startswith(("/dev/std", "/dev/fd/")) or (os.path.exists(path) and not os.path.isfile(path))


_DRAFT_SUFFIX = f".{os.urandom(4).hex()}.part"


def _draft_of(path: str) -> str:
    return os.path.realpath(path) + _DRAFT_SUFFIX
