"""`preflight()` in real scripts, which then make their own process group."""

import json
import sys
import textwrap

import pytest

from ddpdoctor import UsageError, diagnose, free_port, preflight
from tests.lab.doctor import finish, run, start
from tests.lab.jobs import TORCHRUN

PRELUDE = """
import atexit, gc, os, sys, time
import torch, torch.distributed as dist
import ddpdoctor

atexit.register(gc.freeze)  # Or the exit takes a third of the CPU time.

def say(*words):
    sys.stdout.write(" ".join(map(str, words)) + "\\n")
    sys.stdout.flush()

def use(report, **place):
    dist.init_process_group(report.backend, init_method=report.init_method, **place)
    total = torch.ones(1)
    dist.all_reduce(total)
    say("sum", int(total), report.init_method)
    dist.destroy_process_group()
"""


@pytest.fixture
def script(tmp_path):
    def write(body):
        (tmp_path / "job.py").write_text(PRELUDE + textwrap.dedent(body))
        return tmp_path / "job.py"

    return write


def lines_starting(text, word):
    return [line for line in text.splitlines() if line.startswith(word)]


def plain_ranks(path, env=None):
    world = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), **(env or {})}
    return [finish(each) for each in [start([sys.executable, path], {**world, "RANK": rank}) for rank in (0, 1)]]


def test_in_a_plain_script_it_prints_one_line_and_leaves_the_caller_alone(script, tmp_path):
    done = run(
        [
            sys.executable,
            script("""
            import gc, random, signal, threading
            def state():
                handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD)]
                rng = random.getstate(), torch.get_rng_state().tolist(), gc.isenabled()
                return dict(os.environ), handlers, rng, torch.cuda.is_initialized(), os.listdir("/proc/self/fd")
            before = state()
            report = ddpdoctor.preflight(report_path=sys.argv[1])
            time.sleep(0.5)
            assert state() == before
            assert threading.active_count() == 1
            use(report, rank=0, world_size=1)
            """),
            tmp_path / "report.json",
        ]
    )
    assert (done.exit_code, done.err.count("\n"), done.err[:17]) == (0, 1, "ddpdoctor: Ready."), done.err
    assert done.out.startswith("sum 1 file://")
    assert json.loads((tmp_path / "report.json").read_text())["verdict"] == "ready"


@pytest.mark.lab
def test_under_torchrun_with_one_rank_late(script):
    path = script('time.sleep(int(os.environ["RANK"])); use(ddpdoctor.preflight())')
    done = run([*TORCHRUN, "--nproc-per-node=2", f"--master-port={free_port()}", path])
    assert (done.exit_code, done.out, len(lines_starting(done.err, "ddpdoctor:"))) == (0, "sum 2 env://\n" * 2, 1), (
        done.err
    )


@pytest.mark.lab
def test_every_rank_raises_and_the_remedy_is_printed_once(script, cpu_build):
    path = script("""
        try:
            ddpdoctor.preflight(backend="nccl")
        except ddpdoctor.PreflightError as error:
            say("raised", error.report.findings[0].code)
    """)
    done = run([*TORCHRUN, "--standalone", "--nproc-per-node=3", path])
    assert done.out == "raised nccl-not-built\n" * 3
    assert done.err.count("tried here, and it works") == 1


@pytest.mark.lab
def test_in_spawned_workers_all_get_the_same_unused_file(script):
    path = script("""
        def worker(rank):
            use(ddpdoctor.preflight(rank=rank, world_size=2, local_rank=rank), rank=rank, world_size=2)
        if __name__ == "__main__":
            torch.multiprocessing.spawn(worker, nprocs=2)
    """)
    done = run([sys.executable, path])
    first, second = done.out.splitlines()
    assert (done.exit_code, first[:13], second) == (0, "sum 2 file://", first)


@pytest.mark.matrix
def test_outside_the_main_guard_spawned_workers_get_their_parents_answer(script, tmp_path):
    path = script("""
        report = ddpdoctor.preflight()
        def worker(rank):
            use(report, rank=rank, world_size=2)
        if __name__ == "__main__":
            torch.multiprocessing.spawn(worker, nprocs=2)
    """)
    (tmp_path / "tmp").mkdir()
    done = run([sys.executable, path], {"TMPDIR": tmp_path / "tmp"})
    assert (done.exit_code, len(lines_starting(done.out, "sum 2")), done.err.count("ddpdoctor:")) == (0, 2, 1), done.err
    assert not list((tmp_path / "tmp").glob("ddpdoctor*"))


@pytest.mark.matrix
def test_after_an_elastic_restart(script):
    path = script("""
        report = ddpdoctor.preflight()
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            sys.exit(1)
        use(report)
    """)
    done = run([*TORCHRUN, "--standalone", "--nproc-per-node=2", "--max-restarts=1", path])
    assert (done.exit_code, done.out, done.err.count("ddpdoctor: Ready")) == (0, "sum 2 env://\n" * 2, 2), done.err


@pytest.mark.matrix
def test_across_two_nodes_and_a_restart(script, network):
    path = script("""
        report = ddpdoctor.preflight()
        marker = sys.argv[0] + os.environ["RANK"]
        if not os.path.exists(marker):
            open(marker, "w").close()
            sys.exit(1)
        use(report)
    """)
    c10d = ["--nnodes=2", "--rdzv-backend=c10d", "--rdzv-endpoint=host0", "--max-restarts=3"]
    runs = [finish(each) for each in [start([*network.add().enter, *TORCHRUN, *c10d, path]) for _ in range(2)]]
    assert [(each.exit_code, each.out) for each in runs] == [(0, "sum 2 env://\n")] * 2, runs[0].err + runs[1].err


@pytest.mark.parametrize("launcher", ["static", "c10d", "env"])
@pytest.mark.parametrize(
    "attempt",
    [pytest.param(0, marks=pytest.mark.lab), *(pytest.param(n, marks=pytest.mark.matrix) for n in range(1, 20))],
)
def test_the_scripts_own_rendezvous_is_undisturbed(script, launcher, attempt):
    path = script(f"""
        time.sleep(int(os.environ["RANK"]) == {attempt % 2})
        report = ddpdoctor.preflight()
        time.sleep(int(os.environ["RANK"]) == {attempt // 2 % 2})
        use(report)
    """)
    flags = {
        "static": [f"--master-port={free_port()}"],
        "c10d": ["--rdzv-backend=c10d", f"--rdzv-endpoint=localhost:{free_port()}"],
    }
    runs = [run([*TORCHRUN, "--nproc-per-node=2", *flags[launcher], path])] if launcher in flags else plain_ranks(path)
    assert "".join(each.out for each in runs) == "sum 2 env://\n" * 2, runs[0].err
    assert {each.exit_code for each in runs} == {0}


PASSIVE = """
import sys, ddpdoctor
try:
    report = ddpdoctor.preflight({arguments})
    print(report.verdict, report.backend, report.working, report.trials, "torch" in sys.modules)
except ddpdoctor.PreflightError as error:
    print("raised", error)
"""


@pytest.mark.parametrize(
    ("arguments", "env", "printed"),
    [
        ("passive=True", {}, "ready gloo None () False"),
        ("'nccl', passive=True", {}, "raised This PyTorch build has no NCCL (nccl-not-built)"),
        ("'nccl', passive=True, raise_on_error=False", {}, "not-ready nccl None () False"),
        ("'nccl'", {"DDPDOCTOR_SKIP": "1"}, "incomplete nccl None () False"),
        ("'nccl'", {"LOCAL_RANK": "1", "NODE_RANK": "0"}, "incomplete nccl None () False"),
    ],
)
def test_passive_and_skipped_import_no_torch_and_claim_no_proof(arguments, env, printed, cpu_build):
    done = run([sys.executable, "-c", PASSIVE.format(arguments=arguments)], env)
    assert done.out.startswith(printed), done.err
    assert "tried here" not in done.err


@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_that_calls_it_alone_names_the_missing_one(rank):
    code = PASSIVE.format(arguments=f"rank={rank}, world_size=2, passive=True, join_timeout=0.3")
    done = run([sys.executable, "-c", code], {"MASTER_PORT": free_port()})
    assert "(ranks-missing)" in done.out, done.err
    assert f"rank {1 - rank} had not joined" in " ".join(done.err.split())


def test_diagnose_prints_nothing(capfd):
    report = diagnose(init_method="localhost:1", only=["network.init-method"])
    assert ([finding.code for finding in report.findings], capfd.readouterr()) == (["malformed-init-method"], ("", ""))


@pytest.mark.parametrize(
    "arguments", [{"rank": 0}, {"rank": 2, "world_size": 2}, {"timeout": -1}, {"report_path": "/no/such/x.json"}]
)
def test_arguments_that_make_no_sense_are_refused(arguments):
    with pytest.raises(UsageError):
        preflight(**arguments)


def test_importing_the_package_loads_nothing():
    done = run(
        [sys.executable, "-c", "import sys, ddpdoctor; print([m for m in sys.modules if m.startswith('ddpdoctor')])"]
    )
    assert done.out == "['ddpdoctor']\n"


@pytest.mark.matrix
def test_under_torchrun_tcp_works_on_the_launchers_port_and_no_other(script):
    path = script("""
        url = "tcp://127.0.0.1:{}"
        elsewhere = ddpdoctor.preflight(init_method=url.format(sys.argv[1]), raise_on_error=False)
        say(elsewhere.findings[0].code, elsewhere.findings[0].remedies[0].proof)
        report = ddpdoctor.preflight(init_method=url.format(os.environ["MASTER_PORT"]))
        use(report, rank=int(os.environ["RANK"]), world_size=2)
    """)
    port = free_port()
    done = run([*TORCHRUN, "--nproc-per-node=2", f"--master-port={port}", path, free_port()])
    assert sorted(done.out.splitlines()) == ["store-not-served passed"] * 2 + [f"sum 2 tcp://127.0.0.1:{port}"] * 2


@pytest.mark.lab
def test_an_init_method_that_was_named_is_tried_and_comes_back(script, host):
    path = script("""
        def worker(rank):
            report = ddpdoctor.preflight("gloo", "tcp://host0:23456", rank=rank, world_size=2, local_rank=rank)
            assert report.trials[-1].init_method == "tcp://host0:23456"
            use(report, rank=rank, world_size=2)
        if __name__ == "__main__":
            torch.multiprocessing.spawn(worker, nprocs=2)
    """)
    done = run([*host.enter, sys.executable, path])
    assert done.out == "sum 2 tcp://host0:23456\n" * 2, done.err
