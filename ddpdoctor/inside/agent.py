"""What every child of the doctor runs. It reads a request, does it, and writes what happens to a journal.

A request has `file_prefix`, `stacks_after` (seconds, by stage), `torch` (whether to import it) and `call`.
Without a call the agent waits for further requests, and does each in a fork if it was told that it may.
"""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import json
import os
import select
import sys
import time
import traceback
from importlib.util import find_spec

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

HEARTBEAT_SECONDS = 0.25
REAP_SECONDS = 0.003
REAPER_SECONDS = 30


def append(file_prefix: str, event: dict[str, Any]) -> None:
    """Add one line of JSON to a child's journal."""
    with open(file_prefix + ".journal", "ab", buffering=0) as journal:
        journal.write(json.dumps(event, default=str).encode() + b"\n")


class Journal:
    """A child's side of its journal. Calling it tells the doctor something, which also counts as progress."""

    def __init__(self, request: dict[str, Any]) -> None:
        self.file_prefix, self.folder = request["file_prefix"], request["folder"]
        self._stacks_after = request["stacks_after"]
        self._stage = ""
        self._stacks = os.open(self.file_prefix + ".stacks", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        faulthandler.enable(file=self._stacks)  # A fatal signal writes the Python stack there too.

    def __call__(self, **told: Any) -> None:
        append(self.file_prefix, told)
        self._stage = told.get("stage", self._stage)
        seconds = self._stacks_after.get(self._stage, self._stacks_after[""])
        faulthandler.dump_traceback_later(seconds, file=self._stacks)

    def capture_output(self, keeps_input: bool) -> None:
        """Send this process's output to its own file, and close its input unless more requests may come."""
        output = os.open(self.file_prefix + ".output", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        nothing = os.open(os.devnull, os.O_RDONLY)
        for source, target in ((0 if keeps_input else nothing, 0), (output, 1), (output, 2)):
            os.dup2(source, target)
        os.close(output)
        os.close(nothing)

    def fail(self, error: BaseException) -> NoReturn:
        """Tell the doctor of the exception that ends this child, and exit."""
        described = traceback.format_exception_only(type(error), error)
        cause = error.__cause__
        if cause is not None:
            described += ["caused by ", *traceback.format_exception_only(type(cause), cause)]
        # A process can crash soon after torch has raised, so the error is told before the traceback is made.
        self(raising="".join(described).strip(), at=time.time())
        self(raised=traceback.format_exc())
        leave()


class Heartbeat:
    """An import hook that finds nothing. It shows that a slow import is still moving."""

    def __init__(self, journal: Journal) -> None:
        self._journal, self._last = journal, time.monotonic()

    def find_spec(self, *_: Any) -> None:
        if time.monotonic() - self._last > HEARTBEAT_SECONDS:
            self._last = time.monotonic()
            self._journal()


def import_torch(journal: Journal, with_torchrun: bool = False) -> None:
    """Import torch, unless a file of the user's would be imported in its place."""
    spec = find_spec("torch")
    origin = spec.origin if spec and spec.has_location else None
    journal(stage="import", origin=origin, folder=journal.folder)
    # Importing the user's own torch.py would run it.
    if origin and os.path.dirname(origin) == journal.folder:
        journal(is_another_module=True)
        raise ImportError(f"{origin} would be imported in place of torch")
    heartbeat: Any = Heartbeat(journal)
    sys.meta_path.insert(0, heartbeat)
    gc.disable()  # The import makes many objects and little garbage.
    import torch

    if with_torchrun:
        with contextlib.suppress(Exception):  # The trial imports it again, and reports what that raises.
            __import__("torch.distributed.launcher.api")
    gc.freeze()  # Or each fork would go through them all, and copy their memory.
    gc.enable()
    sys.meta_path.remove(heartbeat)
    if not hasattr(torch, "_C"):
        journal(is_another_module=True)
        raise ImportError(f"{origin or 'a folder named torch'} was imported in place of torch")
    journal(imported=True)


def call(journal: Journal, file: str, function: str, arguments: list[Any]) -> Any:
    """Call a function of a file that stands alone."""
    # Not imported by name: the package that holds the file need not be installed here.
    namespace: dict[str, Any] = {"__name__": "ddpdoctor_call", "__file__": file}
    with open(file, "rb") as source:
        exec(compile(source.read(), file, "exec", dont_inherit=True), namespace)
    return namespace[function](journal, *arguments)


def set_variables(variables: dict[str, str | None]) -> None:
    """Set environment variables, or with None remove them."""
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def perform(request: dict[str, Any], import_first: bool) -> None:
    """Do one request and tell its result. Then exit, unless it went well and says that another may follow."""
    journal = Journal(request)
    journal.capture_output(keeps_input="stays" in request)
    append(journal.file_prefix, {"pid": os.getpid()})
    try:
        set_variables(request["env"])
        if import_first:
            import_torch(journal)
        journal(stage="call")
        journal(returned=call(journal, **request["call"]))
    except BaseException as error:
        journal.fail(error)
    if "stays" not in request:
        leave()
    faulthandler.cancel_dump_traceback_later()


def leave() -> NoReturn:
    """Exit without the interpreter's shutdown, which is slow with torch loaded and can hang after a failure."""
    with contextlib.suppress(Exception):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(0)


def serve_forks() -> None:
    """Do each request on standard input in a fork, and tell each fork's exit code."""
    prefixes: dict[int, str] = {}
    with open(0, "rb", buffering=0, closefd=False) as requests:
        while True:
            if select.select([requests], [], [], REAP_SECONDS if prefixes else None)[0]:
                line = requests.readline()
                if not line:
                    # The doctor is dead. Its reaper finds the forks' own children through this process.
                    time.sleep(REAPER_SECONDS)
                    return
                request = json.loads(line)
                pid = os.fork()
                if pid == 0:
                    perform(request, import_first=False)
                prefixes[pid] = request["file_prefix"]
                append(request["file_prefix"], {"pid": pid})
            for pid in list(prefixes):
                ended, status = os.waitpid(pid, os.WNOHANG)
                if ended:
                    code = -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
                    append(prefixes.pop(pid), {"exit_code": code})


def stand_by(request: dict[str, Any]) -> NoReturn:
    """Describe the interpreter and import torch, then wait for requests."""
    journal = Journal(request)
    try:
        if request["describe"]:
            journal(interpreter=call(journal, **request["describe"]))
        if request["torch"]:
            import_torch(journal, request["with_torchrun"])
    except BaseException as error:
        journal.fail(error)
    # A fork would inherit the timer but not its thread, and wait for that thread for ever.
    faulthandler.cancel_dump_traceback_later()
    sys.stdout.flush()
    if request["forks"]:
        serve_forks()
    else:
        for line in iter(sys.stdin.readline, ""):
            perform(json.loads(line), import_first=False)
    leave()


def read_request() -> dict[str, Any]:
    """Read the first request: from standard input, or in a launcher's rank from the file that it was given."""
    if not sys.argv[-1].endswith(".request"):
        return dict(json.loads(sys.stdin.readline()))
    # A launcher started this rank. Old launchers pass the local rank as an argument only.
    with open(sys.argv[-1], encoding="ascii") as file:
        request = dict(json.load(file))
    request["file_prefix"] += os.environ.get("LOCAL_RANK") or sys.argv[-2].rpartition("=")[2]
    return request


def main() -> None:
    """Set up `sys.path` as the job's script would have it, and act on the first request."""
    request = read_request()
    os.environ.pop("PYTHONDDPDOCTOR_RUN", None)  # Under `run`, a trial of preflight() is not the job to be watched.
    here = os.path.dirname(os.path.abspath(request["agent"]))
    sys.path[:] = [entry for entry in sys.path if entry != here]
    if request["path"] is not None:
        sys.path[:] = request["path"]
    elif not getattr(sys.flags, "safe_path", False):
        sys.path.insert(0, request["folder"])
    if "call" in request:
        perform(request, import_first=request["torch"])
    stand_by(request)


if __name__ == "__main__":
    main()
