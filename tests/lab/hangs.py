"""Real jobs that hang, and the doctor beside them."""

import contextlib
import json
import re
import subprocess
import sys
import time

import psutil

from tests.lab.doctor import DOCTOR, LAB, Run, environment, examine
from tests.lab.jobs import TORCHRUN

HANGING = LAB / "scripts/hanging.py"
PATIENCE = 240


def line_of(scenario, script=HANGING):
    """The line at which the script goes wrong in this scenario, or None."""
    lines = enumerate(script.read_text().splitlines(), 1)
    return next((number for number, text in lines if re.search(f"# at: {scenario}$", text)), None)


def torchrun(scenario, culprit, ranks=3):
    return [*TORCHRUN, "--standalone", f"--nproc-per-node={ranks}", HANGING, scenario, culprit]


def spawn(scenario, culprit, ranks=3):
    return [sys.executable, HANGING, scenario, culprit, "spawn", ranks]


def under_run(command, *flags, seconds=5):
    """The command under a doctor that writes its report on a hang to run.json. It runs no trial first."""
    return [
        *DOCTOR,
        "run",
        "--passive",
        f"--hang-timeout={seconds}",
        "-o",
        "run.json",
        "--no-redact",
        *flags,
        "--",
        *command,
    ]


class Job(contextlib.AbstractContextManager):
    """A command in the background, with a standard input that stays open. Leaving kills all that it started."""

    def __init__(self, command, folder, env=None, name="job", **settings):
        self.folder, self._log = folder, folder / f"{name}.log"
        with self._log.open("wb") as log:
            pipes = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log, **settings}
            variables = environment(OMP_NUM_THREADS=1, **env or {})
            self.process = subprocess.Popen(list(map(str, command)), cwd=folder, env=variables, **pipes)
        self._family = {psutil.Process(self.process.pid)}

    def __exit__(self, *_):
        self._note_family()
        for process in {*self._family, *self._windows_pythons()}:
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.process.communicate()

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    def wait_until(self, condition):
        give_up = time.monotonic() + PATIENCE
        while not condition():
            assert time.monotonic() < give_up and (self.process.poll() is None or condition()), self.output
            time.sleep(0.1)
        self._note_family()
        return self

    def ready(self, ranks=3):
        return self.wait_until(lambda: len(list(self.folder.glob("ready-*"))) >= ranks)

    def attach(self, *flags, seconds=3, **options):
        return examine("attach", self.process.pid, f"--watch={seconds}", *flags, **options)

    def hang_report(self, name="run.json", warning=None):
        """What `run` has saved, once that has an error or the `warning`, given as the start of a `verdict`.

        A slow start may get another warning first.
        """

        def saved():
            return Run(1, (self.folder / name).read_text(), self.output)

        def is_final():
            if self.process.poll() is not None:
                return True
            if warning is None:
                return saved().report["verdict"] == "not-ready"
            return verdict(saved())[: len(warning)] == warning

        self.wait_until(lambda: (self.folder / name).exists() and is_final())
        return saved()

    def finish(self):
        self.wait_until(lambda: self.process.poll() is not None)
        return self.process.returncode

    def adopt(self, processes):
        """Also kill these, which the command has had a daemon start."""
        self._family.update({*processes, *(each.parent() for each in processes)})

    def survivors(self):
        return [each for each in self._family if each.is_running() and each.status() != psutil.STATUS_ZOMBIE]

    def _windows_pythons(self):
        """Wine detaches the processes that it starts, so only their folder shows whose they are."""
        found = {"name": "python.exe", "cwd": str(self.folder)}
        return [process for process in psutil.process_iter(list(found)) if process.info == found]

    def _note_family(self):
        for process in list(self._family):
            with contextlib.suppress(psutil.Error):
                self._family.update(process.children(recursive=True))


def verdict(run):
    """The code, the ranks and the line of a report's only finding."""
    assert len(run.report["findings"]) == 1, json.dumps(run.report["findings"] or run.report["tables"], indent=1)
    (finding,) = run.report["findings"]
    return finding["code"], finding["ranks"], finding["location"] and finding["location"]["line"]
