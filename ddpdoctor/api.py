"""The public names for plug-ins and reports. Import them from `ddpdoctor` itself."""

from ddpdoctor.model.activity import Firing, JobActivity, OneProcess
from ddpdoctor.model.errors import PreflightError, UsageError
from ddpdoctor.model.facts import Facts, Section, Table, Unavailable
from ddpdoctor.model.init_method import (
    InitMethod,
    file_path,
    file_url,
    join_endpoint,
    port_number,
    split_endpoint,
    whole_number,
)
from ddpdoctor.model.job import Interpreter, Job, backends_in
from ddpdoctor.model.launcher import NO_LAUNCHER, Launcher
from ddpdoctor.model.nodes import Dial, RollCall
from ddpdoctor.model.options import Options
from ddpdoctor.model.outcome import Outcome
from ddpdoctor.model.problem import Case, Finding, Location, Match, Problem, release
from ddpdoctor.model.ranks import (
    Collective,
    GpuUse,
    GpuView,
    GroupProgress,
    RankGroup,
    RankProcess,
    RankState,
    RankStates,
    SeenRank,
    StackSummary,
    named,
)
from ddpdoctor.model.remedy import Change, Remedy, SharedFix, Step
from ddpdoctor.model.report import Report
from ddpdoctor.model.samples import Sample
from ddpdoctor.model.serialize import UNSAVED
from ddpdoctor.model.shell import Shell
from ddpdoctor.model.signature import Signature, Tier
from ddpdoctor.model.trial import Call, Plan, Rank, Trial
from ddpdoctor.model.words import count, duration, numbered, size
from ddpdoctor.plugins.context import Context
from ddpdoctor.plugins.declare import TrialStage, check, probe
from ddpdoctor.plugins.patches import Patch
from ddpdoctor.plugins.recorders import RankRecords, Recorder, Reducer
from ddpdoctor.plugins.variables import EnvVar
from ddpdoctor.trial.rendezvous import unused_file_url
from ddpdoctor.util.sockets import LOOPBACK, free_port, port_is_taken

__all__ = [
    "LOOPBACK",
    "NO_LAUNCHER",
    "UNSAVED",
    "Call",
    "Case",
    "Change",
    "Collective",
    "Context",
    "Dial",
    "EnvVar",
    "Facts",
    "Finding",
    "Firing",
    "GpuUse",
    "GpuView",
    "GroupProgress",
    "InitMethod",
    "Interpreter",
    "Job",
    "JobActivity",
    "Launcher",
    "Location",
    "Match",
    "OneProcess",
    "Options",
    "Outcome",
    "Patch",
    "Plan",
    "PreflightError",
    "Problem",
    "Rank",
    "RankGroup",
    "RankProcess",
    "RankRecords",
    "RankState",
    "RankStates",
    "Recorder",
    "Reducer",
    "Remedy",
    "Report",
    "RollCall",
    "Sample",
    "Section",
    "SeenRank",
    "SharedFix",
    "Shell",
    "Signature",
    "StackSummary",
    "Step",
    "Table",
    "Tier",
    "Trial",
    "TrialStage",
    "Unavailable",
    "UsageError",
    "backends_in",
    "check",
    "count",
    "duration",
    "file_path",
    "file_url",
    "free_port",
    "join_endpoint",
    "named",
    "numbered",
    "port_is_taken",
    "port_number",
    "probe",
    "release",
    "size",
    "split_endpoint",
    "unused_file_url",
    "whole_number",
]
