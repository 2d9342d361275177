"""A log gives the same answer however it was saved or pasted."""

import bz2
import gzip
import html
import io
import json
import lzma
import re
import textwrap
from itertools import zip_longest

import pytest
import pyzstd
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.console import Console
from rich.traceback import Traceback

from ddpdoctor import UsageError
from ddpdoctor.logs.blocks import BLOCK_BYTES, BlockReader
from ddpdoctor.logs.inputs import Input
from tests.logs.json_forms import JSON_FORMS
from tests.logs.reading import (
    FINISHED,
    NO_NCCL,
    OUT_OF_MEMORY,
    PEER_CLOSED,
    codes,
    explain,
    launcher,
    prefixed,
    steps,
    traceback,
)

LOGS = {
    "nccl-not-built": steps(2) + traceback(NO_NCCL) + launcher(),
    "user-code-error": traceback(
        "KeyError: 'labels'", source='raise Oops("CUDA out of memory. Tried to allocate")'
    ).replace("distributed/distributed_c10d", "nn/modules/module")
    + launcher(),
}
PREFIXES = [
    "[rank1]: ",
    "[default1]:",
    "[trainer1|1]:[rank1]: ",
    "[1,1]<stderr>:",
    " 1: ",
    "gpu-07: ",
    "[stderr]",
    "stderr: ",
    "2025-03-01T10:00:00.123456789Z ",
    "2025-03-01T10:00:00.123456789Z stderr F ",
    "[2025-03-01 10:00:00,123] [ERROR] ",
    "2025-03-01 10:00:00,123 - trainer - ERROR - ",
    "Mar 01 10:00:00 gpu-07 python[81]: ",
    "[pod/job-worker-0/pytorch] ",
    "trainer-1  | ",
    "\x1b[36m(RayTrainWorker pid=81, ip=10.0.0.2)\x1b[0m ",
    "(APIServer pid=1) (EngineCore_DP0 pid=68) ERROR 02-06 16:34:06 [core.py:936] ",
    "E0422 05:07:49.013000 204 torch/distributed/elastic/multiprocessing/api.py:732] ",
    "> ",
    "> > ",
    "    ",
]


def cut_at(width):
    return lambda log: "".join(f"{part}\n" for line in log.splitlines() for part in re.findall(f".{{1,{width}}}", line))


def numbered(layout):
    return lambda log: "".join(layout.format(*each) for each in enumerate(log.splitlines(keepends=True), 1))


NUMBERED = {
    "cat -n": numbered("{:6}\t{}"),
    "grep -n": numbered("{}:{}"),
    "grep -n -C of a file": numbered("logs/train.log-{}-{}"),
}
TEXT_FORMS = {
    **{f"prefix {prefix!r}": lambda log, prefix=prefix: prefixed(log, prefix) for prefix in PREFIXES},
    **{f"cut at {width}": cut_at(width) for width in (40, 57, 80)},
    "prefixed and cut": lambda log: cut_at(64)(prefixed(log, "[rank1]: ")),
    "word wrap": lambda log: "\n".join(textwrap.fill(line, 60, break_on_hyphens=False) for line in log.splitlines()),
    "flattened": lambda log: " ".join(log.split()),
    "no indentation": lambda log: re.sub(r"(?m)^ +", "", log),
    "double spaced": lambda log: log.replace("\n", "\n\n"),
    "colours": lambda log: re.sub(r"\w+Error|NCCL|line \d+", "\x1b[1;31m\\g<0>\x1b[0m", log),
    "progress bar": lambda log: log.replace("Traceback", "\r 10%|█  | 1/10\r 20%|██ | 2/10 [00:01<00:04]Traceback", 1),
    "prose": lambda log: f"Hello! Yesterday it ran.\n\n```console\n$ torchrun train.py\n{log}```\n\nAny idea?\n",
    "typographic quotes": lambda log: re.sub(r'"(.*?)"', r"“\1”", log).replace("'", "’"),
    "html": html.escape,
    "repr": lambda log: f"result: {log!r}",
    **NUMBERED,
    **JSON_FORMS,
}
BYTE_FORMS = {
    **{
        name: lambda log, name=name: log.encode(name)
        for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
    },
    "crlf": lambda log: log.replace("\n", "\r\n").encode(),
    "cr": lambda log: log.replace("\n", "\r").encode(),
    "gzip": lambda log: gzip.compress(log.encode()),
    "gzip of utf-16": lambda log: gzip.compress(log.encode("utf-16")),
    "two gzip members": lambda log: gzip.compress(log[:90].encode()) + gzip.compress(log[90:].encode()),
    "bzip2": lambda log: bz2.compress(log.encode()),
    "bzip2 -1": lambda log: bz2.compress(log.encode(), 1),
    "two bzip2 streams": lambda log: bz2.compress(log[:90].encode()) + bz2.compress(log[90:].encode()),
    "two xz streams": lambda log: lzma.compress(log[:90].encode()) + lzma.compress(log[90:].encode()),
    "xz": lambda log: lzma.compress(log.encode()),
    "zstd": lambda log: pyzstd.compress(log.encode()),
    "two zstd frames": lambda log: pyzstd.compress(log[:90].encode()) + pyzstd.compress(log[90:].encode()),
    "hole of NULs": lambda log: b"\0" * 20_000 + log.encode(),
    "utf-16 appended": lambda log: log[:9].encode() + log[9:].encode("utf-16-le"),
}


def answer(log):
    report = explain(log)
    frame = report.facts["log"]["user_frame"]
    return [finding.code for finding in report.findings], frame and (frame["path"], frame["line"])


@pytest.mark.parametrize("code", LOGS)
@pytest.mark.parametrize("form", TEXT_FORMS)
def test_pasted(form, code):
    assert answer(TEXT_FORMS[form](LOGS[code])) == ([code], ("/home/ada/project/engine/setup.py", 17))


@pytest.mark.parametrize("form", BYTE_FORMS)
def test_saved(form):
    log = LOGS["nccl-not-built"]
    assert explain(BYTE_FORMS[form](log)).findings[0].evidence == explain(log).findings[0].evidence


def test_ranks_that_interleave_by_line_are_told_apart():
    ranks = [traceback(PEER_CLOSED, rank=0), traceback("IndexError: no such sample", library=None, rank=1)]
    report = explain("".join(a + b for a, b in zip_longest(*(each.splitlines(True) for each in ranks), fillvalue="")))
    assert [finding.code for finding in report.findings] == ["user-code-error"]
    assert report.facts["log"]["first_to_fail"] == "rank 1"


def test_ranks_that_interleave_within_a_line():
    message = NO_NCCL.partition(": ")[2]
    assert codes(traceback(f"RuntimeErrorRuntimeError: : {message}{message}")) == ["nccl-not-built"]


@pytest.mark.parametrize("width", [50, 80, 200])
def test_a_traceback_by_rich(width, tmp_path):
    script = tmp_path / "a_rather_long_name_for_a_script.py"
    script.write_text('note = "CUDA out of memory. Tried to allocate"\nshare = 1 / 0\n')
    console = Console(file=io.StringIO(), width=width, force_terminal=True)
    try:
        exec(compile(script.read_text(), str(script), "exec"), {})
    except ZeroDivisionError:
        console.print(Traceback(width=width))
    assert answer(console.file.getvalue()) == (["user-code-error"], (str(script), 2))


@pytest.mark.parametrize(
    ("frame", "path"),
    [
        ("Cell In[3], line 2", "In[3]"),
        ("<ipython-input-3-a1> in <module>", "<ipython-input-3-a1>"),
        ("File ~/a.py:2, in f(x)", "~/a.py"),
    ],
)
def test_a_traceback_by_ipython(frame, path):
    log = f"""{"-" * 75}
NameError                                 Traceback (most recent call last)
{frame}
      1 note = "CUDA out of memory. Tried to allocate"
----> 2 train(modle)

NameError: name 'modle' is not defined
"""
    assert answer(log) == (["user-code-error"], (path, 2))


@settings(max_examples=25)
@given(
    st.sampled_from(sorted(LOGS)),
    st.sampled_from(PREFIXES),
    st.sampled_from(sorted(BYTE_FORMS)),
    st.integers(0, 700),
)
def test_forms_combine_and_line_numbers_hold(code, prefix, form, steps_before):
    log = prefixed(steps(steps_before) + LOGS[code], prefix)
    first = explain(BYTE_FORMS[form](log)).findings[0]
    number, quoted = re.fullmatch(r"line (\d+): (.*)", first.evidence[1]).groups()
    assert first.code == code
    assert log.split("\n")[int(number) - 1].endswith(quoted)


WATCHDOG = "[rank{0}]:[E301 10:00:05.1 a.cpp:6] [Rank {0}] Watchdog caught collective operation timeout: {1}\n"
WORK = "WorkNCCL(SeqNum=808, OpType=ALLREDUCE, NumelIn=4, NumelOut=4)"
# For each job: what each of its ranks prints, and then its launcher.
JOBS = [
    (
        [traceback(PEER_CLOSED, rank=0), traceback(OUT_OF_MEMORY, rank=1), traceback(PEER_CLOSED, rank=2)],
        launcher(rank=0),
    ),
    ([traceback("OSError: no camera", "io/video.py", rank=rank) for rank in (1, 3)], launcher()),
    ([WATCHDOG.format(rank, WORK) for rank in (0, 1, 3)], launcher(-6, 0)),
    ([traceback(PEER_CLOSED, rank=0)], launcher(-9)),
    ([prefixed(steps(4), f"[rank{rank}]: ") for rank in (0, 1)], ""),
]
NOISE = [
    "wandb: Currently logged in as: ada\n",
    "a.py:9: UserWarning: TypedStorage is deprecated\n",
    "INFO:root:scanning the cache\n",
    "\n",
    "gpu-07:81:81 [0] NCCL INFO Using network Socket\n",
]
OUTER_PREFIXES = [
    "",
    "gpu-07: ",
    "10.0.0.7: ",
    "2025-03-01T10:00:00.123456789Z stderr F ",
    "[pod/job-0/pytorch] ",
    "> ",
]


def diagnosis_of(log):
    report = explain(log)
    return report.verdict, [(each.code, each.ranks, each.location) for each in report.findings]


@settings(max_examples=120)
@given(
    st.sampled_from(JOBS),
    st.randoms(use_true_random=False),
    st.sampled_from(OUTER_PREFIXES),
    st.sampled_from(["", *NUMBERED, *JSON_FORMS]),
    st.sampled_from(sorted(BYTE_FORMS)),
)
def test_the_diagnosis_is_unchanged_by_interleaving_noise_prefixes_json_and_encoding(job, chance, prefix, form, saved):
    ranks, end = job
    queues = [each.splitlines(keepends=True) for each in ranks] + [[each] for each in chance.choices(NOISE, k=8)]
    turns = [index for index, queue in enumerate(queues) for _ in queue]
    chance.shuffle(turns)
    log = prefixed("".join(queues[turn].pop(0) for turn in turns) + end, prefix)
    log = TEXT_FORMS[form](log) if form else log
    assert diagnosis_of(BYTE_FORMS[saved](log)) == diagnosis_of("".join(ranks) + end)


@pytest.mark.parametrize("form", ["docker", "journald", "fluent-bit", "cat -n"])
def test_rows_keep_their_numbers_also_in_a_long_log(form):
    log = steps(2500) + traceback(NO_NCCL) + "waiting\n" * 2500 + launcher()
    assert explain(TEXT_FORMS[form](log)).findings[0].evidence[1] == f"line 2508: {NO_NCCL}"


def test_a_json_loggers_rank_level_and_steps_count():
    def row(**fields):
        return json.dumps(fields) + "\n"

    failure = {"event": "step failed", "exception": traceback(OUT_OF_MEMORY)}
    assert explain(row(rank=3, level="error", **failure)).findings[0].ranks == (3,)
    assert explain(row(rank=3, level="warning", **failure) + FINISHED).exit_code() == 0
    trained = "".join(row(event="train step", step=step, loss=0.5) for step in range(1, 5))
    assert explain(row(event=OUT_OF_MEMORY.partition(": ")[2]) + trained).facts["log"]["ending"] == "none"


def test_a_log_that_only_starts_with_json_is_read_to_its_end():
    assert codes(json.dumps({"name": "a run", "lr": 1}, indent=2) + "\n" + traceback(NO_NCCL)) == ["nccl-not-built"]


def test_a_json_document_over_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr("ddpdoctor.logs.json_logs.MAX_WHOLE_BYTES", 1000)
    with pytest.raises(UsageError, match="one record on each line"):
        explain(JSON_FORMS["loki"](steps(99)))


def test_any_html_entity_is_read_and_a_url_stays():
    log = traceback("ValueError: caf&eacute; at /a?b=1&region=eu", library=None)
    assert explain(log).findings[0].evidence[-1].endswith("ValueError: café at /a?b=1&region=eu")


def test_sruns_labels_are_no_line_numbers():
    assert explain(f"0: [rank0]: hi\n1: [rank1]: hi\n2: {OUT_OF_MEMORY}\n").findings[0].ranks == (2,)


@settings(max_examples=40)
@given(st.integers(30, 150))
def test_any_width_of_terminal(width):
    assert codes(cut_at(width)(LOGS["nccl-not-built"])) == ["nccl-not-built"]


@pytest.mark.parametrize("width", [60, 80, 100])
def test_the_watchdogs_lines_name_the_absent_rank_though_a_terminal_wrapped_them(width):
    log = "".join(WATCHDOG.format(rank, WORK) for rank in (0, 1, 3)) + launcher(-6, 0)
    assert explain(cut_at(width)(log)).findings[0].ranks == (2,)


class Trickle(io.BytesIO):
    def __init__(self, data, most):
        super().__init__(data)
        self.most = most

    def read(self, size):
        return super().read(min(size, self.most))


@given(
    st.lists(st.integers(0, 40_000), max_size=6),
    st.sampled_from(["utf-8", "utf-16"]),
    st.booleans(),
    st.integers(99, 70_000),
)
def test_blocks_lose_nothing_and_know_their_line(lengths, encoding, zipped, most):
    text = "start\n" + "".join(("loss é " * length)[:length] + "\n" for length in lengths)
    saved = text.encode(encoding)
    seen = b""
    for block in BlockReader(Input("log", Trickle(gzip.compress(saved, 1) if zipped else saved, most))):
        assert block.first_line == seen.count(b"\n") + 1
        assert len(block.data) <= BLOCK_BYTES
        seen += block.data
    assert seen == text.encode()


SCRAPS = [
    *re.split(r"(?<=[ :\n\"])", LOGS["user-code-error"]),
    *PREFIXES,
    "│ ",
    "│ /a",
    "\r",
    "\x1b[",
    "--> 3",
    "\\n",
    "\n",
]


@given(st.binary(max_size=200) | st.lists(st.sampled_from(SCRAPS), max_size=80).map("".join))
def test_anything_gives_a_report_or_one_clear_line(log):
    try:
        report = explain(log)
    except UsageError as error:
        assert re.fullmatch(r"node0\.log is [^\n]+", str(error))
    else:
        assert all(check.status != "crashed" for check in report.checks)
