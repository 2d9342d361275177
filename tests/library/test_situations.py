"""`preflight()` where its variables say too little, where a framework starts the ranks, and under `ddpdoctor run`."""

import re
import sys

import pytest

from ddpdoctor import UsageError, diagnose, free_port
from ddpdoctor.util.sockets import listen
from tests.lab.doctor import DOCTOR, LAB, finish, run, start
from tests.lab.jobs import TORCHRUN, assert_trained
from tests.lab.windows import windows_path
from tests.library.scripts import (
    README_LINES,
    at_top_level,
    doctor_for_another_python,
    in_spawned_workers,
    saved,
    the_answer,
)

lab, matrix = pytest.mark.lab, pytest.mark.matrix

IMPATIENT = README_LINES.replace("preflight()", "preflight(join_timeout=60)")
IN_A_SHARED_FILE = README_LINES.replace("preflight()", "preflight(init_method=sys.argv[1], join_timeout=60)")


def by_hand(*commands_and_variables):
    return [finish(each) for each in [start(command, env) for command, env in commands_and_variables]]


@lab
def test_once_the_group_exists_it_leaves_the_group_and_its_store_alone(tmp_path):
    lines = """
        dist.init_process_group("gloo")
        if dist.get_rank() == 0:
            assert ddpdoctor.preflight().ok
        report = ddpdoctor.preflight()
        assert (report.findings, report.trials, report.init_arguments["rank"]) == ((), (), dist.get_rank()), report
        assert "an all-reduce" in report.untested
    """
    job = [sys.executable, saved(tmp_path, at_top_level(lines))]
    world = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    runs = by_hand(*((job, {**world, "RANK": rank}) for rank in (0, 1)))
    assert the_answer(*runs, ranks=2) == ("ready", "env://")
    assert [each.err.count("the process group exists already") for each in runs] == [2, 0]


@matrix
@pytest.mark.parametrize("more", [{}, {"LOCAL_RANK": 0}, {"LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1}], ids=str)
def test_machines_that_share_a_file_say_that_they_did_not_meet(tmp_path, network, more):
    job = [sys.executable, saved(tmp_path, at_top_level(IN_A_SHARED_FILE)), f"file://{tmp_path}/store"]
    runs = by_hand(*(([*network.add().enter, *job], {"RANK": rank, "WORLD_SIZE": 2, **more}) for rank in (0, 1)))
    assert the_answer(*runs, ranks=2)[0] == "ready"
    assert "other machines, whether the job's other ranks join" in runs[0].err


@matrix
def test_spawned_workers_on_machines_that_share_a_file(tmp_path, network):
    place = "rank=2 * int(sys.argv[2]) + index, world_size=4, local_rank=index"
    lines = IN_A_SHARED_FILE.replace("preflight(", f"preflight({place}, ")
    path = saved(tmp_path, in_spawned_workers(lines, "torch.multiprocessing.spawn(worker, nprocs=2)"))
    job = [sys.executable, path, f"file://{tmp_path}/store"]
    runs = by_hand(*(([*network.add().enter, *job, node], {}) for node in (0, 1)))
    assert the_answer(*runs, ranks=4)[0] == "ready"
    assert "whether the job's other ranks join" in runs[0].err


def test_a_rank_that_meets_no_other_prints_its_own_failure(tmp_path, cpu_build):
    code = f"import ddpdoctor; ddpdoctor.preflight('nccl', 'file://{tmp_path}/store', passive=True)"
    done = run([sys.executable, "-c", code], {"RANK": 1, "WORLD_SIZE": 2})
    assert ("Fix:" in done.err, "ranks-missing" in done.err, done.exit_code) == (True, False, 1), done.err


@matrix
def test_ranks_of_one_machine_that_all_have_local_rank_0(tmp_path):
    job = [sys.executable, saved(tmp_path, at_top_level(IMPATIENT))]
    world = {"WORLD_SIZE": 2, "LOCAL_RANK": 0, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    assert the_answer(*by_hand(*((job, {**world, "RANK": rank}) for rank in (0, 1))), ranks=2) == ("ready", "env://")


@matrix
@pytest.mark.parametrize("per_node", [1, 2])
def test_node_0_may_call_itself_localhost(tmp_path, network, per_node):
    job, hosts = [sys.executable, saved(tmp_path, at_top_level(IMPATIENT))], [network.add(), network.add()]
    world = {"WORLD_SIZE": 2 * per_node, "MASTER_PORT": 29500}
    runs = by_hand(
        *(
            ([*host.enter, *job], {**world, "MASTER_ADDR": master, "RANK": first + local, "LOCAL_RANK": local})
            for host, master, first in zip(hosts, ("localhost", "host0"), (0, per_node))
            for local in range(per_node)
        )
    )
    assert the_answer(*runs, ranks=2 * per_node) == ("ready", "env://")
    assert "on 2 nodes" in runs[0].err


@matrix
def test_with_a_loopback_master_a_rank_that_is_missing_is_still_named(host):
    code = "import ddpdoctor; ddpdoctor.preflight(join_timeout=3)"
    world = {"RANK": 0, "WORLD_SIZE": 2, "MASTER_ADDR": "localhost", "MASTER_PORT": 29500}
    assert "rank 1 had not joined" in " ".join(run([*host.enter, sys.executable, "-c", code], world).err.split())


def test_a_report_that_is_not_a_ranks_own_gives_no_arguments():
    with pytest.raises(UsageError, match="call preflight"):
        diagnose(only=["network.init-method"], passive=True).init_arguments  # noqa: B018


@matrix
@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_workers_cannot_each_take_their_parents_world_of_one(tmp_path, method):
    main = f"torch.multiprocessing.start_processes(worker, nprocs=2, start_method={method!r})"
    prelude = "report = ddpdoctor.preflight(passive=True)"
    text = in_spawned_workers("dist.init_process_group(**report.init_arguments)", main, prelude)
    done = run([sys.executable, saved(tmp_path, text)])
    assert (done.out, "doesn't know the rank of this process" in done.err) == ("", True), done.err


@matrix
def test_lightnings_ranks_get_one_answer_before_it_starts_them_and_after(lab_python, tmp_path):
    original = (LAB / "scripts/with_lightning.py").read_text()
    ask = 'got = ddpdoctor.preflight(); print("{}", got.verdict, got.backend, got.init_method, flush=True)\n'
    path = saved(tmp_path, f"import ddpdoctor\n{ask.format('before')}{original}{ask.format('after')}")
    (tmp_path / "tmp").mkdir()
    env = {"PYTHONPATH": doctor_for_another_python(tmp_path), "TMPDIR": tmp_path / "tmp"}
    done = run([lab_python("frameworks"), path, "gloo"], env, cwd=tmp_path)
    assert_trained(done)
    first, second = (line for line in done.out.splitlines() if line.startswith("before"))
    assert (first[:25], second) == ("before ready gloo file://", first)
    assert done.out.count("after ready gloo env://") == 2, done.out
    assert not list((tmp_path / "tmp").glob("ddpdoctor*"))


@matrix
@pytest.mark.parametrize("flags", [[], ["--fix"]], ids=["run", "run --fix"])
@pytest.mark.parametrize("launch", ["torchrun", "wrapped torchrun", "spawn"])
def test_under_run(tmp_path, flags, launch):
    spawn = "torch.multiprocessing.spawn(worker, nprocs=2)"
    path = saved(tmp_path, in_spawned_workers(start=spawn) if launch == "spawn" else at_top_level())
    torchrun = [*TORCHRUN, "--standalone", "--nproc-per-node=2", path]
    commands = {"torchrun": torchrun, "wrapped torchrun": ["sh", "-c", '"$@"', "sh", *torchrun]}
    done = run([*DOCTOR, "run", *flags, "--", *commands.get(launch, [sys.executable, path])])
    assert the_answer(done, ranks=2)[0] == "ready"
    assert not re.search("Not ready|warning|fault in|hook-not-loaded|unexamined", done.err), done.err


@matrix
def test_under_run_with_fix_a_backend_that_the_hook_replaces_passes(tmp_path, cpu_build):
    lines = README_LINES.replace("preflight()", "preflight('nccl')")
    path = saved(tmp_path, at_top_level(lines))
    done = run([*DOCTOR, "run", "--fix", "--", *TORCHRUN, "--standalone", "--nproc-per-node=2", path])
    assert_trained(done)


@matrix
def test_under_run_with_fix_a_busy_port_that_the_hook_replaces_passes(tmp_path):
    with listen(0) as stranger:
        master = f"os.environ.update(MASTER_ADDR='127.0.0.1', MASTER_PORT='{stranger.getsockname()[1]}')"
        text = in_spawned_workers(start=f"{master}\ntorch.multiprocessing.spawn(worker, nprocs=2)")
        assert_trained(run([*DOCTOR, "run", "--fix", "--", sys.executable, saved(tmp_path, text)]))


@matrix
def test_under_run_with_fix_a_trial_keeps_out_of_the_file_that_the_hook_gives_the_job(windows, tmp_path):
    machine = windows("1.7.1")
    main = "ddpdoctor.preflight()\ntorch.multiprocessing.spawn(worker, nprocs=3)"
    lines = """
        report = ddpdoctor.preflight(rank=0, world_size=1, init_method=ddpdoctor.unused_file_url(), passive=True)
        dist.init_process_group("gloo", rank=index, world_size=3)
    """
    path = windows_path(saved(tmp_path, in_spawned_workers(lines, main)))
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    assert_trained(machine.doctor("run", "--fix", "--", machine.executable, path, env=env), ranks=3)


@matrix
def test_a_call_in_one_worker_only_does_not_wait_out_the_join_timeout(tmp_path):
    lines = """
        report = ddpdoctor.diagnose(passive=True) if index else ddpdoctor.preflight(join_timeout=9999)
        dist.init_process_group("gloo", init_method=f"file://{__file__}.store", rank=index, world_size=2)
    """
    text = in_spawned_workers(lines, "torch.multiprocessing.spawn(worker, nprocs=2)")
    assert_trained(run([sys.executable, saved(tmp_path, text)]))
