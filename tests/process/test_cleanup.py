"""However the doctor ends, it leaves no process and no file."""

import contextlib
import signal
import time

import psutil
import pytest

from tests.lab.doctor import DOCTOR, finish, sabotage, start


def marked_processes(mark):
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("MARK") == mark:
                found.append(process)
    return found


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


@pytest.fixture
def stuck_doctor(tmp_path):
    """Starts a doctor, and returns once one of its children hangs, deaf to SIGTERM and holding the GIL."""
    temporary, stuck = tmp_path / "tmp", tmp_path / "stuck"
    temporary.mkdir()

    def begin(*arguments, at="all_reduce"):
        fault = sabotage({"does": "hang", "at": at, "once": str(stuck)})
        process = start([*DOCTOR, "--json", *arguments], {**fault, "TMPDIR": temporary, "MARK": tmp_path})
        assert eventually(stuck.exists)
        assert len(marked_processes(str(tmp_path))) >= 3
        return process

    yield begin
    assert eventually(lambda: not marked_processes(str(tmp_path)), 10), marked_processes(str(tmp_path))
    assert list(temporary.iterdir()) == []


def test_ctrl_c_prints_what_is_known(stuck_doctor):
    process = stuck_doctor()
    process.send_signal(signal.SIGINT)
    run = finish(process)
    assert (run.exit_code, run.report["verdict"], run.status("torch.import")) == (130, "incomplete", "passed")
    assert "Traceback" not in run.err


def test_sigterm(stuck_doctor):
    process = stuck_doctor(at="import")
    process.terminate()
    assert finish(process).exit_code == 143


@pytest.mark.parametrize("launcher", [[], pytest.param(["--standalone"], marks=pytest.mark.lab)])
def test_sigkill(stuck_doctor, launcher):
    process = stuck_doctor(*launcher)
    process.kill()
    assert finish(process).exit_code == -9


def test_a_hang_that_ends_at_the_timeout(stuck_doctor):
    assert finish(stuck_doctor("--timeout=2", "--budget=0")).codes == ["rank-hung"]
