"""The errors that the doctor raises on purpose."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ddpdoctor.model.report import Report


class UsageError(ValueError):
    """Raised for wrong usage or unreadable input. The message is one line that names the cause."""


def unknown_name(kind: str, name: str, known: list[str]) -> str:
    """The message for a name that is none of `known`, with the closest one if there is any."""
    from difflib import get_close_matches

    close = get_close_matches(name, known, n=1)
    return f"there is no {kind} {name!r}; " + (f"did you mean {close[0]}?" if close else "see `ddpdoctor list`")


class PreflightError(RuntimeError):
    """Raised by `preflight()` if the job won't start. Its `report` says why, and what to change."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report

    def __str__(self) -> str:
        errors = [finding for finding in self.report.findings if finding.severity == "error"]
        named = "; ".join(f"{finding.title} ({finding.code})" for finding in errors)
        return f"{named}. Rank 0 has printed the remedy."

    def __repr__(self) -> str:
        """Without the report, which is unredacted."""
        return f"{type(self).__name__}({str(self)!r})"
