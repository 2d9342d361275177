"""NCCL's settings, from the environment and from nccl.conf."""

import pytest

from ddpdoctor_checks.facts.nccl_config import NcclSettings, Setting, read_settings
from ddpdoctor_checks.nccl.settings import interface_in_the_file_exists, settings_are_read
from tests.lab.cases import Fires, Quiet, each, found, remedies
from tests.lab.doctor import examine
from tests.lab.facts import cards, machine

CASES = {
    "known names": Quiet(settings_are_read, machine(env={"NCCL_DEBUG": "INFO", "NCCL_IB_TIMEOUT": "22"})),
    "a misspelt name": Fires(
        settings_are_read, machine(env={"NCCL_P2P_DISABLED": "1"}), "nccl-setting-ignored", "warning"
    ),
    "an old name": Fires(settings_are_read, machine(env={"NCCL_BLOCKING_WAIT": "1"}), "nccl-setting-renamed", "info"),
    "a file names an interface": Quiet(
        interface_in_the_file_exists, machine(NcclSettings({"NCCL_SOCKET_IFNAME": Setting("eth0", "/etc/nccl.conf")}))
    ),
    "a file names a missing interface": Fires(
        interface_in_the_file_exists,
        machine(NcclSettings({"NCCL_SOCKET_IFNAME": Setting("eth9", "/etc/nccl.conf")}), gpus=cards(2)),
        "socket-ifname-not-found",
        "error",
    ),
}


@each(CASES)
def test_case(case, snapshot):
    case.verify(snapshot)


@pytest.mark.parametrize(
    ("name", "value", "corrected"),
    [
        ("NCCL_P2P_DISABLED", "1", {"NCCL_P2P_DISABLED": None, "NCCL_P2P_DISABLE": "1"}),
        ("NCCL_SOCKET_IFNAMES", "lo", {"NCCL_SOCKET_IFNAMES": None, "NCCL_SOCKET_IFNAME": "lo"}),
        ("TORCH_NCCL_DEBUG", "INFO", {"TORCH_NCCL_DEBUG": None, "NCCL_DEBUG": "INFO"}),
        ("NCCL_TRACE_BUFFER_SIZE", "9", {"NCCL_TRACE_BUFFER_SIZE": None, "TORCH_NCCL_TRACE_BUFFER_SIZE": "9"}),
        ("NCCL_IB_DISABLE", "True", {"NCCL_IB_DISABLE": "1"}),
    ],
)
def test_a_bad_setting_is_corrected(name, value, corrected):
    facts = machine(env={name: value})
    [finding] = settings_are_read(facts)
    assert (finding.code, finding.severity) == ("nccl-setting-ignored", "warning")
    assert remedies(finding, facts)[0].change.env == corrected


@pytest.mark.parametrize(
    ("torch", "env", "expected"),
    [
        ("2.7.1", {"NCCL_DEBUG": "INFO", "NCCL_IB_TIMEOUT": "22", "TORCH_NCCL_BLOCKING_WAIT": "1"}, []),
        ("2.7.1", {"NCCL_VERSION": "2.26.2", "NCCL_HOME": "/opt", "NCCL_FASTRAK_IFNAME": "eth1"}, []),
        ("2.7.1", {"NCCL_IBEXT_DISABLE": "1"}, []),
        ("2.7.1", {"NCCL_NCHANNELS_PER_PEER": "4"}, []),
        ("2.16.0", {"NCCL_GIN_GDAKI_CQ_TYPE": "1", "TORCH_NCCL_TEARDOWN_ON_TIMEOUT": "1"}, []),
        ("2.14.1", {"TORCH_NCCL_NAN_CHECK": "1"}, []),
        ("2.15.0", {"TORCH_NCCL_NAN_CHECK": "1", "TORCH_DIST_USE_NCCL2": "0"}, []),
        ("2.16.0", {"TORCH_NCCL_NAN_CHECK": "1", "TORCH_DIST_USE_NCCL2": "0"}, [("nccl-setting-ignored", "info")]),
        ("2.16.0", {"TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC": "60"}, [("nccl-setting-ignored", "info")]),
        ("2.16.0", {"TORCH_NCCL_ENABLE_MONITORING": "0"}, []),
        ("2.16.0", {"TORCH_FR_BUFFER_SIZE": "2000", "TORCH_DIST_USE_NCCL2": "1"}, []),
        ("2.7.1", {"NCCL_TIMEOUT": "1800"}, [("nccl-setting-ignored", "info")]),
        ("2.7.1", {"NCCL_SOME_VENDORS_KNOB": "1"}, [("nccl-setting-ignored", "info")]),
        ("2.7.1", {"NCCL_BLOCKING_WAIT": "1"}, [("nccl-setting-renamed", "info")]),
        ("2.1.2", {"NCCL_BLOCKING_WAIT": "1"}, []),
        ("2.1.2", {"TORCH_NCCL_BLOCKING_WAIT": "1"}, [("nccl-setting-ignored", "warning")]),
        ("2.1.2", {"TORCH_NCCL_BLOCKING_WAIT": "1", "NCCL_BLOCKING_WAIT": "1"}, []),
        ("2.7.1", {"TORCH_NCCL_BLOCKING_WAIT": "1", "NCCL_BLOCKING_WAIT": "1"}, []),
    ],
)
def test_names(torch, env, expected):
    assert found(settings_are_read, machine(packages={"torch": torch}, env=env)) == expected


def test_files_rank_below_the_environment_and_are_not_trimmed(tmp_path):
    user, system = tmp_path / "user", tmp_path / "system"
    user.write_bytes(b"# NCCL_ALGO=Tree\nNCCL_DEBUG=WARN\nNCCL_NET=IB\r\nexport NCCL_PROTO=LL\nNCCL_IB_TC=41\n")
    system.write_text("NCCL_IB_TC=0\nNCCL_IB_SL=1\n")
    nccl = read_settings({"NCCL_DEBUG": "INFO", "RANK": "0"}, [str(user), str(tmp_path / "absent"), str(system)])
    assert nccl.settings == {
        "NCCL_DEBUG": Setting("INFO"),
        "NCCL_NET": Setting("IB\r", str(user)),
        "NCCL_IB_TC": Setting("41", str(user)),
        "NCCL_IB_SL": Setting("1", str(system)),
    }
    assert nccl.bad_lines == (f"{user}, line 3", f"{user}, line 4")
    [finding] = settings_are_read(machine(nccl))
    assert (finding.severity, remedies(finding)[0].summary.split(". ")[0]) == ("warning", f"edit {user}")


def test_the_command_reads_the_file(tmp_path):
    (tmp_path / "conf").write_text("NCCL_SOCKET_IFNAME=eth99\nNCCL_IB_DISBLE=1\n")
    run = examine("--only", "nccl.names", "--only", "network.nccl-conf", env={"NCCL_CONF_FILE": tmp_path / "conf"})
    assert sorted(run.codes) == ["nccl-setting-ignored", "socket-ifname-not-found"]
    assert f"'eth99' in {tmp_path / 'conf'}" in run.finding("socket-ifname-not-found")["summary"]


def test_the_report_has_the_new_backends_settings_but_not_its_key():
    env = {"TORCH_DIST_USE_NCCL2": "1", "TORCH_FR_BUFFER_SIZE": "20", "TORCH_NCCL_ENCRYPTION_PSK": "80417733"}
    run = examine("--passive", "--only", "nccl.names", env=env)
    reported = run.report["facts"]["variables"]["values"]
    assert reported["TORCH_DIST_USE_NCCL2"] == "1"
    assert reported["TORCH_FR_BUFFER_SIZE"] == "20"
    assert "80417733" not in run.out
