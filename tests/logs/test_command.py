"""`ddpdoctor explain` as a user runs it."""

import os
import sys

import pytest

from tests.lab.doctor import doctor, run
from tests.logs.reading import FINISHED, NO_NCCL, PEER_CLOSED, launcher, steps, traceback


@pytest.mark.parametrize(
    ("log", "exit_code"),
    [(steps(5) + FINISHED, 0), (steps(5), 0), ("Loading the model\n", 3), (traceback(NO_NCCL), 1), (launcher(), 3)],
)
def test_standard_input_and_exit_codes(log, exit_code):
    assert doctor("explain", stdin=log.encode()).exit_code == exit_code


def test_a_folder_of_logs_needs_no_torch(tmp_path):
    (tmp_path / "0").mkdir()
    (tmp_path / "0/stderr.log").write_text(traceback(PEER_CLOSED))
    (tmp_path / "slurm-7.out").write_text(traceback(NO_NCCL))
    (tmp_path / "train.py").write_text("Too many open files")
    without_torch = "import sys; sys.modules['torch'] = None; from ddpdoctor.cli.main import main; sys.exit(main())"
    result = run([sys.executable, "-c", without_torch, "explain", "--json", tmp_path])
    assert result.codes == ["nccl-not-built"]
    assert len(result.report["facts"]["log"]["files"]) == 2


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.log", b" \n", "a.log is empty"),
        ("a.log", bytes(range(256)) * 9, "a.log is binary"),
        ("a.log", b"\x1f\x8bnot really", "a.log is a damaged archive"),
        ("b.log", b"text", "there is no file a.log"),
        ("a.log/model.pt", b"text", "holds no logs"),
    ],
)
def test_unreadable_input_gets_one_line(tmp_path, name, content, message):
    os.makedirs((tmp_path / name).parent, exist_ok=True)
    (tmp_path / name).write_bytes(content)
    result = doctor("explain", "a.log", cwd=tmp_path)
    assert (result.exit_code, result.out, result.err.count("\n")) == (2, "", 1)
    assert message in result.err


def test_the_report_does_not_overwrite_the_log(tmp_path):
    (tmp_path / "a.txt").write_text(launcher())
    assert doctor("explain", "a.txt", "-o", "a.txt", cwd=tmp_path).exit_code == 2
    assert (tmp_path / "a.txt").read_text() == launcher()


@pytest.mark.parametrize("format", ["text", "json", "markdown"])
def test_markup_in_a_log_comes_out_as_text(format):
    log = traceback("ValueError: \x1b[31m[bold]x[/nope]\x1b]0;title\x07 ``` \x1bc", library=None)
    out = doctor("explain", "--format", format, stdin=log.encode()).out
    assert "[bold]x[/nope] ```" in out
    assert "\x1b" not in out and "\x07" not in out
    assert format != "markdown" or "````text" in out


@pytest.mark.parametrize("command", ["explain", "show"])
def test_an_archive_that_this_python_cannot_open_gets_one_line(tmp_path, command):
    (tmp_path / "a.xz").write_bytes(b"\xfd7zXZ\0")
    without_lzma = "import sys; sys.modules['lzma'] = None; from ddpdoctor.cli.main import main; sys.exit(main())"
    result = run([sys.executable, "-c", without_lzma, command, "a.xz"], cwd=tmp_path)
    assert result.exit_code == 2
    assert "is compressed, and this Python lacks lzma: decompress it first" in result.err
