"""Picks the command, and turns errors into exit codes."""

from __future__ import annotations

import argparse
import importlib
import os
import signal
import sys
from typing import NoReturn, Sequence

from ddpdoctor import __version__
from ddpdoctor.errors import UsageError

# For each command: its module in this package, and what it does. The module has `configure_NAME` and `run_NAME`.
COMMANDS = {
    "check": ("check", "examine this machine and run a real all-reduce (the default)"),
    "explain": ("explain", "find the root cause in the log of a failed job"),
    "scan": ("scan", "find the lines of a project that will break on this machine"),
    "run": ("run", "examine a launch command, run it, and explain a failure; --fix applies what is proved"),
    "show": ("saved", "show a saved report"),
    "diff": ("saved", "show what differs between two saved reports"),
    "list": ("catalog", "list the checks and the problems"),
    "info": ("catalog", "describe one problem"),
    "schema": ("saved", "print the JSON Schema of the report"),
}
USAGE_EXIT = 2
INTERRUPTED_EXIT = 130


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


class Terminated(BaseException):
    """Not SystemExit, which is caught where a plug-in might raise it."""


def _terminate(*_: object) -> NoReturn:
    raise Terminated


def main(arguments: Sequence[str] | None = None) -> int:
    signal.signal(signal.SIGTERM, _terminate)
    try:
        return _dispatch(list(sys.argv[1:] if arguments is None else arguments))
    except UsageError as error:
        from ddpdoctor.output.text import printable

        print(f"ddpdoctor: {printable(str(error))}", file=sys.stderr)
        return USAGE_EXIT
    except KeyboardInterrupt:
        return INTERRUPTED_EXIT
    except Terminated:
        return 128 + signal.SIGTERM
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


def _dispatch(arguments: list[str]) -> int:
    named = bool(arguments) and not arguments[0].startswith("-")
    name = arguments.pop(0) if named else "check"
    if name not in COMMANDS:
        raise UsageError(f"there is no command {name!r}; the commands are {', '.join(COMMANDS)}")
    module_name, purpose = COMMANDS[name]
    module = importlib.import_module(f"ddpdoctor.cli.{module_name}")
    parser = Parser(
        prog=f"ddpdoctor {name}" if named else "ddpdoctor",
        description=f"{purpose[0].upper()}{purpose[1:]}." if named else _overview(),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"ddpdoctor {__version__}")
    getattr(module, f"configure_{name}")(parser)
    return int(getattr(module, f"run_{name}")(parser.parse_args(arguments)))


def _overview() -> str:
    commands = "\n".join(f"  {name:9}{purpose}" for name, (_, purpose) in COMMANDS.items())
    return (
        "Will distributed PyTorch start here, and if not, what exactly do I change?\n\n"
        f"commands (each has its own --help):\n{commands}\n\n"
        "exit codes: 0 ready, 1 not ready, 2 wrong usage, 3 incomplete"
    )
