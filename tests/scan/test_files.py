"""Which files are read, and what becomes of those that can't be."""

import os
import time

import pytest

from ddpdoctor import UsageError
from ddpdoctor.model.problem import Location
from ddpdoctor.scan import files, scan_rule
from tests.scan.scanning import any_nccl, edits, scan, write

LINE = 'backend = "nccl"\n'


def test_environments_and_ignored_files_are_skipped(tmp_path):
    skipped = ["py/lib/a.py", "conda/a.py", "x/site-packages/a.py", ".tox/a.py", "out/a.py", "src/old_a.py"]
    marks = {
        "py/pyvenv.cfg": "",
        "conda/conda-meta/history": "",
        ".gitignore": "/out/\nold_*\n!\n",
        "src/.gitignore": "!old_b.py",
    }
    report = scan(tmp_path, {**marks, **dict.fromkeys([*skipped, "env/a.py", "src/old_b.py", "src/out/a.py"], LINE)})
    found = [os.path.relpath(each["file"], tmp_path) for each in report.facts["scan"]["places"]]
    assert found == ["env/a.py", "src/old_b.py", "src/out/a.py"]


def test_the_repositorys_ignores_apply_below_a_folder_but_not_to_it(tmp_path):
    write(tmp_path, {".git/HEAD": "", ".gitignore": "out/\n", "src/out/a.py": LINE, "src/a.py": LINE})
    assert [len(edits(scan(tmp_path / folder, {}))) for folder in ("src", "src/out")] == [1, 1]


def test_files_that_cannot_be_parsed_are_listed(tmp_path):
    broken = {"a.py": "print 'old'", "b.yml": "a: [", "c.py": b"\0\1", "d.py": "(" * 500, "e.yml": "[" * 9000}
    os.mkfifo(tmp_path / "f.py")
    report = scan(tmp_path, {**broken, "good.py": LINE})
    assert [os.path.basename(row[0]) for row in report.tables[0].rows] == [*broken, "f.py"]
    assert len(edits(report)) == 1


def test_nothing_parsed_is_not_ready(tmp_path):
    assert scan(tmp_path, {"a.py": "print 'old'"}).verdict == "incomplete"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(("name", "line"), [("a.yml", "{训练: 1, backend: nccl}"), ("a.bat", "训练 --backend nccl")])
def test_however_a_file_was_saved(tmp_path, name, line, encoding):
    found = edits(scan(tmp_path, {name: f"# 启动分布式训练\r\n{line}\r\n".encode(encoding)}, rules=[any_nccl]))
    assert found == [("nccl-not-built", 2, line.replace("nccl", "gloo"))]


@pytest.mark.parametrize(
    ("encoding", "word"), [("gbk", "训练"), ("cp1251", "да"), ("cp1250", "uczeń"), ("euc-kr", "학습")]
)
def test_text_in_a_guessed_encoding_is_never_offered_for_pasting(tmp_path, encoding, word):
    script = f"run --name {word} --backend nccl\nrun --backend nccl\n"
    report = scan(tmp_path, {"a.bat": script.encode(encoding)}, rules=[any_nccl])
    assert [place["replacement"] for place in report.facts["scan"]["places"]] == [None, ["run --backend gloo"]]
    by_hand, pasted = report.findings[0].remedies[0].steps
    assert by_hand.code == ()
    assert by_hand.text.endswith("<...> --backend gloo")
    assert pasted.code == ("run --backend gloo",)


@pytest.mark.parametrize(
    ("name", "text", "line", "function"),
    [
        ("a.py", f"def before(): pass\n{LINE}", 2, "<module>"),
        ("a.py", f"class A:\n def outer():\n  async def inner():\n   {LINE}  {LINE}", 4, "inner"),
        ("a.py", f"def outer():\n def inner(): pass\n {LINE}", 3, "outer"),
        ("a.yml", "seed: 1\nbackend: nccl\n", 2, None),
    ],
)
def test_a_finding_is_located_at_its_first_place(tmp_path, name, text, line, function):
    (finding,) = scan(tmp_path, {name: text, "z.py": LINE}).findings
    assert finding.location == Location(str(tmp_path / name), line, function)


@pytest.mark.parametrize(
    ("encoding", "word"), [("utf-8-sig", "训练"), ("gbk", "训练"), ("cp1251", "да"), ("sjis", "表")]
)
def test_python_is_read_in_the_encoding_that_it_declares(tmp_path, encoding, word):
    line = f"f('{word}', backend='nccl')"
    found = edits(scan(tmp_path, {"a.py": f"# coding: {encoding}\r\n{line}\r\n".encode(encoding)}, rules=[any_nccl]))
    assert found == [("nccl-not-built", 2, line.replace("nccl", "gloo"))]


@pytest.mark.parametrize(
    "data", [LINE.encode("utf-16"), f"\n\nname = '训练'\n{LINE}".encode("gbk"), b"# coding: hex\n", b"# coding: no\n"]
)
def test_python_that_python_cannot_decode_is_listed(tmp_path, data):
    report = scan(tmp_path, {"a.py": data})
    assert report.verdict == "incomplete"
    assert "save it as UTF-8" in report.tables[0].rows[0][1]


def test_yaml_tags_are_not_run(tmp_path):
    text = f"a: !!python/object/apply:os.mkdir ['{tmp_path}/ran']\nb: &x [1]\nc: *x\n---\nbackend: nccl\n"
    assert edits(scan(tmp_path, {"a.yml": text})) == [("nccl-not-built", 5, None)]
    assert not (tmp_path / "ran").exists()


def test_too_many_files_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_FILES", 1)
    with pytest.raises(UsageError, match="more than 1 source files"):
        scan(tmp_path, {"a.py": "", "b.py": ""})


def test_settings_do_not_count_towards_that_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_FILES", 1)
    assert scan(tmp_path, {"a.py": "", "a.json": "{}", "b.json": "{}"}).verdict == "ready"


@pytest.mark.parametrize(
    "data",
    [{"a.json": '["lightning",' + " " * (3 << 20) + "1]"}, {f"data/{n}.json": '"lightning"' for n in range(501)}],
    ids=["large", "many"],
)
def test_json_that_is_data_is_listed_and_does_not_matter(tmp_path, data):
    [unparsed] = scan(tmp_path, {"a.py": "", **data}).facts["scan"]["unparsed"]
    assert not unparsed["matters"]


@pytest.mark.parametrize(
    ("program", "places"),
    [("#!/bin/bash\nrun --backend nccl", 1), (f"#!/usr/bin/env python3\n{LINE}", 1), (f"\x7fELF\n{LINE}", 0)],
)
def test_a_program_without_an_extension_is_known_by_its_first_line(tmp_path, program, places):
    write(tmp_path, {"train": program, "a.py": ""})
    (tmp_path / "train").chmod(0o755)
    assert len(edits(scan(tmp_path, {}))) == places


@pytest.mark.lab
@pytest.mark.parametrize(
    "part",
    [
        "def f{0}():\n    if rank == 0:\n        dist.barrier()\n",
        "def f{0}():\n    if rank == 0:\n        dist.broadcast(x, 0)\nf{0}()\n",
        "if rank == 0:\n    dist.barrier()\n",
        "def f{0}():\n    if x:\n        dist.init_process_group('nccl')\n",
        "x = x + 1\ndist.reduce(x, 0)\n",
    ],
    ids=["functions", "functions that are called", "branches", "edits", "reductions"],
)
def test_the_time_grows_in_step_with_the_file(tmp_path, part):
    def cpu_seconds(parts):
        write(tmp_path, {"a.py": "import torch.distributed as dist\n" + "".join(map(part.format, range(parts)))})
        start = time.process_time()
        scan(tmp_path, {})
        return time.process_time() - start

    cpu_seconds(1)  # It loads the rules.
    assert cpu_seconds(1600) < 2.5 * 16 * cpu_seconds(100)


def test_a_rule_that_crashes_leaves_the_scan_incomplete(tmp_path):
    report = scan(tmp_path, {"a.py": ""}, rules=[scan_rule("scan.broken")(lambda source, case: 1 / 0)])
    assert (report.verdict, report.checks[0].status) == ("incomplete", "crashed")


@pytest.mark.parametrize(
    ("broken", "verdict"),
    [
        ("print 'old'", "ready"),
        ("print 'nccl'", "incomplete"),
        ("backend = 'nccl'".encode("utf-16"), "incomplete"),
        ("#" * (3 << 20) + "\nbackend = 'nccl'", "incomplete"),
        ("data = [" + "1," * 200_000 + "]", "ready"),
    ],
    ids=["of no interest", "old syntax", "UTF-16", "too large", "data"],
)
def test_a_file_that_was_not_parsed_matters_if_it_names_what_is_looked_for(tmp_path, broken, verdict):
    report = scan(tmp_path, {"a.py": broken, "b.py": "a = 1"})
    assert (report.verdict, len(report.facts["scan"]["unparsed"])) == (verdict, 1)


@pytest.mark.parametrize(
    ("name", "text", "places"),
    [
        ("a.py", 'backend = "nccl"  # ddpdoctor: ignore', 0),
        ("a.py", '# ddpdoctor: ignore[rank-stuck, nccl-not-built]\nbackend = "nccl"', 0),
        ("a.py", 'backend = "nccl"  # ddpdoctor: ignore[rank-stuck]', 1),
        ("a.py", 'backend = "nccl"  # ddpdoctor: ignore [rank-stuck]', 1),
        ("a.py", 'backend = "nccl"  # ddpdoctor: ignore [nccl-not-built]', 0),
        ("a.py", 'backend = "nccl"  # ddpdoctor: ignore[rank-stuck', 1),
        ("a.py", 'backend = "nccl"  # ddpdoctor: ignore\nbackend = "nccl"', 1),
        ("a.sh", "# ddpdoctor: ignore\nrun \\\n  --backend nccl \\\n  -v", 0),
        ("a.bat", "@REM ddpdoctor: ignore\nrun --backend nccl", 0),
    ],
)
def test_a_comment_silences_one_place(tmp_path, name, text, places):
    assert len(edits(scan(tmp_path, {name: text}))) == places
