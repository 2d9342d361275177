"""The one step between the doctor's words and any stream, which hides secrets unless `--no-redact` was given.

`printable` and `Page` take it before they wrap or cut a line, since that can part a secret from its name. A command's
standard streams take it too, for whatever is written to them directly. The job's own output never comes here.
"""

from __future__ import annotations

from typing import TypeVar, cast

from ddpdoctor.output.secrets import without_secrets

Value = TypeVar("Value")

_secrets_are_shown = False


def show_secrets(shown: bool) -> None:
    """Turn the hiding off, or on again, for this whole process."""
    global _secrets_are_shown
    _secrets_are_shown = shown


def secrets_are_shown() -> bool:
    return _secrets_are_shown


def hide_secrets(value: Value) -> Value:
    """A text, a list of lines or any other JSON value, as it may be printed."""
    return value if _secrets_are_shown else cast(Value, without_secrets(value))
