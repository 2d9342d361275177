"""The code in Jupyter notebooks."""

import json

import pytest

from ddpdoctor.scan.patch import patch_for
from tests.scan.scanning import edits, scan, scan_with_edits

IMPORT, START = "import torch.distributed as dist", "dist.init_process_group('nccl')"


def notebook(*cells, cell_type="code", outputs=()):
    listed = [{"cell_type": cell_type, "outputs": outputs, "source": cell.splitlines(True)} for cell in cells]
    return {"train.ipynb": json.dumps({"cells": listed, "nbformat": 4}, indent=1)}


@pytest.mark.parametrize(
    "cells",
    [
        [IMPORT, f"x = 1\n{START}"],
        ["%matplotlib inline\ndist?", START],
        ["if True:\n    ! pip install torch", START],
        ["files = !ls \\\n  data/", START],
        ["%%writefile train.py", f"%%time\n{START}"],
        [IMPORT, "x = 1\n!torchrun train.py --backend nccl"],
        ["%%bash\nexport A=1\ntorchrun train.py --backend nccl"],
    ],
)
def test_nccl_is_found_at_its_line_of_the_code(tmp_path, cells):
    assert edits(scan(tmp_path, notebook(*cells))) == [("nccl-not-built", 3, None)]


def test_prose_is_left_alone(tmp_path):
    assert scan(tmp_path, notebook(START, cell_type="markdown")).verdict == "ready"


def test_large_outputs_are_left_alone(tmp_path):
    assert scan(tmp_path, notebook("x = 1", outputs=["--backend nccl " * 200_000])).verdict == "ready"


def test_a_spawn_needs_no_main_guard(tmp_path):
    assert edits(scan(tmp_path, notebook("import torch.multiprocessing as mp\nmp.spawn(f)"))) == []


@pytest.mark.parametrize("text", [START, json.dumps([START]), *notebook(f"print 'old'\n{START}").values()])
def test_a_notebook_that_cannot_be_read_leaves_the_scan_incomplete(tmp_path, text):
    assert scan(tmp_path, {"a.py": "", "train.ipynb": text}).verdict == "incomplete"


def test_the_report_has_the_line_to_paste(tmp_path):
    [step] = scan(tmp_path, notebook(IMPORT, START)).findings[0].remedies[0].steps
    assert step.code == ("dist.init_process_group('nccl' if dist.is_nccl_available() else 'gloo')",)


def test_the_patch_leaves_it_out(tmp_path):
    found = scan_with_edits(tmp_path, notebook(IMPORT, START)).edits
    assert patch_for(found, str(tmp_path)) == (b"", [str(tmp_path / "train.ipynb")])
