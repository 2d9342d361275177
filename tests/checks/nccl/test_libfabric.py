"""The errors of NCCL's plug-in for libfabric. The texts are those of aws-ofi-nccl's and libfabric's source."""

from tests.lab.cases import Logged, each
from tests.logs.reading import OUT_OF_MEMORY, codes, traceback

FAILED = "NET/OFI Request 0x7f00 completed with error. RC: 103. Error: {}. Completed length: 0"
UNREACHABLE = FAILED.format("15 (Unreachable remote - never received a response)")


def raised(last_error, rank=None):
    error = "torch.distributed.DistBackendError: NCCL error in: NCCLUtils.cpp:77, unhandled system error"
    return traceback(f"{error}\nncclSystemError: System call failed.\nLast error:\n{last_error}", rank=rank)


CASES = {
    "a peer never answered": Logged(raised(UNREACHABLE), "efa-peer-unreachable"),
    "an old libfabric doesn't say whether it had": Logged(
        raised(FAILED.format("13 (Unresponsive receiver)")), "efa-peer-unreachable"
    ),
    "a peer never shook hands": Logged(
        raised(FAILED.format("4126 (Unresponsive receiver (reachable by EFA device but handshake failed))")),
        "efa-peer-unreachable",
    ),
    "a peer stopped answering": Logged(
        raised(FAILED.format("4124 (Unresponsive receiver (connection previously established))")), "peer-died"
    ),
    "another error": Logged(raised(FAILED.format("6 (Message too long)")), "libfabric-failure"),
    "no memory can be registered": Logged(
        raised("NET/OFI Unable to register memory (type = 1) for device 0. RC: -12, Error: Cannot allocate memory"),
        "libfabric-failure",
    ),
    "it works": Logged("NCCL INFO NET/OFI Selected provider is efa, fabric is efa-direct (found 32 nics)", None),
    "it is installed on a machine without EFA": Logged("NCCL WARN NET/OFI aws-ofi-nccl initialization failed", None),
}


@each(CASES)
def test_case(case, snapshot):
    case.verify(snapshot)


def test_a_peer_that_died_of_something_else_comes_first():
    assert codes(traceback(OUT_OF_MEMORY, rank=0) + raised(UNREACHABLE, rank=1))[0] == "cuda-oom"
