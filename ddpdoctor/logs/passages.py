"""An excerpt of a log once it has been parsed: its lines, messages, exceptions and events."""

from __future__ import annotations

from typing import NamedTuple

from ddpdoctor.logs.events import LogEvent
from ddpdoctor.logs.lines import Line
from ddpdoctor.logs.matching import EventFinder, LogRules
from ddpdoctor.logs.messages import LoggedException, Message
from ddpdoctor.logs.tracebacks import parse_by_rank
from ddpdoctor.model.frames import Frame


class Passage(NamedTuple):
    """Consecutive lines with what was found in them, each in the order of the log."""

    lines: list[Line]
    messages: list[Message]
    exceptions: list[LoggedException]
    frames: set[Frame]
    events: list[LogEvent]
    last_words: LogEvent | None
    """An error with which the lines end, though nothing knows it."""

    @classmethod
    def parse(cls, log: str, lines: list[Line], rules: LogRules) -> Passage:
        """Parse some lines of the log named `log`."""
        parsers = parse_by_rank(lines)
        finder = EventFinder(log, lines, rules)
        messages = sorted(
            (message for parser in parsers for message in parser.messages), key=lambda message: message.line.number
        )
        return cls(
            lines,
            messages,
            [exception for parser in parsers for exception in parser.exceptions],
            {frame for parser in parsers for frame in parser.frames},
            sorted((event for parser in parsers for event in finder.events_of(parser)), key=lambda event: event.line),
            finder.error_at_the_end(messages),
        )

    @property
    def text(self) -> str:
        """Its lines, with their prefixes."""
        return "\n".join(line.raw for line in self.lines)

    def split(self, number: int) -> tuple[Passage, Passage]:
        """The part before the line with this number, and the rest."""
        return self._part(range(number))._replace(last_words=None), self._part(range(number, 1 << 62))

    def _part(self, numbers: range) -> Passage:
        return self._replace(
            lines=[line for line in self.lines if line.number in numbers],
            messages=[message for message in self.messages if message.line.number in numbers],
            exceptions=[exception for exception in self.exceptions if exception.messages[0].line.number in numbers],
            events=[event for event in self.events if event.line in numbers],
        )
