"""The examined interpreter. On Linux it imports torch once and forks; elsewhere several import it ahead of need."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import threading
import time
from typing import Any, Mapping

from ddpdoctor import inside
from ddpdoctor.inside.hook._ddpdoctor_hook import FOLDER
from ddpdoctor.model.errors import UsageError
from ddpdoctor.model.job import Interpreter
from ddpdoctor.model.nodes import TOKEN_VARIABLE
from ddpdoctor.model.options import Options
from ddpdoctor.model.outcome import Outcome
from ddpdoctor.model.serialize import to_json
from ddpdoctor.model.trial import Call
from ddpdoctor.process import reaper
from ddpdoctor.process.child import POLL_SECONDS, ChildProcess, Timeouts
from ddpdoctor.process.choose import choose_python
from ddpdoctor.process.spares import Python, Spares
from ddpdoctor.process.workspace import Workspace, changed, send_line

FORKS = sys.platform == "linux"
"""Windows has no fork, and macOS's libraries don't survive one."""
START_TIMEOUT = 30.0
STACKS_BEFORE_DEADLINE = 0.7
# With -c, a program that is no Python can't mistake the agent for a script of its own.
BOOTSTRAP = "import sys;sys.path[:]=filter(None,sys.path);f=sys.argv[1];exec(compile(open(f,'rb').read(),f,'exec'))"

Env = Mapping[str, "str | None"]


def inside_file(name: str) -> str:
    """The path of a file that runs in the examined Python."""
    return os.path.join(os.path.dirname(inside.__file__), name)


AGENT = inside_file("agent.py")


class TargetPython:
    """Runs functions in the examined Python. Making one starts the import of torch."""

    def __init__(
        self,
        workspace: Workspace,
        python: str | None,
        options: Options,
        script_folder: str | None = None,
        with_torchrun: bool = False,
    ) -> None:
        """`with_torchrun` also imports torchrun's modules ahead, for a doctor that has time to wait."""
        self._with_torchrun = with_torchrun and FORKS and not options.passive
        self.script_folder = script_folder
        self.workspace = workspace
        self.options = options
        self.python, self._chosen_because = choose_python(python)
        self._lock = threading.Lock()
        self._imported: Outcome | None = None
        self._standing_by = True
        try:
            first = self._start_standing_by(to_json(Call(inside_file("interpreter.py"), "describe")))
        except OSError as error:
            raise UsageError(f"{self.python!r} is no Python: {error.strerror or error}") from error
        self._process, self._agent = first.process, first.journal
        self._spares: Spares | None = None

    def _start_standing_by(self, describe: dict[str, Any] | None = None) -> Python:
        child = ChildProcess(self.workspace)
        request = self._request(child.file_prefix, self._timeouts(START_TIMEOUT), torch=self.options.import_torch)
        request.update(describe=describe, forks=FORKS, with_torchrun=self._with_torchrun)
        return Python(self._spawn(child, [self.python], request), child)

    def _watched(self, process: subprocess.Popen[bytes], child: ChildProcess) -> Python:
        """The process with a second reader of its journal, for the thread that starts spares."""
        return Python(process, ChildProcess(self.workspace, child.file_prefix))

    def describe(self) -> Interpreter:
        """Wait for the interpreter to describe itself, or raise UsageError if it is no usable Python."""
        self._agent.wait({"": START_TIMEOUT}, until="interpreter")
        if "interpreter" not in self._agent.told:
            outcome = self._agent.outcome()
            said = outcome.output.strip().splitlines()[-1:] or [outcome.error]
            raise UsageError(f"{self.python!r} is no Python 3.7 or newer: {said[0][:200]}")
        if not (FORKS or self._spares or self.options.passive) and self.options.import_torch:
            self._spares = Spares(self._start_standing_by, self._watched(self._process, self._agent))
        told = self._agent.told["interpreter"]
        return Interpreter(**{**told, "from_conda": tuple(told["from_conda"])}, chosen_because=self._chosen_because)

    def import_torch(self) -> Outcome:
        """Wait for the one import of torch that all probes share."""
        with self._lock:
            if self._imported is None:
                self._agent.wait({"": self.options.stage_timeout("import")}, until="imported")
                done = "imported" in self._agent.told
                self._imported = Outcome("returned", told=dict(self._agent.told)) if done else self._agent.outcome()
                self._standing_by = done
            return self._imported

    def start(
        self, call: Call, env: Env, timeouts: Timeouts, fresh: bool = False, child: ChildProcess | None = None
    ) -> ChildProcess:
        """Start calling a function with torch imported. It has to be `fresh` if `env` matters to that import.

        With `child`, it goes on in that one's journal.
        """
        child = child or ChildProcess(self.workspace)
        request = self._request(child.file_prefix, timeouts, call=to_json(call), env=dict(env))
        self.import_torch()
        with self._lock:
            is_standing_by = not fresh and self._standing_by and self._process.poll() is None
            spare = self._spares.take() if self._spares and not (fresh or is_standing_by) else None
            if is_standing_by and FORKS:
                send_line(self._process.stdin, request)
                child.exit_code_of = lambda: child.told.get("exit_code", self._process.poll())
                child.kill = lambda: _kill_fork(child)
            elif is_standing_by:
                self._hand(request, self._process, child)
                self._standing_by = False
            elif spare:
                child.follow_first(spare.journal.file_prefix)
                self._hand(request, spare.process, child)
            else:
                process = self._spawn(child, [self.python], request)
                if self._spares:
                    self._spares.count_in(self._watched(process, child))
        return child

    def call(self, call: Call, env: Env, timeout: float, fresh: bool = False) -> Outcome:
        """Call a function with torch imported, and wait for its end."""
        timeouts = self._timeouts(timeout)
        return _finish(self.start(call, env, timeouts, fresh), timeouts)

    def call_and_keep(self, call: Call, timeout: float) -> Outcome:
        """Call a function that leaves its process as it was. Without forks, that process then serves the next call."""
        self.import_torch()
        with self._lock:
            is_free = self._standing_by and not FORKS and self._process.poll() is None
            self._standing_by &= not is_free
        if not is_free:
            return self.call(call, {}, timeout)
        child, timeouts = ChildProcess(self.workspace), self._timeouts(timeout)
        self._hand(self._request(child.file_prefix, timeouts, call=to_json(call), stays=True), self._process, child)
        child.wait(timeouts)
        outcome = child.outcome()
        if outcome.ending == "returned":
            self._standing_by = True
        else:
            child.kill()
        return outcome

    def call_in_doctors_python(self, call: Call, timeout: float) -> Outcome:
        """Call a function with the doctor's own packages at hand, and no torch."""
        child = ChildProcess(self.workspace)
        timeouts = {"": timeout, "start": START_TIMEOUT}
        path = [str(entry) for entry in sys.path if entry not in ("", os.getcwd())]
        request = self._request(child.file_prefix, timeouts, call=to_json(call), torch=False, path=path)
        self._spawn(child, [sys.executable, "-I", "-S"], request)
        return _finish(child, timeouts)

    def request_file(self, file_prefix: str, call: Call, timeouts: Timeouts, torch: bool) -> str:
        """Write the request for ranks that a launcher starts. Each adds its local rank to `file_prefix`."""
        with open(file_prefix + ".request", "w", encoding="ascii") as file:
            json.dump(self._request(file_prefix, timeouts, call=to_json(call), torch=torch), file)
        return file_prefix + ".request"

    def _timeouts(self, timeout: float) -> Timeouts:
        return {"": timeout, "start": START_TIMEOUT, "import": self.options.stage_timeout("import")}

    def _request(self, file_prefix: str, timeouts: Timeouts, **fields: Any) -> dict[str, Any]:
        stacks_after = {stage: seconds * STACKS_BEFORE_DEADLINE for stage, seconds in timeouts.items()}
        return {
            "agent": AGENT,
            "file_prefix": file_prefix,
            "env": {},
            "stacks_after": stacks_after,
            "torch": True,
            "path": None,
            "folder": self.script_folder or os.getcwd(),
            **fields,
        }

    def _spawn(self, child: ChildProcess, python: list[str], request: dict[str, Any]) -> subprocess.Popen[bytes]:
        # For preflight() under `run --fix`: a trial has the job's patches, and must keep out of their files.
        own_folder = {FOLDER: self.workspace.folder} if FOLDER in os.environ else {}
        # What a child prints can reach a report, so it must not know the token.
        env = changed(os.environ, {**own_folder, **request["env"], TOKEN_VARIABLE: None})
        process = self.workspace.spawn([*python, "-c", BOOTSTRAP, AGENT], env, child.file_prefix + ".output")
        self._hand(request, process, child)
        return process

    def _hand(self, request: dict[str, Any], process: subprocess.Popen[bytes], child: ChildProcess) -> None:
        """Give a request to a process that does nothing else, and so ends with it."""
        send_line(process.stdin, request)
        child.exit_code_of = process.poll
        child.kill = lambda: self.workspace.kill(process)


def _finish(child: ChildProcess, timeouts: Timeouts) -> Outcome:
    try:
        child.wait(timeouts)
        return child.outcome()
    finally:
        child.kill()


def _kill_fork(child: ChildProcess) -> None:
    """Kill a fork and wait for it to be gone, so that the next trial finds its port and its GPU free."""
    give_up = time.monotonic() + 2
    # One that has returned is about to leave, and saves the search for its descendants.
    signalled = child.ending == "returned"
    while time.monotonic() < give_up:
        child.poll()
        if child.exit_code is not None:
            return
        if not signalled and "pid" in child.told:
            reaper.kill_tree(child.told["pid"])
            signalled = True
        time.sleep(POLL_SECONDS)
