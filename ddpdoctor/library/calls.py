"""`preflight()` and `diagnose()`."""

from __future__ import annotations

import contextlib
import gc
import os
import sys
from dataclasses import replace
from typing import TYPE_CHECKING, Iterable, Iterator

from ddpdoctor.check_job import check_job
from ddpdoctor.launchers.resolve import resolve_job
from ddpdoctor.library import children, running_group
from ddpdoctor.library.caller import locate
from ddpdoctor.library.frontend import PreflightFrontend, likely_backend, say
from ddpdoctor.model.errors import PreflightError, UsageError
from ddpdoctor.model.frontend import Frontend
from ddpdoctor.model.init_method import file_url
from ddpdoctor.model.job import Job, RankInfo
from ddpdoctor.model.options import Options
from ddpdoctor.model.remedy import Change
from ddpdoctor.output.files import refuse_unwritable
from ddpdoctor.output.hiding import hide_secrets
from ddpdoctor.util.sockets import LOOPBACK, free_port

if TYPE_CHECKING:
    from ddpdoctor.model.report import Caller, Report


@contextlib.contextmanager
def _hiding_secrets_in_errors() -> Iterator[None]:
    """Python prints an exception that the job doesn't catch, and with it any that led to it."""
    try:
        yield
    except UsageError as error:
        error.args = (hide_secrets(str(error)),)
        raise error from None


@_hiding_secrets_in_errors()
def diagnose(
    *,
    python: str | os.PathLike[str] | None = None,
    backend: str | None = None,
    init_method: str | None = None,
    nproc_per_node: int | None = None,
    timeout: float | None = None,
    budget: float = Options.budget,
    passive: bool = False,
    deep: bool = False,
    only: Iterable[str] = (),
    skip: Iterable[str] = (),
    ignore: Iterable[str] = (),
) -> Report:
    """Examine this machine as `ddpdoctor check` does, without printing anything or waiting for another process."""
    _reject_nonsense(timeout=timeout, nproc_per_node=nproc_per_node)
    job = resolve_job(
        Job(os.fspath(python) if python else None, None, backend, init_method, nproc_per_node), os.environ
    )
    if job.place:
        job = replace(job, place=RankInfo(source=job.place.source), nnodes=1, node_rank=0)
        if not job.launcher_serves_store:  # The job's own rank 0 may be serving its port by now.
            job = replace(job, master_addr=LOOPBACK, master_port=free_port())
    options = Options(timeout, budget=budget, passive=passive, deep=deep)
    chosen = replace(options, only=_names(only), skip=_names(skip), ignore=_names(ignore))
    return check_job(job, chosen, Frontend())


@_hiding_secrets_in_errors()
def preflight(
    backend: str | None = None,
    init_method: str | None = None,
    *,
    rank: int | None = None,
    world_size: int | None = None,
    local_rank: int | None = None,
    timeout: float | None = None,
    join_timeout: float = Options.join_timeout,
    raise_on_error: bool = True,
    report_path: str | os.PathLike[str] | None = None,
    passive: bool = False,
    ignore: Iterable[str] = (),
) -> Report:
    """Check the job from inside it, and raise `PreflightError` on every rank if it won't start.

    Call it on every rank, and then `init_process_group(**report.init_arguments)`. DDPDOCTOR_SKIP=1 turns it off.
    """
    _reject_nonsense(timeout=timeout, join_timeout=join_timeout, world_size=world_size)
    job = Job(sys.executable, os.path.abspath(sys.path[0]), backend, init_method)
    named = Change(backend=backend, init_method=init_method)
    path = None if report_path is None else os.fspath(report_path)
    in_a_group = running_group.find(job)
    job, caller = in_a_group or locate(job, rank, world_size, local_rank, join_timeout)
    if not in_a_group and children.repeats_its_parent():
        return _parents_report(job, init_method, caller)

    frontend = PreflightFrontend(job, named, path)
    if in_a_group:
        frontend, passive = running_group.RunningGroupFrontend(job, named, path, in_a_group[1].rank), True
    if os.environ.get("DDPDOCTOR_SKIP", "").strip("\"' \r\n").lower() in ("1", "true", "yes"):
        report = _unexamined(job, init_method)
    else:
        if path is not None and not (caller and caller.rank):
            refuse_unwritable(path)
        options = Options(timeout, join_timeout, passive=passive, import_torch=not passive, ignore=_names(ignore))
        report = _examine(job, options, frontend)
    if in_a_group:
        report = replace(report, init_method=running_group.init_method(init_method))
    else:
        children.keep_report(report, may_start_ranks=job.place is None or job.place.world_size == 1)
    # Each rank keeps the URL that it named: node 0 may call itself localhost.
    report = replace(report, init_method=init_method or report.init_method, _caller=caller)
    if report.verdict == "not-ready" and raise_on_error:
        raise PreflightError(report)
    return report


def _parents_report(job: Job, init_method: str | None, caller: Caller | None) -> Report:
    """The answer for a process that only runs its parent's script again."""
    report = children.parents_report() or _unexamined(job, init_method)
    # While a spawned child imports the script, nothing says yet which worker it is.
    return replace(report, _caller=caller if caller and caller.world_size > 1 else None)


def _examine(job: Job, options: Options, frontend: PreflightFrontend) -> Report:
    collects_garbage = gc.isenabled()
    gc.disable()  # Loading the checks would set the collector off, which with torch takes a tenth of a second.
    try:
        return check_job(job, replace(options, prefer=frontend.is_free_to_choose), frontend)
    except UsageError:
        raise
    except Exception as error:  # A fault in the doctor must not fail the job.
        crash = f"{type(error).__name__}: {error}"
        say(f"ddpdoctor: Incomplete: internal error: {crash}. The job goes on unchecked.")
        return _unexamined(job, frontend.named.init_method, crash)
    finally:
        if collects_garbage:
            gc.enable()


def _unexamined(job: Job, named: str | None, crash: str = "") -> Report:
    """An `incomplete` report whose backend and init method the caller can still use."""
    from ddpdoctor.diagnosis.verdict import build_report
    from ddpdoctor.model.report import CheckResult

    # Ranks that don't meet can agree on a file only by working its name out alike.
    ours = named is None and job.init.scheme == "file"
    return build_report(
        "check",
        findings=(),
        checks=[CheckResult("preflight", "crashed", crash)] if crash else [],
        complete=False,
        backend=job.backend or likely_backend(),
        init_method=file_url(children.family_path("store")) if ours else job.init_method,
        untested=("anything",),
    )


def _names(names: Iterable[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def _reject_nonsense(**amounts: float | None) -> None:
    for name, amount in amounts.items():
        if amount is not None and not 0 < amount < 1e6:
            raise UsageError(f"{name} has to be above 0 and below a million, not {amount!r}")
