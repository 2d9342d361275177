"""The search for a GPU fault: its reasoning on made-up trials, then the whole command on real Gloo ranks."""

import time
from itertools import combinations

import pytest

from ddpdoctor import Options, Plan, Rank, Trial
from ddpdoctor_checks.collectives.bisect import SWITCHES, Bisector, damage_since, switches_that_apply
from ddpdoctor_checks.facts.nvml import Gpus, Stall
from ddpdoctor_checks.facts.rdma import Port, Rdma
from ddpdoctor_checks.facts.torch_devices import Device
from tests.lab.doctor import DOCTOR, examine, finish, start
from tests.lab.facts import cards, machine
from tests.lab.pretend_gpus import BOTH_NCCL_BACKENDS, QUIET, gpus_touched, pretend_machine


def search(number, fails, stage="all-reduce", budget=60):
    """`fails` is given a plan's set of GPUs and its variables."""

    def run(plan):
        failed = fails(set(plan.device_indexes), {**plan.env, "backend": plan.backend})
        rank = Rank(0, stage, "hung" if failed else "passed")
        return Trial("nccl", "cuda", "none", number, not failed, stage if failed else None, ranks=(rank,), plan=plan)

    first = run(Plan("nccl", "cuda", tuple(range(number))))
    return Bisector(first, [Device(n) for n in range(number)], run, tuple, Options(budget=budget)).search(
        SWITCHES, True
    )


@pytest.mark.parametrize("number", [3, 4, 5, 8])
def test_every_single_gpu_and_link_is_found(number):
    for bad in [*combinations(range(number), 1), *combinations(range(number), 2)]:
        found = search(number, lambda gpus, env, bad=bad: gpus >= set(bad))
        assert (found.bad_gpus, found.bad_pair) == ((bad, ()) if len(bad) == 1 else ((), bad))
        assert len(found.attempts) <= len(SWITCHES) + 1 + number * (number - 1) // 2 + 2


@pytest.mark.parametrize("switch", SWITCHES)
def test_a_fault_of_the_whole_machine_blames_a_switch_and_no_gpu(switch):
    found = search(8, lambda gpus, env: switch not in env)
    assert found.switch == switch
    assert found.bad_gpus == found.bad_pair == ()
    assert len(found.attempts) <= len(SWITCHES) + 3


@pytest.mark.parametrize(
    ("number", "fails"),
    [
        (8, lambda gpus, env: min(gpus) < 4 <= max(gpus)),
        (8, lambda gpus, env: len(gpus) > 2),
        (3, lambda gpus, env: True),
        (2, lambda gpus, env: 1 in gpus),
    ],
    ids=["between two CPUs", "only more than two", "always", "two GPUs cannot tell"],
)
def test_no_gpu_is_blamed_without_proof(number, fails):
    found = search(number, fails)
    assert (found.switch, found.bad_gpus, found.bad_pair) == (None, (), ())


def test_gloo_is_tried_when_no_switch_helps():
    assert search(2, lambda gpus, env: env["backend"] == "nccl").gloo_passes


def test_a_fault_that_has_gone_credits_no_switch():
    failures = [True]
    found = search(4, lambda gpus, env: bool(failures) and failures.pop())
    assert (found.switch, found.ended) == (None, "the fault comes and goes")


def test_gpus_that_fail_alone():
    assert search(4, lambda gpus, env: bool(gpus & {1, 3}), stage="device").bad_gpus == (1, 3)
    assert search(4, lambda gpus, env: True, stage="device").bad_gpus == ()


def test_the_budget_bounds_it():
    found = search(8, lambda gpus, env: True, budget=-1)
    assert (found.attempts, found.ended) == ((), "--budget ran out")


def test_only_switches_that_turn_something_off_are_tried():
    hopper = machine(Rdma((Port("mlx5_0", 1, "ACTIVE"),)), gpus=cards(8, capability=(9, 0), nvlinks=18))
    assert switches_that_apply(hopper) == list(SWITCHES)
    old = {"seen": {"nccl_version": "2.14.3"}}
    assert switches_that_apply(machine(gpus=cards(2), env={"NCCL_P2P_DISABLE": "1"}, **old)) == ["NCCL_SHM_DISABLE"]
    assert switches_that_apply(machine(gpus=cards(1))) == ["NCCL_CUMEM_ENABLE"]
    for without_nvls in (cards(2, capability=(9, 0), nvlinks=18), cards(4, capability=(12, 0))):
        assert "NCCL_NVLS_ENABLE" not in switches_that_apply(machine(gpus=without_nvls))
    assert switches_that_apply(machine(gpus=cards(2), backend="gloo")) == []


def test_only_new_damage_counts():
    before = Gpus(cards(3, {0: {"ecc_errors": 1}}))
    after = Gpus(cards(3, {0: {"ecc_errors": 1}, 1: {"ecc_errors": 4}}), stalls=(Stall(2, "name", "hung"),))
    assert [index for index, _ in damage_since(before, after)] == [1, 2]
    assert damage_since(before, before) == ()


@pytest.mark.lab
@pytest.mark.usefixtures("cpu_build")
class TestOnRealRanks:
    def test_the_one_bad_gpu_among_eight(self, tmp_path):
        run = examine(*QUIET, env=pretend_machine(tmp_path, "h100", faults=[{"does": "wrong-sum", "if": {"GPU": "5"}}]))
        assert run.codes == ["bad-gpu"]
        assert run.finding("bad-gpu")["summary"] == "It is GPU 5 (H100 80GB HBM3, 0000:6a:00.0)."
        assert run.proved("bad-gpu")["change"]["env"] == {"CUDA_VISIBLE_DEVICES": "0,1,2,3,4,6,7"}

    @pytest.mark.parametrize("torch", BOTH_NCCL_BACKENDS)
    def test_a_dead_gpu_is_named_alone(self, tmp_path, torch):
        run = examine(*QUIET, env={**pretend_machine(tmp_path, "h100", "count 4", torch=torch), "DEAD_GPU": "2"})
        assert run.finding("bad-gpu")["summary"] == "It is GPU 2 (H100 80GB HBM3, 0000:3a:00.0)."
        assert run.proved("bad-gpu")["change"]["env"] == {"CUDA_VISIBLE_DEVICES": "0,1,3"}

    @pytest.mark.parametrize("torch", BOTH_NCCL_BACKENDS)
    def test_a_gpu_that_sums_wrongly_is_named_alone(self, tmp_path, torch):
        fault = {"does": "wrong-sum", "if": {"GPU": "2"}}
        run = examine(*QUIET, env=pretend_machine(tmp_path, "h100", "count 4", faults=[fault], torch=torch))
        assert run.finding("bad-gpu")["summary"] == "It is GPU 2 (H100 80GB HBM3, 0000:3a:00.0)."
        assert run.proved("bad-gpu")["change"]["env"] == {"CUDA_VISIBLE_DEVICES": "0,1,3"}

    @pytest.mark.matrix
    def test_the_one_bad_pair_among_eight(self, tmp_path):
        fault = {"does": "wrong-sum", "if": {"GPU": "4", "WITH_GPU_6": "1"}}
        run = examine(*QUIET, env=pretend_machine(tmp_path, "h100", faults=[fault]))
        assert run.codes == ["bad-gpu-link"]
        summary = "They are GPU 4 (H100 80GB HBM3, 0000:5a:00.0) and GPU 6 (H100 80GB HBM3, 0000:7a:00.0)."
        assert run.finding("bad-gpu-link")["summary"] == summary

    @pytest.mark.matrix
    def test_the_one_variable_that_cures_a_hang(self, tmp_path):
        env = pretend_machine(
            tmp_path, "h100", "count 3", faults=[{"does": "hang", "unless": {"NCCL_NVLS_ENABLE": "0"}}]
        )
        run = examine(*QUIET, "--timeout", "3", env=env)
        assert run.codes == ["nvls-multicast-failure"]
        assert run.proved("nvls-multicast-failure")["change"]["env"] == {"NCCL_NVLS_ENABLE": "0"}
        assert [each["kind"] for each in run.finding("nvls-multicast-failure")["remedies"]] == ["workaround", "cure"]

    @pytest.mark.parametrize(
        ("cure", "value", "code"),
        [("NCCL_CUMEM_HOST_ENABLE", "0", "p2p-unsupported"), ("NCCL_SHM_DISABLE", "1", "nccl-shm-failure")],
        ids=["a cure of the named cause helps", "none does, and the search goes on"],
    )
    def test_no_peer_access(self, tmp_path, cure, value, code):
        error = "Cuda failure 217 'peer access is not supported between these two devices'"
        fault = {"does": "raise", "says": error, "unless": {cure: value}}
        run = examine(*QUIET, env=pretend_machine(tmp_path, "geforce", "count 2", faults=[fault]))
        assert run.proved(code)["change"]["env"] == {cure: value}
        assert ("search" in run.report["facts"]) == (code != "p2p-unsupported")

    def test_a_trial_leaves_the_jobs_pipe_and_addresses_alone(self, tmp_path):
        jobs = {"TORCH_NCCL_DEBUG_INFO_PIPE_FILE": "/run/job", "NCCL_COMM_ID": "127.0.0.1:9", "NCCL_RAS_ENABLE": "1"}
        jobs["TORCH_FR_DUMP_ON_TIMEOUT"] = "1"
        faults = [{"does": "raise", "says": name, "if": {name: value}} for name, value in jobs.items()]
        run = examine(*QUIET, env={**pretend_machine(tmp_path, "geforce", "count 2", faults=faults), **jobs})
        assert [trial["passed"] for trial in run.report["trials"]] == [True]

    def test_a_start_whose_log_grows_is_not_taken_for_a_hang(self, tmp_path):
        step = {"does": "sleep", "seconds": 1, "says": "NCCL INFO connecting", "if": {"RANK": "0"}}
        faults = [{**step, "once": str(tmp_path / str(number))} for number in range(6)]
        run = examine(*QUIET, "--timeout=4", env=pretend_machine(tmp_path, "geforce", "count 2", faults=faults))
        assert [trial["passed"] for trial in run.report["trials"]] == [True]

    def test_a_gpu_that_is_lost_during_the_trial_ends_the_search(self, tmp_path):
        env = pretend_machine(tmp_path, "h100", "count 2", faults=[{"does": "segfault", "if": {"GPU": "1"}}])
        doctor = start([*DOCTOR, *QUIET, "--json"], env)
        while not gpus_touched(tmp_path) and doctor.poll() is None:
            time.sleep(0.01)
        with open(env["GPU_SCENARIO"], "a") as scenario:
            scenario.write("1.* error 15\n")
        run = finish(doctor)
        assert run.codes == ["gpu-hardware-fault"]
        assert run.finding("gpu-hardware-fault")["summary"].startswith("GPU 1 (H100 80GB HBM3, 0000:2a:00.0) can't be")
        assert run.report["facts"]["search"]["attempts"] == []
