"""One line that says what the doctor is waiting for."""

from __future__ import annotations

import os
import threading
import time
from typing import IO

from ddpdoctor.output.text import printable

FRAME_SECONDS = 0.15
SLOW_SECONDS = 5.0


class Progress:
    """Shows the current activity. A terminal's line is redrawn, then erased; a log gets only what takes long."""

    def __init__(self, stream: IO[str] | None, redraws: bool = True) -> None:
        """Without a stream it shows nothing. Unless it `redraws`, it treats a terminal as a log."""
        self._doing = ("", time.monotonic())
        self._stop = threading.Event()
        on_terminal = redraws and stream is not None and stream.isatty() and os.environ.get("TERM") != "dumb"
        self._thread = threading.Thread(target=self._animate if on_terminal else self._log, args=[stream], daemon=True)

    def __call__(self, activity: str) -> None:
        if activity != self._doing[0]:
            self._doing = (activity, time.monotonic())

    @property
    def is_running(self) -> bool:
        return self._thread.is_alive()

    def start(self) -> Progress:
        self._thread.start()
        return self

    def __enter__(self) -> Progress:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        """Erase the line for good, before something else is printed."""
        self._stop.set()
        if self.is_running:
            self._thread.join()

    def _animate(self, stream: IO[str]) -> None:
        if self._stop.wait(FRAME_SECONDS):  # Work that is quick shows nothing, and no work waits for the imports.
            return
        try:
            from ddpdoctor.output.rich_console import status_line
        except ImportError:  # See console.py.
            self._log(stream)
            return
        with status_line(stream) as show:
            while not self._stop.is_set():
                activity, since = self._doing
                seconds = time.monotonic() - since
                show(_in_ascii(activity) + (f" ({seconds:.0f} s)" if seconds > 2 else ""))
                self._stop.wait(FRAME_SECONDS)

    def _log(self, stream: IO[str] | None) -> None:
        logged = ""
        while not self._stop.wait(1):
            activity, since = self._doing
            if stream is not None and activity != logged and time.monotonic() - since > SLOW_SECONDS:
                logged = activity
                stream.write(f"ddpdoctor: {_in_ascii(activity)}\n")
                stream.flush()


def _in_ascii(activity: str) -> str:
    return printable(activity).encode("ascii", "replace").decode()
