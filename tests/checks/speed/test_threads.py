"""Ranks that have more threads than CPUs."""

import os
from dataclasses import replace

import pytest

from ddpdoctor import RankRecords
from ddpdoctor.model.ranks import RankProcess
from ddpdoctor.model.serialize import to_json
from ddpdoctor.plugins.recorders import RankRecord
from ddpdoctor_checks.facts.limits import Limits
from ddpdoctor_checks.speed.threads import ThreadUse, threads_fit_the_cpus
from tests.lab.cases import Fires, Quiet, each
from tests.lab.doctor import LAB, doctor
from tests.lab.facts import machine
from tests.lab.jobs import TORCHRUN

CROWDED = ThreadUse(threads=16, cpu_mask="ffff", seconds=20.0, running_seconds=70.0, waiting_seconds=200.0)
FITTING = replace(CROWDED, threads=4, running_seconds=30.0, waiting_seconds=25.0)


def node(*ranks, quota=None):
    records = (RankRecord("threads", RankProcess(rank), to_json(use)) for rank, use in enumerate(ranks))
    return machine(RankRecords(tuple(records)), Limits(cgroup_cpus=quota))


def quiet(*ranks):
    return Quiet(threads_fit_the_cpus, node(*ranks))


CASES = {
    "every rank takes all cores": Fires(threads_fit_the_cpus, node(*[CROWDED] * 4), "too-many-threads", "warning"),
    "a container's quota": Fires(threads_fit_the_cpus, node(FITTING, FITTING, quota=4), "too-many-threads", "warning"),
    "the threads fit, and other programs take the CPUs": quiet(*[FITTING] * 4),
    "each rank has CPUs of its own": quiet(CROWDED, replace(CROWDED, cpu_mask="ffff0000")),
    "a job on GPUs hardly uses its threads": quiet(*[replace(CROWDED, running_seconds=10, waiting_seconds=10)] * 4),
    "the ranks take turns": quiet(*[replace(CROWDED, running_seconds=75, waiting_seconds=5)] * 4),
    "one thread for each rank": quiet(*[replace(CROWDED, threads=1, cpu_mask="1")] * 4),
    "only the start-up": quiet(*[replace(CROWDED, seconds=2.0)] * 4),
}


@each(CASES)
def test_case(case, snapshot):
    case.verify(snapshot)


def compute(threads, work):
    """Run two ranks on two CPUs."""
    cpus = ",".join(map(str, sorted(os.sched_getaffinity(0))[:2]))
    job = [*TORCHRUN, "--standalone", "--nproc-per-node=2", LAB / "scripts/computing.py", 5, threads, work]
    return doctor("run", "--passive", "--json", "--no-redact", "--", *job, within=["taskset", "-c", cpus])


@pytest.mark.lab
def test_real_ranks_are_told_a_number_that_ends_the_warning():
    crowded = compute(2, "matmul")
    finding = crowded.finding("too-many-threads")
    assert crowded.exit_code == 0
    assert finding["summary"] == "On this node, 4 threads of 2 ranks share 2 CPUs."
    assert crowded.err.count("too-many-threads") == 1
    assert finding["remedies"][0]["commands"] == ["export OMP_NUM_THREADS=1", "export MKL_NUM_THREADS=1"]
    assert compute(1, "matmul").codes == []


@pytest.mark.lab
def test_real_threads_that_are_idle_are_no_fault():
    assert compute(8, "python").codes == []
