import io
import os
import re
import sys
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from ddpdoctor import Change, Finding, Remedy, Report, Step, UsageError
from ddpdoctor.model.facts import Table
from ddpdoctor.model.remedy import Caveat
from ddpdoctor.model.report import Configuration, Subject, Tool
from ddpdoctor.output.files import refuse_unwritable, write_atomically
from ddpdoctor.output.markdown import to_markdown
from ddpdoctor.output.terminal import write_report
from tests.lab.doctor import run

COMMAND = "export A_LONG_NAME=" + "x" * 90
REPORT = Report(
    1,
    Tool("ddpdoctor", "1.0"),
    "not-ready",
    (
        Finding(
            "port-in-use",
            "error",
            "Port 1 is held by café.",
            "The port is in use",
            evidence=("[bold]\x1b[31mred",),
            nodes=(3, 4, 5, 9),
            remedies=(
                Remedy("move.", steps=(Step("Run:", (COMMAND,)),), proof="passed", proof_detail="2 GPUs"),
                Remedy("pray.", "workaround", steps=(Step("Never shown"),), proof="failed", proof_detail="it hung"),
            ),
        ),
    ),
    headline=("Linux", "torch 2"),
    subjects=(Subject("GPUs", "passed", "2 × A100"), Subject("Network", "failed", "busy")),
    working=Configuration("Gloo, 2 GPUs", "none", Change(env={"A": "1"})),
    untested=("other machines",),
)
TRANSCRIPT = f"""\
ddpdoctor 1.0   Linux | torch 2

  + GPUs     2 x A100
  x Network  busy

x The port is in use (nodes 3-5, 9)                                 port-in-use
  Port 1 is held by caf\\xe9.
  | [bold]\\x1b[31mred

  Fix: move.
    + tried here, and it works: 2 GPUs
    Run:
      {COMMAND}

  Workaround: pray.
    x tried here, and it did not help: it hung

Known to work here: Gloo, 2 GPUs, with A=1.
Not ready: 1 error.
Not tested: other machines.
"""


def on_a_stream(report, encoding):
    stream = io.TextIOWrapper(io.BytesIO(), encoding)
    write_report(report, stream)
    stream.seek(0)
    return stream.read()


def test_the_whole_transcript_on_each_kind_of_stream(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    assert on_a_stream(REPORT, "ascii") == TRANSCRIPT
    assert on_a_stream(REPORT, "cp1252") == TRANSCRIPT.replace("\\xe9", "é")
    assert "✓ GPUs     2 × A100" in on_a_stream(REPORT, "utf-8")


def with_summary(summary):
    return replace(REPORT, findings=(replace(REPORT.findings[0], summary=summary),))


def test_a_path_that_is_wider_than_the_screen_stays_whole(monkeypatch):
    monkeypatch.setenv("COLUMNS", "60")
    path = "/data/my-project" * 8
    assert f"  It is in\n  {path}\n  now.\n" in on_a_stream(with_summary(f"It is in {path} now."), "utf-8")


def test_wide_characters_are_wrapped_by_their_width(monkeypatch):
    monkeypatch.setenv("COLUMNS", "60")
    assert f"\n  {' '.join(['端口占用'] * 6)}\n" in on_a_stream(with_summary("端口占用 " * 10), "utf-8")


def test_a_table_is_aligned_and_neither_cut_nor_read_as_markup(monkeypatch):
    monkeypatch.setenv("COLUMNS", "60")
    table = Table("Ranks", ("who", "where"), (("节点", "[bold]x[/] :smile:"), ("rank 10", COMMAND)))
    lines = ["  Ranks", "    who      where", "    节点     [bold]x[/] :smile:", f"    rank 10  {COMMAND}", ""]
    assert "\n".join(lines) in on_a_stream(replace(REPORT, tables=(table,)), "utf-8")


@pytest.mark.parametrize("breaks", ["stream.close()", "os.close(reader)"], ids=["closed", "no reader"])
def test_a_stream_that_takes_nothing_costs_the_caller_nothing(breaks):
    job = (
        "import os; from ddpdoctor.output.terminal import Page\n"
        "reader, writer = os.pipe(); stream = open(writer, 'w')\n"
        f"{breaks}; page = Page(stream); page.prose('advice'); page.flush()\n"
        "print('trained')"
    )
    assert run([sys.executable, "-c", job]).out == "trained\n"


NASTY = [
    "```",
    "`",
    "<b>",
    "</details>",
    "[a](b)",
    "![",
    "*",
    "_",
    "|",
    "# ",
    "\n",
    "\r",
    "\x1b[2J",
    "\u202e",
    "@bob",
    "1. ",
    "    ",
    "&amp;",
    "\\",
    "x",
]


@given(st.lists(st.sampled_from(NASTY), min_size=1).map("".join))
def test_other_peoples_text_stays_text(text):
    def with_text(text):
        remedy = Remedy(f"{text}.", steps=(Step(f"{text}:", (f"${text}",)),))
        return replace(
            REPORT,
            findings=(Finding("code", "error", f"{text}.", text, evidence=(f">{text}",), remedies=(remedy,)),),
            subjects=(Subject("a", "passed", text),),
        )

    def markup(report):
        html = MarkdownIt().enable("table").render(to_markdown(report))
        return re.findall(r"</?\w+", html)

    assert markup(with_text(text)) == markup(with_text("plain"))
    assert not re.search("[\x1b\r\u202e]", on_a_stream(with_text(text), "utf-8") + to_markdown(with_text(text)))


def test_markdown_has_the_verdict_first_and_fits_an_issue():
    huge = replace(REPORT, findings=REPORT.findings * 500, facts={"big": list(range(50_000)), "small": 1})
    markdown = to_markdown(huge)
    assert markdown.startswith("## ddpdoctor: Not ready: 500 errors.")
    assert (len(markdown) < 65_000, markdown.count("<details>"), "left out" in markdown) == (
        True,
        markdown.count("</details>"),
        True,
    )


def test_a_write_that_fails_loses_nothing(tmp_path, monkeypatch):
    (tmp_path / "report.json").write_text("old")

    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "replace", full)
    with pytest.raises(UsageError, match="No space left"):
        write_atomically(str(tmp_path / "report.json"), "new")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("report.json", "old")]


def test_a_link_is_written_through_and_a_folder_is_refused(tmp_path):
    (tmp_path / "link.json").symlink_to(tmp_path / "real.json")
    write_atomically(str(tmp_path / "link.json"), "new")
    assert (tmp_path / "real.json").read_text() == "new"
    with pytest.raises(UsageError, match="folder"):
        refuse_unwritable(str(tmp_path))


CAVEAT = Caveat("Ready for Gloo", Step("NCCL will fail. Start it with:", code=(COMMAND,)))
CONDITIONAL = replace(REPORT, verdict="warnings", findings=(Finding("a", "warning", "No NCCL.", caveat=CAVEAT),))


def last_lines(report):
    text = io.StringIO()
    write_report(report, text)
    return text.getvalue().splitlines()[-4:]


def test_a_caveat_replaces_ready_and_the_terminal_ends_on_its_command():
    assert last_lines(CONDITIONAL) == [
        "Ready for Gloo: 1 warning.",
        "Not tested: other machines.",
        "NCCL will fail. Start it with:",
        f"  {COMMAND}",
    ]


def test_markdown_starts_with_a_caveat_and_its_command():
    heading, _, command = to_markdown(CONDITIONAL).split("\n\n")[:3]
    assert heading == "## ddpdoctor: Ready for Gloo: 1 warning."
    assert COMMAND in command


@pytest.mark.parametrize("verdict", ["not-ready", "incomplete"])
def test_a_caveat_softens_no_worse_verdict(verdict):
    assert "Ready for" not in "".join(last_lines(replace(CONDITIONAL, verdict=verdict)))
