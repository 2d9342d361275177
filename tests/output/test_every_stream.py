"""Secrets are planted in scripts, commands, variables and URLs. No stream or file of any command may show one.

A run of the doctor takes seconds, so each holds many secrets, in forms that the seed draws.
"""

import ast
import io
import json
import random
import re
import shlex
import socket
import string
import sys
import time

import pytest

from ddpdoctor import free_port
from ddpdoctor.cli.main import COMMANDS
from ddpdoctor.output.progress import Progress
from tests.lab.doctor import DOCTOR, ROOT, doctor, run
from tests.lab.hangs import Job
from tests.lab.jobs import TORCHRUN, paste_edits
from tests.logs.reading import traceback
from tests.output.test_secrets import HIDDEN

FORMS = [re.sub("[«»]", "", form) for forms in HIDDEN.values() for form in forms if "\n" not in form and len(form) < 80]
VARIABLES = ("HF_TOKEN", "WANDB_API_KEY", "AWS_SECRET_ACCESS_KEY", "PGPASSWORD", "NCCL_PLUGIN_TOKEN")
FLAGS = ("--hub-token ", "--wandb-api-key=", "--db-password ", "--data https://bob:{}@data.invalid/x --key ")


class Planter:
    """Makes up secrets, and finds them again."""

    def __init__(self, seed, folder):
        self.folder, self._random, self._secrets, self._inputs = folder, random.Random(seed), [], set()
        self.variables = {name: self.secret() for name in VARIABLES}

    def secret(self):
        groups = (string.ascii_uppercase, string.ascii_lowercase, string.digits) * 4
        self._secrets.append("".join(map(self._random.choice, groups)))
        return self._secrets[-1]

    def text(self):
        """One of the forms, to stand in a comment or a message."""
        return self._random.choice(FORMS).replace("§", self.secret())

    def arguments(self):
        return " ".join(flag.format(self.secret()) + self.secret() for flag in self._random.sample(FLAGS, 3))

    def url(self, port):
        return f"tcp://bob:{self.secret()}@127.0.0.1:{port}"

    def write(self, name, text):
        (self.folder / name).write_text(text)
        self._inputs.add(name)

    def doctor(self, *arguments):
        return doctor(*arguments, env=self.variables, cwd=self.folder)

    def leaks(self, *outputs):
        """The secrets in these outputs and in every new file, even if wrapped, escaped or in another case."""
        files = [path for path in self.folder.rglob("*") if path.is_file() and path.name not in self._inputs]
        text = "\n".join([*outputs, *(path.read_text(errors="replace") for path in files)])
        squeezed = re.sub(r"[\s|\\]", "", text).lower()
        found = [secret for secret in self._secrets if secret.lower() in squeezed]
        return [line for line in text.splitlines() if any(each.lower() in line.lower() for each in found)] or found


@pytest.fixture(params=[1, 2])
def plant(request, tmp_path):
    return Planter(f"{request.function.__name__} {request.param}", tmp_path)


@pytest.fixture
def busy_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server.getsockname()[1]


def streams(*runs):
    return "\n".join(done.out + done.err for done in runs)


def to_paste(report):
    remedies = [remedy for finding in report["findings"] for remedy in finding["remedies"]]
    return "\n".join(
        line for remedy in remedies for step in remedy["steps"] for line in step["commands"] + step["code"]
    )


def test_usage_errors(plant):
    runs = [
        plant.doctor(*plant.arguments().split()),
        plant.doctor("show", plant.url(1)),
        plant.doctor("run", "--", f"python train.py {plant.arguments()}"),
    ]
    assert all("<hidden>" in done.err for done in runs), streams(*runs)
    assert plant.leaks(streams(*runs)) == []


def test_internal_errors_and_stray_messages(plant):
    faulty = (
        "import sys, threading, warnings, ddpdoctor.cli.saved, ddpdoctor.cli.main\n"
        "def fail(text): raise OSError(text)\n"
        "def run_diff(arguments):\n"
        "    print(sys.argv[1]); warnings.warn(sys.argv[2])\n"
        "    thread = threading.Thread(target=fail, args=[sys.argv[3]]); thread.start(); thread.join()\n"
        "    fail(sys.argv[4])\n"
        "ddpdoctor.cli.saved.run_diff = run_diff\n"
        "ddpdoctor.cli.main.main(['diff', 'a', 'b', '-v'])"
    )
    done = run([sys.executable, "-c", faulty, *(plant.text() for _ in range(4))])
    assert "internal error" in done.err
    assert plant.leaks(streams(done)) == []


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_a_progress_line_takes_neither_the_cursor_nor_the_streams(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    before = sys.stdout, sys.stderr
    with Progress(terminal := Terminal()) as progress:
        progress("Trying [bold]")
        while "Trying" not in terminal.getvalue():
            time.sleep(0.05)
        assert "Trying [bold]" in terminal.getvalue()
        assert terminal.getvalue().rfind("\x1b[?25h") >= terminal.getvalue().rfind("\x1b[?25l")
        assert (sys.stdout, sys.stderr) == before


def test_a_progress_line(plant, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    with Progress(terminal := Terminal()) as progress:
        progress(f"Trying {plant.url(1)}")
        while "Trying" not in terminal.getvalue():
            time.sleep(0.05)
    assert plant.leaks(terminal.getvalue()) == []


@pytest.mark.lab
def test_explain_show_and_diff(plant):
    for name in "ab":
        plant.write(f"{name}.log", traceback(f"ValueError: planted {plant.text()}", library=None))
        plant.doctor("explain", f"{name}.log", "--no-redact", "-o", f"{name}.json")
        report = json.loads((plant.folder / f"{name}.json").read_text())
        report["key_facts"].update({"init method": plant.url(1), "HF_TOKEN": plant.secret()})
        report["facts"]["site"] = {"words": plant.arguments().split(), "password": plant.secret(), "note": name}
        plant.write(f"{name}.json", json.dumps(report))
    runs = [
        plant.doctor("explain", "a.log", "-v", "-o", "explained.md"),
        plant.doctor("show", "b.json", "-v", "-o", "shown.json"),
        *(plant.doctor("diff", "a.json", "b.json", "-v", "--format", name) for name in ("text", "json", "markdown")),
    ]
    assert all("planted" in done.out or "site.note" in done.out for done in runs), streams(*runs)
    assert plant.leaks(streams(*runs)) == []
    assert plant.leaks(plant.doctor("diff", "a.json", "b.json", "--no-redact").out) != []


@pytest.mark.lab
def test_check(plant, busy_port):
    done = plant.doctor("--init-method", plant.url(busy_port), "-v", "-o", "report.json")
    assert "port-in-use" in done.out
    assert plant.leaks(streams(done)) == []
    assert "<hidden>" not in to_paste(json.loads((plant.folder / "report.json").read_text()))


@pytest.mark.lab
def test_scan_and_its_patch(plant, cpu_build):
    call = "dist.init_process_group('nccl'"
    lines = [
        "import torch.distributed as dist",
        f"# {plant.text()}",
        f"{call})",
        "pass",
        f"# {plant.text()}",
        f"{call}, init_method='{plant.url(29500)}')",
        f"{call})  # {plant.text()}",
    ]
    plant.write("train.py", "\n".join([*lines, ""]))
    plant.write("train.sh", f"HF_TOKEN={plant.secret()} torchrun train.py --backend nccl {plant.arguments()}\n")
    done = plant.doctor("scan", "--diff", "-v", "-o", "report.json")
    assert plant.leaks(streams(done)) == []
    assert "<hidden>" not in to_paste(json.loads((plant.folder / "report.json").read_text()))
    assert run(["git", "apply"], cwd=plant.folder, stdin=done.out.encode()).exit_code == 0
    assert "gloo" in (plant.folder / "train.py").read_text().splitlines()[2]


@pytest.mark.lab
def test_run_with_and_without_fix(plant, busy_port, cpu_build):
    plant.write(
        "train.py",
        f"import torch.distributed as dist\ndist.init_process_group('nccl')  # {plant.text()}\nprint('trained')\n",
    )
    launcher = f"{shlex.join(TORCHRUN)} --master-port {busy_port} train.py"
    plant.write("train.sh", f"MY_TOKEN={plant.secret()} {launcher} {plant.secret()} {plant.arguments()}\n")
    refused = plant.doctor("run", "-v", "-o", "refused.md", "--", *launcher.split(), *plant.arguments().split())
    fixed = plant.doctor("run", "--fix", "-v", "-o", "fixed.json", "--", "bash", "train.sh")
    assert ("port-in-use" in streams(refused), fixed.out) == (True, "trained\n"), streams(refused, fixed)
    assert plant.leaks(streams(refused, fixed)) == []
    assert "<hidden>" not in fixed.err.partition("To make it permanent")[2]
    paste_edits(plant.folder, fixed.err)
    assert run(["bash", "train.sh"], cwd=plant.folder).out == "trained\n"


@pytest.mark.lab
def test_a_hang_under_run_and_attach(plant):
    plant.write(
        "train.py",
        "import os, threading, torch.distributed as dist\n"
        "dist.init_process_group('gloo')\n"
        "open(f'ready-{dist.get_rank()}', 'w').close()\n"
        "if dist.get_rank():\n"
        f"    threading.Event().wait()  # planted {plant.text()}\n"
        f"dist.barrier()  # {plant.text()}\n",
    )
    job = [*TORCHRUN, "--standalone", "--nproc-per-node=2", "train.py", *plant.arguments().split()]
    command = [*DOCTOR, "run", "--passive", "--hang-timeout=3", "-v", "-o", "run.json", "--", *job]
    with Job(command, plant.folder, plant.variables) as running:
        attached = plant.doctor("attach", running.ready(2).process.pid, "--watch=2", "-v", "-o", "attach.md")
        running.wait_until(lambda: "planted" in running.output)
        running.process.terminate()
        running.finish()
    assert "planted" in attached.out
    assert plant.leaks(streams(attached)) == []


@pytest.mark.lab
def test_preflight_and_its_exceptions(plant, busy_port):
    plant.write(
        "train.py",
        "import sys, traceback, ddpdoctor\n"
        "for url, path in zip(sys.argv[1::2], sys.argv[2::2]):\n"
        "    try:\n"
        "        ddpdoctor.preflight(init_method=url, report_path=path)\n"
        "    except Exception as error:\n"
        "        traceback.print_exc()\n"
        "        print(repr(error))\n",
    )
    calls = (plant.url(free_port()), plant.url(1), plant.url(busy_port), "busy.json", plant.url("x"), "malformed.md")
    done = run([sys.executable, "train.py", *calls], plant.variables, plant.folder)
    assert re.findall(r"(?m)^\w+Error", done.out) == ["UsageError", "PreflightError", "PreflightError"], streams(done)
    assert plant.leaks(streams(done)) == []


@pytest.mark.parametrize("command", COMMANDS)
def test_nothing_is_hidden_in_a_commands_help(command):
    assert "<hidden>" not in doctor(command, "--help").out


def test_the_jobs_own_output_is_left_as_it_is(tmp_path):
    line = "HF_TOKEN=hf_Zq7wLm2Rt9xKZq7wLm2Rt9xK"
    done = doctor("run", "--", "sh", "-c", f"echo {line}; echo {line} >&2", cwd=tmp_path)
    assert (done.out, done.err.splitlines()[0]) == (f"{line}\n", line)


def test_outside_a_command_only_printable_text_is_printed():
    """A command's streams hide secrets themselves. Under `preflight()` the streams are the job's, and don't."""
    paths = {*ROOT.glob("ddpdoctor/**/*.py"), *ROOT.glob("checks/**/*.py")}
    paths.remove(ROOT / "ddpdoctor/output/terminal.py")  # A Page holds only printable lines.
    for path in paths - {*ROOT.glob("ddpdoctor/cli/*.py"), *ROOT.glob("[cd]*/inside/**/*.py")}:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Call) and ast.unparse(node.func) in ("print", "sys.stderr.write"):
                assert ast.unparse(node.args[0]).startswith("printable("), f"{path}:{node.lineno}"
