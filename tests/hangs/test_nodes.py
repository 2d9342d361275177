"""A job on two hosts, each in namespaces of its own."""

import contextlib
import json
import sys

import psutil
import pytest

from tests.lab.doctor import DOCTOR, examine, finish, start
from tests.lab.hangs import HANGING, Job, line_of, under_run, verdict
from tests.lab.jobs import TORCHRUN

lab, matrix = pytest.mark.lab, pytest.mark.matrix


@contextlib.contextmanager
def on_two_hosts(network, folder, scenario, culprit, ranks=(2, 1), run_flags=None):
    hosts = [network.add(), network.add()]
    with contextlib.ExitStack() as stack:
        jobs = []
        for node, host in enumerate(hosts):
            flags = ["--nnodes=2", f"--node-rank={node}", f"--nproc-per-node={ranks[node]}", "--master-addr=host0"]
            command = [*TORCHRUN, *flags, HANGING, scenario, culprit]
            if run_flags is not None:
                command = under_run(["sh", "-c", '"$@"', "-", *command], "-o", f"run{node}.json", *run_flags, seconds=8)
            jobs.append(stack.enter_context(Job([*host.enter, *command], folder, name=host.name)))
        jobs[0].ready(sum(ranks))
        yield hosts, jobs


def attach_on_each(hosts, jobs, *flags, env=(None, None)):
    commands = [[*host.enter, *DOCTOR, "attach", job.process.pid, "--json", *flags] for host, job in zip(hosts, jobs)]
    return [finish(each) for each in [start(command, variables) for command, variables in zip(commands, env)]]


@lab
def test_the_nodes_give_one_answer_and_one_alone_blames_nobody(network, tmp_path):
    with on_two_hosts(network, tmp_path, "lock", 2) as (hosts, jobs):
        for run in attach_on_each(hosts, jobs, "--watch=3"):
            assert (run.exit_code, verdict(run)) == (1, ("rank-stuck", [2], line_of("lock")))
            assert run.finding("rank-stuck")["nodes"] == [1]
        saved = [tmp_path / f"{host.name}.json" for host in hosts]
        for host, job, path in zip(hosts, jobs, saved):
            alone = job.attach("-o", path, "--join-timeout=0.1", seconds=1, within=host.enter)
            assert (alone.exit_code, alone.report["findings"][0]["ranks"]) == (3, [])
            assert "attach --nnodes" in json.dumps(alone.report["findings"][0]["remedies"])
        assert verdict(examine("explain", *saved)) == ("rank-stuck", [2], line_of("lock"))


@matrix
def test_a_doctor_with_another_token_is_told_nothing(network, tmp_path):
    with on_two_hosts(network, tmp_path, "lock", 0) as (hosts, jobs):
        tokens = [{"DDPDOCTOR_TOKEN": "one secret"}, {"DDPDOCTOR_TOKEN": "another"}]
        for run in attach_on_each(hosts, jobs, "--watch=3", env=tokens):
            assert "token-differs" in run.report["untested"][-1]
        for run in attach_on_each(hosts, jobs, "--watch=2", "--nnodes=2", env=tokens[:1] * 2):
            assert verdict(run) == ("rank-stuck", [0], line_of("lock"))


@lab
def test_a_link_that_is_cut_is_no_ranks_fault(network, tmp_path):
    with on_two_hosts(network, tmp_path, "link", -1, (1, 1), run_flags=()) as (hosts, jobs):
        hosts[0].firewall("ip saddr 10.77.0.2 tcp dport > 29500 drop")
        (tmp_path / "cut").touch()
        saved = [job.hang_report(f"run{node}.json") for node, job in enumerate(jobs)]
        for run in (*saved, *attach_on_each(hosts, jobs, "--watch=3", "--nnodes=2")):
            assert (run.exit_code, verdict(run)[:2]) == (1, ("collective-stalled", []))
            assert run.report["untested"] == []


@matrix
def test_run_names_the_rank_on_every_node_and_frees_them(network, tmp_path):
    with on_two_hosts(network, tmp_path, "file", 1, run_flags=["--on-hang=kill"]) as (_, jobs):
        for node, job in enumerate(jobs):
            assert verdict(job.hang_report(f"run{node}.json")) == ("rank-stuck", [1], line_of("file"))
        assert [job.finish() for job in jobs] == [124, 124]


@lab
def test_run_kills_no_node_while_rank_0_evaluates_on_another(network, tmp_path):
    with on_two_hosts(network, tmp_path, "evaluating", 0, (1, 2), ["--on-hang=kill"]) as (hosts, jobs):
        for run in attach_on_each(hosts, jobs, "--watch=25", "--nnodes=2", "--master-port=14000"):
            assert (run.exit_code, verdict(run)[:2]) == (0, ("rank-busy", [0]))
        (tmp_path / "stop").touch()
        assert [job.finish() for job in jobs] == [0, 0]


@matrix
def test_under_srun_the_printed_command_gives_one_report(slurm, tmp_path):
    srun = [*slurm, "srun", "--nodes=2", "--ntasks-per-node=1", sys.executable, HANGING, "input", 1]
    with Job(srun, tmp_path, {"MASTER_ADDR": "host0", "MASTER_PORT": 29500}) as job:
        job.ready(2)
        job.adopt(job_processes(tmp_path))
        rank_0 = next(each for each in job_processes(tmp_path) if each.environ()["SLURM_PROCID"] == "0")
        alone = examine("attach", rank_0.pid, "--watch=1", within=slurm)
        (command,) = alone.report["findings"][0]["remedies"][0]["commands"]
        together = finish(start([*slurm, "sh", "-c", f"{command} --watch=3 --json"]))
        assert (together.exit_code, verdict(together)) == (1, ("rank-stuck", [1], line_of("input"))), together.err


def job_processes(folder):
    """The ranks that slurmd has started in this test's folder."""
    everyone = psutil.process_iter(["cwd", "cmdline"])
    return [
        each for each in everyone if each.info["cwd"] == str(folder) and each.info["cmdline"][1:2] == [str(HANGING)]
    ]
