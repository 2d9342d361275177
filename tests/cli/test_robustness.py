"""When its surroundings or the doctor itself fail, it says so in one line and never exits with 1, "not ready"."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.lab.doctor import DOCTOR, ROOT, doctor, environment
from tests.logs.reading import NO_NCCL, traceback

REPORT = ROOT / "reports/healthy.json"
QUICK = ["--passive", "--only", "host"]
COMMANDS = {
    "check": ["check", *QUICK],
    "explain": ["explain", "x.log"],
    "scan": ["scan", "train.py"],
    "run": ["run", *QUICK, "--dry-run", "--", sys.executable, "train.py"],
    "show": ["show", REPORT],
    "show --json": ["show", REPORT, "--json"],
    "diff": ["diff", REPORT, REPORT],
    "list": ["list", "--json"],
    "info": ["info", "nccl-not-built"],
    "schema": ["schema"],
    "--help": ["--help"],
}
every_command = pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)


@pytest.fixture(autouse=True)
def _inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "x.log").write_text(traceback(NO_NCCL))
    (tmp_path / "train.py").write_text("print('training')\n")
    shutil.copy(REPORT, tmp_path / "r.json")


def in_shell(script, command):
    """Runs the doctor as the `"$@"` of a shell script."""
    return doctor(*command, within=["sh", "-c", script, "sh"])


def assert_one_line(done, exit_code, words):
    assert done.exit_code == exit_code, done.err
    assert done.err.count("\n") == 1, done.err
    assert words in done.err


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@every_command
def test_stdout_is_full(command):
    assert_one_line(in_shell('"$@" > /dev/full', command), 2, "can't write to standard output: No space left")


@every_command
def test_stdout_is_closed(command):
    assert_one_line(in_shell('"$@" >&-', command), 2, "standard output is closed")


@every_command
def test_stdout_is_a_closed_pipe(command):
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run([*DOCTOR, *command], stdout=writing, stderr=subprocess.PIPE, env=environment())
    os.close(writing)
    assert done.returncode == 141
    assert done.stderr == b""


@every_command
def test_the_working_folder_is_deleted(command):
    assert_one_line(in_shell('mkdir gone; cd gone; rmdir ../gone; "$@"', command), 2, "working folder has been deleted")


@pytest.mark.parametrize("command", ["explain", "show"])
def test_stdin_is_closed(command):
    assert_one_line(in_shell('"$@" <&-', [command, "-"]), 2, "standard input is closed")


@pytest.mark.parametrize("redirection", ["2>&-", "2>/dev/full"])
def test_the_exit_code_holds_without_stderr(redirection):
    done = in_shell(f'"$@" {redirection}', ["show", "missing.json"])
    assert done.exit_code == 2
    assert done.out == ""


def with_broken(function, folder):
    """The variables under which this function of the standard library raises."""
    module = function.partition(".")[0]
    fault = f"import {module}\ndef fail(*_, **__): raise KeyError('lost')\n{function} = fail\n"
    (folder / "sitecustomize.py").write_text(fault)
    return {"PYTHONPATH": folder}


@every_command
def test_an_internal_error(command, tmp_path):
    done = doctor(*command, env=with_broken("argparse.ArgumentParser.parse_args", tmp_path))
    assert_one_line(done, 3, "internal error: KeyError: 'lost'")


def test_verbose_adds_the_traceback_of_an_internal_error(tmp_path):
    done = doctor("explain", "x.log", "--json", "-v", env=with_broken("json.dumps", tmp_path))
    assert done.exit_code == 3
    assert done.err.startswith("Traceback")
    assert done.err.endswith("ddpdoctor: internal error: KeyError: 'lost'\n")


@pytest.mark.parametrize(
    ("script", "kept"),
    [
        ('"$@" explain -o x.log < x.log', "x.log"),
        ('"$@" explain -o x.log .', "x.log"),
        ('ln x.log hard.txt; "$@" explain -o hard.txt x.log', "x.log"),
        ('ln -s x.log soft.txt; "$@" explain -o soft.txt < x.log', "x.log"),
        ('"$@" show - -o r.json < r.json', "r.json"),
        ('"$@" show r.json -o ./r.json', "r.json"),
        ('"$@" scan train.py --json -o train.py', "train.py"),
        ('"$@" run -o r.json -- cat r.json', "r.json"),
    ],
)
def test_a_report_never_overwrites_an_input(script, kept, tmp_path):
    before = (tmp_path / kept).read_bytes()
    assert_one_line(in_shell(script, []), 2, "would overwrite")
    assert (tmp_path / kept).read_bytes() == before


def test_a_report_replaces_a_file_that_is_no_input(tmp_path):
    assert in_shell('"$@" explain -o r.json < x.log', []).exit_code == 1
    assert "nccl-not-built" in (tmp_path / "r.json").read_text()


@pytest.mark.parametrize(
    ("name", "text"),
    [("requirements.txt", "ddpdoctor\ntorch\n"), ("NOTES.md", "## ddpdoctor\n"), ("a.json", '{"schema_version": 1}')],
)
def test_a_report_never_overwrites_a_file_that_is_no_report(name, text, tmp_path):
    (tmp_path / name).write_text(text)
    assert_one_line(in_shell(f'"$@" explain x.log -o {name}', []), 2, "is not a report")
    assert (tmp_path / name).read_text() == text


@pytest.mark.parametrize("name", ["new.txt", "new.md", "new.json"])
def test_a_report_replaces_an_empty_file_and_then_an_earlier_report(name, tmp_path):
    in_shell(f'touch {name}; "$@" show r.json -o {name}; "$@" explain x.log -o {name}', [])
    assert "nccl-not-built" in (tmp_path / name).read_text()


def test_a_report_that_was_saved_with_colours_can_be_replaced(tmp_path):
    (tmp_path / "x.log").write_text("Training finished\n")
    doctor("explain", "x.log", "-o", "report.txt", env={"FORCE_COLOR": 1, "TERM": "xterm"}, cwd=tmp_path)
    assert doctor("explain", "x.log", "-o", "report.txt", cwd=tmp_path).exit_code == 0
