"""Calls that give another result on Gloo than on NCCL."""

import pytest

from ddpdoctor_checks.source.gloo_results import gloo_gives_nccls_results
from tests.lab.cases import Scanned, each
from tests.scan.scanning import mend, scan

CODE = "gloo-unsupported-operation"
START = "import torch, torch.distributed as dist\ndist.init_process_group('nccl')\n"
SILENT = {"a.py": START + "dist.reduce(seen, dst=0)\nbad = torch.tensor([True])\ndist.all_reduce(bad)"}
CASES = {
    "without NCCL": Scanned(gloo_gives_nccls_results, SILENT, "windows", CODE),
    "with NCCL": Scanned(gloo_gives_nccls_results, SILENT, "cuda", None),
    "written for Gloo": Scanned(
        gloo_gives_nccls_results, {"a.py": SILENT["a.py"].replace("nccl", "gloo")}, "cpu", None
    ),
}


@each(CASES)
def test_case(case, snapshot):
    case.verify(snapshot)


def advice_for(folder, code, machine="cpu"):
    report = scan(folder, {"a.py": START + code}, machine, [gloo_gives_nccls_results])
    assert [check.detail for check in report.checks if check.status == "crashed"] == []
    return [place["advice"] for place in report.facts["scan"]["places"]]


@pytest.mark.parametrize(
    ("code", "named"),
    [
        ("dist.reduce(loss, 0)", "overwrites"),
        ("from torch.distributed import reduce\nreduce(tensor=loss, dst=0)", "overwrites"),
        ("bad = torch.tensor([True]); dist.all_reduce(bad)", "bools"),
        ("bad = torch.isnan(loss).any()\nbad = bad.to(device)\ndist.all_reduce(bad)", "bools"),
        ("bad = torch.zeros(1, dtype=torch.bool)\ndist.all_reduce(bad, op=dist.ReduceOp.SUM)", "bools"),
        ("bad = (loss > 3).cuda()\ndist.all_reduce(bad)", "bools"),
        ("dist.all_reduce(x[:, 0])", "non-contiguous"),
        ("dist.scatter(y, list(x.chunk(2, 1)))", "non-contiguous"),
        ("x = x.t()\ndist.scatter(y, list(x.chunk(2)))", "non-contiguous"),
        ("dist.scatter(y, list(torch.chunk(x, 2, dim=1)))", "non-contiguous"),
        ("dist.all_reduce(x, async_op=True)\ndist.barrier()", "wait()"),
        ("dist.reduce_scatter_tensor(y, x, op=dist.ReduceOp.MAX)", "gives the sum"),
        ("dist.all_reduce(x, dist.ReduceOp.AVG)", "AVG"),
        ("dist.all_to_all(ys, xs)", "all_to_all_single"),
    ],
)
def test_such_a_call_is_named_with_its_fault(tmp_path, code, named):
    [advice] = advice_for(tmp_path, code)
    assert named in advice


@pytest.mark.parametrize(
    "code",
    [
        "dist.reduce(loss if rank == 0 else loss.clone(), 0)",
        "import functools\nfunctools.reduce(add, losses)",
        "if dist.get_backend() == 'nccl':\n    dist.reduce(loss, 0)",
        "bad = loss > 3\ndist.all_reduce(bad, dist.ReduceOp.MAX)",
        "bad = loss > 3\nbad = bad.float()\ndist.all_reduce(bad)",
        "bad = (loss > 3).to(torch.int64)\ndist.all_reduce(bad)",
        "bad = (loss > 3).to(loss.dtype)\ndist.all_reduce(bad)",
        "bad = torch.tensor([True], dtype=torch.int)\ndist.all_reduce(bad)",
        "bad = torch.tensor([True], dtype=kind)\ndist.all_reduce(bad)",
        "def f():\n    x = a > b\ndef g(x):\n    dist.all_reduce(x)",
        "x = x.t().contiguous()\ndist.all_reduce(x)",
        "dist.all_reduce(x[:, None])\ndist.all_reduce(x[0])",
        "dist.scatter(y, list(torch.chunk(x, 2)))",
        "dist.all_gather(list(y.chunk(2, 1)), x)",
        "work = dist.all_reduce(x, async_op=True)",
        "dist.all_reduce(*arguments)\ndist.reduce_scatter_tensor(y, x, op=op)",
    ],
)
def test_other_calls_are_left_alone(tmp_path, code):
    assert advice_for(tmp_path, code) == []


def test_a_warning_is_left_after_the_edit(tmp_path):
    mend(tmp_path, SILENT)
    assert [finding.code for finding in scan(tmp_path, {}).findings] == [CODE]
