"""What the samples of a real process say of a rank."""

import contextlib
import subprocess
import sys
import time

import psutil
import pytest

from ddpdoctor.logs import Frame
from ddpdoctor.model.ranks import Collective, GroupProgress, RankProcess
from ddpdoctor.model.samples import Dump, ProcessCounters, Sample
from ddpdoctor.ranks.motion import has_advanced
from ddpdoctor.ranks.sources import py_spy
from ddpdoctor.ranks.sources.hook import HookSource
from ddpdoctor.ranks.sources.source import FlightRecords, RankStatus
from ddpdoctor.ranks.sources.work import Machine
from ddpdoctor.ranks.track import RankTrack

ALL_REDUCE = (Collective(7, "all_reduce"),)


def watch(track, dump, seconds=0.5):
    """Sample twice. Without a `dump`, py-spy reads the stacks."""
    for pause in (seconds, 0):
        machine = Machine()
        track.measure_work(machine, machine.descendants(track.process.pid, other_ranks=()))
        track.sample(lambda pid: dump or py_spy.dump(pid))
        time.sleep(pause)


@pytest.fixture(scope="module")
def busy():
    with subprocess.Popen(
        [sys.executable, "-c", "print(flush=True)\nwhile True: pass"], stdout=subprocess.PIPE
    ) as child:
        child.stdout.readline()
        yield psutil.Process(child.pid)
        child.kill()


@pytest.mark.parametrize(
    ("progress", "motion"),
    [
        pytest.param(GroupProgress("0", 7, None, ALL_REDUCE), "working", id="all finished"),
        pytest.param(GroupProgress("0", 7, 7, ALL_REDUCE), "unknown", id="one pending"),
        pytest.param(GroupProgress("0", 7), "unknown", id="not known"),
    ],
)
def test_a_busy_rank_on_a_gpu_may_be_waiting_unless_its_collectives_have_finished(busy, tmp_path, progress, motion):
    script = tmp_path / "train.py"
    script.write_text("scores = evaluate(model)\n")
    dump = Dump((Frame(str(script), 1, "<module>"),), holds_gil=False)
    track = RankTrack(busy, RankProcess(rank=0))
    track.status, track.flight = RankStatus(uses_nccl=True), FlightRecords((progress,))
    watch(track, dump)
    assert track.state(start=0).motion == motion


def test_a_rank_that_spins_while_it_waits_for_its_gpu_shows_no_sign_of_life(busy, tmp_path):
    script = tmp_path / "train.py"
    script.write_text("loss.item()\n")
    track = RankTrack(busy, RankProcess(rank=0))
    track.status = RankStatus(uses_nccl=True)
    watch(track, Dump((Frame(str(script), 1, "<module>"),), holds_gil=False))
    assert track.state(start=0).signs_of_life == ()


@contextlib.contextmanager
def blocked_in(folder, source, seconds=0.5):
    """Give the state of a real process that has run this source, and is blocked in its last line."""
    setup = "import multiprocessing, os, socket, subprocess, threading, time\n"
    *before, last = source.split("\n")
    (folder / "job.py").write_text("\n".join([setup, *before, "print(flush=True)", last]))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, folder / "job.py"], cwd=folder, **pipes) as child:
        process = psutil.Process(child.pid)
        try:
            child.stdout.readline()
            while process.status() != psutil.STATUS_SLEEPING:
                time.sleep(0.05)
            time.sleep(0.3)
            track = RankTrack(process, RankProcess(rank=0))
            watch(track, None, seconds)
            yield track.state(start=0)
        finally:
            for member in (*process.children(recursive=True), process):
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()


FOR_EVER = "threading.Event().wait()"
IN_A_THREAD = "threading.Thread(target=lambda: {}).start()\n" + FOR_EVER
HELD_LOCK = "lock = threading.Lock()\nlock.acquire()\n"
FED_PIPE = "os.mkfifo('pipe')\nos.system('timeout 9 sh -c \"sleep 9 > pipe\" > /dev/null &')\n"
"""The writer is not a child of the process."""
STORE = "import torch.distributed\nstore = torch.distributed.TCPStore('127.0.0.1', 0, 1, True)\n"
LISTENER = "listener = socket.create_server(('127.0.0.1', 0))\n"


@pytest.mark.parametrize(
    ("source", "may_return"),
    [
        pytest.param(FOR_EVER, False, id="an event"),
        pytest.param(IN_A_THREAD.format(FOR_EVER), False, id="two threads in a deadlock"),
        pytest.param("os.mkfifo('pipe')\nopen('pipe')", False, id="a named pipe"),
        pytest.param("input()", False, id="a prompt with no terminal"),
        pytest.param("os.dup2(os.openpty()[1], 0)\ninput()", True, id="a prompt on a terminal"),
        pytest.param("threading.Event().wait(99)", True, id="an event with a timeout"),
        pytest.param("semaphore = multiprocessing.Semaphore(0)\nwith semaphore: pass", True, id="a shared lock"),
        pytest.param(IN_A_THREAD.format("time.sleep(99)"), True, id="a thread that sleeps"),
        pytest.param(LISTENER + "listener.accept()", True, id="a socket"),
        pytest.param("time.sleep(99)", True, id="a sleep"),
        pytest.param(HELD_LOCK + "lock.acquire()", False, id="a lock"),
        pytest.param(HELD_LOCK + "lock.acquire(True, 99)", True, id="a timeout without its keyword"),
        pytest.param("load_block = time.sleep\nwith load_block(99): pass", True, id="a name like a lock's"),
        pytest.param("for row in os.sys.stdin: pass", True, id="data on standard input"),
        pytest.param(FED_PIPE + "open('pipe').read()", True, id="a named pipe that has a writer"),
        pytest.param(STORE + "store.wait(['weights'])", True, id="a store"),
    ],
)
def test_only_a_wait_that_nothing_can_end_is_final(tmp_path, source, may_return):
    with blocked_in(tmp_path, source) as state:
        assert state.signs_of_life == ()
        assert state.may_return == may_return


SENDER = LISTENER + "sender = socket.create_connection(listener.getsockname())\n"
HASHER = "import hashlib\nthreading.Thread(target=hashlib.pbkdf2_hmac, args=('md5', b'', b'', 10**9)).start()\n"
REPEATEDLY = "[({}, time.sleep(0.05)) for _ in range(9999)]"


@pytest.mark.parametrize(
    ("source", "sign"),
    [
        pytest.param(SENDER + IN_A_THREAD.format(REPEATEDLY.format("sender.send(b'.')")), "bytes", id="a socket"),
        pytest.param(IN_A_THREAD.format(REPEATEDLY.format("os.write(1, b'.')")), "bytes", id="a pipe"),
        pytest.param(
            "subprocess.Popen('while sleep 0.05; do echo; done', shell=True)\n" + FOR_EVER, "subprocess", id="a child"
        ),
        pytest.param("while True: time.sleep(0.05)", "python", id="a loop that polls"),
        pytest.param(STORE + HASHER + "store.wait(['weights'])", "cpu", id="a thread beside a store"),
    ],
)
def test_a_few_bytes_or_wakeups_are_a_sign_of_life(tmp_path, source, sign):
    # On a loaded machine, a busy thread needs longer to use more than the noise of the CPU's clock.
    with blocked_in(tmp_path, source, seconds=3 if sign == "cpu" else 0.5) as state:
        assert sign in state.signs_of_life


def test_run_spends_no_py_spy_on_a_ranks_other_children(busy, tmp_path):
    assert HookSource(str(tmp_path), tick_seconds=1).dump(busy.pid) is None


def test_a_workers_first_record_may_be_from_before_it_blocked(busy):
    def stack(*frames):
        return Dump(tuple(Frame(path, 1, function) for path, function in frames))

    waits_for_a_batch = stack(("/site-packages/torch/utils/data/dataloader.py", "_try_get_data"))
    starts = stack(("/site-packages/torch/__init__.py", "<module>"))
    loads = stack(("/site-packages/torch/utils/data/_utils/worker.py", "_worker_loop"), ("/data.py", "__getitem__"))
    records = [starts, loads, loads, loads]
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        worker = psutil.Process(child.pid)
        while worker.status() != psutil.STATUS_SLEEPING:
            time.sleep(0.05)
        track = RankTrack(busy, RankProcess(rank=0))
        track.measure_work(Machine(), [worker])
        for _ in range(4):
            track.sample(lambda pid: records.pop(0) if pid == worker.pid else waits_for_a_batch)
        assert track.state(start=0).worker is not None


def test_a_gloo_worker_that_asks_for_the_gil_is_no_progress_though_the_thread_that_holds_it_had_a_page_fault():
    dump = Dump((Frame("/p/train.py", 7, "<module>"),), holds_gil=True)
    before = Sample(0.0, ProcessCounters(False, wakeups=10, gloo_wakeups=100), dump)
    after = Sample(1.0, ProcessCounters(False, wakeups=11, gloo_wakeups=300), dump)
    assert not has_advanced(before, after)
