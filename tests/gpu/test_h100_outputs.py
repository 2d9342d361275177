"""What an H100 really gave, read without one: driver 580.178.04, torch 2.11.0 and NCCL 2.28.9.

The files in h100/ are whole, with only their paths and names changed. The two folders are hangs of hanging.py on three
ranks, of which rank 1 went wrong. All ranks shared the GPU, each with an NCCL_HOSTID of its own.
"""

import json
import re
import sys
from pathlib import Path

import pytest

from ddpdoctor.ranks.sources.ras import read_answer
from tests.gpu.acceptance import SCRIPTS
from tests.lab.doctor import examine, run
from tests.lab.nvml import machine_with_cuda

OUTPUTS = Path(__file__).with_name("h100")


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ("healthy.log", []),
        ("duplicate-gpu.log", [("duplicate-gpu", [])]),
        ("bad-interface.log", [("socket-ifname-not-found", [])]),
        ("oom.log", [("cuda-oom", [1])]),
        ("assert.log", [("device-side-assert", [1])]),
        ("killed.log", [("host-oom-kill", [1])]),
        ("sleep/job.log", [("collective-timeout", [1])]),
        ("sleep/dump_*", [("rank-stuck", [1])]),
        ("one-batch-less/job.log", [("collective-mismatch", [1])]),
        ("one-batch-less/dump_*", [("collective-mismatch", [1])]),
    ],
)
def test_explain_names_the_cause_and_the_rank(files, expected):
    findings = examine("explain", *OUTPUTS.glob(files)).report["findings"]
    assert [(each["code"], each["ranks"]) for each in findings] == expected


def test_a_barrier_in_the_watchdogs_lines_is_not_taken_for_a_tensor_to_pad():
    finding = examine("explain", OUTPUTS / "one-batch-less/job.log").finding("collective-mismatch")
    assert finding["remedies"][0]["summary"].startswith("make every rank call the same collectives")
    assert "barrier" in finding["evidence"][0]


@pytest.mark.parametrize("form", ["json", "text"])
def test_ras_shows_the_rank_that_is_behind(form):
    found = read_answer((OUTPUTS / f"sleep/ras-{form}.txt").read_text(), {722: 0, 723: 1, 724: 2}, 3)
    waits_in = {pid: [call.name for call in group.collectives] for pid, (group,) in found.by_pid.items()}
    assert waits_in == {722: ["all_reduce"], 723: [], 724: ["all_reduce"]}


@pytest.mark.lab
def test_the_stand_in_nvml_answers_as_the_real_one_did(tmp_path):
    """Left out are the card's identity, answers with a time in them, and the queries that the stand-in lacks."""
    run([sys.executable, SCRIPTS / "raw_nvml.py", tmp_path / "nvml.json"], machine_with_cuda(tmp_path, "h100-vm"))
    stand_in, real = (json.loads((folder / "nvml.json").read_text()) for folder in (tmp_path, OUTPUTS))
    left_out = re.compile("UUID|PciInfo|timestamp|FunctionNotFound|LibraryMismatch")
    compared = [query for query, answer in stand_in.items() if not left_out.search(f"{query} {answer}")]
    assert len(compared) > 30
    assert {query: stand_in[query] for query in compared} == {query: real[query] for query in compared}
