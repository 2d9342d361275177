"""Runs the probe that says which GPU each process uses."""

from __future__ import annotations

import contextlib
import sys
from typing import Any, Mapping

from ddpdoctor.examine.examination import Examination
from ddpdoctor.model.errors import UsageError
from ddpdoctor.model.job import Job
from ddpdoctor.model.options import Options
from ddpdoctor.model.ranks import GpuUse, GpuView
from ddpdoctor.model.serialize import from_json
from ddpdoctor.plugins.catalog import Catalog
from ddpdoctor.process.target import TargetPython
from ddpdoctor.process.workspace import Workspace

NVML_TIMEOUT = 10.0


def gpus_by_pid(catalog: Catalog) -> Mapping[int, GpuView]:
    """The GPU of each process that uses one. It is empty without a driver that answers."""
    options = Options(NVML_TIMEOUT, passive=True, import_torch=False, only=(GpuUse.section_id,))
    facts: Mapping[str, Any] = {}
    # A job can be judged without it, also where the doctor has no temporary folder to work in.
    with contextlib.suppress(UsageError), Workspace() as workspace:
        target = TargetPython(workspace, sys.executable, options)
        facts = Examination(Job(), options, catalog, target, lambda activity: None).run_scope("ranks").facts
    return from_json(GpuUse, facts.get(GpuUse.section_id, {})).by_pid
