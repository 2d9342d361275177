"""`run` on scripts that start the job themselves, where only the hook can see it."""

import socket
import sys
import textwrap

import pytest

from ddpdoctor import free_port
from tests.lab.doctor import DOCTOR, doctor, finish, run, start
from tests.lab.jobs import TRAIN, assert_trained, paste_edits

lab = pytest.mark.lab
TORCHRUN = f"{sys.executable} -m torch.distributed.run --nproc-per-node 2"


@pytest.fixture
def script(tmp_path):
    """Write train.sh, and return a function that runs it under the doctor."""

    def write(text, **files):
        for name, content in {"train.sh": text, **{f"{name}.py": each for name, each in files.items()}}.items():
            (tmp_path / name).write_text(textwrap.dedent(content).lstrip())
        return lambda *flags, **options: doctor("run", *flags, "--", "sh", "train.sh", cwd=tmp_path, **options)

    return write


@pytest.fixture
def busy_port():
    with socket.create_server(("", 0)) as listener:
        yield listener.getsockname()[1]


def test_a_busy_port_in_a_script_stops_the_launcher(script, busy_port):
    done = script(f"{TORCHRUN} --master-port {busy_port} {TRAIN} gloo")("--json", "--budget=0", "--only=network")
    assert done.exit_code == 1
    assert done.errors == ["port-in-use"]
    assert done.report["facts"]["job"]["nproc_per_node"] == 2
    assert "trained" not in done.err
    assert "(port-in-use)" in done.err.splitlines()[-1]


@lab
def test_fix_moves_that_port_and_the_line_that_it_prints_cures_the_script(script, busy_port, tmp_path):
    done = script(f"PORT={busy_port}\n{TORCHRUN} --master-port $PORT {TRAIN} gloo")("--fix")
    assert_trained(done)
    assert "Gloo" not in done.err.partition("To make it permanent")[2]
    paste_edits(tmp_path, done.err)
    assert_trained(run(["sh", "train.sh"], cwd=tmp_path))


SPAWNS = """
    import os, sys, torch, torch.distributed as dist

    def worker(rank):
        os.environ["MASTER_ADDR"] = "127.0.0.1"
        os.environ["MASTER_PORT"] = "{port}"
        dist.init_process_group("gloo", {init_method}rank=rank, world_size=2)
        total = torch.ones(1)
        dist.all_reduce(total)
        sys.stdout.write(f"rank {{rank}} trained to [[{{total.item()}}]]\\n")

    if __name__ == "__main__":
        torch.multiprocessing.spawn(worker, nprocs=2)
"""


@pytest.mark.matrix
@pytest.mark.parametrize("in_a_url", [False, True])
def test_fix_moves_a_port_that_the_code_itself_names(script, busy_port, tmp_path, in_a_url):
    init_method = f'"tcp://127.0.0.1:{busy_port}", ' if in_a_url else ""
    job = SPAWNS.format(port=1 if in_a_url else busy_port, init_method=init_method)
    done = script(f"{sys.executable} job.py", job=job)("--fix")
    assert_trained(done)
    paste_edits(tmp_path, done.err)
    assert_trained(run(["sh", "train.sh"], cwd=tmp_path))


@lab
def test_a_job_without_a_launcher_is_examined_when_it_makes_its_group(script):
    done = script(f"{sys.executable} job.py", job=SPAWNS.format(port=free_port(), init_method=""))("--json")
    assert done.exit_code == 0
    assert done.report["verdict"] == "ready"
    assert done.report["trials"][0]["world_size"] == 2
    assert done.err.count("ddpdoctor: Ready") == 1


@lab
def test_a_script_that_tries_nccl_and_falls_back_is_not_stopped(script, tmp_path, cpu_build):
    job = f"""
        import torch.distributed as dist
        for backend in ("nccl", "gloo"):
            try:
                dist.init_process_group(backend, f"file://{tmp_path}/{{backend}}", rank=0, world_size=1)
                print(backend)
            except RuntimeError:
                pass
    """
    done = script(f"{sys.executable} job.py", job=job)()
    assert (done.exit_code, done.out) == (0, "gloo\n")
    assert "the job goes on, since" in done.err


@lab
def test_ranks_that_each_have_a_doctor_of_their_own_do_not_take_each_other_for_strangers():
    world = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    command = [*DOCTOR, "run", "--", "sh", "-c", f"sleep $((RANK * 8)); {sys.executable} {TRAIN} gloo"]
    runs = [finish(each) for each in [start(command, {**world, "RANK": rank}) for rank in (0, 1)]]
    assert_trained(*runs)
    assert "port-in-use" not in runs[0].err + runs[1].err


def test_helper_pythons_are_left_alone_and_nothing_is_called_ready(script):
    helpers = f"{sys.executable} -c 'import torch'\n{sys.executable} -I -c pass\n{sys.executable} -m pip --version"
    done = script(helpers)("--fix", "--json")
    assert done.exit_code == 0
    assert done.report["verdict"] == "incomplete"
    assert done.report["findings"] == []
    assert "nothing was examined" in done.err


@lab
@pytest.mark.parametrize(
    "line", ["export PYTHONPATH=$PWD; {python} job.py", pytest.param("{python} -I job.py", marks=pytest.mark.matrix)]
)
def test_a_script_that_drops_the_hook_is_told_which_line_and_that_line_cures_it(script, tmp_path, line, cpu_build):
    job = (
        "import tempfile, torch.distributed as dist\n"
        "dist.init_process_group('nccl', 'file://' + tempfile.mktemp(dir='.'), rank=0, world_size=1)"
    )
    under_doctor = script(f"echo starting\n{line.format(python=sys.executable)}", job=job)
    done = under_doctor("--fix", "--json")
    assert done.errors == ["nccl-not-built", "hook-not-loaded"]
    assert done.finding("hook-not-loaded")["location"]["line"] == 2
    assert "as proved here" not in done.err
    assert "(nccl-not-built)" in done.err.splitlines()[-1]
    (step,) = done.finding("hook-not-loaded")["remedies"][0]["steps"]
    paste_edits(tmp_path, f"{step['text']}\n    {step['code'][0]}\n")
    assert under_doctor("--fix").exit_code == 0


@lab
def test_a_python_without_the_hook_is_named_while_it_runs(script):
    job = "import time, torch; time.sleep(3); print('still running', file=__import__('sys').stderr)"
    done = script(f"env -u PYTHONPATH {sys.executable} job.py --token=secret", job=job)()
    assert done.err.index("hook-not-loaded") < done.err.index("still running")
    assert "job.py` ran without it" in " ".join(done.err.split())


def test_no_hook_leaves_every_variable_alone(script):
    under_doctor = script("env | sort | grep PYTHON")
    assert "PYTHONDDPDOCTOR" in under_doctor().out
    assert (
        under_doctor("--no-hook", "--only=network.init-method").out == run(["sh", "-c", "env | sort | grep PYTHON"]).out
    )


@lab
def test_a_world_of_one_under_a_launcher_for_two_is_warned_of(script):
    job = "import torch.distributed as d\nd.init_process_group('gloo', store=d.HashStore(), rank=0, world_size=1)"
    done = script(f"{TORCHRUN} --standalone job.py", job=job)("--json")
    assert done.exit_code == 0
    assert done.codes == ["not-distributed"]
    assert done.finding("not-distributed")["location"]["line"] == 2


@lab
def test_the_old_launcher_of_another_python_is_examined_as_it_starts(script, lab_python, busy_port):
    launch = f"{lab_python('linux-1.7.1')} -m torch.distributed.launch --nproc_per_node 2 --master_port {busy_port}"
    done = script(f"{launch} {TRAIN} gloo")("--fix")
    assert_trained(done)
    assert "gives torch.distributed.launch --master_port" in done.err
