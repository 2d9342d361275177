"""Picks the command, and turns errors into exit codes."""

from __future__ import annotations

import argparse
import contextlib
import errno
import gc
import importlib
import os
import signal
import sys
from typing import IO, NoReturn, Sequence, cast

from ddpdoctor import __version__
from ddpdoctor.cli.streams import GuardedStream, fill_closed_descriptors
from ddpdoctor.model.errors import UsageError
from ddpdoctor.output.hiding import show_secrets

# For each command: its module in this package, and what it does. The module has `configure_NAME` and `run_NAME`.
COMMANDS = {
    "check": ("check", "examine this machine and run a real all-reduce (the default)"),
    "explain": ("explain", "find the root cause in the log of a failed job"),
    "scan": ("scan", "find the lines of a project that will break on this machine, or hang the job"),
    "run": ("run", "examine a launch command, run it, and explain a failure; --fix applies what is proved"),
    "attach": ("attach", "look into a job that seems to hang, and say which rank is at fault, on which line"),
    "show": ("saved", "show a saved report"),
    "diff": ("saved", "show what differs between two saved reports"),
    "list": ("catalog", "list the checks and the problems"),
    "info": ("catalog", "describe one problem"),
    "schema": ("saved", "print the JSON Schema of the report"),
}
USAGE_EXIT = 2
INTERNAL_ERROR_EXIT = 3
INTERRUPTED_EXIT = 130
CLOSED_PIPE_EXIT = 141
ALLOCATIONS_BETWEEN_COLLECTIONS = 100_000


class Parser(argparse.ArgumentParser):
    """Raises UsageError where argparse would print its usage and exit."""

    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


class Terminated(BaseException):
    """Raised on SIGTERM. It is no SystemExit, which is caught where a plug-in might raise it."""


def _terminate(*_: object) -> NoReturn:
    raise Terminated


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit code. A failure of the doctor itself is never 1, which means "not ready"."""
    signal.signal(signal.SIGTERM, _terminate)
    gc.set_threshold(ALLOCATIONS_BETWEEN_COLLECTIONS)  # The imports make many objects, and little garbage.
    words = list(sys.argv[1:] if arguments is None else arguments)
    lacks_stdout = sys.stdout is None and (words[:1] != ["run"] or "--dry-run" in words)  # A job can do without.
    fill_closed_descriptors()
    stdout, stderr = GuardedStream(sys.stdout, []), GuardedStream(sys.stderr, [])
    with contextlib.redirect_stdout(cast("IO[str]", stdout)), contextlib.redirect_stderr(cast("IO[str]", stderr)):
        if lacks_stdout:
            exit_code = _fail(f"standard output is closed; to discard it, send it to {os.devnull}", USAGE_EXIT)
        else:
            exit_code = _run(words)
        stdout.finish()
        if stdout.failures:
            exit_code = _report_failed_write(stdout.failures[0])
        stderr.finish()
    show_secrets(False)
    gc.freeze()  # Or Python would search them all for garbage on its way out.
    return exit_code


def _run(arguments: list[str]) -> int:
    try:
        os.getcwd()  # Raises if the folder is gone, before any work is done.
        return _dispatch(list(arguments))
    except UsageError as error:
        return _fail(str(error), USAGE_EXIT)
    except KeyboardInterrupt:
        return INTERRUPTED_EXIT
    except Terminated:
        return 128 + signal.SIGTERM
    except SystemExit as error:
        if not error.code:  # argparse has printed --help or --version.
            return 0
        return _report_unexpected(error, arguments)
    except Exception as error:
        return _report_unexpected(error, arguments)


def _report_failed_write(error: OSError) -> int:
    # Windows reports a closed pipe as EINVAL. Its reader, such as `head`, has all that it wanted, so nothing is said.
    if isinstance(error, BrokenPipeError) or (os.name == "nt" and error.errno == errno.EINVAL):
        return CLOSED_PIPE_EXIT
    return _fail(f"can't write to standard output: {error.strerror or error}", USAGE_EXIT)


def _report_unexpected(error: BaseException, arguments: list[str]) -> int:
    try:
        os.getcwd()
    except FileNotFoundError:
        return _fail("the working folder has been deleted; change to one that exists", USAGE_EXIT)
    own_arguments = arguments[: arguments.index("--")] if "--" in arguments else arguments
    if "-v" in own_arguments or "--verbose" in own_arguments:
        import traceback

        traceback.print_exc()
    return _fail(f"internal error: {type(error).__name__}: {error}", INTERNAL_ERROR_EXIT)


def _fail(message: str, exit_code: int) -> int:
    from ddpdoctor.output.text import printable

    print(f"ddpdoctor: {printable(message)}", file=sys.stderr)
    return exit_code


def _dispatch(arguments: list[str]) -> int:
    named = bool(arguments) and not arguments[0].startswith("-")
    name = arguments.pop(0) if named else "check"
    if name not in COMMANDS:
        raise UsageError(f"there is no command {name!r}; the commands are {', '.join(COMMANDS)}")
    module = importlib.import_module(f"ddpdoctor.cli.{COMMANDS[name][0]}")
    parser = parser_of(name, named)
    getattr(module, f"configure_{name}")(parser)
    parsed = parser.parse_args(arguments)
    show_secrets(getattr(parsed, "no_redact", False))
    return int(getattr(module, f"run_{name}")(parsed))


def parser_of(name: str, named: bool = True) -> Parser:
    """A command's parser, with what all commands take. `check` need not be `named`."""
    purpose = COMMANDS[name][1]
    parser = Parser(
        prog=f"ddpdoctor {name}" if named else "ddpdoctor",
        description=f"{purpose[0].upper()}{purpose[1:]}." if named else _overview(),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"ddpdoctor {__version__}")
    return parser


def _overview() -> str:
    commands = "\n".join(f"  {name:9}{purpose}" for name, (_, purpose) in COMMANDS.items())
    return (
        "Will distributed PyTorch start here, and if not, what exactly do I change?\n\n"
        f"commands (each has its own --help):\n{commands}\n\n"
        "exit codes: 0 ready, 1 not ready, 2 wrong usage, 3 incomplete"
    )
