"""The hook's way to the doctor: it tells `ddpdoctor run` of events, and has the doctor examine the job from inside.

The doctor runs as a child of this process, so it has the job's own variables, folder and limits. That also works where
`ddpdoctor run` itself has ended or is on another machine, as under sbatch.
"""

from __future__ import annotations

import atexit
import base64
import contextlib
import hashlib
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from typing import Any

hook: Any = sys.modules.get("_ddpdoctor_hook")
POLL_SECONDS = 0.01


def read_variable(name: str) -> Any:
    """The value of one of the hook's variables, or None. It is JSON in base64, which survives any shell."""
    return json.loads(base64.urlsafe_b64decode(os.environ[name])) if name in os.environ else None


def write_variable(name: str, value: Any) -> None:
    os.environ[name] = base64.urlsafe_b64encode(json.dumps(value).encode()).decode()


def tell(event: str, **fields: Any) -> None:
    """Tell `ddpdoctor run` of an event, if it is still there to hear."""
    if hook.RUN in os.environ:
        with contextlib.suppress(OSError), open(hook.events_file(), "ab", buffering=0) as file:
            file.write(json.dumps({"event": event, **fields}, default=str).encode() + b"\n")


def folder() -> str:
    """The job's folder. Where `ddpdoctor run` has none, this process makes one, and removes it when it exits."""
    path = os.environ[hook.FOLDER]
    if not os.path.isdir(path):
        path, maker = os.path.join(tempfile.gettempdir(), os.path.basename(path)), os.getpid()
        with contextlib.suppress(FileExistsError):
            os.mkdir(path, 0o700)
            atexit.register(lambda: shutil.rmtree(path, ignore_errors=True) if os.getpid() == maker else None)
    if hasattr(os, "getuid") and os.stat(path).st_uid != os.getuid():
        raise PermissionError(f"{path} is another user's")
    return path


def ask(moment: str, key: list[Any], **request: Any) -> dict[str, Any]:
    """Have the doctor examine the job, and return what it says to change. That is empty if the doctor failed.

    Processes of one machine that give the same `key` get one answer: the first asks, and the others wait for it.
    """
    answer = _answer_file(moment, key)
    try:
        open(f"{answer}.asked", "x").close()
    except FileExistsError:
        return overhear(moment, key, 0)
    try:
        request.update(moment=moment, python=sys.executable, answer=answer)
        _run_doctor(read_variable(hook.RUN), request)
    finally:
        open(answer, "a").close()  # So that the others go on, whatever became of the doctor.
    return overhear(moment, key, 0)


def overhear(moment: str, key: list[Any], seconds: float) -> dict[str, Any]:
    """Return the answer that another process gets. It is empty if none has asked within `seconds`."""
    answer = _answer_file(moment, key)
    if not (_wait_for(f"{answer}.asked", seconds) and _wait_for(answer, read_variable(hook.RUN)["seconds"])):
        return {}
    with open(answer, encoding="ascii") as file:
        return dict(json.loads(file.read() or "{}"))


def _answer_file(moment: str, key: list[Any]) -> str:
    digest = hashlib.sha256(ascii([moment, socket.gethostname(), sys.executable, key]).encode()).hexdigest()
    owner = f"{os.getpid()}." if moment == "launch" else ""  # Only the launcher reads it, so it goes when that ends.
    return os.path.join(folder(), f"{owner}{digest[:16]}.answer")


def _wait_for(path: str, seconds: float) -> bool:
    give_up = time.monotonic() + seconds
    while not os.path.exists(path) and time.monotonic() < give_up:
        time.sleep(POLL_SECONDS)
    return os.path.exists(path)


def _run_doctor(run: dict[str, Any], request: dict[str, Any]) -> None:
    """Run the doctor to its end. It ends by itself if this process dies, since its standard input then closes."""
    line = json.dumps({**request, "run": run}, default=str).encode() + b"\n"
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL}
    doctor: Any = subprocess.Popen(run["command"], env=_variables_without_hook(), **pipes)
    try:
        doctor.stdin.write(line)
        doctor.stdin.flush()
        doctor.wait(run["seconds"])
    finally:
        doctor.kill()
        doctor.communicate()


def _variables_without_hook() -> dict[str, str]:
    variables = {name: value for name, value in os.environ.items() if not name.startswith("PYTHONDDPDOCTOR")}
    entries = variables.pop("PYTHONPATH", "").split(os.pathsep)
    in_its_place = [""] if hook.ALONE_ON_PATH in os.environ else []
    kept = [each for entry in entries for each in (in_its_place if entry == hook.HERE else [entry])]
    return {**variables, "PYTHONPATH": os.pathsep.join(kept)} if any(kept) else variables
