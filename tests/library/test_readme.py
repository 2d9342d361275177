"""The README's lines, as they are printed there, under everything that starts a job."""

import json
import os
import shutil
import sys
import tempfile

import pytest

from ddpdoctor import free_port
from tests.lab.doctor import finish, run, start
from tests.lab.jobs import TORCHRUN
from tests.lab.windows import windows_path
from tests.library.scripts import (
    IMPORTS,
    README_LINES,
    TRAINING,
    at_top_level,
    doctor_for_another_python,
    in_spawned_workers,
    saved,
    the_answer,
)

lab, matrix = pytest.mark.lab, pytest.mark.matrix


@pytest.fixture
def job(tmp_path):
    return saved(tmp_path, at_top_level())


@pytest.fixture
def mpirun(lab_python):
    """Gives the words that start an mpirun, and reach other hosts through `ssh`."""

    def words(name, ssh=None):
        if name not in ("open-mpi", "open-mpi-5"):
            hydra = ["-bootstrap", "ssh", "-bootstrap-exec", ssh] if ssh else []
            return ["env", f"I_MPI_ROOT={lab_python(name).parent.parent}", lab_python(name), *hydra]
        program = lab_python(name) if name == "open-mpi-5" else shutil.which("mpirun") or pytest.skip("needs Open MPI")
        return [program, "--allow-run-as-root", "--oversubscribe", *(["--mca", "plm_rsh_agent", ssh] if ssh else [])]

    return words


def test_in_plain_python(job):
    assert the_answer(run([sys.executable, job]), ranks=1)[0] == "ready"


@matrix
def test_in_a_notebook(lab_python, tmp_path):
    cell = {"cell_type": "code", "metadata": {}, "outputs": [], "execution_count": None}
    cells = [{**cell, "source": source} for source in (IMPORTS, README_LINES, TRAINING, README_LINES, TRAINING)]
    notebook = tmp_path / "job.ipynb"
    notebook.write_text(json.dumps({"cells": cells, "metadata": {}, "nbformat": 4, "nbformat_minor": 4}))
    nbconvert = [lab_python("frameworks"), "-m", "nbconvert", "--to=markdown", "--execute", "--stdout", notebook]
    done = run(nbconvert, {"PYTHONPATH": doctor_for_another_python(tmp_path), "IPYTHONDIR": tmp_path})
    assert (done.exit_code, done.out.count("with ready gloo file://")) == (0, 2), done.out + done.err


@lab
def test_under_torchrun(job):
    assert the_answer(run([*TORCHRUN, "--standalone", "--nproc-per-node=2", job]), ranks=2) == ("ready", "env://")


SLOW_TO_PICKLE = """
class Slow:
    def __reduce__(self):
        until = time.monotonic() + 6
        while time.monotonic() < until:
            pass
        return int, ()
"""
SPAWNS = [
    pytest.param("torch.multiprocessing.spawn(worker, nprocs=2)", 2, marks=lab, id="two"),
    *(
        pytest.param(main, ranks, marks=matrix, id=name)
        for name, main, ranks in [
            ("one", "torch.multiprocessing.spawn(worker)", 1),
            ("fork", "torch.multiprocessing.start_processes(worker, nprocs=2, start_method='fork')", 2),
            ("forkserver", "torch.multiprocessing.start_processes(worker, nprocs=2, start_method='forkserver')", 2),
            ("started far apart", "torch.multiprocessing.spawn(worker, (Slow(),), nprocs=2)", 2),
            (
                "after a manager",
                "manager = torch.multiprocessing.get_context('spawn').Manager()\n"
                "torch.multiprocessing.spawn(worker, nprocs=2)",
                2,
            ),
            (
                "with a master",
                "os.environ.update(MASTER_ADDR='localhost', MASTER_PORT=str(ddpdoctor.free_port()))\n"
                "torch.multiprocessing.spawn(worker, nprocs=2)",
                2,
            ),
        ]
    ),
]


@pytest.mark.parametrize(("main", "ranks"), SPAWNS)
def test_in_the_workers_of_mp_spawn(tmp_path, main, ranks):
    path = saved(tmp_path, in_spawned_workers(start=main, prelude=SLOW_TO_PICKLE))
    with tempfile.TemporaryDirectory() as folder:  # pytest's own is too long for the path of a Unix socket.
        done = run([sys.executable, path], {"TMPDIR": folder})
        assert (the_answer(done, ranks=ranks)[0], done.err.count("ddpdoctor: Ready")) == ("ready", 1)
        assert not [name for name in os.listdir(folder) if name.startswith("ddpdoctor")]


@matrix
def test_turned_off_they_train_too(tmp_path, job, mpirun):
    off = {"DDPDOCTOR_SKIP": "1"}
    assert the_answer(run([*mpirun("open-mpi"), "-n", "2", sys.executable, job], off), ranks=2)[0] == "incomplete"
    assert the_answer(run([sys.executable, saved(tmp_path, in_spawned_workers())], off), ranks=3)[0] == "incomplete"


@lab
def test_under_mpirun(job, mpirun):
    verdict, url = the_answer(run([*mpirun("open-mpi"), "-n", "2", sys.executable, job]), ranks=2)
    assert (verdict, url[:16]) == ("ready", "tcp://127.0.0.1:")


@matrix
@pytest.mark.parametrize("name", ["open-mpi", "open-mpi-5", "mpich", "intel-mpi"])
def test_two_mpiruns_on_one_machine_keep_apart(job, mpirun, host, name, tmp_path_factory):
    # Two Open MPIs that start at once race to make their common folder.
    own_folders = [{"OMPI_MCA_orte_tmpdir_base": tmp_path_factory.mktemp("m")} for _ in range(2)]
    jobs = [start([*host.enter, *mpirun(name), "-n", "2", sys.executable, job], env) for env in own_folders]
    first, second = (the_answer(finish(each), ranks=2) for each in jobs)
    assert (first[0], second[0]) == ("ready", "ready")
    assert first[1] != second[1]


@matrix
@pytest.mark.parametrize(
    ("name", "flags", "ranks"),
    [
        ("open-mpi", "-H host0:2,host1:2", 4),
        ("open-mpi", "-H host0:2,host1:1 --map-by node", 3),
        ("open-mpi-5", "-H host0:1,host1:1 --map-by node", 2),
        ("mpich", "-hosts host0,host1", 4),
        ("intel-mpi", "-hosts host0,host1 -ppn 1 -genv MASTER_ADDR host0", 2),
    ],
)
def test_under_mpirun_across_nodes(job, mpirun, network, name, flags, ranks):
    first, _ = network.add(), network.add()
    done = run([*first.enter, *mpirun(name, network.ssh()), *flags.split(), "-n", ranks, sys.executable, job])
    assert the_answer(done, ranks=ranks)[1].startswith("tcp://host0:")
    assert "CPU ranks on 2 nodes" in done.err


@matrix
@pytest.mark.parametrize(("name", "flag"), [("open-mpi", "-H"), ("mpich", "-hosts")])
def test_from_a_login_node_mpirun_is_told_what_to_add(job, mpirun, network, name, flag):
    login, *_ = network.add(), network.add(), network.add()
    command = [*login.enter, *mpirun(name, network.ssh()), flag, "host1,host2", "-n", "2"]
    refused = run([*command, sys.executable, job])
    assert (refused.exit_code != 0, "give every rank MASTER_ADDR=host1" in refused.err) == (True, True), refused.err
    advised = ["-x", "MASTER_ADDR=host1"] if name == "open-mpi" else ["-genv", "MASTER_ADDR", "host1"]
    assert the_answer(run([*command, *advised, sys.executable, job]), ranks=2)[1] == "tcp://host1:29500"


@pytest.mark.parametrize(
    ("nodes", "tasks", "master"),
    [
        pytest.param(2, 2, "host0", marks=lab),
        pytest.param(1, 2, "127.0.0.1", marks=matrix),
        pytest.param(2, 4, "host0", marks=matrix),
    ],
)
def test_under_srun(job, slurm, nodes, tasks, master):
    done = run([*slurm, "srun", f"--nodes={nodes}", f"--ntasks-per-node={tasks // nodes}", sys.executable, job])
    assert the_answer(done, ranks=tasks)[1].startswith(f"tcp://{master}:")
    assert done.err.count("ddpdoctor: Ready.") == 1, done.err


@matrix
@pytest.mark.parametrize("name", ["open-mpi", "mpich", "intel-mpi"])
def test_under_mpirun_in_a_slurm_job(job, slurm, mpirun, name):
    done = run([*slurm, "salloc", "--nodes=2", "--ntasks-per-node=2", *mpirun(name), sys.executable, job])
    assert the_answer(done, ranks=4)[1].startswith("tcp://host0:")
    assert (done.err.count("ddpdoctor: Ready."), done.err.count("4 CPU ranks on 2 nodes")) == (1, 1), done.err


@matrix
@pytest.mark.parametrize("torch", ["1.7.1", "2.4.1"])
@pytest.mark.parametrize("spawns", [False, True], ids=["plain", "spawn"])
@pytest.mark.parametrize("has_master", [False, True], ids=["no master", "a master"])
def test_on_windows_without_a_tcp_store(windows, tmp_path, torch, spawns, has_master):
    text = in_spawned_workers(start="torch.multiprocessing.spawn(worker, nprocs=2)") if spawns else at_top_level()
    master = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()} if has_master else {}
    done = windows(torch).python(windows_path(saved(tmp_path, text)), env=master)
    assert the_answer(done, ranks=2 if spawns else 1)[1].startswith("file:///")
