"""Checks a job from one of its processes: alone, as one rank of a node, or as one node of several."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from ddpdoctor.model.frontend import Frontend, Role
from ddpdoctor.model.job import Job
from ddpdoctor.model.options import Options

if TYPE_CHECKING:
    from ddpdoctor.cluster.local_ranks import GaveUp, LocalLeader
    from ddpdoctor.model.report import Report
    from ddpdoctor.plugins.catalog import Catalog
    from ddpdoctor.process.target import TargetPython


def check_job(
    job: Job, options: Options, frontend: Frontend, catalog: Catalog | None = None, target: TargetPython | None = None
) -> Report:
    """Check this node, join the job's other nodes if it has any, and return the job's report.

    Every rank of the job calls this and gets the same report. None returns until every node has shown it, because
    torchrun kills all ranks as soon as one exits with an error. `catalog` saves loading the plug-ins again,
    and `target` starting the job's Python.
    """
    if job.place and job.place.local_size is None and not _joins_nodes(job, options):
        job = replace(job, place=replace(job.place, local_rank=0, local_size=1))  # No rank knows whom to wait for.
    if job.place is None or job.place.world_size == 1 or job.place.local_size == 1:
        return _examine(job, options, frontend, catalog, target=target)

    from ddpdoctor.cluster.local_ranks import GaveUp, shared_folder, wait_for_report
    from ddpdoctor.cluster.transport.deadlines import Deadlines

    folder = shared_folder(job)
    if job.place.local_rank == 0:
        return _examine(job, options, frontend, catalog, folder)
    result = wait_for_report(folder, job.place.rank, Deadlines.of(options))
    if not isinstance(result, GaveUp):
        return result
    # The rank that should have examined this node is missing, which a roll call of one will say.
    quick = replace(options, passive=True, import_torch=False, join_timeout=0)
    return _examine(job, quick, frontend, catalog, gave_up=result)


def _examine(
    job: Job,
    options: Options,
    frontend: Frontend,
    catalog: Catalog | None,
    folder: str | None = None,
    gave_up: GaveUp | None = None,
    target: TargetPython | None = None,
) -> Report:
    """Examine this node. Its other ranks, if it has any, wait for the report in `folder`."""
    from ddpdoctor.process.target import TargetPython
    from ddpdoctor.process.workspace import Workspace

    with target.workspace if target else Workspace() as workspace:
        # torch's import is nearly the whole cost, so it starts before the rest of the doctor is loaded.
        target = target or TargetPython(workspace, job.python, options, job.script_folder)
        from ddpdoctor.cluster.local_ranks import LocalLeader
        from ddpdoctor.examine.examination import Examination
        from ddpdoctor.plugins.catalog import Catalog

        leader = LocalLeader(folder, job.place.rank, workspace) if job.place and folder else None
        try:
            catalog = catalog or Catalog.installed(options.timeout)
            if leader and options.import_torch:
                job = _with_any_other_machines(job, leader, options.join_timeout)
            examination = Examination(job, options, catalog, target, frontend.progress)
            try:
                examination.start()
                if job.place and job.place.world_size > 1:
                    from ddpdoctor.cluster.cluster_check import ClusterCheck

                    check = ClusterCheck(examination, frontend, leader)
                    return check.run() if _joins_nodes(job, options) else check.run_on_this_node(gave_up)
                report = frontend.finalize(examination.finish())
                frontend.show(report, Role.LEADER, examination.case)
                return report
            except KeyboardInterrupt:
                frontend.show_interrupted(examination.report(complete=False))
                raise
        finally:
            if leader:
                leader.release()


def _with_any_other_machines(job: Job, leader: LocalLeader, seconds: float) -> Job:
    """Find out whether a job that is only assumed to be on one machine is."""
    place = job.place
    if not (place and place.local_size_is_assumed and job.master_addr and job.master_port):
        return job
    if not leader.other_machines_connect(place.world_size, job.master_port, seconds):
        return job
    return replace(job, place=replace(place, local_size=None), nnodes=2, nproc_per_node=len(leader.seats()))


def _joins_nodes(job: Job, options: Options) -> bool:
    """Whether there are other nodes to join. Reaching a launcher's store takes torch."""
    return job.nnodes > 1 and job.master_addr is not None and options.import_torch
