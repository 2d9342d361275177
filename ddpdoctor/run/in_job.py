"""The doctor as the start-up hook runs it: a child of the job's own process, with that process's variables.

Its standard input has two lines: how it was started, and one request (`inside/hook/_ddpdoctor_watch.py` makes them).
Under torchrun a whole import of torch lies between the two. It writes the answer to the file that the request names.
If it fails there is no answer, and the job goes on as it is.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import json
import os
import sys
import threading
from dataclasses import replace
from typing import Any, Mapping

from ddpdoctor.launchers.command import folder_of, read_words
from ddpdoctor.launchers.parsed import changed_settings, job_from_rank_0, job_from_settings
from ddpdoctor.launchers.rank_variables import WORLD_SIZES
from ddpdoctor.launchers.resolve import resolve_job
from ddpdoctor.model.hook_messages import Decided, Examining, Fault, TorchImported
from ddpdoctor.model.init_method import join_endpoint
from ddpdoctor.model.job import Job
from ddpdoctor.model.options import Options
from ddpdoctor.model.problem import Location
from ddpdoctor.model.serialize import from_json, to_json
from ddpdoctor.output.files import write_atomically
from ddpdoctor.output.hiding import secrets_are_shown, show_secrets
from ddpdoctor.plugins.catalog import Catalog
from ddpdoctor.plugins.patches import Patch, patch_list
from ddpdoctor.process.target import TargetPython
from ddpdoctor.process.workspace import Workspace
from ddpdoctor.ranks.sources.hook_channel import HookChannel
from ddpdoctor.run.decision import Decision, Examiner, RunFlags, announce, say
from ddpdoctor.util.sockets import free_port, port_is_taken

# -E keeps the job's PYTHONPATH and PYTHONHOME out of the doctor's own Python, and leaves them for the examined one.
BOOTSTRAP = (
    "import json,sys;r=json.loads(sys.stdin.readline());sys.path[:]=r['run']['path'];"
    "from ddpdoctor.run.in_job import main;main(r)"
)
ANY_LAUNCHER = "any"
SPARE_SECONDS = 900.0
"""What the hook allows an examination beyond its budgets and its wait for other nodes."""
RANK_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


def how_to_call(job: Job, options: Options, flags: RunFlags, examined: str, joins_as: str | None) -> dict[str, Any]:
    """What the hook needs in order to start this module, and hands back to it.

    `examined` is "job", the Python that has been examined, or "". A launcher named `joins_as` is known to run under
    the doctor on every node, so its nodes can call the roll.
    """
    return {
        "command": [sys.executable, "-E", "-c", BOOTSTRAP],
        "path": [str(entry) for entry in sys.path if entry not in ("", os.getcwd())],
        "seconds": options.join_timeout + 3 * options.budget + SPARE_SECONDS,
        "options": to_json(options),
        "flags": to_json(flags),
        "named": {"backend": job.backend, "init_method": job.init_method},
        "world_sizes": WORLD_SIZES,
        "examined": examined,
        "joins_as": joins_as,
        "shows_secrets": secrets_are_shown(),
    }


def main(start: dict[str, Any]) -> None:
    """Answer one request of the hook."""
    show_secrets(start["run"]["shows_secrets"])
    with contextlib.suppress(KeyboardInterrupt):  # The job has had it too.
        target, catalog = None, None
        if start["torchrun_arguments"] is not None:
            with contextlib.suppress(Exception):  # The examination will fail in the same way, and say so.
                target, catalog = _import_ahead(start)
        line = sys.stdin.readline()
        if line:
            threading.Thread(target=_exit_with_the_job, daemon=True).start()
            _reply({**start, **json.loads(line)}, target, catalog)


def _import_ahead(start: Mapping[str, Any]) -> tuple[TargetPython, Catalog]:
    """Start the import of torch, and load the plug-ins. If no request follows, the reaper cleans up."""
    options = from_json(Options, start["run"]["options"])
    script = read_words(["torchrun", *start["torchrun_arguments"]]).script
    target = TargetPython(Workspace(), start["python"], options, folder_of(script), with_torchrun=True)
    importlib.import_module("ddpdoctor.examine.examination")
    return target, Catalog.installed(options.timeout)


def _reply(request: Mapping[str, Any], target: TargetPython | None, catalog: Catalog | None) -> None:
    events = HookChannel(os.path.dirname(request["answer"]))
    try:
        write_atomically(request["answer"], json.dumps(_answer(request, events, target, catalog)))
    except Exception as error:
        if not events.tell(Fault(f"{type(error).__name__}: {error}")):
            say(f"ddpdoctor: the job goes on unexamined: {type(error).__name__}: {error}")


def _exit_with_the_job() -> None:
    os.read(0, 1)
    os._exit(1)  # The reaper cleans up.


def _answer(
    request: Mapping[str, Any], events: HookChannel, target: TargetPython | None, catalog: Catalog | None
) -> dict[str, Any]:
    run, variables = request["run"], dict(os.environ)
    flags = from_json(RunFlags, run["flags"])
    job = _job_of(request, flags, events.folder)
    if job is None:
        return {}
    if request["moment"] == "init" and not (job.master_port and port_is_taken(job.master_port)):
        flags = replace(flags, fix=False)  # The other ranks wait for a change only where the port is busy.
    options = from_json(Options, run["options"])
    catalog = catalog or Catalog.installed(options.timeout)
    if target and target.script_folder != job.script_folder:  # torchrun has read its arguments in another way.
        target.workspace.close()
        target = None

    def pass_on(decision: Decision) -> None:
        location = from_json(Location, request["location"]) if request.get("location") else None
        if not events.tell(Decided(to_json(replace(decision, location=location)))):
            from ddpdoctor.output.terminal import write_report

            announce(decision, flags, lambda: write_report(decision.report, sys.stderr))

    @functools.lru_cache(maxsize=1)  # What repeats the last is not told again.
    def progress(activity: str) -> None:
        with contextlib.suppress(OSError):
            events.tell(Examining(activity))

    decision = Examiner(request["moment"], job, flags, catalog, variables, pass_on, progress).run(options, target)
    return {
        "stop": decision.stopped,
        "env": decision.change.env,
        "init_method": decision.change.init_method,
        "settings": changed_settings(decision.change.launcher_args),
        "patches": patch_list(patch for patch in catalog.of(Patch) if patch.name in decision.change.patches),
    }


def _job_of(request: Mapping[str, Any], flags: RunFlags, folder: str) -> Job | None:
    """The job to examine, or None if there is nothing to learn. It also sets this process's variables for that job."""
    run, moment = request["run"], request["moment"]
    job = Job(request["python"], request.get("script_folder") or None, can_be_patched=flags.fix, **run["named"])
    if moment == "launch":
        job, gpus = job_from_settings(replace(job, launcher=request["launcher"]), request["settings"])
        if gpus is not None:
            os.environ["CUDA_VISIBLE_DEVICES"] = gpus
        # Behind a wrapper, nothing says that the other nodes run the doctor too.
        joins = job.others_take_part and run["joins_as"] in (request["launcher"], ANY_LAUNCHER)
        return resolve_job(replace(job, others_take_part=joins), os.environ, join=False)
    if moment == "import":
        for name in RANK_VARIABLES:  # The script may yet set or change them.
            os.environ.pop(name, None)
        return resolve_job(job, os.environ, join=False)
    job = replace(job, backend=request["backend"], init_method=request["init_method"])
    running = job_from_rank_0(job, request["world_size"], os.environ)
    if running is None or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return None
    if running.master_port and port_is_taken(running.master_port):
        return None if _is_the_jobs_own(running.master_port, folder) else running
    return None if request["python_was_examined"] else _with_another_rendezvous(running)


def _with_another_rendezvous(job: Job) -> Job:
    """Give the trial a port or a file of its own, since the job's other ranks may already be trying the real one."""
    if job.init.scheme == "file":
        return replace(job, init_method=str(replace(job.init, address=f"{job.init.address}.ddpdoctor")))
    port = free_port()
    os.environ["MASTER_PORT"] = str(port)
    init = replace(job.init, address=join_endpoint(job.init.host, port)) if job.init.scheme == "tcp" else job.init
    return replace(job, init_method=str(init), master_port=port)


def _is_the_jobs_own(port: int, folder: str) -> bool:
    """Whether one of the job's torch processes listens on the port, as after `init_rpc`, whose store is then shared."""
    import psutil

    own = {os.getppid(), *(pid for pid, event in HookChannel(folder).new_events() if isinstance(event, TorchImported))}
    try:
        return any(sock.pid in own and sock.laddr and sock.laddr.port == port for sock in psutil.net_connections())
    except psutil.AccessDenied:  # macOS lets only root list them.
        return False
