"""An edit to a line with a secret shows only what changes, and following it gives the same line."""

import pytest

from ddpdoctor.output.edit_steps import steps_for_edit
from tests.lab.jobs import paste_edits

SECRET = "Zq7wLm2Rt9xK"
URL = f'"tcp://bob:{SECRET}@node1:29500"'
EDITS = [
    (f'init("nccl", {URL})', f'init("nccl" if has_nccl() else "gloo", {URL})'),
    (f'init("nccl", {URL}, rank=0)', f'init("gloo", {URL}, rank=0, world_size=1)'),
    (f'init({URL}, "nccl", log("nccl"))', f'init({URL}, "gloo", log("nccl"))'),
    (f"PYTHONPATH=src HF_TOKEN={SECRET} python -I t.py", f'PYTHONPATH=src:"$OLD" HF_TOKEN={SECRET} python t.py'),
    (f"init({URL})", 'init("file:///tmp/store")'),
]


def printed(old, new):
    steps = steps_for_edit("t.py", 1, old, new)
    return "".join(f"{step.text}\n" + "".join(f"    {line}\n" for line in step.code) for step in steps)


@pytest.mark.parametrize(("old", "new"), EDITS)
def test_following_the_steps_gives_the_new_line(tmp_path, old, new):
    (tmp_path / "t.py").write_text(f"{old}\n")
    paste_edits(tmp_path, printed([old], [new]))
    assert (tmp_path / "t.py").read_text() == f"{new}\n"


@pytest.mark.parametrize(("old", "new"), EDITS)
def test_the_steps_hold_no_secret(old, new):
    assert SECRET not in printed([old], [new])


def test_a_line_without_a_secret_is_given_whole():
    assert printed(['init("nccl")'], ['init("gloo")']) == 't.py:1 becomes:\n    init("gloo")\n'


def test_lines_that_move_are_described_and_not_given_to_paste():
    assert printed([f"init({URL})"], ["import os", f"init({URL})"]) == (
        't.py:1 becomes, with the file\'s own text for each <hidden>:\nimport os\ninit("tcp://<hidden>@node1:29500")\n'
    )
