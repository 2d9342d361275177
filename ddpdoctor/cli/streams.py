"""Guards a command's standard output and error."""

from __future__ import annotations

import os
import re
import sys
from typing import IO, Any, cast

from ddpdoctor.output.hiding import hide_secrets


class GuardedStream:
    """Stands in for stdout or stderr, hides secrets in text, and records a failed write instead of raising it.

    rich would turn the error into exit code 1 and argparse would hide it. The command also gets to finish: to write
    its report file, and to answer the other nodes.
    """

    def __init__(self, stream: IO[Any] | None, failures: list[OSError]) -> None:
        self._stream: Any = stream or open(os.devnull, "w")  # noqa: SIM115
        self.failures = failures

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    @property
    def buffer(self) -> GuardedStream:
        return GuardedStream(self._stream.buffer, self.failures)

    def write(self, data: Any) -> int:
        try:
            self._stream.write(_without_secrets(data) if isinstance(data, str) else data)
        except OSError as error:
            self.failures.append(error)
        return len(data)

    def flush(self) -> None:
        try:
            self._stream.flush()
        except OSError as error:
            self.failures.append(error)

    def move_to_new_descriptor(self, replacement: int) -> None:
        """Keep writing to the same place, and make the old file descriptor a copy of `replacement`."""
        self.flush()
        old = self._stream.fileno()
        self._stream = open(os.dup(old), "w", encoding="utf-8")  # noqa: SIM115
        os.dup2(replacement, old)

    def finish(self) -> None:
        """Flush, and discard what can't be written, or Python would try again as it exits and exit with 120."""
        self.flush()
        if self.failures:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())


def _without_secrets(text: str) -> str:
    """Hide the secrets in each line, and keep the codes of its colours. Documents come as bytes, and are redacted."""
    return "".join(map(hide_secrets, re.split(r"(\x1b\[[\d;]*m|[\r\n])", text)))


def fill_closed_descriptors() -> None:
    """Put the null device in the place of each closed standard stream, so that no file or pipe gets its number."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)


def reserve_stdout() -> IO[str]:
    """Return a stream to standard output, and send all else that is written there to standard error.

    That covers whatever a plug-in prints: from any thread, from native code, from a child and at exit.
    """
    guarded = cast(GuardedStream, sys.stdout)
    guarded.move_to_new_descriptor(sys.stderr.fileno())
    sys.stdout = sys.stderr
    return cast("IO[str]", guarded)
