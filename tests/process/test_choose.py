"""Which Python is examined."""

import sys
import venv
from pathlib import Path

import pytest

from ddpdoctor.process import choose
from tests.lab.doctor import DOCTOR, run

SCRIPT = [Path(sys.executable).with_name("ddpdoctor")]


@pytest.mark.parametrize("is_installed", [True, False])
def test_a_python_from_windows_store_is_chosen_and_its_placeholder_is_not(tmp_path, monkeypatch, is_installed):
    python = tmp_path / "WindowsApps/python"
    python.parent.mkdir()
    python.write_text(f'#!/bin/sh\nexec {sys.executable} "$@"' if is_installed else "#!/bin/sh\nexit 49")
    python.chmod(0o755)
    monkeypatch.setattr(choose, "_doctor_has_torch", lambda: False)
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    monkeypatch.setattr("os.environ", {"PATH": str(python.parent)})
    assert choose.choose_python(None)[0] == (str(python) if is_installed else sys.executable)


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    """A venv without torch."""
    folder = tmp_path_factory.mktemp("bare")
    venv.create(folder)
    return folder


def examined(command, **variables):
    """The folder of the environment that the command examines."""
    variables = {"VIRTUAL_ENV": "", "CONDA_PREFIX": "", "CONDA_DEFAULT_ENV": "", **variables}
    done = run([*command, "--passive", "--only=host", "--json", "--no-redact"], variables)
    return Path(done.report["facts"]["python"]["executable"]).parent.parent


@pytest.mark.parametrize("variable", ["VIRTUAL_ENV", "CONDA_PREFIX"])
def test_the_active_environment_is_examined_though_the_doctors_own_has_torch(bare, variable):
    assert examined(SCRIPT, **{variable: bare}) == bare


def test_condas_base_gives_way_to_the_doctors_own_torch(bare):
    assert examined(SCRIPT, CONDA_PREFIX=bare, CONDA_DEFAULT_ENV="base") == Path(sys.prefix)


def test_of_two_active_environments_the_one_that_the_shell_runs_is_examined(bare):
    assert examined(SCRIPT, VIRTUAL_ENV=sys.prefix, CONDA_PREFIX=bare, PATH=f"{bare}/bin:/usr/bin") == bare


def test_python_m_examines_that_python(bare):
    assert examined(DOCTOR, VIRTUAL_ENV=bare) == Path(sys.prefix)
