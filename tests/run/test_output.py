"""What becomes of the job's output, and of its terminal, on the way through the relay."""

import sys
import termios

import psutil
import pytest

from tests.lab.doctor import DOCTOR, doctor, environment, finish, start
from tests.run.comparison import QUICK, compare, python, wait_until

ON_A_SMALL_DISK = 'mkdir small; mount -t tmpfs -o size=1m none small; exec "$@" > small/out'
STEPS_THEN_AN_ERROR = """
for step in range(1700):
    print(f"step {step} loss 0.1234 lr 0.0001 grad_norm 1.0 tokens/s 123456.7")
raise ValueError("the end")
"""


def in_bash(line, job, *flags, **options):
    """Run the shell command `job` under the doctor, which is the `"$@"` of `line`."""
    return doctor(*QUICK, *flags, "--", "bash", "-c", job, within=["bash", "-c", line, "bash"], **options)


def test_a_disk_that_fills_up_under_the_output_is_a_failure_and_is_said(tmp_path):
    within = ["unshare", "-rm", "sh", "-ec", ON_A_SMALL_DISK, "sh"]
    done = doctor(*QUICK, "--", "seq", "500000", within=within, cwd=tmp_path)
    assert done.exit_code == 1
    assert "standard output: No space left on device" in done.err.splitlines()[-1]


@pytest.mark.parametrize("line", ['"$@" 2>/dev/full', 'ulimit -f 1; "$@" >out'], ids=["stderr", "a file's size limit"])
def test_any_other_failed_write_is_a_failure(tmp_path, line):
    assert in_bash(line, "seq 1000; seq 1000 >&2", cwd=tmp_path).exit_code == 1


def test_lost_output_is_said_while_the_job_runs(tmp_path):
    job = "echo lost; for _ in $(seq 600); do grep -q 'No space' err && exit 7; sleep 0.1; done"
    assert in_bash('"$@" >/dev/full 2>err', job, cwd=tmp_path).exit_code == 7


@pytest.mark.parametrize("job", ["yes", f"{sys.executable} -c 'while True: print(1)'"], ids=["SIGPIPE", "Python"])
def test_a_reader_that_leaves_is_no_failure_to_explain(job):
    assert "ddpdoctor" not in in_bash('"$@" | head -1', job).err


def test_another_failure_is_explained_though_the_reader_has_left():
    done = in_bash('"$@" | true', f"sleep 1; echo unread; sleep 0.5; {sys.executable} -c '1 / 0'")
    assert "ZeroDivisionError" in done.err.partition("ddpdoctor: the job exited with 1")[2]


def test_steps_that_a_slow_reader_holds_up_do_not_hide_the_error_after_them(tmp_path):
    (tmp_path / "job.py").write_text(STEPS_THEN_AN_ERROR)
    slow_reader = '"$@" | { until [ -e ended ]; do sleep 0.1; done; sleep 0.5; cat; }'
    done = in_bash(slow_reader, f"{sys.executable} job.py; touch ended; exit 1", cwd=tmp_path)
    assert "(user-code-error)" in done.err.splitlines()[-1]


def test_an_error_that_the_steps_did_follow_is_not_the_cause(tmp_path):
    caught = "import logging, time\ntry: 1 / 0\nexcept Exception: logging.exception('ignored')\ntime.sleep(1)\n"
    steps = "for step in range(3000): print(f'step {step} loss 0.1', flush=True); time.sleep(0.0005)\nexit(3)"
    (tmp_path / "job.py").write_text(caught + steps)
    done = in_bash('"$@"', f"{sys.executable} job.py", cwd=tmp_path)
    assert "(no-cause-in-log)" in done.err.splitlines()[-1]


def test_the_job_outlives_a_relay_that_is_killed(tmp_path):
    job = "touch started; until [ -e go ]; do sleep 0.05; done; echo out; echo error >&2"
    process = start([*DOCTOR, *QUICK, "--", "sh", "-c", job], cwd=tmp_path)
    wait_until((tmp_path / "started").exists)
    relays = [child for child in psutil.Process(process.pid).children() if "relay.py" in child.cmdline()]
    for relay in relays:
        relay.kill()
    (tmp_path / "go").touch()
    done = finish(process)
    assert (done.exit_code, done.out) == (0, "out\n")
    assert "relay of the job's standard output was killed" in done.err


def test_curses_gets_its_keys_and_leaves_the_terminal_as_it_was(tmp_path):
    job = python(
        "import curses, os\n"
        "def read_a_key(screen):\n"
        "    screen.timeout(10000); screen.refresh(); os.write(1, '«ready»'.encode())\n"
        "    return screen.getch()\n"
        "print(f'«{curses.wrapper(read_a_key)}»')"
    )

    def scenario(launch):
        launch.start(*job, env=environment(TERM="xterm"))
        before = termios.tcgetattr(launch.terminal)
        launch.wait_for("ready")
        launch.type(b"q")
        return launch.finish()["stdout"], termios.tcgetattr(launch.terminal) == before

    assert compare(scenario, tmp_path, terminals=[True]) == [(["ready", str(ord("q"))], True)]
