"""A failure is found wherever it is: among any lines, in any form, under any name."""

import gzip
import io
import json
import random
from pathlib import Path

import pytest

from ddpdoctor.logs.folders import logs_in
from ddpdoctor.ranks.explain import explain_files
from tests.logs.json_forms import START
from tests.logs.reading import FINISHED, OUT_OF_MEMORY, catalog, codes, explain, steps, traceback

FAILURE = traceback(OUT_OF_MEMORY)


def row(**fields):
    return json.dumps(fields) + "\n"


HEALTHY_LINES = [
    lambda number: f"step {number} loss 0.5\n",
    lambda number: f"config: {json.dumps({'name': 'a run', 'seed': number})}\n",
    lambda number: row(event="train step", free_bytes=2_100_000_000 - number),
    lambda number: row(message=f"read shard {number}", timestamp=START + number),
    lambda number: row(message=f"read shard {number}", timestamp=START - number),
    lambda number: row(msg="tick tock", time=f"2025-03-01T10:00:{59 - number:02}Z"),
    lambda number: row(command="attach", id="ranks.progress", attempt=number),
    lambda number: row(schema_version=1, verdict="ready"),
    lambda number: row(pid=number, thread_id=1),
    lambda number: json.dumps({"lr": number, "layers": [1, 2]}, indent=2) + "\n",
]
FOLDERS = ["", ".submitit/7", ".logs", "outputs/2025/03/01/run/attempt_0/1"]
STEMS = ["slurm-7", "tokenizer_train-4411", "vocab", "merges", "requirements", "README", "Makefile", "changelog", ".x"]
SUFFIXES = ["", ".out", ".err", ".log", ".txt", ".json", ".py", ".sh", ".slurm", ".md", ".yaml", ".bin", ".pt", ".0"]
WAYS_TO_SAVE = [str.encode, lambda text: text.encode("utf-16"), lambda text: gzip.compress(text.encode())]


@pytest.mark.parametrize("seed", range(8))
def test_a_traceback_is_found_among_any_healthy_lines(seed):
    chance = random.Random(seed)
    for _ in range(15):
        log = planted(chance)
        report = explain(chance.choice(WAYS_TO_SAVE)(log))
        assert report.exit_code() == 1, log
        assert report.findings[0].code == "cuda-oom", log


@pytest.mark.parametrize("seed", range(8))
def test_a_traceback_is_found_under_any_name_beside_a_log_that_ends_well(seed, tmp_path):
    chance = random.Random(seed)
    for attempt in range(8):
        top = tmp_path / str(attempt)
        path = top / chance.choice(FOLDERS) / (chance.choice(STEMS) + chance.choice(SUFFIXES))
        path.parent.mkdir(parents=True)
        path.write_bytes(chance.choice(WAYS_TO_SAVE)(planted(chance)))
        (top / "rank0.log").write_text(steps(5) + FINISHED)
        found = [(name, io.BytesIO(Path(name).read_bytes())) for name in logs_in(str(top), [])]
        assert explain_files(found, catalog()).exit_code() == 1, path


def planted(chance):
    kinds = chance.sample(HEALTHY_LINES, chance.randint(1, 2))
    lines = [chance.choice(kinds)(number) for number in range(chance.randint(0, 40))]
    lines.insert(chance.randint(0, len(lines)), FAILURE)
    return "".join(lines)


def test_a_falling_count_is_no_time():
    rows = [row(event="train step", free_bytes=2_100_000_000 - number) for number in range(20)]
    assert explain("".join(rows) + FAILURE).findings[0].evidence[1] == f"line 28: {OUT_OF_MEMORY}"


def test_an_error_beside_the_records_of_a_document():
    events = [{"timestamp": START + number, "message": f"read shard {number}"} for number in range(9)]
    assert codes(json.dumps({"events": events, "stderr": FAILURE})) == ["cuda-oom"]


def test_an_error_in_a_field_whose_values_mostly_repeat():
    rows = [row(status="all is well", detail=f"read shard {number}") for number in range(20)]
    assert codes("".join(rows) + row(status=OUT_OF_MEMORY, detail="read shard 20")) == ["cuda-oom"]


def test_each_ranks_copy_of_an_error_under_an_unknown_key_counts():
    rows = [row(rank=0, status="all is well"), row(rank=1, status=OUT_OF_MEMORY), row(rank=2, status=OUT_OF_MEMORY)]
    assert explain("".join(rows)).findings[0].ranks == (1, 2)


def test_a_message_of_one_word():
    assert codes(row(message="Killed")) == ["host-oom-kill"]


def test_a_traceback_after_a_setting_that_is_longer_than_the_start_that_is_sniffed():
    settings = json.dumps({"files": [{"name": f"shard {number}"} for number in range(9000)]}, indent=1)
    assert codes(f"{settings}\n{row(event='it starts')}{FAILURE}") == ["cuda-oom"]


def test_a_traceback_after_binary_output():
    assert codes(bytes(range(1, 128)) * 9 + b"\n" + FAILURE.encode()) == ["cuda-oom"]


@pytest.mark.parametrize(
    "labels",
    [lambda number: {"tags": ["team vision", "cost center 4"]}, lambda number: {"source": f"trainer pod {number % 2}"}],
    ids=["a list", "in turns"],
)
def test_a_collectors_labels_are_no_output_that_follows_a_failure(labels):
    lines = (steps(5) + FAILURE + steps(150)).splitlines()
    records = "".join(row(message=line, **labels(number)) for number, line in enumerate(lines))
    assert explain(records).verdict == "not-ready"


def test_a_notebook_of_format_3_is_read():
    cell = {"outputs": [{"traceback": FAILURE.splitlines()}]}
    assert codes(json.dumps({"nbformat": 3, "worksheets": [{"cells": [cell]}]})) == ["cuda-oom"]
