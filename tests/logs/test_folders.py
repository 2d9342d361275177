"""In a folder, logs are known by what they hold, and every file that was not read is named."""

import gzip
import os
import pickle

import pytest
import pyzstd

from ddpdoctor.logs.folders import logs_in
from tests.lab.doctor import ROOT, doctor
from tests.logs.reading import FINISHED, NO_NCCL, steps, traceback

FAILURE = traceback(NO_NCCL).encode()
HEALTHY = (steps(5) + FINISHED).encode()
MENTION = NO_NCCL.encode()


def make(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("log.txt.rank1", FAILURE),
        ("workerlog.1", FAILURE),
        ("rank1.log.zst", pyzstd.compress(FAILURE)),
        ("0/x", FAILURE),
        ("tokenizer_train-4411.out", FAILURE),
        (".submitit/7/7_0_log.err", FAILURE),
        ("train.slurm", b"[rank1]: " + MENTION),
        ("starts-with-a-report.out", (ROOT / "reports/healthy.json").read_bytes() + FAILURE),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_log_of_any_name(tmp_path, name, data):
    make(tmp_path, {"rank0.log": HEALTHY, name: data})
    assert doctor("explain", "--json", tmp_path).codes == ["nccl-not-built"]


def test_all_else_is_named_and_is_no_failure(tmp_path):
    others = {
        "train.py": b"import torch\n# " + MENTION,
        "launch": b"#!/bin/sh\n# " + MENTION,
        "README.md": MENTION,
        "report.json": (ROOT / "reports/windows-torch-1.11.0.json").read_bytes(),
        "state": pickle.dumps({"epoch": 3}),
        "events.out.tfevents.1": bytes(range(256)) * 9,
        "rank1.err": b"",
        ".git/log": FAILURE,
        ".venv/pyvenv.cfg": b"",
    }
    make(tmp_path, {"rank0.log": HEALTHY, **others})
    os.mkfifo(tmp_path / "pipe")
    done = doctor("explain", "--json", ".", cwd=tmp_path)
    named = {each["name"][2:] for each in done.report["facts"]["log"]["not_read"]}
    assert named == {*others, "pipe", ".git/", ".venv/"} - {".git/log", ".venv/pyvenv.cfg"}
    assert all(name in " ".join(done.report["untested"]) for name in named)
    assert done.exit_code == 0


@pytest.mark.parametrize(("name", "start"), [("README.md", b"```\n"), ("train.py", b"import torch\n'''\n")])
def test_a_file_that_may_only_quote_a_traceback_is_neither_a_failure_nor_an_all_clear(tmp_path, name, start):
    make(tmp_path, {"rank0.log": HEALTHY, name: start + FAILURE})
    done = doctor("explain", "--json", tmp_path)
    assert done.exit_code == 3
    assert "name the file to have it explained" in done.report["facts"]["log"]["not_read"][0]["reason"]


@pytest.mark.parametrize(("target", "exit_code"), [("job/run-1", 0), ("elsewhere", 3)])
def test_a_link_to_a_folder_that_was_not_read_leaves_the_answer_open(tmp_path, target, exit_code):
    make(tmp_path, {"job/run-1/rank0.log": HEALTHY, "elsewhere/rank1.log": FAILURE})
    (tmp_path / "job/latest").symlink_to(tmp_path / target)
    assert doctor("explain", tmp_path / "job").exit_code == exit_code


def test_a_log_that_can_not_be_read_leaves_the_answer_open(tmp_path):
    make(tmp_path, {"rank0.log": HEALTHY, "rank1.log.gz": gzip.compress(FAILURE)[:12]})
    done = doctor("explain", tmp_path)
    assert done.exit_code == 3
    assert "rank1.log.gz" in "".join(done.out.split()) and "what could be read" in done.out


def test_so_does_a_folder_that_may_not_be_entered(tmp_path):
    """Root may enter any folder, so the walk is made by a child that has given that up."""
    make(tmp_path, {"locked/rank1.log": FAILURE})
    (tmp_path / "locked").chmod(0)
    tmp_path.chmod(0o755)
    child = os.fork()
    if child == 0:
        try:
            os.chdir(tmp_path)
            if os.getuid() == 0:
                os.setuid(65534)
            unread = []
            found = list(logs_in(".", unread))
            os._exit(found != [] or [(each.path, each.may_be_a_log) for each in unread] != [("./locked", True)])
        finally:
            os._exit(2)
    status = os.waitpid(child, 0)[1]
    (tmp_path / "locked").chmod(0o755)
    assert status == 0
