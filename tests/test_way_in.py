"""The README's commands that install the doctor beside a Python 3.7, run as they are written."""

import re
import shutil
import subprocess

import pytest

from tests.lab.doctor import ROOT, run

WAYS = re.findall(r"^(?:uv tool|pipx|conda create) .*", (ROOT / "README.md").read_text(encoding="utf-8"), re.MULTILINE)


def test_the_readme_has_each_way():
    assert [way.split()[0] for way in WAYS] == ["uv", "pipx", "conda"]


def with_its_installer(way):
    """The way, and the lab's environment that has its program."""
    program = way.split()[0]
    tools, mark = ("installers", pytest.mark.matrix) if program == "conda" else ("launchers", pytest.mark.lab)
    return pytest.param(way, tools, marks=mark, id=program)


@pytest.mark.parametrize(("way", "tools"), [with_its_installer(way) for way in WAYS])
def test_it_examines_the_active_environment_and_leaves_it_untouched(lab_python, tmp_path, way, tools):
    old, clone = lab_python("linux-1.7.1"), tmp_path / "clone"
    for name in subprocess.check_output(["git", "ls-files"], cwd=ROOT, text=True).splitlines():
        (clone / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, clone / name)
    env = {
        "PATH": f"{old.parent}:{tmp_path}/bin:{lab_python(tools).parent}:/usr/bin:/bin",
        "CONDA_PREFIX": old.parent.parent,
        "VIRTUAL_ENV": "",
        "CONDA_CHANNELS": "conda-forge",
        "CONDA_REGISTER_ENVS": "false",
        **dict.fromkeys(("UV_TOOL_DIR", "PIPX_HOME", "PIPX_MAN_DIR"), tmp_path / "tools"),
        **dict.fromkeys(("UV_TOOL_BIN_DIR", "PIPX_BIN_DIR"), tmp_path / "bin"),
    }
    before = sorted(old.parent.parent.glob("lib/*/site-packages/*"))
    done = run(["sh", "-c", way], env, clone, timeout=900)
    assert done.exit_code == 0, done.out + done.err
    assert sorted(old.parent.parent.glob("lib/*/site-packages/*")) == before

    typed = f"{tmp_path}/doctor/bin/ddpdoctor" if way.startswith("conda") else "ddpdoctor"
    examined = run(["sh", "-c", f"{typed} --json --no-redact --passive --backend mpi"], env, tmp_path)
    python = examined.report["facts"]["python"]
    assert (python["version"][:3], python["chosen_because"]) == ("3.7", "the active environment")
    explained = run(["sh", "-c", f'echo "Distributed package doesn\'t have NCCL built in" | {typed} explain'], env)
    assert f"  {typed} run --fix --\n" in explained.out
