"""An edit keeps the program's meaning or is not offered, and a patch changes nothing else."""

import ast
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ddpdoctor import free_port
from ddpdoctor.scan import Place, scan_rule
from ddpdoctor.scan.patch import patch_for
from ddpdoctor_checks.pytorch.backends import NCCL_NOT_BUILT
from tests.lab.doctor import run
from tests.scan.scanning import any_nccl, edits, git_apply, mend, scan, scan_with_edits

DIST = "import torch.distributed as dist\n"
MP = "import multiprocessing\nmultiprocessing.set_start_method('spawn', force=True)\ndef a(): pass\n"
POOL = "with multiprocessing.Pool(1) as pool:\n    pool.apply({})\n"
ARGUMENTS = """import argparse, os
parser = argparse.ArgumentParser()
parser.add_argument('--dist-url', default='env://')
args = parser.parse_args()
"""
WITH_A_QUERY = DIST + "dist.init_process_group('gloo', 'tcp://127.0.0.1:PORT?rank=0&world_size=1')\nprint('ran')"
ONE_RANK = {"RANK": 0, "WORLD_SIZE": 1, "MASTER_ADDR": "127.0.0.1"}

WITHOUT_AN_EDIT = {
    "a default of env://, and a call without a rank": (
        "windows-1.7",
        DIST + ARGUMENTS + "dist.init_process_group('gloo', args.dist_url)",
    ),
    "a function between two spawns": ("cpu", MP + POOL.format("a") + "def b(): pass\n" + POOL.format("b")),
    "a function that reads a later value": (
        "cpu",
        MP + POOL.format("a") + "X = 3\ndef later(): return X\nprint(later())",
    ),
    "a child that reads a later value": (
        "cpu",
        MP + "def b(): return X\nfor X in [1]:\n    multiprocessing.Pool(1).apply(b)",
    ),
}
WITH_AN_EDIT = {
    "a string of several lines": MP + POOL.format("a") + "text = '''r\nan'''\nprint(text.replace('\\n', ''))",
    "a parameter named dist": DIST + "from torch.distributed import init_process_group\n"
    "def start(dist):\n    init_process_group('nccl')\nstart(True)\nprint('ran')",
    "a function named dist": DIST
    + "start = dist.init_process_group\ndef dist(a, b): pass\nstart(backend='nccl')\nprint('ran')",
    "torch imported later in the function": "import torch\nfrom torch.distributed import init_process_group\n"
    "def start():\n    init_process_group('nccl')\n    import torch.nn\nstart()\nprint('ran')",
    "an address without a scheme": DIST
    + "dist.init_process_group('gloo', '127.0.0.1:PORT', rank=0, world_size=1)\nprint('ran')",
}
ON_WINDOWS = {
    "a query, moved to a file": ("1.7.1", "windows-1.7", WITH_A_QUERY),
    "env://, moved to a file": (
        "1.7.1",
        "windows-1.7",
        DIST + "def f():\n\tdist.init_process_group('nccl')\nf()\nprint('ran')",
    ),
    "a query, without libuv": ("2.4.1", "windows-2.4", WITH_A_QUERY),
    "a default that is tested later": (
        "2.4.1",
        "windows-2.4",
        DIST + ARGUMENTS + "rank = int(os.getenv('RANK')) if args.dist_url == 'env://' else None\n"
        "dist.init_process_group('gloo', args.dist_url, rank=rank + 0, world_size=1)\nprint('ran')",
    ),
}


@pytest.mark.parametrize(("machine", "program"), WITHOUT_AN_EDIT.values(), ids=list(WITHOUT_AN_EDIT))
def test_no_edit_is_offered_and_the_place_has_advice(tmp_path, machine, program):
    [place] = mend(tmp_path, {"a.py": program}, machine).report.facts["scan"]["places"]
    assert place["replacement"] is None and place["advice"]
    assert (tmp_path / "a.py").read_text() == program


@pytest.mark.lab
@pytest.mark.usefixtures("cpu_build")
@pytest.mark.parametrize("program", WITH_AN_EDIT.values(), ids=list(WITH_AN_EDIT))
def test_the_edited_program_runs(tmp_path, program):
    port = free_port()
    assert mend(tmp_path, {"a.py": program.replace("PORT", str(port))}).report.verdict == "not-ready"
    job = run([sys.executable, "a.py"], {**ONE_RANK, "MASTER_PORT": port}, cwd=tmp_path)
    assert (job.exit_code, job.out.split()[-1:]) == (0, ["ran"]), job.err
    assert scan(tmp_path, {}).verdict == "ready"


@pytest.mark.lab
@pytest.mark.matrix
@pytest.mark.parametrize(("torch", "machine", "program"), ON_WINDOWS.values(), ids=list(ON_WINDOWS))
def test_the_edited_program_runs_on_windows(tmp_path, windows, torch, machine, program):
    port = free_port()
    (tmp_path / "before.py").write_text(program.replace("PORT", str(port)))
    assert windows(torch).python("before.py", env={**ONE_RANK, "MASTER_PORT": port}, cwd=tmp_path).exit_code == 1
    mend(tmp_path, {}, machine)
    job = windows(torch).python("before.py", env={**ONE_RANK, "MASTER_PORT": port}, cwd=tmp_path)
    assert job.out.split()[-1:] == ["ran"], job.err


@pytest.mark.lab
@pytest.mark.matrix
@pytest.mark.parametrize(
    ("python", "program", "packages"),
    [
        (
            "frameworks",
            "import lightning as L\nt = L.Trainer(strategy='ddp')\nprint(t.strategy.process_group_backend)",
            {},
        ),
        (
            "frameworks",
            "from pytorch_lightning import Trainer\nt = Trainer(strategy='ddp_find_unused_parameters_true')\n"
            "assert t.strategy._ddp_kwargs['find_unused_parameters']\nprint(t.strategy.process_group_backend)",
            {},
        ),
        (
            "lightning-1.5",
            "import pytorch_lightning as pl\nt = pl.Trainer(strategy='ddp')\n"
            "print(__import__('os').getenv('PL_TORCH_DISTRIBUTED_BACKEND'))",
            {"pytorch-lightning": "1.5.10"},
        ),
    ],
)
def test_the_edited_trainer_asks_for_gloo(tmp_path, lab_python, python, program, packages):
    mend(tmp_path, {"a.py": program}, "windows", **packages)
    without_nccl = "import runpy, torch; torch.distributed.is_nccl_available = lambda: False; runpy.run_path('a.py')"
    job = run([lab_python(python), "-c", without_nccl], cwd=tmp_path)
    assert job.out.split()[-1:] == ["gloo"], job.err


WITH_A_PASSWORD = DIST + 'dist.init_process_group("nccl", init_method="tcp://bob:S3cretPassw0rd@node1:29500")'


def test_of_a_line_with_a_secret_only_what_changes_is_offered_for_pasting(tmp_path):
    [step] = scan(tmp_path, {"a.py": WITH_A_PASSWORD}).findings[0].remedies[0].steps
    assert step.code == ('"nccl" if dist.is_nccl_available() else "gloo"',)


def test_a_line_with_a_secret_has_no_replacement_in_json(tmp_path):
    assert edits(scan(tmp_path, {"a.py": WITH_A_PASSWORD})) == [("nccl-not-built", 2, None)]


def test_under_no_redact_the_patch_edits_a_line_with_a_secret(tmp_path, monkeypatch):
    monkeypatch.setattr("ddpdoctor.output.hiding._secrets_are_shown", True)
    mend(tmp_path, {"a.py": WITH_A_PASSWORD})
    assert 'else "gloo", init_method="tcp://bob:S3cretPassw0rd@' in (tmp_path / "a.py").read_text()


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
@pytest.mark.parametrize("after", [[], ["pass", "KEY = 'S3cretPassw0rd'", "nccl = 2"]])
def test_a_patch_without_the_secrets_around_its_edits_applies(tmp_path, ending, after):
    text = ending.join(["a = 1", "TOKEN = 'S3cretPassw0rd'", "nccl = 1", *after])
    patch, _ = patch_for(scan_with_edits(tmp_path, {"a.py": text}, rules=[any_nccl]).edits, str(tmp_path))
    assert b"S3cret" not in patch
    git_apply(tmp_path, patch)
    assert (tmp_path / "a.py").read_bytes().decode() == text.replace("nccl", "gloo")


def test_a_file_that_is_one_line_for_git_is_left_out_for_a_secret_anywhere(tmp_path):
    scanned = scan_with_edits(tmp_path, {"a.py": "TOKEN = 'S3cretPassw0rd'\r\r\rnccl = 1\r"}, rules=[any_nccl])
    assert patch_for(scanned.edits, str(tmp_path))[0] == b""


def test_an_edit_that_would_not_parse_becomes_advice(tmp_path):
    rule = scan_rule("scan.wrong")(lambda source, case: [Place(NCCL_NOT_BUILT, "error", 1, ("(",), "It is wrong.")])
    assert edits(scan(tmp_path, {"a.py": "a = 1"}, rules=[rule])) == [("nccl-not-built", 1, None)]


STATEMENTS = [
    "x = 'да'  # nccl",
    "text = '''a\n  b'''",
    "import os",
    "import torch",
    "dist.init_process_group('nccl')",
    "dist.init_process_group(\n    backend='nccl',  # fast\n)",
    "name = 'да'; dist.init_process_group('nccl', 'tcp://a:1?rank=0')",
    "def f(dist, backend='nccl'):\n    return dist.init_process_group(backend)",
    "if x: dist.init_process_group('gloo', 'a:1')",
    "y = 1 + \\\n    dist.init_process_group()",
    "class A:\n    backend = 'nccl' if x else None",
    "parser.add_argument('--local_rank')",
    "torch.multiprocessing.spawn(f)",
    "\x0c",
]


@given(
    st.lists(st.sampled_from(STATEMENTS), min_size=1, max_size=6),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["utf-8", "utf-8-sig", "cp1251"]),
    st.booleans(),
    st.sampled_from(["cpu", "windows-1.7", "windows-2.4"]),
)
def test_a_patched_file_parses_and_differs_only_where_the_report_says(statements, ending, encoding, is_ended, machine):
    cookie = f"# coding: {encoding.replace('-sig', '')}\n"
    text = cookie + DIST + "\n".join(statements) + "\n" * is_ended
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "a.py")
        report = mend(Path(folder), {"a.py": text.replace("\n", ending).encode(encoding)}, machine).report
        patched = file.read_bytes()
    assert [check.detail for check in report.checks if check.status == "crashed"] == []
    lines = text.split("\n")
    said = {(*each["replaces"], *each["replacement"]) for each in report.facts["scan"]["places"] if each["replacement"]}
    for first, last, *replacement in sorted(said, reverse=True):
        lines[first - 1 : last] = replacement
    assert patched == ending.join(lines).encode(encoding)
    ast.parse("\n".join(lines))


@pytest.mark.parametrize(
    ("name", "encoding"),
    [("a.bat", "gbk"), ("a.ps1", "utf-16"), ("a.ps1", "utf-16-be"), ('a b/训"练.sh', "utf-8"), ("a.sh", "utf-8-sig")],
)
def test_a_script_keeps_its_encoding_and_its_mixed_line_endings(tmp_path, name, encoding):
    text = (
        "\ufeff" * (encoding == "utf-16-be") + "# 启动分布式训练\r\nrun --name 训练 --backend nccl\nrun --backend nccl"
    )
    mend(tmp_path, {name: text.encode(encoding)}, rules=[any_nccl])
    assert (tmp_path / name).read_bytes() == text.replace("nccl", "gloo").encode(encoding)
