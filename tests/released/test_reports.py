"""The reports that release 0.1.0 wrote open whole. The files in reports/ are never to be edited or made again.

Those in reports/27570a7 are from the last commit of that release.
"""

import json
from pathlib import Path

import jsonschema
import pytest

from ddpdoctor.output.text import VERDICTS
from tests.lab.doctor import doctor

FOLDER = Path(__file__).with_name("reports")
EXIT_CODES = {
    "cluster-blocked.json": 1,
    "healthy.json": 0,
    "windows-torch-1.7.1.json": 1,
    "windows-torch-1.11.0.json": 1,
    "windows-torch-2.4.1.json": 1,
    "windows-torch-2.9.1.json": 1,
    "27570a7/cluster-blocked.json": 1,
    "27570a7/explain.json": 1,
    "27570a7/h100.json": 0,
    "27570a7/run-hang.json": 1,
    "27570a7/scan.json": 1,
    "27570a7/windows-torch-2.4.1.json": 1,
}


def saved(name):
    return json.loads((FOLDER / name).read_text(encoding="utf-8"))


def leaves(value, path=()):
    """Yields each value that holds no other, with the keys that lead to it."""
    if isinstance(value, (dict, list)) and value:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, (*path, key))
    else:
        yield path, json.dumps(value)


@pytest.mark.parametrize("name", EXIT_CODES)
def test_json_keeps_every_key_and_value(name):
    shown = doctor("show", FOLDER / name, "--json", "--no-redact")
    assert shown.exit_code == EXIT_CODES[name]
    assert set(leaves(saved(name))) - set(leaves(shown.report)) == set()


@pytest.mark.parametrize("format", ["text", "markdown"])
@pytest.mark.parametrize("name", EXIT_CODES)
def test_it_renders_with_every_finding_and_command(name, format):
    shown = doctor("show", FOLDER / name, "--format", format, "--no-redact", "-v")
    assert shown.exit_code == EXIT_CODES[name], shown.err
    assert VERDICTS[saved(name)["tool"]["command"]][saved(name)["verdict"]] in shown.out
    for finding in saved(name)["findings"]:
        assert finding["code"] in shown.out
        for remedy in finding["remedies"]:
            assert [command for command in remedy["commands"] if command not in shown.out] == []


def test_the_markdown_report_is_refused_with_the_way_out():
    shown = doctor("show", FOLDER / "cluster-blocked.md")
    assert shown.exit_code == 2
    assert "the JSON one" in shown.err


def test_a_new_report_fits_the_released_schema():
    report = doctor("--passive", "--json").report
    jsonschema.validate(report, saved("schema.json"))
