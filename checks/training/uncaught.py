"""Exceptions that no other problem accounts for. One that was found is an answer, wherever it was raised."""

from __future__ import annotations

import re
from typing import Iterator

from ddpdoctor import Case, Problem, Remedy, Step, Tier
from ddpdoctor.logs import ExceptionRule, Raised

from .no_cause import make_the_library_say_more, read_every_ranks_output

# Errors that a rank gets when another process fails, or never joins.
OF_ANOTHER_PROCESS = (
    r"(?i)\btimed? ?out\b|TimeoutError|connection (?:was )?(?:likely )?(?:closed|reset|refused|abort)"
    r"|broken ?pipe|remote process|rendezvous|exited unexpectedly"
    r"|^(?:SystemExit|EOF|ConnectionRe\w+|(?:_?queue\.)?Empty|Dist(?:Store|Network))(?:Error)?:"
)
# Errors with which a library passes on, some calls later, that something has failed below it.
VAGUE = r"(?i)[nr]ccl|gloo|(?:cuda|hip) (?:runtime )?(?:error|failure)|cu(?:blas|dnn)_status|cudnn error|^[\w:]+::"
NCCLS_NOTICE = r"NCCL error in: .{0,300}?(?:unhandled \w+|internal) error"


def _first_line_of(raised: Raised) -> str:
    return f"{raised.type.rpartition('.')[2]}: {raised.message[:1000]}".partition("\n")[0]


def _is_of_another_process(raised: Raised) -> bool:
    return not raised.is_of_a_download and bool(re.search(OF_ANOTHER_PROCESS, _first_line_of(raised)))


def _says_anything(raised: Raised) -> bool:
    """Whether there is more to it than NCCL's notice that something has failed: another text, or a traceback."""
    return bool(raised.frames) or not re.search(NCCLS_NOTICE, raised.message.partition("\n")[0])


def _is_vague(raised: Raised) -> bool:
    return _says_anything(raised) and bool(re.search(VAGUE, _first_line_of(raised)))


def _fix_uncaught_exception(case: Case) -> Iterator[Remedy]:
    """Advise by what kind of error it is.

    Details: `type` and `error`; `library`, the package that raised it, or ""; `of`, if it is "a download".
    """
    library = case.details.get("library", "")
    raised = Raised(case.details.get("type", ""), case.details.get("error", ""))
    said_more = list(make_the_library_say_more(case))
    yield from said_more
    if "DataLoader worker" in raised.message and "exited" in raised.message:
        step = Step("", code=("DataLoader(..., num_workers=0)",))
        yield Remedy("a worker that dies leaves no traceback, so load the data in the rank itself once.", steps=(step,))
    elif case.details.get("of") == "a download":
        yield Remedy("check the name, the login and the network. Compute nodes often have none: download beforehand.")
    elif _is_of_another_process(raised):
        yield Remedy("this process lost another, or waited for one in vain. Find that one's own error.")
        if not case.live:
            yield from read_every_ranks_output(case)
    elif said_more:
        yield Remedy("test the machine without your code.", commands=("ddpdoctor",))
    else:
        given = f"what your code passes to {library}, and that its version is the one that the code was written for"
        yield Remedy(f"correct what the error names. Check {given}." if library else "correct what the error names.")


UNCAUGHT_EXCEPTION = Problem(
    code="uncaught-exception",
    title="An exception was raised",
    why="The doctor knows no more of this error than it says itself.",
    remedies=_fix_uncaught_exception,
)
LOST_ANOTHER_PROCESS = ExceptionRule(UNCAUGHT_EXCEPTION, _is_of_another_process, tier=Tier.ECHO, priority=-2)
VAGUE_EXCEPTIONS = ExceptionRule(UNCAUGHT_EXCEPTION, _is_vague, tier=Tier.SYMPTOM, priority=-3)
ALL_OTHER_EXCEPTIONS = ExceptionRule(UNCAUGHT_EXCEPTION, _says_anything, priority=-4)
