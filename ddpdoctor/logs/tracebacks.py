"""Tells frames and source lines from a program's messages, and gathers each exception with its traceback."""

from __future__ import annotations

import re
from collections import defaultdict, deque
from dataclasses import replace
from typing import Iterator

from ddpdoctor.logs.endings import says_saved
from ddpdoctor.logs.lines import Line
from ddpdoctor.logs.messages import NATIVE_EXCEPTION, LoggedException, Message
from ddpdoctor.logs.ranks import RankId, RankKind
from ddpdoctor.model.frames import Frame

MAX_FRAMES = 200
MAX_MESSAGE_LINES = 12
MAX_LINES_INSIDE_TRACEBACK = 25
MAX_LINES_PER_FRAME = 4

HEADER = "Traceback (most recent call last)"
# With a colon after its number, the line is one that Numba quotes in a warning.
FRAME = re.compile(
    r'File\s*"(?P<path>[^"]{1,400})",\s*line\s*(?P<line>\d{1,9})(?![\d:])(?:,\s*in\b ?(?P<function><\w+>|\w*))?'
)
# rich, IPython 8, a notebook's cell, IPython 7
OTHER_FRAMES = (
    r"│ (?P<path>\S[^│]{0,400}?\.py\w?):(?P<line>\d{1,9}) in ?(?P<function><\w+>|\w*)",
    r"\s*File (?P<path>[^\s\"].{0,400}?):(?P<line>\d{1,9})(?:, in (?P<function>[\w.<>]+)|$)",
    r"\s*(?:Cell|Input) (?P<path>In ?\[\d+\]), (?:line |in <cell line: )(?P<line>\d{1,9})(?P<function>)",
    r"(?P<path>(?:[/~<]|\w:\\).{0,400}?(?:\.py|>)) in (?P<function>[\w.<>]+)(?P<line>)(?:\(|$)",
)
NAME = r"(?:[A-Za-z_]\w{0,60}\.){0,8}_?(?:[A-Z]\w{0,60}(?:Error|Exception|Interrupt)|Exception)"
EXCEPTION = re.compile(rf"(?<![\w.\"'`])(?P<type>{NAME})(?:\s*:(?!:)|$)")
ANY_EXCEPTION = r"(?P<type>(?:[a-z_]\w*\.)*[A-Z][a-z]+[A-Z]\w+|(?:[a-z_]\w*\.)+(?:[A-Z]\w+|\w*error|timeout))(?::|$)"
NUMBERED_SOURCE = re.compile(r"\s*(?:-+> ?(?P<current>\d+)|\d+)(?: |$)|\s*\(\.\.\.")
CODE = re.compile(
    r"\s*(?:(?:raise|assert|return|import|from|if|elif|for|while|with|yield|await|except)\b"
    r"|[\w.\[\], ]{1,80} [-+*]?= |[\w.]+\((?!\):)|f?[\"']|[~^]+$)"
)
ALWAYS_CODE = re.compile(r"\s*(?:raise [\w.]+\(|(?:print|warnings\.warn|logg\w+\.\w+)\(|(?:el)?if .{0,200}:$)")
# A step of training, or a server's work.
PROGRESS = re.compile(
    r"(?i)loss\w*['\"]?[ :=]+\d|\b(?:epoch|step|iter|iteration)[ :=\[(]+\d|\d\] +eta: \d"
    r"|POST /\S{1,80} HTTP/[\d.]+\" 200|generation throughput: [1-9]"
)
METRIC_VALUE = r"\s*(?:tensor\()?\d*\.\d+(?![\w.]|\s+[a-z])"  # As after "MeanSquaredError:".
CHAINS = ("During handling of the above exception", "The above exception was the direct cause")
PASSED_OVER = ("Exception ignored ", "--- Logging error ---", "Error in atexit", "Error processing line ")
# NumPy 2 prints this with a traceback, for a module that was built for NumPy 1, and the import goes on.
NUMPY_ABI_NOTICE = "_ARRAY_API not found"
WARNS = re.compile(r"(?:Warning|WARNING|\bwarning)\b")


class RankParser:
    """Parses the output of one rank, or of all whose lines carry no rank."""

    def __init__(self) -> None:
        self.messages: list[Message] = []
        self.exceptions: list[LoggedException] = []
        self.frames: list[Frame] = []
        self.unfinished: Line | None = None
        """The start of a traceback whose exception has not come."""
        self._stack: deque[tuple[Frame, Line]] = deque(maxlen=MAX_FRAMES)
        self._since_frame = 0
        self._source = ""
        self._source_indent: int | None = None
        self._numbered_source = False
        self._open_quote = False
        self._held = ""
        self._held_lines: list[Line] = []
        self._prefix = ""
        self._exception: LoggedException | None = None
        self._passed_over = False
        self._follows_an_error_record = False
        self._warning_goes_on = False
        self._announced: RankId | None = None
        self._announced_for = 0

    def feed(self, line: Line) -> None:
        """Take the rank's next line."""
        text = self._without_learnt_prefix(line.text)
        if not self._holds_back(line, text):
            for piece in _pieces(text):
                self._take(line, piece)

    def _without_learnt_prefix(self, text: str) -> str:
        """Strip whatever stood before the traceback's first line, which is likely to stand before its others too."""
        if HEADER in text:
            self._prefix = re.sub(r"\d", "0", text.partition(HEADER)[0][:200])
            return text
        if self._prefix.strip() and re.sub(r"\d", "0", text[: len(self._prefix)]) == self._prefix:
            return text[len(self._prefix) :]
        return text

    def _holds_back(self, line: Line, text: str) -> bool:
        """Put together a frame that was wrapped before its line number. Return whether the line went into one."""
        in_box = text.startswith("│ ")
        if self._held:
            self._held += text.strip("│ ")
            self._held_lines.append(line)
            whole = self._held if self._held[0] != "│" else re.sub(r"(?<=\d)in(?=[\w<]|$)", " in ", self._held)
            if self._frame_in(whole):
                first, self._held = self._held_lines[0], ""
                for piece in _pieces(whole):
                    self._take(first, piece)
            elif len(self._held_lines) == MAX_LINES_PER_FRAME or EXCEPTION.match(text):
                self._held = ""
                for held in self._held_lines:
                    self._take(held, held.text)
            return True
        starts = re.match(r"│ (?:[/~]|\w:\\)", text) if in_box else 'File "' in text and text.lstrip()[:6] == 'File "'
        if starts and not self._frame_in(text):
            self._held, self._held_lines = text.rstrip("│ "), [line]
        return bool(self._held)

    def _frame_in(self, text: str) -> re.Match[str] | None:
        if "File" in text and (found := FRAME.search(text)):
            return found
        if self._numbered_source and (" in" in text or "In" in text or "File " in text):
            return next(filter(None, (re.match(pattern, text) for pattern in OTHER_FRAMES)), None)
        return None

    def _take(self, line: Line, text: str) -> None:
        """Sort one piece of a line: a traceback's header, a frame, a blank, source code or a message."""
        if HEADER in text:
            self.unfinished = None if line.level == "W" or self._passed_over else line
            self._follows_an_error_record = bool(self.messages) and self.messages[-1].is_an_error_record
            self._exception, self._since_frame, self._source_indent = None, 0, None
            self._numbered_source = not text.rstrip().endswith(":")
            return
        if text.startswith(("│", "--->", "Cell In")):
            self._numbered_source = True
        if found := self._frame_in(text):
            frame = Frame(found["path"], int(found["line"] or 0), found["function"] or "")
            self.frames.append(frame)
            self._stack.append((frame, line))
            self._since_frame, self._source = 0, ""
            self._source_indent, self._exception, self._open_quote = _indent(text), None, False
        elif not text.strip():
            self._warning_goes_on = False
            if self._exception and self._exception.raised().message:
                self._exception = None
        elif self._is_source(text):
            marked = re.match(r"(?:│ ❱|-+>) *\d+[ │]*", text) if self._numbered_source else None
            if marked or not (self._source or self._numbered_source):
                self._source = text[marked.end() if marked else 0 :].strip("│ ")
            self._open_quote = (text.count('"') + self._open_quote) % 2 == 1 and not self._numbered_source
        else:
            self._add_message(line, text.strip())

    def _is_source(self, text: str) -> bool:
        """Whether the text is a line of code that a traceback shows."""
        if EXCEPTION.match(text.lstrip()) and (self._source_indent is None or _indent(text) <= self._source_indent):
            return False
        if text[0] in "│╭╰" and self._stack:
            return True
        numbered = NUMBERED_SOURCE.match(text)
        if numbered and (numbered["current"] or (self._numbered_source and self._stack)):
            if numbered["current"] and self._stack and not self._stack[-1][0].line:
                frame, line = self._stack.pop()
                self._stack.append((replace(frame, line=int(numbered["current"][:9])), line))
            return True
        if self._source_indent is not None:
            was_open, self._open_quote = self._open_quote, self._open_quote and '"' in text
            return _indent(text) > self._source_indent or was_open or bool(CODE.match(text))
        return bool(ALWAYS_CODE.match(text))

    def _add_message(self, line: Line, text: str) -> None:
        """Record a message, which may start, continue or end an exception."""
        self._note_announcement(text)
        # Under srun, a launcher's summary has the prefix of its own task.
        is_announced = self._announced and (self._announced.kind is RankKind.GLOBAL or not line.rank)
        rank = self._announced if is_announced else line.rank
        warning = WARNS.search(text, 0, 300)
        self._follow_exceptions(line, text, warning)
        self._source_indent = None
        self._since_frame += 1
        if self._since_frame > MAX_LINES_INSIDE_TRACEBACK and self._stack:
            self._stack.clear()
            self._passed_over = False
        is_a_notice = line.level in ("W", "I", "D") or "NCCL INFO" in text or NUMPY_ABI_NOTICE in text
        message = Message(line, text, rank, self._exception, is_a_notice or bool(warning) or self._warning_goes_on)
        self._warning_goes_on = bool(warning) and text.endswith(":")
        self.messages.append(message)
        if self._exception:
            message.is_warning = self._exception.is_harmless
            self._exception.messages.append(message)

    def _follow_exceptions(self, line: Line, text: str, warning: re.Match[str] | None) -> None:
        """Make `_exception` the exception that this message starts or continues, if any."""
        if NUMPY_ABI_NOTICE in text:
            self._stack.clear()
            self.unfinished = self._exception = None
        elif type := self._exception_in(text):
            is_warned_of = line.level == "W" or bool(warning and warning.start() < text.find(type))
            self._start_exception(type, is_harmless=is_warned_of or self._passed_over)
        elif text.startswith(CHAINS) and self.exceptions:
            self.exceptions[-1].was_handled, self._passed_over = True, self.exceptions[-1].is_harmless
            self._exception = None
        elif text.startswith(PASSED_OVER):
            self._exception, self._passed_over = None, True
        elif self._exception and not self._continues(self._exception, line, bool(warning)):
            self._exception = None

    def _start_exception(self, type: str, is_harmless: bool) -> None:
        """Give the traceback so far its exception."""
        self._exception = exception = LoggedException(type, list(self._stack), self._source, is_harmless)
        exception.was_logged = self._follows_an_error_record
        if self.exceptions and self.exceptions[-1].was_handled:
            exception.raised_from = self.exceptions[-1]
        if self.exceptions and self.exceptions[-1].relays(exception):
            exception.frames[:0] = self.exceptions.pop().frames
        self.exceptions.append(exception)
        self._stack.clear()
        self._follows_an_error_record = self._passed_over = self._numbered_source = False
        self.unfinished, self._announced_for = None, 0

    def _exception_in(self, text: str) -> str | None:
        """The type of the exception that this text starts, if it starts one."""
        native = "terminate" in text and re.search(NATIVE_EXCEPTION, text[:1000])
        if native:
            return native[1] or native[2]
        found = None
        if "Error" in text or "Exception" in text or "Interrupt" in text:
            found = EXCEPTION.search(text, 0, 1000) if self._stack else EXCEPTION.match(text)
            if not found and self._stack:
                found = re.match(rf"(?P<type>{NAME})", text)  # Another rank's output cut in after the name.
        if not found and self._source_indent is not None:
            found = re.match(ANY_EXCEPTION, text[:200])
        is_a_metric = found and not self._stack and re.match(METRIC_VALUE, text[found.end() :])
        return found["type"] if found and not is_a_metric and not found["type"].endswith("Warning") else None

    def _continues(self, exception: LoggedException, line: Line, warns: bool) -> bool:
        """Whether the line is more of the exception's message."""
        is_another_record = line.level not in ("", exception.messages[0].line.level) or warns or "exitcode" in line.text
        is_another_record |= line.text.startswith(("slurmstepd", "srun: "))
        is_training = bool(PROGRESS.search(line.text, 0, 100)) or "raining" in line.text[:30] or says_saved(line.text)
        return len(exception.messages) < MAX_MESSAGE_LINES and not is_another_record and not is_training

    def _note_announcement(self, text: str) -> None:
        """Track the rank that a launcher has named, since it goes on to quote what became of it."""
        self._announced_for -= 1
        found = re.search(r"^(?:-- Process (\d{1,9}) terminated|rank +: (\d{1,9}) )", text) if text[0] in "-r" else None
        if found:
            self._announced = RankId(RankKind.LOCAL if found[1] else RankKind.GLOBAL, int(found[1] or found[2]))
            self._announced_for = MAX_LINES_INSIDE_TRACEBACK if found[1] else 4
        elif self._announced_for <= 0:
            self._announced = None


def parse_by_rank(lines: list[Line]) -> list[RankParser]:
    """Parse each rank's lines apart.

    A line without a rank goes on from the one before it, as the rest of a wrapped line does.
    """
    parsers: dict[RankId | None, RankParser] = defaultdict(RankParser)
    rank = None
    for line in lines:
        if line.rank or line.level or HEADER in line.text:
            rank = line.rank
        parsers[rank].feed(line)
    return list(parsers.values())


def _pieces(text: str) -> Iterator[str]:
    """Restore the line breaks of a traceback that was flattened, or that another rank's output cut into."""
    if not (HEADER in text or 'File "' in text or ("Error" in text and ALWAYS_CODE.match(text))):
        yield text
        return
    start = 0
    for found in re.finditer(rf"{re.escape(HEADER)}:?|{FRAME.pattern}|{EXCEPTION.pattern}|{'|'.join(CHAINS)}", text):
        is_head = found["path"] or found[0].startswith(HEADER)
        between = text[start : found.start()]
        is_indented = start == 0 and not between.strip()
        is_ipythons_header = found[0] == HEADER and " " not in between.strip()
        if between.strip() and not is_ipythons_header:
            yield between
        start = 0 if is_indented else found.start()
        if is_head:
            if found["path"] is None and not found[0].endswith(":"):
                start = found.end()
                yield HEADER
                continue
            yield text[start : found.end()]
            start = found.end()
    if text[start:].strip():
        yield text[start:]


def _indent(text: str) -> int:
    return len(text) - len(text.lstrip())
