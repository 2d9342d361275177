"""Whether the job's backend exists and can start."""

from dataclasses import replace

from ddpdoctor import Trial
from ddpdoctor_checks.facts.host import Host
from ddpdoctor_checks.pytorch.backends import backend_is_built, gloo_has_a_transport, nccl_is_built
from tests.lab.cases import Fires, Quiet, each, remedies
from tests.lab.facts import CPU_BUILD, WINDOWS, cards, machine

CASES = {
    "no NCCL and no GPU": Quiet(nccl_is_built, machine()),
    "Windows and the job names Gloo": Quiet(nccl_is_built, machine(WINDOWS, backend="gloo")),
    "NCCL is built": Quiet(nccl_is_built, machine(replace(CPU_BUILD, backends=("nccl",)), backend="nccl")),
    "the job names NCCL for CUDA": Fires(
        nccl_is_built, machine(backend="cpu:gloo,cuda:NCCL"), "nccl-not-built", "error"
    ),
    "Windows": Fires(nccl_is_built, machine(WINDOWS), "nccl-not-built", "warning"),
    "Windows with frameworks": Fires(
        nccl_is_built,
        machine(WINDOWS, backend="nccl", packages={"pytorch-lightning": "1.5.9", "transformers": "4.40.0"}),
        "nccl-not-built",
        "error",
    ),
    "macOS": Fires(nccl_is_built, machine(Host("Darwin", "macOS 15")), "nccl-not-built", "warning"),
    "a CPU build beside a GPU": Fires(nccl_is_built, machine(CPU_BUILD, gpus=cards(1)), "nccl-not-built", "warning"),
    "the job names Gloo": Quiet(backend_is_built, machine(backend="gloo")),
    "the job names MPI": Fires(backend_is_built, machine(backend="mpi"), "backend-not-available", "error"),
    "2.10 on Windows": Fires(
        gloo_has_a_transport, machine(WINDOWS, replace(CPU_BUILD, version="2.10.0")), "gloo-unsupported-device", "error"
    ),
    "2.11 on Windows": Quiet(gloo_has_a_transport, machine(WINDOWS, replace(CPU_BUILD, version="2.11.0"))),
    "2.9 on Windows and the trial passed": Quiet(
        gloo_has_a_transport,
        machine(WINDOWS, replace(CPU_BUILD, version="2.9.1"), Trial("gloo", "cpu", "none", 2, True)),
    ),
    "2.9 on Linux": Quiet(gloo_has_a_transport, machine(replace(CPU_BUILD, version="2.9.1"))),
}


@each(CASES)
def test_case(case, snapshot):
    case.verify(snapshot)


def test_on_linux_beside_a_gpu_the_cuda_build_comes_first_and_fix_keeps_the_job_off_the_cpu():
    facts = machine(CPU_BUILD, gpus=cards(1), backend="nccl", can_be_patched=True)
    offered = remedies(nccl_is_built(facts)[0], facts, system="Linux")
    assert "CUDA" in offered[0].summary
    assert not any(remedy.change and remedy.change.patches for remedy in offered)


def test_where_gloo_cannot_start_the_advice_is_not_just_to_use_it():
    facts = machine(WINDOWS, replace(CPU_BUILD, version="2.10.0"))
    offered = remedies(nccl_is_built(facts)[0], facts, system="Windows", packages={"torch": "2.10.0"})
    assert offered[0].summary == "first install a torch whose Gloo starts, then use Gloo."


def test_beside_a_gpu_a_cpu_build_does_not_end_on_a_fix_that_leaves_it_alone():
    [finding] = nccl_is_built(machine(CPU_BUILD, gpus=cards(1)))
    assert finding.caveat.verdict == "Ready for Gloo"
    assert finding.caveat.next_step.code == ()


def test_under_fix_a_job_without_nccl_is_simply_ready():
    [finding] = nccl_is_built(machine(WINDOWS, can_be_patched=True))
    assert finding.caveat is None
