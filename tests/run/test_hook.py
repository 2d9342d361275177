"""The start-up hook by itself, in real Pythons: it patches, and it never harms the job."""

import json
import shutil
import sys

import pytest

from ddpdoctor import Patch
from ddpdoctor.plugins.patches import hook_variables
from tests.lab.doctor import doctor, run

SHOW_PATH = "import json, sys; print(json.dumps(sys.path))"


def patches_from(folder, source):
    (folder / "patch.py").write_text(source)
    namespace = {}
    exec(compile(source, str(folder / "patch.py"), "exec"), namespace)
    return [Patch(name, "", function) for name, function in namespace.items() if not name.startswith("_")]


def test_a_patch_that_raises_and_a_finder_without_find_spec_harm_nothing(tmp_path):
    patches = patches_from(tmp_path, "def broken(c10d, folder): 1 / 0\ndef marks(c10d, folder): print(c10d.__name__)")
    job = (
        "import sys\n"
        "class Old:\n"
        "    def find_module(self, name, path=None): return None\n"
        "sys.meta_path.insert(0, Old())\n"
        "import torch"
    )
    done = run([sys.executable, "-c", job], hook_variables(patches, str(tmp_path / "job"), {}))
    assert done.exit_code == 0, done.err
    assert done.out == "torch.distributed.distributed_c10d\n"


def test_a_job_that_has_emptied_sys_argv_can_import_torch(tmp_path):
    (tmp_path / "torch.py").touch()
    job = "import sys; sys.argv = []; import torch"
    done = run([sys.executable, "-c", job], hook_variables([], str(tmp_path / "job"), {}), cwd=tmp_path)
    assert done.exit_code == 0, done.err


@pytest.mark.parametrize("before", ["", "/some/folder"])
@pytest.mark.parametrize("line", ["true", "export PYTHONPATH=/lib:$PYTHONPATH", "export PYTHONPATH=$PYTHONPATH:/lib"])
def test_sys_path_is_as_it_would_be_without_the_hook(tmp_path, before, line):
    (tmp_path / "show.py").write_text(SHOW_PATH)
    (tmp_path / "work").mkdir()
    command, env = ["sh", "-c", f"{line}; {sys.executable} {tmp_path}/show.py"], {"PYTHONPATH": before}
    hooked = run(command, {**env, **hook_variables([], str(tmp_path / "job"), env)}, cwd=tmp_path / "work")
    assert json.loads(hooked.out) == json.loads(run(command, env, cwd=tmp_path / "work").out)


def test_the_users_own_sitecustomize_still_runs_and_its_error_still_shows(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('own'); import no_such_module")
    env = {"PYTHONPATH": str(tmp_path)}
    done = run([sys.executable, "-c", "print('job')"], hook_variables([], str(tmp_path / "job"), env))
    assert done.out == "own\njob\n"
    assert "no_such_module" in done.err


@pytest.mark.parametrize("damage", ["PYTHONDDPDOCTOR_RUN=nonsense", "PYTHONDDPDOCTOR_FOLDER=/proc/none TMPDIR=/proc"])
def test_damaged_variables_cost_only_the_examination(tmp_path, damage):
    job = f"import torch.distributed as d; d.init_process_group('gloo', 'file://{tmp_path}/s', rank=0, world_size=1)"
    (tmp_path / "job.py").write_text(f"{job}; print('trained')")
    done = doctor("run", "--only=network.init-method", "--", "sh", "-c", f"{damage} {sys.executable} {tmp_path}/job.py")
    assert (done.exit_code, done.out) == (0, "trained\n"), done.err


@pytest.mark.lab
def test_python_2_runs_as_without_the_hook(tmp_path):
    from tests.lab import pythons

    pythons.conda_create(tmp_path / "env", "python=2.7")
    done = run([tmp_path / "env/bin/python", "-c", "print 'job'"], hook_variables([], str(tmp_path / "job"), {}))
    assert (done.out, done.err) == ("job\n", "")
    shutil.rmtree(tmp_path / "env")
