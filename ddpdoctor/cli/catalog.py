"""`ddpdoctor list` and `ddpdoctor info`."""

from __future__ import annotations

import json
import platform
import sys
from argparse import ArgumentParser, Namespace

from ddpdoctor.cli.reporting import add_traceback_flag
from ddpdoctor.cli.streams import reserve_stdout
from ddpdoctor.diagnosis.remedies import advise
from ddpdoctor.model.errors import UsageError, unknown_name
from ddpdoctor.model.facts import Unavailable
from ddpdoctor.model.problem import Case, Problem
from ddpdoctor.model.shell import Shell
from ddpdoctor.output.terminal import Page, write_remedy
from ddpdoctor.plugins.catalog import Catalog
from ddpdoctor.plugins.declare import Check
from ddpdoctor.process.own_command import own_command


def configure_list(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="as JSON")
    add_traceback_flag(parser)


def run_list(arguments: Namespace) -> int:
    """Print the checks, the problems and the plug-ins that would not load."""
    stdout = reserve_stdout() if arguments.json else sys.stdout
    catalog = Catalog.installed()
    listing = {
        "checks": dict(sorted((check.id, check.description) for check in catalog.of(Check))),
        "problems": dict(sorted((problem.code, problem.title) for problem in catalog.of(Problem))),
        "crashed": {failure.id: failure.detail for failure in catalog.failures if failure.status == "crashed"},
    }
    if arguments.json:
        print(json.dumps(listing, indent=2), file=stdout)
    else:
        page = Page(sys.stdout)
        headings = ("Checks (--only, --skip)", "Problems (--ignore, info)", "Plug-ins that would not load")
        for heading, entries in zip(headings, listing.values()):
            page.prose(heading if entries else "", style="bold")
            for name, description in entries.items():
                page.prose(description, (name.ljust(max(map(len, entries)) + 2), "cyan"), indent=2)
        page.flush()
    return 3 if listing["crashed"] else 0


def configure_info(parser: ArgumentParser) -> None:
    parser.add_argument("code", metavar="CODE", help="a problem code, such as nccl-not-built")
    add_traceback_flag(parser)


def run_info(arguments: Namespace) -> int:
    """Print one problem, with its messages and its general advice."""
    catalog = Catalog.installed()
    problem = catalog.problem(arguments.code)
    if problem is None:
        raise UsageError(unknown_name("problem", arguments.code, [each.code for each in catalog.of(Problem)]))
    page = Page(sys.stdout)
    page.prose(problem.title, (f"{problem.code}  ", "cyan"), style="bold")
    page.prose(problem.why, indent=2)
    for example in filter(None, (signature.example for signature in problem.all_signatures())):
        page.prose(example, ("| ", "dim"), indent=2, style="dim")
    case = Case(Shell.detect(), platform.system(), doctor=own_command())
    try:
        for remedy in advise(problem.info(""), case).remedies:
            write_remedy(page, remedy)
    except (Unavailable, KeyError):  # Its remedies read `case.facts` or `case.details`, which only a finding has.
        page.prose("Its fix depends on the machine. A report that finds this problem gives the fix.", indent=2)
    page.flush()
    return 0
