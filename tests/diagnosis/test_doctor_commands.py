"""A `ddpdoctor` command in the advice is spelled as it has to be typed on that machine."""

import sys
from pathlib import Path

import pytest

from ddpdoctor import Case, Job, Shell, Step
from ddpdoctor.diagnosis.doctor_commands import as_typed
from ddpdoctor.model.serialize import to_json
from ddpdoctor.output.redact import redact
from ddpdoctor.process.own_command import own_command
from tests.lab.doctor import doctor, run
from tests.logs.reading import explain

SCRIPT = Path(sys.executable).with_name("ddpdoctor")
NO_NCCL = "RuntimeError: Distributed package doesn't have NCCL built in"


@pytest.mark.parametrize(
    ("written", "typed"),
    [
        ("ddpdoctor", "'/my tools/ddpdoctor' --python /env/python"),
        ("ddpdoctor --deep", "'/my tools/ddpdoctor' --python /env/python --deep"),
        ("ddpdoctor scan src", "'/my tools/ddpdoctor' scan --python /env/python src"),
        ("ddpdoctor --python OTHER", "'/my tools/ddpdoctor' --python OTHER"),
        ("ddpdoctor run --fix --", "'/my tools/ddpdoctor' run --fix --"),
        ("ddpdoctor explain a.log", "'/my tools/ddpdoctor' explain a.log"),
        ("ddpdoctor.preflight()", "ddpdoctor.preflight()"),
    ],
)
def test_the_path_and_the_examined_python_are_put_in(written, typed):
    case = Case(Shell("sh"), python="/env/python", job=Job("/env"), live=True, doctor=("/my tools/ddpdoctor",))
    step = as_typed(Step(f"Use `{written}`, says ddpdoctor.", (written,), (written,)), case)
    assert step == Step(f"Use `{typed}`, says ddpdoctor.", (typed,), (typed,))


def test_powershell_needs_its_call_operator():
    case = Case(Shell("powershell"), doctor=("C:\\My Env\\python.exe", "-m", "ddpdoctor"))
    assert as_typed(Step("", ("ddpdoctor",)), case).commands == ('& "C:\\My Env\\python.exe" -m ddpdoctor',)


def test_the_bare_name_only_where_the_shell_finds_this_doctor(tmp_path, monkeypatch):
    monkeypatch.delenv("UV", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert own_command() == (str(SCRIPT),)
    (tmp_path / "ddpdoctor").symlink_to("/bin/true")
    assert own_command() == (str(SCRIPT),)
    (tmp_path / "ddpdoctor").unlink()
    (tmp_path / "ddpdoctor").symlink_to(SCRIPT)
    assert own_command() == ("ddpdoctor",)
    monkeypatch.setenv("UV", "/bin/uv")
    assert own_command() == (str(SCRIPT),)


def test_the_printed_command_runs_in_a_shell_without_the_doctor_on_its_path():
    env = {"PATH": "/usr/bin:/bin"}
    [finding] = doctor("explain", "--json", "--no-redact", "-", stdin=NO_NCCL.encode(), env=env).report["findings"]
    [line] = [
        line for each in finding["remedies"] for step in each["steps"] for line in step["code"] if "--fix" in line
    ]
    assert run(["sh", "-c", line.replace("--fix --", "--help")], env=env).out.startswith("usage: ddpdoctor run")


def test_a_log_of_another_system_keeps_the_bare_name():
    report = explain(f"C:\\env\\python.exe: {NO_NCCL}", doctor=("/opt/doctor/bin/ddpdoctor",))
    assert report.findings[0].remedies[0].steps[0].code == ("ddpdoctor run --fix --",)


def test_redaction_takes_the_home_folder_out_of_it(monkeypatch):
    monkeypatch.setenv("HOME", "/srv/people/mallory")
    report = to_json(explain(NO_NCCL, doctor=("/srv/people/mallory/doctor/bin/ddpdoctor",)))
    assert "mallory" in str(report)
    assert "mallory" not in str(redact(report))
    assert "~/doctor/bin/ddpdoctor run --fix --" in str(redact(report))
