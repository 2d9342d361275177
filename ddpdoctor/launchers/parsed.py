"""Reads a Job from what the job's own process has worked out: a launcher's parsed settings, or a rank's arguments."""

from __future__ import annotations

import base64
import json
from dataclasses import replace
from typing import Any, Mapping
from urllib.parse import parse_qsl

from ddpdoctor.launchers import torchrun
from ddpdoctor.launchers.command import folder_of
from ddpdoctor.launchers.environment import as_rank
from ddpdoctor.launchers.flags import positive
from ddpdoctor.launchers.rank_variables import HYDRA, OPEN_MPI, PLAIN
from ddpdoctor.launchers.resolve import resolve_job, with_outer_launcher
from ddpdoctor.model.init_method import whole_number
from ddpdoctor.model.job import Job, RankInfo

Settings = Mapping[str, Any]
"""A launcher's `argparse.Namespace`, as a dict."""


def job_from_settings(job: Job, settings: Settings) -> tuple[Job, str | None]:
    """Fill in a job whose `launcher` has parsed these settings. Also return the GPUs that it will show the ranks."""
    job = replace(job, script_folder=folder_of(str(settings.get("training_script", ""))))
    if "world_info" in settings:
        return _from_deepspeed(job, settings)
    values = {flag: settings.get(_name_of(flag)) for flag in torchrun.FLAGS}
    flags = {flag: str(value) for flag, value in values.items() if value not in (None, "")}
    return torchrun.READER.read(job, {**flags, "--standalone": ""} if settings.get("standalone") else flags, {}), None


def _from_deepspeed(job: Job, settings: Settings) -> tuple[Job, str]:
    """Read the launcher that DeepSpeed starts on each node. Its `world_info` lists every host's GPUs."""
    by_host = {host: tuple(gpus) for host, gpus in json.loads(base64.urlsafe_b64decode(settings["world_info"])).items()}
    gpus = list(by_host.values())[settings["node_rank"]]
    job = replace(
        job,
        nproc_per_node=len(gpus),
        nnodes=len(by_host),
        gpus_by_host=by_host,
        over_ssh="deepspeed" if len(by_host) > 1 else None,
        node_rank=settings["node_rank"],
        master_addr=settings["master_addr"],
        master_port=settings["master_port"],
    )
    return job, ",".join(map(str, gpus))


def changed_settings(flags: Mapping[str, str | None]) -> dict[str, Any]:
    """A Change's launcher flags as values for the launcher's parsed settings."""
    settings: dict[str, Any] = {_name_of(flag): value or "" for flag, value in flags.items()}
    if "--standalone" in flags:
        settings["standalone"] = flags["--standalone"] is not None
    if "--master-port" in flags:
        settings["master_port"] = whole_number(flags["--master-port"])
    return settings


def _name_of(flag: str) -> str:
    return flag[2:].replace("-", "_")


def job_from_rank_0(job: Job, world_size: object, variables: Mapping[str, str]) -> Job | None:
    """Fill in this node's part of a job whose rank 0 calls `init_process_group` with this size.

    It gives None for a call that torch is about to refuse, for lack of a size or a master.
    """
    query = dict(parse_qsl(job.init.query[1:]))
    size = positive(query.get("world_size", world_size))
    if size is None or (job.init.scheme == "env" and not {"MASTER_ADDR", "MASTER_PORT"} <= set(variables)):
        return None
    local_size = next(filter(None, (names.read(variables).local_size for names in (PLAIN, OPEN_MPI, HYDRA))), None)
    job = with_outer_launcher(resolve_job(job, variables, join=False), variables, is_a_rank=True)
    if local_size == size:
        job = replace(job, nproc_per_node=size)
    else:
        job = as_rank(job, "arguments", 0, size, 0 if local_size else None, local_size)
    # The trial passes its own ranks, and torch refuses a URL that has them too.
    kept = "&".join(f"{name}={value}" for name, value in query.items() if name not in ("rank", "world_size"))
    init_method = str(replace(job.init, query=f"?{kept}" if kept else ""))
    return replace(job, init_method=init_method, place=RankInfo(source="arguments"), others_take_part=False)
