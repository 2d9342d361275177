"""The flags, exit codes and ids of release 0.1.0 still work. Nothing in surface-0.1.0.json is to be changed."""

import importlib
import json
from pathlib import Path

import pytest

from ddpdoctor import Section
from ddpdoctor.cli.main import COMMANDS, parser_of
from tests.lab.doctor import doctor
from tests.logs.reading import NO_NCCL, catalog, launcher, steps, traceback

RELEASED = json.loads(Path(__file__).with_name("surface-0.1.0.json").read_text())


def actions_of(command):
    """What a command's parser accepts, hidden spellings too."""
    parser = parser_of(command)
    getattr(importlib.import_module(f"ddpdoctor.cli.{COMMANDS[command][0]}"), f"configure_{command}")(parser)
    positional = [action for action in parser._actions if not action.option_strings]
    return {**parser._option_string_actions, **{f"argument {n}": action for n, action in enumerate(positional)}}


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_the_flags_of_a_command(command):
    actions = actions_of(command)
    for flag, released in RELEASED["flags"][command].items():
        assert actions[flag].nargs == released["values"], flag
        assert set(released["choices"]) <= set(actions[flag].choices or released["choices"]), flag


def test_check_ids_and_problem_codes():
    listed = json.loads(doctor("list", "--json").out)
    assert set(RELEASED["checks"]) - set(listed["checks"]) == set()
    assert set(RELEASED["problems"]) - set(listed["problems"]) == set()


def section_ids(base):
    for section in base.__subclasses__():
        yield getattr(section, "section_id", None)
        yield from section_ids(section)


def test_section_ids():
    catalog()
    assert set(RELEASED["sections"]) - set(section_ids(Section)) == set()


@pytest.mark.parametrize(
    ("log", "exit_code"),
    [(steps(3), 0), (traceback(NO_NCCL), 1), ("", 2), (launcher(), 3)],
    ids=["ready", "not-ready", "usage", "incomplete"],
)
def test_exit_codes(log, exit_code):
    assert doctor("explain", stdin=log.encode()).exit_code == exit_code
