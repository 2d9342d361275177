"""Other releases of torch, in interpreters that have nothing of the doctor installed."""

import socket

import pytest

from tests.lab.doctor import examine

RELEASES = [
    pytest.param("1.7.1", marks=pytest.mark.lab),
    *(pytest.param(release, marks=pytest.mark.matrix) for release in ("1.13.1", "2.4.1", "newest")),
]


@pytest.mark.parametrize("release", RELEASES)
def test_a_healthy_release(lab_python, release):
    run = examine("--python", lab_python(f"linux-{release}"))
    assert (run.exit_code, run.codes, [trial["passed"] for trial in run.report["trials"]]) == (0, [], [True])
    build = run.report["facts"]["torch"]
    assert build["version"].startswith(release.replace("newest", "2."))
    assert (build["handlers"], build["store_error"], build["nccl_version"][:2]) == (["env", "file", "tcp"], None, "2.")
    assert {"gloo", "nccl"} <= set(build["backends"])


@pytest.mark.parametrize("release", RELEASES)
def test_two_faults_at_once_are_both_proved(lab_python, release):
    with socket.create_server(("", 0)) as listener:
        port = listener.getsockname()[1]
        run = examine(
            "--python", lab_python(f"linux-{release}"), "--master-port", port, env={"GLOO_SOCKET_IFNAME": "eth99"}
        )
    assert run.errors == ["port-in-use", "socket-ifname-not-found"]
    assert run.proved("port-in-use")["change"] == run.proved("socket-ifname-not-found")["change"]


@pytest.mark.parametrize("release", RELEASES[1:])
def test_through_its_own_torchrun(lab_python, release):
    run = examine("--python", lab_python(f"linux-{release}"), "--rdzv-backend=c10d", "--rdzv-endpoint=localhost:0")
    assert (run.exit_code, run.report["trials"][0]["launcher"]) == (0, "torchrun")
