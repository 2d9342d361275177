"""Finds the ranks that a launcher has started and that have not yet imported torch, so that the hook has no record."""

from __future__ import annotations

import contextlib
from typing import Collection, Iterator

import psutil

from ddpdoctor.launchers.job_ids import local_job_id
from ddpdoctor.launchers.rank_variables import slot_in
from ddpdoctor.ranks.find.jobs import Candidate, RunningJob


def early_ranks(job: RunningJob, known_pids: Collection[int]) -> Iterator[Candidate]:
    """Yield the launcher's other children that have the variables of one of the job's missing ranks."""
    missing = {who.rank for who in job.missing()}
    first, _ = job.ranks[0]
    if not missing or job.starter is None:
        return
    children: list[psutil.Process] = []
    with contextlib.suppress(psutil.Error):
        children = psutil.Process(job.starter.pid).children()
    for child in children:
        with contextlib.suppress(psutil.Error):
            variables = child.environ()
            slot = slot_in(variables)
            is_of_this_job = local_job_id(variables) == local_job_id(first.variables)
            if is_of_this_job and slot and slot.rank in missing and child.pid not in known_pids:
                ancestors = (job.starter.pid, *job.starter.ancestors)
                yield Candidate(child.pid, ancestors, tuple(child.cmdline()), variables, folder=first.folder)
