"""Works out the job of the process that calls `preflight()`, and that process's place in it."""

from __future__ import annotations

import os
from dataclasses import replace

from ddpdoctor.launchers.environment import as_rank
from ddpdoctor.launchers.rank_variables import is_lightnings_child
from ddpdoctor.launchers.resolve import resolve_job, with_a_master_port
from ddpdoctor.library import spawned
from ddpdoctor.model.errors import UsageError
from ddpdoctor.model.init_method import join_endpoint, whole_number
from ddpdoctor.model.job import Job
from ddpdoctor.model.report import Caller
from ddpdoctor.trial.rendezvous import unused_file_url
from ddpdoctor.util.sockets import LOOPBACK, loopback_address


def locate(
    job: Job, rank: int | None, world_size: int | None, local_rank: int | None, join_timeout: float
) -> tuple[Job, Caller | None]:
    """Complete the job from the caller's arguments and, where those are silent, from whatever started it.

    The Caller is None where this process is one of several and its rank is not known.
    """
    if rank is None:
        job, caller = _from_the_launcher(job, world_size, join_timeout)
    elif world_size is None or not 0 <= (local_rank or 0) <= rank < world_size:
        raise UsageError(
            f"preflight needs 0 <= local_rank <= rank < world_size, not {local_rank}, {rank}, {world_size}"
        )
    else:
        job, caller = _from_arguments(job, rank, world_size, local_rank, join_timeout), Caller(rank, world_size)
    if job.nnodes > 1 and not (job.master_addr or job.init_method):
        raise UsageError("on several machines, preflight needs MASTER_ADDR or an init_method")
    return replace(job, init_method=job.init_method or _init_method_for(job)), caller


def has_master_variables() -> bool:
    """Whether env:// has a master to go to."""
    return "MASTER_ADDR" in os.environ and "MASTER_PORT" in os.environ


def _from_arguments(job: Job, rank: int, world_size: int, local_rank: int | None, join_timeout: float) -> Job:
    started = resolve_job(job, os.environ)
    if started.place and (started.place.rank, started.place.world_size) == (rank, world_size):
        return started
    index, local_size = spawned.worker_index(), None
    if job.init.scheme == "file" and index is not None:  # Nothing else says which ranks share this machine.
        local_rank, local_size = index, spawned.count_workers(join_timeout)
    alone = resolve_job(job, os.environ, join=False)
    return with_a_master_port(as_rank(alone, "arguments", rank, world_size, local_rank, local_size))


def _from_the_launcher(job: Job, world_size: int | None, join_timeout: float) -> tuple[Job, Caller | None]:
    started = resolve_job(replace(job, nproc_per_node=world_size), os.environ)
    place, index = started.place, spawned.worker_index()
    rank, size = (whole_number(os.environ.get(name)) for name in ("RANK", "WORLD_SIZE"))
    # Kubeflow's place is that of the pod, whatever runs in it.
    if rank is not None and size is not None and (place is None or place.source in ("kubeflow", "variables")):
        return started, Caller(rank, size)
    if place and (index is None or place.world_size > 1):
        return started, Caller(place.rank, place.world_size)
    size = world_size or size
    if index is None:
        is_alone = size in (None, 1) and started.nnodes == 1 and not is_lightnings_child(os.environ)
        return started, Caller(0, 1) if is_alone else None
    return _as_spawned_worker(job, index, size, join_timeout) or (started, None)


def _as_spawned_worker(job: Job, index: int, size: int | None, join_timeout: float) -> tuple[Job, Caller] | None:
    """The job that the workers of one `mp.spawn` make, or None if they may be only a part of it."""
    alone = resolve_job(job, os.environ, join=False)
    # With any other master, these workers may be one node's of several.
    is_whole_job = size is not None or loopback_address(alone.master_addr or LOOPBACK)
    workers = spawned.count_workers(join_timeout) if is_whole_job else None
    if workers is None or size not in (None, workers):
        return None
    return as_rank(alone, "arguments", index, workers, index, workers), Caller(index, workers)


def _init_method_for(job: Job) -> str:
    """Choose an init method that the caller can use: env:// only where its variables are set."""
    if has_master_variables() or (job.place is None and "RANK" in os.environ):
        return "env://"
    if job.master_port:
        return f"tcp://{join_endpoint(job.master_addr or LOOPBACK, job.master_port)}"
    return unused_file_url()
