"""Faults of a GPU's hardware, from NVML and from Xids."""

import pytest

from ddpdoctor_checks.facts import xids
from ddpdoctor_checks.facts.xids import Xids, xids_in
from ddpdoctor_checks.gpu.hardware import hardware_is_sound, no_xid_is_pending
from tests.lab.cases import Cause, Fires, Logged, NoCause, Quiet, each, found, reported
from tests.lab.facts import cards, machine
from tests.logs.reading import codes

LOADS = "NVRM: loading NVIDIA UNIX x86_64 Kernel Module  535.183.01  Sun May 12 19:39:15 UTC 2024"
NEEDS_A_RESET = "154, GPU recovery action changed from 0x0 (None) to 0x1 (GPU Reset Required)"
RECOVERED = "154, GPU recovery action changed from 0x1 (GPU Reset Required) to 0x0 (None)"
TIMEOUT = "119, pid=812, name=python, Timeout after 6s of waiting for RPC response from GPU0 GSP!"
FELL_OFF = "79, pid='<unknown>', name=<unknown>, GPU has fallen off the bus."
PAGE_FAULT = "31, pid=812, name=python, Ch 00000008, intr 10000000. MMU Fault"


def xid(text, gpu=2):
    return f"NVRM: Xid (PCI:0000:0{gpu}:00): {text}"


def logged(*messages, seconds_ago=600, **fields):
    """Return a machine whose kernel has logged these, and whose GPU 2 has these fields."""
    records = [f"4,{number},1000000,-;{message}\n" for number, message in enumerate(messages)]
    return machine(Xids(xids_in(records, 1 + seconds_ago)), gpus=cards(4, {2: fields}))


def fault(check, facts, severity):
    return Fires(check, facts, "gpu-hardware-fault", severity, ranks=(2,))


CASES = {
    "healthy": Quiet(hardware_is_sound, logged(recovery_action=0)),
    "ECC errors": fault(hardware_is_sound, logged(ecc_errors=3), "error"),
    "a contained ECC error": fault(hardware_is_sound, logged(ecc_errors=1, recovery_action=0), "warning"),
    "the driver asks for a reboot": fault(hardware_is_sound, logged(recovery_action=2), "error"),
    "the driver asks for a drain": fault(hardware_is_sound, logged(recovery_action=4), "warning"),
    "NVML asks for a restart": fault(hardware_is_sound, logged(lost="GPU requires restart"), "error"),
    "no Xid": Quiet(no_xid_is_pending, logged(LOADS)),
    "an Xid that needs a reset": fault(no_xid_is_pending, logged(xid(TIMEOUT), xid(TIMEOUT)), "warning"),
    "an Xid of another job's GPU": Quiet(no_xid_is_pending, logged(xid(TIMEOUT, gpu=7))),
    "an Xid before a reset": Fires(no_xid_is_pending, logged(xid(TIMEOUT), LOADS), "past-xid", "info"),
    "a program's Xid": Fires(no_xid_is_pending, logged(xid(PAGE_FAULT)), "gpu-program-fault", "info"),
    "a program's Xid of yesterday": Quiet(no_xid_is_pending, logged(xid(PAGE_FAULT), seconds_ago=86400)),
    "a double-bit error, in a log": Cause(xid("48, pid=12, An uncorrectable double bit error"), "gpu-hardware-fault"),
    "off the bus, in a log": Cause(xid(FELL_OFF), "gpu-hardware-fault"),
    "a recovery, in a log": Cause(xid(NEEDS_A_RESET), "gpu-hardware-fault"),
    "a program's Xid, in a log": Logged(xid(PAGE_FAULT), "gpu-program-fault"),
    "an unknown Xid": Fires(no_xid_is_pending, logged(xid("167, PCIE_FATAL_TIMEOUT")), "unknown-xid", "info"),
    "an unknown Xid before a reset": Quiet(no_xid_is_pending, logged(xid("167, PCIE_FATAL_TIMEOUT"), LOADS)),
    "an unknown Xid, in a log": Logged(xid("167, PCIE_FATAL_TIMEOUT"), "unknown-xid"),
    "an unknown Xid before a reset, in a log": Logged(f"{xid('167, PCIE_FATAL_TIMEOUT')}\n{LOADS}", None),
    "an Xid to ignore, in a log": Logged(xid("121, C2C Link corrected error"), None),
    "a row that could not be remapped, in a log": Cause(xid("64, Row Remapper Error"), "gpu-hardware-fault"),
    "a program's Xid proves no cause": NoCause(xid("13, Graphics Exception")),
}


@each(CASES)
def test_case(case, snapshot):
    case.verify(snapshot)


HISTORIES = [
    ([xid(TIMEOUT)], True),
    ([xid(NEEDS_A_RESET)], True),
    *(([xid(f"{number}, pid=812")], True) for number in (46, 110, 155, 156, 158)),
    ([xid("149, NETIR_LINK_EVT Fatal XC0 i0 Link 00")], True),
    ([xid("145, RLW_CTRL Nonfatal XC0 i0 Link 00")], False),
    ([xid("63, Row Remapper: New row marked for remapping")], False),
    ([xid(TIMEOUT), LOADS], False),
    ([LOADS, xid(TIMEOUT)], True),
    ([xid(TIMEOUT), LOADS, xid(TIMEOUT)], True),
    ([xid(TIMEOUT), xid(NEEDS_A_RESET), xid(RECOVERED)], False),
    ([xid(TIMEOUT), xid(RECOVERED, gpu=1)], True),
]


@pytest.mark.parametrize(("messages", "is_a_fault"), HISTORIES)
def test_the_check_and_explain_agree(messages, is_a_fault):
    assert (("gpu-hardware-fault", "warning") in found(no_xid_is_pending, logged(*messages))) == is_a_fault
    dmesg = "".join(f"[ {100 + number}.123456] {message}\n" for number, message in enumerate(messages))
    assert codes(dmesg) == ["gpu-hardware-fault"] * is_a_fault


@pytest.mark.parametrize(
    ("message", "fields"),
    [(TIMEOUT, {"recovery_action": 0}), ("95, Uncontained: FBHUB", {"ecc_errors": 0}), (FELL_OFF, {})],
)
def test_nvml_shows_a_reset_that_the_log_does_not(message, fields):
    assert found(no_xid_is_pending, logged(xid(message), **fields)) == [("past-xid", "info")]


def test_a_lost_gpu_and_its_xid_are_one_finding():
    facts = logged(xid(FELL_OFF), lost="GPU is lost")
    assert found(no_xid_is_pending, facts) == [("gpu-hardware-fault", "warning")]
    assert reported((hardware_is_sound, no_xid_is_pending), facts) == ["gpu-hardware-fault"]


def test_the_real_kernel_log_is_read_to_its_end_without_waiting():
    try:
        records = list(xids._kernel_records())
    except OSError:
        pytest.skip("this user can't read the kernel's log")
    assert all(record.startswith(" ") or record.partition(",")[0].isdecimal() for record in records)
