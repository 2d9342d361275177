"""The patch that fills Gloo's gaps, with real ranks: NCCL's results for every call, and scripts that train."""

import json
import sys

import pytest

from ddpdoctor import free_port
from ddpdoctor.plugins.patches import hook_variables
from ddpdoctor_checks.inside.gloo import gaps
from ddpdoctor_checks.remedies.gloo_gaps import FILL_GLOO_GAPS
from tests.lab.doctor import LAB, doctor, finish, run, start
from tests.lab.windows import windows_path

matrix = pytest.mark.matrix

SUITE = LAB / "conformance/run_ranks.py"
RANDOM_PROGRAMS = LAB / "conformance/random_programs.py"
TRAINING = LAB / "scripts/written_for_nccl.py"
IN_NO_RELEASE = {gaps.SHAPES, gaps.REDUCE_KEEPS, gaps.BOOL_SUM, gaps.POLLING}
BEFORE_2 = {gaps.BOOL, gaps.BFLOAT16, "reduce_scatter", "all_to_all"}
FLAT_FORMS = {"all_gather_into_tensor", "reduce_scatter_tensor"}
SINCE_2 = {gaps.PREMUL_SUM, gaps.FLOAT8, gaps.COALESCING, gaps.MIXED, gaps.BARRIER, gaps.GATHER_BACKWARD}
GAPS = {
    "1.7.1": {*BEFORE_2, gaps.FUTURES},
    "1.11.0": {*BEFORE_2, *FLAT_FORMS, gaps.AVG},
    "1.13.1": {*BEFORE_2, *FLAT_FORMS, gaps.AVG, gaps.PREMUL_SUM, gaps.GATHER_BACKWARD},
    "2.4.1": {*SINCE_2, gaps.AVG, gaps.SCATTER_OP, "reduce_scatter", "all_to_all"},
    "2.13.0": {*SINCE_2, gaps.INTEGER_AVG, gaps.HALF_AVG},
    "2.14.1": {*SINCE_2, gaps.INTEGER_AVG, gaps.HALF_AVG},
}


class Python:
    """An interpreter on Linux or on Windows, which runs commands in one folder."""

    def __init__(self, name, request, folder):
        system, _, self.release = name.partition("-")
        self.folder, self.executable, self.env, self.path = folder, sys.executable, {}, str
        if system == "windows":
            machine = request.getfixturevalue("windows")(self.release)
            self.executable, self.env, self.path = machine.launcher, machine.environment(), windows_path
            self.own_name = machine.executable
            return
        if name == "linux-2.13.0":
            request.getfixturevalue("cpu_build")
        else:
            self.executable = request.getfixturevalue("lab_python")(name)
        self.own_name = self.executable

    def run(self, *arguments, env=None):
        return run([self.executable, *arguments], {**self.env, **(env or {})}, self.folder, timeout=2400)

    def run_fixed(self, *arguments):
        flags = ("--fix", "--budget=900", "--json", "--no-redact")  # Wine is slow to start Pythons.
        return self.run("-m", "ddpdoctor", "run", *flags, "--", self.own_name, *arguments)

    def run_patched(self, *arguments):
        """With the hook and the patch of `--fix`, but no doctor, which would leave a build that has NCCL alone."""
        return self.run(*arguments, env=hook_variables([FILL_GLOO_GAPS], str(self.folder / "hook"), {}))


@pytest.fixture
def python(request, tmp_path):
    return Python(request.param, request, tmp_path)


def on(*names):
    marked = [pytest.param(name, marks=matrix) for name in names]
    return pytest.mark.parametrize("python", marked, indirect=True)


def suite_results(done, folder):
    """The number of cases that rank 0 ran, which is in every group, and the failures of all ranks."""
    assert done.exit_code == 0, done.err[:3000] + done.err[-3000:]
    ranks = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(3)]
    return ranks[0]["cases"], {name: error for rank in ranks for name, error in rank["failed"].items()}


def gaps_met(done):
    return {each["call"] for each in done.report["facts"]["activity"]["fired"] if each["patch"] == FILL_GLOO_GAPS.name}


@on("windows-1.7.1", "windows-1.11.0", "windows-2.4.1", "windows-2.14.1", "linux-2.13.0")
def test_under_fix_every_call_gives_nccls_result(python):
    done = python.run_fixed(python.path(SUITE), "nccl")
    cases, failed = suite_results(done, python.folder)
    assert failed == {}
    assert cases > 1800
    assert gaps_met(done) == {*IN_NO_RELEASE, *GAPS[python.release], gaps.THROUGH_HOST}


@on("linux-1.13.1")
def test_with_the_patch_every_call_gives_nccls_result(python):
    cases, failed = suite_results(python.run_patched(SUITE, "gloo"), python.folder)
    assert failed == {}
    assert cases > 1800


@pytest.mark.parametrize("python", ["linux-2.13.0"], indirect=True)
def test_a_sample_gives_nccls_result_with_one_rank_going_through_host_memory(python):
    done = python.run_patched(SUITE, "gloo", "--runs=subgroup-of-2:mixed", "--dtypes", "float32", "bool")
    cases, failed = suite_results(done, python.folder)
    assert failed == {}
    assert cases > 200


@pytest.mark.parametrize(
    "python",
    [
        "linux-2.13.0",
        pytest.param("linux-1.7.1", marks=pytest.mark.lab),
        pytest.param("linux-newest", marks=matrix),
    ],
    indirect=True,
)
def test_random_programs_give_the_results_of_a_plain_computation(python):
    _, failed = suite_results(python.run_patched(RANDOM_PROGRAMS, "gloo", "200"), python.folder)
    assert failed == {}


@on("windows-1.7.1", "windows-1.11.0", "windows-2.4.1")
def test_under_fix_random_programs_give_those_results_on_windows(python):
    _, failed = suite_results(python.run_fixed(python.path(RANDOM_PROGRAMS), "nccl", "200"), python.folder)
    assert failed == {}


MEANS_AND_STRIDES = """
import torch, torch.distributed as dist

dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
mean, column = torch.tensor([1.5 + 2.5j]), torch.zeros(2, 2)[:, 0]
dist.reduce(mean, 0, dist.ReduceOp.AVG)
dist.reduce_scatter_tensor(column, torch.ones(2))
open("mean", "w").write(str(mean.tolist()))
dist.destroy_process_group()
"""


@pytest.fixture(scope="module")
def fixed_job(tmp_path_factory, cpu_build):
    folder = tmp_path_factory.mktemp("fixed")
    (folder / "job.py").write_text(MEANS_AND_STRIDES)
    return doctor("run", "--fix", "--json", "--no-redact", "--", sys.executable, "job.py", cwd=folder), folder


@pytest.mark.lab
def test_a_mean_of_complex_numbers_is_right(fixed_job):
    assert (fixed_job[1] / "mean").read_text() == "[(1.5+2.5j)]"


@pytest.mark.lab
def test_a_strided_tensor_is_a_gap_and_a_mean_of_complex_numbers_is_none(fixed_job):
    assert gaps_met(fixed_job[0]) == {gaps.STRIDED}


@pytest.mark.lab
def test_a_deprecated_function_of_torch_is_not_taken_for_another_package(fixed_job):
    assert {name for fired in fixed_job[0].report["facts"]["activity"]["fired"] for name in fired["through"]} == set()


WITHOUT_THE_PATCH = {
    "1.13.1": {
        "all_reduce AVG float32 blocking": "Cannot use ReduceOp.AVG with Gloo",
        "broadcast - bool blocking": "Invalid scalar type",
        "reduce_scatter SUM float32 blocking": "does not support reduce_scatter",
    },
    "2.4.1": {
        "reduce_scatter_tensor AVG float32 blocking": "WRONG",
        "reduce_scatter_tensor MAX float32 blocking": "WRONG",
    },
    "2.13.0": {
        "all_reduce PREMUL_SUM float32 blocking": "Cannot use ReduceOp.PREMUL_SUM with Gloo",
        "all_reduce SUM bool blocking": "WRONG",
        "reduce SUM float32 blocking": "WRONG",
    },
}


@on("linux-1.13.1", "windows-2.4.1", "linux-2.13.0")
def test_without_the_patch_the_suite_reports_the_gaps(python):
    options = ["--only-collectives", "--patience=1", "--runs=world-of-2:direct", "--dtypes", "float32", "bool"]
    options.append("--skip=reduce_scatter_tensor_stacked")  # It kills torch 2.4.1.
    _, failed = suite_results(python.run(python.path(SUITE), "gloo", *options), python.folder)
    for case, error in WITHOUT_THE_PATCH[python.release].items():
        assert error in failed[f"{case} world-of-2 direct"]
    assert "all_reduce SUM float32 blocking world-of-2 direct" not in failed


@pytest.mark.parametrize(
    ("python", "way", "expected_gaps"),
    [
        pytest.param("windows-1.11.0", "ddp", {gaps.BOOL, gaps.AVG}, marks=matrix),
        pytest.param("windows-1.11.0", "zero", {gaps.BOOL, gaps.AVG}, marks=matrix),
        pytest.param("linux-2.13.0", "zero", set(), marks=matrix),
        pytest.param("linux-2.13.0", "fsdp", set(), marks=matrix),
    ],
    indirect=["python"],
)
def test_a_script_for_nccl_trains_to_the_weights_of_one_process(python, way, expected_gaps):
    script = python.path(TRAINING)
    job = ["-m", "torch.distributed.run", "--nproc_per_node=2", f"--master_port={free_port()}", script, way]
    assert "doesn't have NCCL built in" in python.run(*job).err
    assert python.run(script, "alone").exit_code == 0
    done = python.run_fixed(*job)
    assert done.exit_code == 0, done.err
    expected = json.loads((python.folder / "alone-0.json").read_text())
    for rank in range(2):
        assert json.loads((python.folder / f"{way}-{rank}.json").read_text()) == pytest.approx(expected, abs=1e-5)
    assert gaps_met(done) == expected_gaps
    assert ("Gloo lacks ReduceOp.AVG" in done.err) == bool(expected_gaps)


@matrix
def test_a_rank_whose_peer_lacks_the_patch_raises_and_sends_nothing(tmp_path):
    (tmp_path / "job.py").write_text(
        "import sys, torch, torch.distributed as dist\n"
        f"dist.init_process_group('gloo', 'file://{tmp_path}/store', world_size=2, rank=int(sys.argv[1]))\n"
        "votes = torch.tensor([True])\n"
        "dist.all_reduce(votes)\n"
        "print(votes)\n"
    )
    patched = hook_variables([FILL_GLOO_GAPS], str(tmp_path / "hook"), {})
    ranks = [start([sys.executable, "job.py", rank], env, tmp_path) for rank, env in enumerate((patched, {}))]
    first, second = map(finish, ranks)
    assert "only 1 of 2 ranks run under --fix" in first.err
    assert "tensor" not in first.out + second.out


COMPILES = """
import torch, torch.distributed as dist

@torch.compile(backend="aot_eager")
def step(x):
    dist.all_reduce(x, dist.ReduceOp.AVG)
    y = x + 1
    dist.all_reduce(y, dist.ReduceOp.AVG, async_op=True).wait()
    return y + 1

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
for start in (2.0, 2):
    print(step(torch.tensor([start])).tolist())
dist.destroy_process_group()
"""


@matrix
@pytest.mark.parametrize("python", ["linux-2.13.0"], indirect=True)
def test_torch_compile_gets_past_a_call_that_it_cannot_trace(python):
    (python.folder / "job.py").write_text(COMPILES)
    done = python.run_patched("job.py")
    assert done.out == "[4.0]\n[4]\n", done.err


CALLS_EACH_FUNCTIONAL_COLLECTIVE = """
import json, torch, torch.distributed as dist
from ddpdoctor_checks.inside.gloo.functional import FUNCTIONAL_COLLECTIVES, _as_method

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
values = {"reduce_op": "sum", "src": 0, "group_size": 1, "output_split_sizes": [2], "input_split_sizes": [2]}
operators, ours, torchs = torch.ops._c10d_functional, {}, {}
for name in FUNCTIONAL_COLLECTIVES:
    operator, tensor = getattr(operators, name).default, torch.ones(2)
    arguments = [values[each.name] for each in operator._schema.arguments if each.name in values]
    named = {"out": torch.ones(2)} if name.endswith("_out") else {}
    with torch.profiler.profile() as profile:
        operator([tensor] if "coalesced" in name else tensor, *arguments, dist.group.WORLD.group_name, **named)
        dist.barrier()  # A collective that outlives the profile can crash the profiler.
    torchs[name] = [event.name for event in profile.events() if event.name.startswith("c10d::")][:-1]
    ours[name] = [f"c10d::{_as_method(name, [tensor], arguments, named.get('out'))[0]}_"]
print(json.dumps([ours, torchs]))
"""


@pytest.mark.parametrize("python", ["linux-2.13.0"], indirect=True)
def test_a_functional_collective_is_judged_as_the_method_that_torch_calls(python):
    """Gloo takes CUDA tensors in one all-gather, and dies of them in another."""
    done = python.run("-c", CALLS_EACH_FUNCTIONAL_COLLECTIVE)
    assert done.out, done.err
    ours, torchs = json.loads(done.out)
    assert ours == torchs
