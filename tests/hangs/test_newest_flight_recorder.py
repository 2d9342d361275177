"""From torch 2.15, each backend has a flight recorder of its own. Only that shows the size of a collective."""

import pytest

from tests.lab.doctor import LAB
from tests.lab.hangs import Job, line_of, under_run, verdict

SCRIPT = LAB / "scripts/hanging_on_nccl2.py"


@pytest.mark.matrix
@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_the_rank_with_another_size_is_named(lab_python, tmp_path, backend):
    torchrun = [lab_python("linux-newest"), "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=3"]
    with Job(under_run([*torchrun, SCRIPT, backend]), tmp_path) as job:
        assert verdict(job.hang_report()) == ("collective-mismatch", [1], line_of("size", SCRIPT))
