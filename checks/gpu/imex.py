"""NVLink between nodes, as in a GB200 rack. The nodes share GPU memory through the IMEX service."""

from __future__ import annotations

from typing import Iterator

from ddpdoctor import Change, EnvVar, Facts, Finding, Problem, Remedy, Signature, check, numbered

from ..facts.placement import gpus_of_the_job
from .hardware import HAS_RECOVERED, RECOVERY_CHANGES
from .recovery import RECOVER_IMEX_DOMAIN

MNNVL_SWITCH = EnvVar("NCCL_MNNVL_ENABLE", peers_may_set=True)
IMEX_NOT_WORKING = Problem(
    code="imex-not-working",
    title="NVLink between nodes doesn't work without IMEX",
    why="It needs nvidia-imex on every node, and an IMEX channel that the job may open. It is no fault of a card.",
    signatures=[
        Signature(
            r"MNNVL \(cliqueSize \d+\) is available but not (?:working|supported) on this system",
            "MNNVL (cliqueSize 8) is available but not working on this system. Check the IMEX configuration",
        ),
        Signature(
            f"{RECOVERY_CHANGES}{RECOVER_IMEX_DOMAIN}",
            "NVRM: Xid (PCI:0008:01:00): 154, GPU recovery action changed from 0x0 (None) to 0x5",
        ),
        HAS_RECOVERED,
    ],
    remedies=[
        Remedy(
            "see that every node of the IMEX domain is READY, and restart nvidia-imex where one is not. The job, or "
            "its container, also needs a channel:",
            commands=("nvidia-imex-ctl -N", "ls -l /dev/nvidia-caps-imex-channels"),
        ),
        Remedy(
            "use the network between nodes, which is slower than NVLink.",
            kind="workaround",
            change=Change(env={"NCCL_MNNVL_ENABLE": "0"}),
        ),
    ],
    stage="process-group",
)


@check("gpus.imex")
def imex_domain_is_up(facts: Facts) -> Iterator[Finding]:
    """The driver doesn't ask for the IMEX domain to be recovered."""
    cut_off = [gpu.index for gpu in gpus_of_the_job(facts) if gpu.recovery_action == RECOVER_IMEX_DOMAIN]
    if cut_off:
        yield IMEX_NOT_WORKING.warning(f"The driver asks to recover the IMEX domain of {numbered('GPU', cut_off)}.")
