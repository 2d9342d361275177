"""A TCP store that asks for libuv in a build of torch that lacks it."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Iterator, Literal, Sequence

from ddpdoctor import (
    LOOPBACK,
    NO_LAUNCHER,
    Case,
    Change,
    EnvVar,
    Facts,
    Finding,
    Firing,
    Interpreter,
    Patch,
    Problem,
    Remedy,
    Signature,
    Step,
    check,
)
from ddpdoctor.model.remedy import Caveat

from ..facts.env import Variables
from ..facts.torch_build import TorchBuild
from ..inside.patches import store_without_libuv
from ..remedies.frameworks import offer_to_fix, patching
from ..remedies.install import upgrade_torch
from ..remedies.one_process import do_without_a_launcher
from ..remedies.permanent import edit_the_code, upgrade_steps
from ..remedies.rendezvous import file_store, unused_port

USE_LIBUV = EnvVar("USE_LIBUV", read_after_import=True, peers_may_set=True)
LIBUV_OFF = Change(env={"USE_LIBUV": "0"})
NO_TORCHRUN = Caveat(
    "Ready without torchrun", Step("torchrun will fail. Start it with:", code=("ddpdoctor run --fix -- torchrun ...",))
)


def _fix_libuv_not_built(case: Case) -> Iterator[Remedy]:
    """Advise stores without libuv, in the way that the job's launcher allows, or a torch that has it.

    Details: `only_torchrun`, whether the job works as it is and would fail only under torchrun.
    """
    under_torchrun, only_torchrun = case.job.launcher_info.serves_store, case.details.get("only_torchrun")
    static = Change(launcher="torchrun", launcher_args={"--master-port": str(unused_port(case))})
    with_torchrun = Change() if under_torchrun else static
    yield from patching(case, NO_LIBUV, with_torchrun if only_torchrun else None)
    if not only_torchrun:
        yield from _for_the_ranks_own_store(case)
    if case.job.nnodes == 1:
        summary = "under torchrun, use a file for its rendezvous."
        yield Remedy(summary, "workaround", _torchrun_in_a_file(case), offer_to_fix(case), when=with_torchrun)
    yield from do_without_a_launcher(case)
    summary = "upgrade to torch 2.16 or newer, whose Windows wheel has libuv."
    # Only Windows' wheels lack it.
    yield upgrade_torch(replace(case, system=case.system or "Windows"), summary, at_least="2.16", has_workaround=True)


def _for_the_ranks_own_store(case: Case) -> Iterator[Remedy]:
    """Yield the workarounds for the store that init_process_group makes."""
    if not case.job.launcher_info.serves_store:
        yield Remedy("set USE_LIBUV=0. That is for jobs without torchrun.", "workaround", LIBUV_OFF)
        if case.live and case.job.nnodes == 1:
            change = Change(init_method=file_store(case))
            yield Remedy("use a file for the rendezvous.", "workaround", change, guess=True)
    elif case.live and not case.job.can_be_patched:
        # torch's message recommends the variable, so under torchrun it is tried too, to be shown for what it is.
        yield Remedy("set USE_LIBUV=0.", "workaround", LIBUV_OFF)


def _torchrun_in_a_file(case: Case) -> Change:
    """Return the Change with which torchrun makes no TCP store, on one node."""
    flags = {"--rdzv-backend": "c10d", "--rdzv-conf": "store_type=file", "--local-addr": LOOPBACK}
    # Either would name the file. Where the command is unknown, it may have them.
    rivals, is_unknown = ("--standalone", "--rdzv-endpoint"), not (case.live and case.job.launcher_info.serves_store)
    dropped = [flag for flag in rivals if flag in case.job.launcher_args or (is_unknown and case.flag(flag))]
    if case.launcher.name == "accelerate" and "--standalone" in dropped:  # It chose that, since its port is busy.
        flags["--master-port"] = str(unused_port(case))
    env = {**LIBUV_OFF.env, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    return Change(env=env, launcher_args={**flags, **dict.fromkeys(dropped)})


def _do_without_the_patch(case: Case, fired: Sequence[Firing]) -> Iterator[Step | Change]:
    """Reach each store that was patched in the way that its maker allows."""
    makers = [_maker_of(firing) for firing in fired]
    if "library" in makers or ("launcher" in makers and case.job.nnodes > 1):
        yield from upgrade_steps(case, "2.16")
        return
    yield from edit_the_code(case, [firing for firing in fired if _maker_of(firing) == "script"])
    if "launcher" in makers:
        yield _torchrun_in_a_file(case)
    elif "init_process_group" in makers:
        yield LIBUV_OFF


def _maker_of(store: Firing) -> Literal["init_process_group", "launcher", "library", "script"]:
    if store.details["made_by"] == "torch.distributed.rendezvous":
        return "init_process_group"
    if store.location is None and ".elastic." in str(store.details["made_by"]):
        return "launcher"
    return "library" if store.called or store.location is None else "script"


OWN_STORE = EnvVar("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", read_after_import=True)
NO_LIBUV = Patch(
    "no-libuv", "makes every TCP store without libuv, the launcher's too", store_without_libuv, _do_without_the_patch
)
LIBUV_NOT_BUILT = Problem(
    code="libuv-not-built",
    title="This PyTorch build has no libuv, which its store asks for",
    why="From torch 2.4 the TCP store uses libuv by default, and the Windows wheels before 2.16 are built without it. "
    "USE_LIBUV=0, which torch's message recommends, doesn't reach the stores that torchrun makes itself.",
    signatures=[
        Signature(
            "use_libuv was requested but PyTorch was buil[dt] without libuv support",
            "use_libuv was requested but PyTorch was built without libuv support",
        )
    ],
    remedies=_fix_libuv_not_built,
    stage="store",
)


@check("torch.libuv", needs="torch.distributed")
def store_can_be_made(facts: Facts) -> Iterator[Finding]:
    """The TCP store doesn't ask for a libuv that is missing."""
    build, job = facts[TorchBuild], facts.job
    if not build.lacks_libuv:
        return
    in_url = re.search(r"[?&]use_libuv=(\w*)", job.init.query)
    default = "0" if build.release >= (2, 7) and facts[Interpreter].system == "Windows" else "1"
    wanted = in_url[1] if in_url else facts[Variables].values.get("USE_LIBUV", default)
    if job.launcher_info.serves_store and not job.uses_file_store:
        yield LIBUV_NOT_BUILT.error("Under this launcher, the job can't make its store.", build.store_error or "")
    elif wanted == "1" and job.init.scheme != "file":
        yield LIBUV_NOT_BUILT.error("init_process_group can't make its store.", build.store_error or "")
    elif job.launcher == NO_LAUNCHER and job.started_by is None:
        summary = "torchrun and the launchers built on it will fail. Scripts that start their own ranks need no libuv."
        finding = LIBUV_NOT_BUILT.warning(summary, only_torchrun=True)
        yield finding if job.can_be_patched else replace(finding, caveat=NO_TORCHRUN)
