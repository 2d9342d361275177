"""`explain` of what a hang leaves: stacks, flight records, the watchdog's lines and saved reports."""

import gzip
import io
import json
import os
import pickle
import subprocess

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ddpdoctor import Case, Options, Shell, UsageError
from ddpdoctor.model.serialize import to_json
from ddpdoctor.ranks.explain import explain_files
from ddpdoctor.ranks.report import hang_report
from ddpdoctor.ranks.sources import py_spy
from tests.lab.doctor import doctor, examine
from tests.lab.hangs import HANGING, Job, line_of, torchrun, verdict
from tests.lab.ranks import BACKWARD, at, job
from tests.logs.reading import FINISHED, NO_NCCL, catalog, prefixed, steps, traceback


def explained(**files):
    streams = [(name, io.BytesIO(data.encode() if isinstance(data, str) else data)) for name, data in files.items()]
    return explain_files(streams, catalog())


def found(report):
    return [(each.code, each.ranks, each.location and each.location.line) for each in report.findings]


def spied(pid, *frames, state="idle"):
    lines = "".join(f"    {frame}\n" for frame in frames)
    heading = f"Process {pid}: python train.py\nPython v3.11.7 (/env/bin/python)\n\n"
    return f'{heading}Thread {pid} ({state}): "MainThread"\n{lines}'


IN_ALL_REDUCE = ("all_reduce (torch/distributed/distributed_c10d.py:3252)", "<module> (train.py:88)")
IN_A_LOCK = ("wait (threading.py:327)", "<module> (train.py:84)")
PASTED = "".join(
    f"== rank {rank} ==\n{spied(40 + rank, *frames)}" for rank, frames in enumerate([IN_ALL_REDUCE, IN_A_LOCK])
)


@pytest.mark.parametrize(
    "saved", [PASTED, PASTED.replace("\n", "\r\n").encode("utf-16"), prefixed(PASTED, "> "), f"```\n{PASTED}```"]
)
def test_pasted_stacks_however_they_were_saved(saved):
    assert found(explained(pasted=saved)) == [("rank-stuck", (1,), 84)]


def test_stacks_that_name_no_rank_give_the_process_and_its_line():
    report = explained(pasted=spied(40, *IN_ALL_REDUCE) + spied(41, *IN_A_LOCK))
    assert found(report) == [("rank-stuck", (), 84)]
    assert report.findings[0].summary.startswith("Process 41 is waiting for a lock")


def test_a_rank_that_spins_on_a_plain_line_may_be_waiting_for_its_gpu():
    in_barrier = spied(40, "barrier (torch/distributed/distributed_c10d.py:5356)", "<module> (train.py:90)")
    report = explained(rank0=in_barrier, rank1=spied(41, "<module> (train.py:89)", state="active"))
    assert [each.ranks for each in report.findings] == [()]


def test_stacks_of_a_job_that_crashed_or_trained_on_are_no_hang():
    dump = 'Current thread 0x00007f (most recent call first):\n  File "/p/train.py", line 9 in <module>\n'
    assert found(explained(log=f"Fatal Python error: Segmentation fault\n\n{dump}"))[0][0] == "native-crash"
    assert explained(log=f"Timeout (0:01:00)!\n{dump}{steps(5)}{FINISHED}").verdict == "ready"
    assert explained(log=f"Timeout (0:01:00)!\n{dump}").verdict == "incomplete"


def watchdog(rank, kind="ALLREDUCE", group=0, enqueued=808):
    head = f"[rank{rank}]:[E301 10:00:05.1 ProcessGroupNCCL.cpp:616] "
    named = f"{head}[PG ID {group} PG GUID {group}(default_pg) Rank {rank}] "
    if kind is None:
        counts = f"Last enqueued NCCL work: {enqueued}, last completed NCCL work: {enqueued}."
        return f"{named}Received a dump signal due to a collective timeout from rank 0. {counts}\n"
    work = f"WorkNCCL(SeqNum=808, OpType={kind}, NumelIn=4, NumelOut=4, Timeout(ms)=600000)"
    return (
        f"{head}[Rank {rank}] Watchdog caught collective operation timeout: {work} ran for 600003 milliseconds\n"
        f"{named} failure detected by watchdog at work sequence id: 808 PG status: last enqueued work: 808, "
        "last completed work: 807\n"
    )


@pytest.mark.parametrize(
    ("last", "expected"),
    [
        (watchdog(2, "BROADCAST"), ("collective-mismatch", (2,))),
        (watchdog(2, None, enqueued=807), ("collective-timeout", (2,))),
        (watchdog(2), ("collective-timeout", ())),
        (watchdog(2, "BROADCAST", group=1), ("collective-timeout", ())),
        ("", ("collective-timeout", ())),
    ],
)
def test_the_watchdogs_counts(last, expected):
    report = explained(log=watchdog(0) + watchdog(1) + last)
    assert [each[:2] for each in found(report)] == [expected]
    assert report.verdict == "not-ready"


def flight_dump(*calls, seconds=1.8e9):
    """An NCCL dump, with the keys that torch's FlightRecorder writes."""
    entries = [
        {
            "process_group": ("0", "default_pg"),
            "collective_seq_id": number,
            "is_p2p": False,
            "profiling_name": f"nccl:{name}",
            "input_sizes": [[4]],
            "input_dtypes": ["Float"],
            "state": state,
            "retired": True,
            "time_created_ns": int(seconds * 1e9),
            "frames": [{"filename": "/p/train.py", "line": 10 + len(name), "name": "main"}],
        }
        for number, (name, state) in enumerate(calls, 1)
    ]
    return pickle.dumps({"version": "2.10", "pg_config": {"0": {"ranks": "[0, 1, 2]"}}, "entries": entries}, 2)


DONE, STARTED = ("broadcast", "completed"), ("all_reduce", "started")


def test_nccls_dumps_name_the_rank_behind_a_timeout():
    dumps = {f"trace_rank_{rank}": flight_dump(DONE, *[STARTED] * (rank != 1)) for rank in range(3)}
    report = explained(log=watchdog(0) + watchdog(2), **dumps)
    assert found(report) == [("collective-timeout", (1,), None)]
    assert (
        "Collective 2 is all_reduce at train.py:20 on ranks 0, 2, and not yet called on rank 1."
        in report.findings[0].evidence
    )


def test_an_earlier_jobs_dump_is_left_out_and_its_rank_not_blamed():
    dumps = {f"trace_rank_{rank}": flight_dump(DONE, STARTED) for rank in (0, 2)}
    report = explained(**dumps, trace_rank_1=flight_dump(DONE, seconds=1.7e9))
    assert (report.verdict, report.findings[0].ranks) == ("incomplete", ())
    assert any("older" in each for each in report.untested)


def test_a_saved_report_is_known_in_any_order_of_its_keys_and_other_json_stays_a_log():
    saved = to_json(hang_report(job(BACKWARD, at(12, "lock")), Case(Shell()), Options(), catalog()))
    for text in (json.dumps(saved), "// node 0\n" + json.dumps(saved, indent=1, sort_keys=True)):
        assert found(explained(report=text)) == [("rank-stuck", (1,), 12)]
    for start in ('{"schema_version": 1, "verdict": "ready"}', '{"entries": [{"text": "starting"}]}'):
        assert found(explained(log=f"{start}\n{NO_NCCL}\n"))[0][0] == "nccl-not-built"


def test_dumps_that_were_compressed(tmp_path):
    for rank in range(3):
        (tmp_path / f"trace_rank_{rank}.gz").write_bytes(gzip.compress(flight_dump(DONE, *[STARTED] * (rank != 1))))
    assert doctor("explain", "--json", tmp_path).report["findings"][0]["ranks"] == [1]


def test_a_report_that_was_compressed():
    saved = to_json(hang_report(job(BACKWARD, at(12, "lock")), Case(Shell()), Options(), catalog()))
    assert found(explained(report=gzip.compress(json.dumps(saved).encode("utf-16")))) == [("rank-stuck", (1,), 12)]


@pytest.mark.parametrize("indent", [None, 2])
def test_a_log_that_holds_a_report_is_read_too(indent):
    saved = to_json(hang_report(job(BACKWARD, at(12, "lock")), Case(Shell()), Options(), catalog()))
    report = explained(log=f"{json.dumps(saved, indent=indent)}\n{traceback(NO_NCCL)}")
    assert report.findings[0].code == "nccl-not-built"
    assert "ranks" in report.facts


def test_a_log_export_with_a_dumps_keys_stays_a_log():
    assert found(explained(log=json.dumps({"version": "1", "entries": [{"text": NO_NCCL}]})))[0][0] == "nccl-not-built"


def test_a_good_log_that_only_has_a_reports_words():
    assert explained(log='{"command": "attach"}\n' + steps(3) + FINISHED).verdict == "ready"


class MakesAFile:
    def __reduce__(self):
        return os.mkdir, ("made",)


def shared_many_times():
    value = (1, 1)
    for _ in range(60):
        value = (value, value)
    return b"\x80\x02}" + pickle.dumps(value, 2)[2:-1] + b"K\x01s."


@pytest.mark.parametrize(
    ("data", "said"),
    [
        (pickle.dumps({"entries": MakesAFile()}, 2), "holds a class"),
        (pickle.dumps(MakesAFile(), 5), "holds a class"),
        (flight_dump(DONE)[:-20], "cut short"),
        (b"\x80\x02}r\xff\xff\xff\x7f.", "damaged"),
        (shared_many_times(), "nests its data"),
        (pickle.dumps([1, 2]), "no dump"),
        (pickle.dumps({"version": "2.10", "entries": [{"frames": 3}]}), "no dump"),
        (b'{"schema_version": 1, "tool": {"command": "attach", ', "cut short"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_or_hostile_dump_gets_one_line(tmp_path, data, said):
    (tmp_path / "trace_rank_0").write_bytes(data)
    done = doctor("explain", tmp_path, cwd=tmp_path)
    assert (done.exit_code, len(done.err.splitlines())) == (2, 1), done.err
    assert said in done.err
    assert not (tmp_path / "made").exists()


@given(st.integers(2, len(flight_dump(DONE, STARTED)) - 1), st.integers(0, 255))
def test_no_damage_to_a_dump_is_an_internal_error(position, byte):
    data = bytearray(flight_dump(DONE, STARTED))
    data[position] = byte
    try:
        assert "crashed" not in [check.status for check in explained(trace_rank_0=bytes(data)).checks]
    except UsageError as error:
        assert "\n" not in str(error)


DUMPS_ITSELF = """
import faulthandler, os, runpy, sys, threading, time, torch
def dump():
    while not os.path.exists("dump"):
        time.sleep(0.1)
    rank = os.environ["RANK"]
    faulthandler.dump_traceback(open(f"stacks-rank{rank}.txt", "w"))
    open(f"trace_rank_{rank}", "wb").write(torch._C._distributed_c10d._dump_fr_trace())
    open(f"fr-{rank}.json", "wb").write(torch._C._distributed_c10d._dump_fr_trace_json())
    open(f"done-{rank}", "w").close()
threading.Thread(target=dump, daemon=True).start()
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.mark.parametrize(
    ("scenario", "code"),
    [
        pytest.param("barrier", "collective-mismatch", marks=pytest.mark.lab),
        pytest.param("lock", "rank-stuck", marks=pytest.mark.matrix),
    ],
)
def test_everything_that_a_real_hang_leaves(tmp_path, scenario, code):
    (tmp_path / "dumps.py").write_text(DUMPS_ITSELF)
    command = torchrun(scenario, 1)
    command.insert(command.index(HANGING), "dumps.py")
    with Job(command, tmp_path) as hung:
        hung.ready().attach("-o", tmp_path / "attach.json", seconds=1)
        (tmp_path / "dump").touch()
        hung.wait_until(lambda: len(list(tmp_path.glob("done-*"))) == 3)
        for rank in psutil.Process(hung.process.pid).children():
            spy = [py_spy.program(), "dump", "--nonblocking", "--pid", str(rank.pid)]
            for suffix, flags in (("txt", ["--locals"]), ("json", ["--json"])):
                (tmp_path / f"spy-rank{rank.environ()['RANK']}.{suffix}").write_bytes(
                    subprocess.check_output(spy + flags)
                )
    for pattern in ("attach.json", "stacks-*", "spy-*.txt", "spy-*.json"):
        assert verdict(examine("explain", pattern, cwd=tmp_path)) == (code, [1], line_of(scenario)), pattern
    for pattern in ("trace_rank_*", "fr-*"):
        assert verdict(examine("explain", pattern, cwd=tmp_path))[:2] == (code, [1]), pattern
