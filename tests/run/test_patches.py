"""The patches of `--fix`, with real ranks: a job fails alone, and trains under them and after the printed edits."""

import re
import shlex
import sys
import textwrap

import pytest

from ddpdoctor import free_port
from ddpdoctor.plugins.patches import hook_variables
from ddpdoctor_checks.pytorch.backends import GLOO_FOR_NCCL
from tests.lab.doctor import doctor, run
from tests.lab.jobs import TORCHRUN, assert_trained, paste_edits
from tests.run.test_hook import patches_from

lab, matrix = pytest.mark.lab, pytest.mark.matrix

HEAD = "import os, sys\nimport torch\nimport torch.distributed as dist\n\ngroup = None\n"
TRAINS = """
torch.manual_seed(dist.get_rank())
weight = torch.zeros(1, 3, requires_grad=True)
(weight @ torch.randn(3, 4) - 1).pow(2).sum().backward()
dist.all_reduce(weight.grad, **({"group": group} if group else {}))
sys.stdout.write(f"rank {dist.get_rank()} trained to {(weight - weight.grad).tolist()}\\n")
sys.stdout.flush()
dist.barrier()
dist.destroy_process_group()
"""
# A CPU build chooses its default backend as Windows' CUDA builds do, for as long as it makes a group.
AS_A_CUDA_BUILD = """
_accelerator = torch._C._get_accelerator
def _as_cuda():
    return torch.device("cuda") if isinstance(sys._getframe(1).f_locals.get("backend"), str) else _accelerator()
torch._C._get_accelerator = _as_cuda
"""
HIDES_NCCL = "def hide_nccl(c10d, folder): c10d._NCCL_AVAILABLE = False"
NO_NCCL = "doesn't have NCCL built in"
# Each with what torch says alone.
ASKS_FOR_NCCL = {
    "through parameters": (
        """
        def init_dist(backend="nccl", **kwargs):
            dist.init_process_group(backend=backend, **kwargs)

        init_dist()
        """,
        NO_NCCL,
    ),
    "with a check and options": (
        """
        assert dist.is_nccl_available(), "needs NCCL"
        options = dist.ProcessGroupNCCL.Options()
        options.is_high_priority_stream = True
        options.config.max_ctas = 4
        dist.init_process_group(
            "nccl",  # the fastest
            pg_options=options,
        )
        group = dist.new_group([0, 1], backend=dist.Backend.NCCL, pg_options=dist.ProcessGroupNCCL.Options())
        dist.barrier(device_ids=[0])
        """,
        "needs NCCL",
    ),
    "by naming none": (AS_A_CUDA_BUILD + "dist.init_process_group()", NO_NCCL),
    "by device_id": ("dist.init_process_group(device_id=torch.device('cuda', 0))", "device_id|NCCL"),
    "by a mesh": (
        AS_A_CUDA_BUILD + "from torch.distributed.device_mesh import init_device_mesh\n"
        "group = init_device_mesh('cpu', (1, 2)).get_group(1)",
        NO_NCCL,
    ),
}
DOES_WITHOUT_NCCL = """
assert not hasattr(dist, "ProcessGroupNCCL")
assert dist.is_nccl_available() or dist.is_gloo_available()
if not dist.is_nccl_available() and not dist.is_gloo_available():
    raise SystemExit("no backend")
try:
    from torch.distributed import ProcessGroupNCCL
except ImportError:
    ProcessGroupNCCL = None
try:
    assert dist.is_nccl_available()
    first = "nccl"
except AssertionError:
    first = "gloo"
second = "nccl" if dist.is_nccl_available() else "gloo"
assert (ProcessGroupNCCL, first, second) == (None, "gloo", "gloo")
dist.init_process_group()
try:
    group = dist.new_group(backend="nccl")
except RuntimeError:
    group = dist.new_group(backend="gloo")
dist.barrier(device_ids=[0])
"""


def write_job(folder, start):
    (folder / "job.py").write_text(HEAD + textwrap.dedent(start) + TRAINS)


def advice_in(done):
    return done.err.replace("\r\n", "\n").partition("To make it permanent:")[2]


def assert_cured(folder, alone, fixed, error):
    """Return the advice, once the job has failed alone, trained under the doctor, and trained with the edits."""
    assert re.search(error, alone().err)
    done = fixed()
    assert_trained(done)
    paste_edits(folder, advice_in(done))
    assert_trained(alone())
    return advice_in(done)


def here(folder, python=sys.executable):
    """The job under torchrun, alone and under --fix."""
    command = [python, *TORCHRUN[1:], "--standalone", "--nproc-per-node=2", "job.py"]
    return lambda: run(command, cwd=folder), lambda: doctor("run", "--fix", "--", *command, cwd=folder)


def on_windows(machine, folder, *arguments):
    def fixed():
        return machine.doctor("run", "--fix", "--budget=600", "--", machine.executable, *arguments, cwd=folder)

    return lambda: machine.python(*arguments, cwd=folder), fixed


def two_ranks(folder):
    """Write a script that starts the job twice without a launcher, and return its name."""
    (folder / "start.py").write_text(
        "import os, subprocess, sys\n"
        f"os.environ.update(WORLD_SIZE='2', MASTER_ADDR='127.0.0.1', MASTER_PORT='{free_port()}')\n"
        "ranks = [subprocess.Popen([sys.executable, 'job.py'], env={**os.environ, 'RANK': rank}) for rank in '01']\n"
        "sys.exit(max([rank.wait() for rank in ranks]))"
    )
    return "start.py"


def old_launcher():
    return "-m", "torch.distributed.launch", "--use_env", "--nproc_per_node=2", f"--master_port={free_port()}", "job.py"


@matrix
@pytest.mark.parametrize("way", ASKS_FOR_NCCL)
def test_each_way_of_asking_for_nccl(way, tmp_path, cpu_build):
    start, error = ASKS_FOR_NCCL[way]
    write_job(tmp_path, start)
    assert_cured(tmp_path, *here(tmp_path), error)


@matrix
def test_code_that_does_without_nccl_is_told_the_truth_and_gets_no_advice(tmp_path, cpu_build):
    write_job(tmp_path, DOES_WITHOUT_NCCL)
    done = here(tmp_path)[1]()
    assert_trained(done)
    assert "uses Gloo where" not in done.err
    assert advice_in(done) == ""


@lab
def test_python_3_7_finds_the_same_lines(lab_python, tmp_path):
    """Its syntax tree has no ends of statements, and its frames show the last line of a call."""
    patches = [*patches_from(tmp_path, HIDES_NCCL), GLOO_FOR_NCCL]
    write_job(
        tmp_path,
        """
        if dist.is_available() and (
            not dist.is_nccl_available()
        ):
            sys.exit("needs NCCL")
        assert not dist.is_nccl_available()
        dist.init_process_group(
            "nccl",
            init_method="env://",
        )
        """,
    )
    command = [lab_python("linux-1.7.1"), *old_launcher()]
    assert_trained(run(command, hook_variables(patches, str(tmp_path / "hook"), {}), cwd=tmp_path))


@matrix
def test_a_real_cuda_build_without_nccl_gets_gloo_for_a_mesh_and_still_compiles(lab_python, tmp_path):
    write_job(
        tmp_path,
        """
        from unittest.mock import patch
        from torch.distributed.device_mesh import init_device_mesh
        with patch("torch.accelerator.current_accelerator", return_value=torch.device("cuda")):  # As with a GPU.
            group = init_device_mesh("cpu", (1, 2)).get_group(1)
        step = torch.compile(lambda x: x + dist.is_nccl_available() + dist.get_rank(), backend="eager")
        assert step(torch.zeros(1)) == dist.get_rank()
        """,
    )
    command, hiding = [lab_python("linux-cuda"), *old_launcher()], patches_from(tmp_path, HIDES_NCCL)
    alone = run(command, hook_variables(hiding, str(tmp_path / "alone"), {}), cwd=tmp_path)
    assert NO_NCCL in alone.err
    assert_trained(run(command, hook_variables([*hiding, GLOO_FOR_NCCL], str(tmp_path / "hook"), {}), cwd=tmp_path))


@matrix
def test_a_wrong_call_fails_as_it_does_alone_and_at_the_users_line(windows, tmp_path):
    write_job(tmp_path, "dist.init_process_group('nccl', wrld_size=2)")
    done = on_windows(windows("1.11.0"), tmp_path, "job.py")[1]()
    assert "init_process_group() got an unexpected keyword argument 'wrld_size'" in done.err
    assert "(user-code-error) at job.py:6" in done.err.splitlines()[-1]


@matrix
def test_windows_1_7_1_gets_one_line_for_both_of_its_patches(windows, tmp_path):
    write_job(tmp_path, ASKS_FOR_NCCL["through parameters"][0])
    advice = assert_cured(tmp_path, *on_windows(windows("1.7.1"), tmp_path, *old_launcher()), "No rendezvous handler")
    assert advice.count("becomes:") == 1


@matrix
def test_windows_1_11_0_with_a_check_options_and_a_barrier_that_it_refuses(windows, tmp_path):
    start, error = ASKS_FOR_NCCL["with a check and options"]
    write_job(tmp_path, start)
    assert "device_ids" in assert_cured(tmp_path, *on_windows(windows("1.11.0"), tmp_path, two_ranks(tmp_path)), error)


@matrix
def test_windows_2_4_1_trains_with_the_flags_and_variables_for_torchruns_own_store(windows, tmp_path):
    write_job(tmp_path, "dist.init_process_group('nccl', device_id=torch.device('cuda', 0))")
    machine, torchrun = windows("2.4.1"), [*TORCHRUN[1:], "--nproc-per-node=2", f"--master-port={free_port()}"]
    alone, fixed = on_windows(machine, tmp_path, *torchrun, "job.py")
    assert "use_libuv was requested" in alone().err
    done = fixed()
    assert_trained(done)
    advice = advice_in(done)
    paste_edits(tmp_path, advice)
    flags = shlex.split(re.search(r"these arguments.*\n(.*)", advice)[1])
    variables = dict(re.findall(r"(?:setx|vars set) (\w+)[ =](\w+)", advice))
    assert_trained(machine.python(*torchrun, *flags, "job.py", env=variables, cwd=tmp_path))


@matrix
def test_windows_2_4_1_with_a_store_of_the_users_own_hears_nothing_of_nccl(windows, tmp_path):
    write_job(
        tmp_path,
        f"""
        rank = int(os.environ["RANK"])
        store = dist.TCPStore("127.0.0.1", {free_port()}, 2, rank == 0)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
        """,
    )
    advice = assert_cured(
        tmp_path, *on_windows(windows("2.4.1"), tmp_path, two_ranks(tmp_path)), "use_libuv was requested"
    )
    assert "nccl" not in advice.lower()


FRAMEWORKS = {
    "transformers": (
        "from transformers import TrainingArguments\nTrainingArguments('out', use_cpu=True, ddp_backend='nccl')",
        "Your assigned backend nccl",
    ),
    "lightning": (
        """
        from lightning.fabric import Fabric
        from lightning.fabric.strategies import DDPStrategy
        fabric = Fabric(accelerator="cpu", devices=2, strategy=DDPStrategy(process_group_backend="nccl"))
        fabric.launch()
        """,
        NO_NCCL,
    ),
    # Without its list of operators, DeepSpeed doesn't spend minutes compiling one.
    "deepspeed": (
        "import deepspeed\ndeepspeed.ops.__compatible_ops__.clear()\ndeepspeed.init_distributed('nccl')",
        NO_NCCL,
    ),
}


@matrix
@pytest.mark.parametrize("name", FRAMEWORKS)
def test_a_framework_gets_its_own_switch_and_no_other_is_named(lab_python, tmp_path, name):
    start, error = FRAMEWORKS[name]
    write_job(tmp_path, start)
    advice = assert_cured(tmp_path, *here(tmp_path, lab_python("frameworks")), error)
    assert advice.count("becomes:") == 1
    assert not re.search("(?i)" + "|".join({*FRAMEWORKS, "accelerate "} - {name}), advice)


@matrix
def test_after_a_failure_the_advice_is_only_for_frameworks_that_the_job_uses(lab_python, tmp_path):
    write_job(tmp_path, "dist.init_process_group('nccl')")
    command = [lab_python("frameworks"), *TORCHRUN[1:], "--standalone", "job.py"]
    advice = doctor("run", "--", *command, cwd=tmp_path).err.rpartition("ChildFailedError")[2]
    assert "nccl-not-built" in advice
    assert not re.search("(?i)lightning|accelerate|transformers|deepspeed|mmengine", advice)
