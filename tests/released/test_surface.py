"""Whatever release 0.1.0 made public still works. Additions pass; removals and changes fail."""

import json
from pathlib import Path

import pytest

from tests.lab.doctor import doctor
from tests.logs.reading import NO_NCCL, launcher, steps, traceback
from tests.released import surface

RELEASED = json.loads(Path(__file__).with_name("surface-0.1.0.json").read_text())


@pytest.fixture(scope="module")
def names():
    return surface.public_names()


@pytest.mark.parametrize("name", RELEASED["names"])
def test_a_public_name(name, names):
    assert list(surface.breaks({name: RELEASED["names"][name]}, names, "names")) == []


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_the_flags_of_a_command(command):
    assert list(surface.breaks(RELEASED["flags"][command], surface.flags(command), command)) == []


def test_check_ids_and_problem_codes():
    listed = surface.listed()
    assert set(RELEASED["checks"]) - set(listed["checks"]) == set()
    assert set(RELEASED["problems"]) - set(listed["problems"]) == set()


def test_section_ids_and_their_keys():
    sections = surface.sections()
    assert set(RELEASED["sections"]) - set(sections) == set()
    assert [
        (name, key) for name, keys in RELEASED["sections"].items() for key in keys if key not in sections[name]
    ] == []


@pytest.mark.parametrize(
    ("log", "exit_code"),
    [(steps(3), 0), (traceback(NO_NCCL), 1), ("", 2), (launcher(), 3)],
    ids=["ready", "not-ready", "usage", "incomplete"],
)
def test_exit_codes(log, exit_code):
    assert doctor("explain", stdin=log.encode()).exit_code == exit_code


@pytest.mark.parametrize(
    ("changed", "is_allowed"),
    [
        (lambda a, b=1, *, c=2: None, True),
        (lambda a, b=1, d=0, *, e=0, c=2: None, True),
        (lambda a, d=0, b=1, *, c=2: None, False),
        (lambda a, b=5, *, c=2: None, False),
        (lambda z, b=1, *, c=2: None, False),
        (lambda a, b=1: None, False),
        (lambda a, b=1, *, c=2, d: None, False),
    ],
)
def test_the_comparison_allows_only_optional_additions(changed, is_allowed):
    found = list(surface.breaks(surface.describe(lambda a, b=1, *, c=2: None), surface.describe(changed), "f"))
    assert (not found) == is_allowed
