"""NVLink between nodes, which needs IMEX."""

import pytest

from ddpdoctor_checks.gpu.hardware import hardware_is_sound, no_xid_is_pending
from ddpdoctor_checks.gpu.imex import imex_domain_is_up
from tests.checks.gpu.test_hardware import logged, xid
from tests.lab.cases import Cause, Fires, Logged, Quiet, each
from tests.lab.doctor import DOCTOR, finish, start
from tests.lab.pretend_gpus import QUIET, pretend_machine

NO_CHANNEL = (
    "mnnvl.cc:74 (ncclMnnvlCheck) NCCL WARN MNNVL (cliqueSize 8) is available but not working on this system. Check "
    "the IMEX channel configuration (/dev/nvidia-caps-imex-channels). Set NCCL_MNNVL_ENABLE=0 to ignore this issue."
)
LOST_THE_DOMAIN = xid("154, GPU recovery action changed from 0x0 (None) to 0x5 (Recover IMEX Domain)")
RECOVERED = xid("154, GPU recovery action changed from 0x5 (Recover IMEX Domain) to 0x0 (None)")
WITHOUT_ITS_DOMAIN = logged(LOST_THE_DOMAIN, recovery_action=5)
CASES = {
    "healthy": Quiet(imex_domain_is_up, logged(recovery_action=0)),
    "the driver asks for it": Fires(imex_domain_is_up, WITHOUT_ITS_DOMAIN, "imex-not-working", "warning"),
    "the card is not at fault": Quiet(hardware_is_sound, WITHOUT_ITS_DOMAIN),
    "the Xid is neither a fault nor harmless": Quiet(no_xid_is_pending, WITHOUT_ITS_DOMAIN),
    "NCCL has no channel": Cause(NO_CHANNEL, "imex-not-working"),
    "the Xid, in a log": Cause(LOST_THE_DOMAIN, "imex-not-working"),
    "the domain is back, in a log": Logged(f"{LOST_THE_DOMAIN}\n{RECOVERED}", None),
    "it works": Logged("NCCL INFO MNNVL 1 cliqueId 7ffe cliqueSize 8 cliqueRank 0", None),
}


@each(CASES)
def test_case(case, snapshot):
    case.verify(snapshot)


@pytest.mark.lab
@pytest.mark.usefixtures("cpu_build")
def test_the_workaround_is_tried_across_nodes(tmp_path, network):
    fault = {"does": "raise", "says": NO_CHANNEL, "if": {"WORLD_SIZE": "2"}, "unless": {"NCCL_MNNVL_ENABLE": "0"}}
    env = pretend_machine(tmp_path, "h100", "count 1", faults=[fault])
    job = [*DOCTOR, "--nnodes=2", "--nproc-per-node=1", "--master-addr=10.77.0.1", "--json", *QUIET]
    hosts = [network.add(), network.add()]
    doctors = [start([*host.enter, *job, f"--node-rank={node}"], env) for node, host in enumerate(hosts)]
    first, _ = map(finish, doctors)
    assert first.proved("imex-not-working")["change"]["env"] == {"NCCL_MNNVL_ENABLE": "0"}
