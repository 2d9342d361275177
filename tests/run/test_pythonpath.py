"""Scripts that depend on the value of PYTHONPATH, through which the hook usually comes, work as they do alone."""

import os
import sys

import pytest

from ddpdoctor.run.pythonpath import uses_of_pythonpath
from tests.lab.doctor import doctor, run

QUICK = ["run", "--only=network.init-method,activity"]
DEFAULT = "export PYTHONPATH=${PYTHONPATH:-src}"
JOB = "import sys, mylib; print('hooked' if '_ddpdoctor_hook' in sys.modules else 'ran')"
# Each with its files, and its command.
WITH_A_DEFAULT = {
    "sh": ({"a.sh": f"{DEFAULT}\npython t.py"}, ["sh", "a.sh"]),
    "for one command": ({"a.sh": "PYTHONPATH=${PYTHONPATH-src} python t.py"}, ["bash", "a.sh"]),
    "inline": ({}, ["sh", "-c", f"{DEFAULT}; python t.py"]),
    "a test": ({"a.sh": 'if [ -z "$PYTHONPATH" ]; then\n  export PYTHONPATH=src\nfi\npython t.py'}, ["sh", "a.sh"]),
    "a test, and an addition later": (
        {"a.sh": '[ -n "$PYTHONPATH" ] || export PYTHONPATH=src\nPYTHONPATH=$PYTHONPATH:lib\npython t.py'},
        ["sh", "a.sh"],
    ),
    "an if, and an addition later": (
        {"a.sh": 'if [ -z "$PYTHONPATH" ]; then\n export PYTHONPATH=src\nfi\nPYTHONPATH=$PYTHONPATH:lib\npython t.py'},
        ["sh", "a.sh"],
    ),
    "make": ({"Makefile": "export PYTHONPATH ?= src\nall:\n\t@python t.py"}, ["make"]),
    "make in a script": (
        {"a.sh": "make -s", "Makefile": "include env.mk\nall:\n\tpython t.py", "env.mk": "export PYTHONPATH ?= src"},
        ["bash", "a.sh"],
    ),
    "a file that is sourced": (
        {"bin/train": '#!/bin/sh\n. "$(dirname "$0")/settings"\npython t.py', "bin/settings": DEFAULT},
        ["bin/train"],
    ),
    "Python": (
        {"start.py": "import os; os.environ.setdefault('PYTHONPATH', 'src'); os.system('python t.py')"},
        ["sh", "-c", "python start.py"],
    ),
}


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Write files beside t.py, which imports src/mylib.py. `python` is the tests' own."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setenv("PATH", f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}")

    def write(files):
        for name, text in {"t.py": JOB, "src/mylib.py": "", **files}.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
            (tmp_path / name).chmod(0o755)

    return write


@pytest.mark.parametrize(("files", "command"), WITH_A_DEFAULT.values(), ids=WITH_A_DEFAULT)
def test_a_default_takes_effect(project, files, command):
    project(files)
    done = doctor(*QUICK, "--", *command)
    assert (done.exit_code, done.out) == (0, "ran\n"), done.err


@pytest.mark.parametrize("line", ["python $PYTHONPATH/../t.py", 'cd "${PYTHONPATH}" && python ../t.py'])
def test_pythonpath_can_be_used_as_a_path(project, tmp_path, line):
    project({"a.sh": f"set -e\n{line}"})
    done = doctor(*QUICK, "--", "bash", "a.sh", env={"PYTHONPATH": tmp_path / "src"})
    assert (done.exit_code, done.out) == (0, "ran\n")


def test_the_line_that_kept_the_hook_out_is_named(project):
    project({"a.sh": f"set -e\n{DEFAULT}\npython t.py"})
    assert doctor(*QUICK, "--json", "--", "sh", "a.sh").finding("hook-not-loaded")["location"]["line"] == 2


def test_bash_gets_the_hook_after_its_default_also_in_a_venv_and_in_an_inner_script(project):
    run([sys.executable, "-m", "venv", "--without-pip", "venv"])
    project({"a.sh": f"set -eu\n. venv/bin/activate\n{DEFAULT}\npython t.py\nbash b.sh", "b.sh": "python t.py"})
    assert doctor(*QUICK, "--", "bash", "a.sh").out == "hooked\nhooked\n"


def test_bash_is_otherwise_as_it_would_be(project):
    # The two commands of a pipeline would race to write their trace.
    script = f"false | true\necho ${{PIPESTATUS[*]}}\nset -x\nown\nfalse\necho $? $_\n{DEFAULT}\ntrue\ntrap -p"
    project({"a.sh": f"exec 2>&1\n{script}", "start-up": "own() { echo own; }"})
    env = {"BASH_ENV": "$PWD/start-up"}
    assert doctor(*QUICK, "--", "bash", "a.sh", env=env).out == run(["bash", "a.sh"], env).out


@pytest.mark.parametrize(
    ("before", "lines"),
    [
        ("", "export PYTHONPATH=src:${PYTHONPATH:-}"),
        ("", 'export PYTHONPATH="${PYTHONPATH:+$PYTHONPATH:}src"'),
        ("", 'if [ -z "$PYTHONPATH" ]; then\n export PYTHONPATH=src\nelse\n export PYTHONPATH=src:$PYTHONPATH\nfi'),
        ("", f'# {DEFAULT}\nexport PYTHONPATH=src:$PYTHONPATH\necho "path: ${{PYTHONPATH:-none}}" >&2'),
        ("", 'log() { :; }\nexport PYTHONPATH=src:$PYTHONPATH\nlog "Python path: $PYTHONPATH"'),
        ("", "export PYTHONPATH=src:$PYTHONPATH\ncat >settings <<END\npath $PYTHONPATH\nEND"),
        ("", 'export PYTHONPATH=src:$PYTHONPATH\nif [ -n "$PYTHONPATH" ]; then :; fi'),
        ("src", DEFAULT),
    ],
)
def test_a_script_that_only_adds_to_pythonpath_keeps_the_hook(project, before, lines):
    project({"a.sh": f"{lines}\npython t.py"})
    assert doctor(*QUICK, "--", "sh", "a.sh", env={"PYTHONPATH": before}).out == "hooked\n"


@pytest.mark.parametrize(
    ("line", "minds_the_hook"),
    [
        ("echo go && python $PYTHONPATH/x.py", True),
        ("python ${PYTHONPATH:-.}/x.py", True),
        ("ROOT=$PYTHONPATH", True),
        (': "${PYTHONPATH:=src}"', True),
        ("ROOT=$PYTHONPATH\nPYTHONPATH=$PYTHONPATH:lib", True),
        ("ifndef PYTHONPATH", True),
        ("ifndef PYTHONPATH\nPYTHONPATH := a\nelse\nPYTHONPATH := a:$(PYTHONPATH)\nendif", False),
        ("if defined PYTHONPATH (\nset PYTHONPATH=a;%PYTHONPATH%\n) else (\nset PYTHONPATH=a\n)", False),
        ('if [ -z "$PYTHONPATH" ]\nthen\n PYTHONPATH=a\nelse\n PYTHONPATH=a:$PYTHONPATH\nfi', False),
        ('case ":$PYTHONPATH:" in\n*:a:*) ;;\n*) PYTHONPATH=a:$PYTHONPATH ;;\nesac', False),
        ('[ -z "$PYTHONPATH" ] && PYTHONPATH=a || PYTHONPATH=a:$PYTHONPATH', False),
        ("\tpython $(PYTHONPATH)/x.py", True),
        ("python %PYTHONPATH%\\x.py", True),
        ('if "%PYTHONPATH%"=="" set PYTHONPATH=src', True),
        ("if (-not $env:PYTHONPATH) { $env:PYTHONPATH = 'src' }", True),
        ('PYTHONPATH="$(dirname $0)/..":$PYTHONPATH \\', False),
        ('export PYTHONPATH=${PYTHONPATH:-""}:/a', False),
        ("export OLD_PYTHONPATH=$PYTHONPATH", False),
        ('case ":$PYTHONPATH:" in *:/a:*) ;; *) PYTHONPATH=/a:$PYTHONPATH ;; esac', False),
        ('[ "$VERBOSE" ] && echo $PYTHONPATH', False),
        ("python x.py  # finds $PYTHONPATH/a", False),
        ("mpirun -x PYTHONPATH python x.py", False),
        ("set PYTHONPATH=%CD%;%PYTHONPATH%", False),
        ('$env:PYTHONPATH = "a;$env:PYTHONPATH"', False),
        ("& $PythonPath x.py", False),
    ],
)
def test_which_lines_mind_the_hook(line, minds_the_hook):
    assert bool(uses_of_pythonpath({"script": line}, {})) == minds_the_hook


def test_a_default_that_could_not_be_seen_beforehand_is_named_as_the_cause(project):
    wait_to_be_seen = "for _ in $(seq 300); do grep -q hook-changed-pythonpath err && break; sleep 0.1; done"
    project({"steps/1.sh": f"{DEFAULT}\n{wait_to_be_seen}\npython t.py"})
    doctor(*QUICK, "--", "sh", "-c", "sh steps/*", within=["sh", "-c", '"$@" 2>err', "sh"])
    with open("err") as file:
        assert "1.sh:1" in file.read().partition("hook-changed-pythonpath")[2]


def test_a_default_that_was_never_seen_gets_advice_that_works(project):
    project({"steps/1": DEFAULT})
    command = ["--", "sh", "-c", 'eval "$(cat steps/*)"; python t.py']
    assert "--no-hook" in doctor(*QUICK, "--json", *command).finding("missing-module")["remedies"][-1]["summary"]
    assert doctor(*QUICK, "--no-hook", *command).out == "ran\n"


@pytest.mark.lab
def test_fix_reaches_the_ranks_of_a_script_with_a_default(project, cpu_build):
    job = "import mylib, torch.distributed as d; d.init_process_group('nccl'); print('trained')"
    project({"a.sh": f"{DEFAULT}\npython -m torch.distributed.run --standalone t.py", "t.py": job})
    assert doctor("run", "--fix", "--", "bash", "a.sh").out == "trained\n"


@pytest.mark.lab
def test_a_default_in_a_batch_file_takes_effect(project, windows):
    machine = windows("1.7.1")
    project({"a.bat": f'@echo off\r\nif not defined PYTHONPATH set PYTHONPATH=src\r\n"{machine.executable}" t.py\r'})
    start = "import os, sys; del os.environ['PYTHONPATH']; from ddpdoctor.cli.main import main; sys.exit(main())"
    done = machine.python("-c", start, *QUICK, "--", "a.bat")
    assert (done.exit_code, done.out.split()) == (0, ["ran"]), done.err
