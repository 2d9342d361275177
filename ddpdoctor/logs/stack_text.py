"""Reads the stacks that `py-spy dump` and faulthandler print."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Iterable

from ddpdoctor.inside.hook._ddpdoctor_whose_code import from_py_spys_text
from ddpdoctor.model.frames import Frame

MAX_FRAMES = 800
MAX_THREADS = 200
MAX_VARIABLES = 500
PROCESS = re.compile(r"Process (\d{1,9}): (.*)")
SPIED_THREAD = re.compile(r"Thread (?:0x\w+|\d+)(?: \((?P<state>(?:idle|active)[\w+]*)\))?(?:: \"(?P<name>.*)\")?$")
SPIED_FRAME = re.compile(r"(\S[^()]{0,200}) \((.{1,400}\.py\w?|<[^>]{1,80}>):(\d{1,9})\)$")
VARIABLE = re.compile(r"(\w{1,40}): (\d{1,7})$")
HANDLED_THREAD = re.compile(r"(?:(?:Current t|T)hread 0x\w+.{0,40}|Stack) \(most recent call first\):")
HANDLED_FRAME = re.compile(r'File "(.{1,500})", line (\d{1,9}|\?+) in (\S+)')
CRASH = re.compile(r"Fatal Python error|Windows fatal exception")


@dataclass
class TextDump:
    """The stacks of one process."""

    source: object
    """Whose lines it was made of."""
    heading: str = ""
    """The last line before it, and py-spy's line on the process."""
    pid: int | None = None
    is_of_a_crash: bool = False
    is_running: bool | None = None
    variables: list[tuple[Frame, str, str]] = field(default_factory=list)
    """The whole numbers among its local variables, the innermost first."""
    threads: list[list[Frame]] = field(default_factory=list)
    """Each from the innermost frame out."""
    main: int = -1
    line: int = 0

    def take(self, text: str) -> bool:
        """Add a frame or a variable to the last thread. Return whether the line is either."""
        if not self.threads:
            return False
        frames = self.threads[-1]
        frame, variable = _frame_in(text), VARIABLE.match(text) if frames else None
        if frame and len(frames) < MAX_FRAMES:
            frames.append(frame)
        if variable and len(self.variables) < MAX_VARIABLES:
            self.variables.append((frames[-1], variable[1], variable[2]))
        return bool(frame or variable)

    def stacks(self) -> list[tuple[Frame, ...]]:
        """The main thread's stack and then every thread's, from the outermost frame in. None without the first."""
        stacks = [tuple(reversed(frames)) for frames in (self.threads[self.main], *self.threads)]
        return stacks if stacks[0] else []


class StackTextReader:
    """Gathers the dumps among the lines of any number of processes."""

    def __init__(self) -> None:
        self.dumps: list[TextDump] = []
        self._open: dict[object, TextDump] = {}
        self._last_lines: dict[object, str] = {}

    def feed(self, text: str, source: object = None, number: int = 0) -> None:
        """Take the next line that `source` wrote."""
        text, dump = text.strip(), self._open.get(source)
        if found := PROCESS.match(text):
            self._begin(source, number, pid=int(found[1]), heading=text)
        elif found := SPIED_THREAD.match(text):
            self._begin_py_spys_thread(source, number, found["name"] == "MainThread", found["state"] or "")
        elif HANDLED_THREAD.search(text):
            # The main thread comes last, so a thread that follows it starts another process's dump.
            if dump is None or dump.pid is not None or (dump.threads and _is_main(dump.threads[-1])):
                dump = self._begin(source, number)
            self._add_thread(dump)
        elif text and not (dump and dump.take(text)):
            before = self._last_lines.get(source, "")[-100:] if text.startswith("Timeout (") else ""
            self._last_lines[source] = before + text
            if dump and dump.is_running is None and dump.pid is None:
                del self._open[source]  # faulthandler writes nothing between its frames.

    def _begin_py_spys_thread(self, source: object, number: int, is_main: bool, state: str) -> None:
        dump = self._open.get(source)
        if dump is None or (is_main and dump.pid is None and dump.main >= 0):
            dump = self._begin(source, number)
        if is_main or not dump.threads:
            dump.main, dump.is_running = len(dump.threads), state.startswith("active")
        self._add_thread(dump)

    def _begin(self, source: object, number: int, pid: int | None = None, heading: str = "") -> TextDump:
        before = self._last_lines.pop(source, "")
        dump = TextDump(source, f"{before}\n{heading}", pid, bool(CRASH.search(before)), line=number)
        self._open[source] = dump
        return dump

    def _add_thread(self, dump: TextDump) -> None:
        if not dump.threads:
            self.dumps.append(dump)
        if len(dump.threads) < MAX_THREADS:
            dump.threads.append([])
        else:
            dump.threads[-1] = []
            dump.main = min(dump.main, MAX_THREADS - 1)


def last_stacks_in(lines: Iterable[str]) -> list[tuple[Frame, ...]]:
    """The stacks of the last dump in the text of one process."""
    reader = StackTextReader()
    for line in lines:
        reader.feed(line)
    return reader.dumps[-1].stacks() if reader.dumps else []


def function_name(qualified: str) -> str:
    """A function's name as a traceback has it. py-spy puts its class before it."""
    return qualified.rpartition(".")[2]


def _is_main(frames: list[Frame]) -> bool:
    return bool(frames) and frames[-1].function in ("<module>", "_run_module_as_main")


def _frame_in(text: str) -> Frame | None:
    if found := HANDLED_FRAME.match(text):
        path = re.sub(
            r"\\(?:x([89a-f][0-9a-f])|u([0-9a-f]{4}))", lambda escape: chr(int(escape[1] or escape[2], 16)), found[1]
        )
        return Frame(path, int(found[2]) if found[2].isdecimal() else 0, found[3])
    if found := SPIED_FRAME.match(text):
        path = from_py_spys_text(found[2])
        return Frame(path, int(found[3]), function_name(found[1]))
    return None
