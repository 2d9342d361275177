"""Who gets a seat in a real doctor's roll call, and where it listens."""

import contextlib
import pickle
import socket
import sys
import time

import psutil
import pytest

from ddpdoctor import free_port
from ddpdoctor.cluster.transport.handshake import job_digests
from ddpdoctor.cluster.transport.messages import PROTOCOL, Examine, Greeting, Hello, Knock, Verdict, pack
from ddpdoctor.cluster.transport.wire import MAX_MESSAGE_BYTES, encode
from ddpdoctor.model.nodes import Refusal
from tests.lab.doctor import finish
from tests.lab.peers import MockLeader, MockNode, start_node

GARBAGE = [
    b"GET / HTTP/1.1\r\n\r\n",
    pickle.dumps({"seats": [1]}) + b"\n",
    b"[" * 100_000 + b"\n",
    b"x" * (MAX_MESSAGE_BYTES + 1),
    encode({"ddpdoctor": "Hello", "seats": "1"}),
    encode(pack(Hello((1,), 2, 1))),  # Without a handshake.
]


def see_off(*nodes):
    """Have the mock nodes answer and leave."""
    for node in nodes:
        node.answer()
    for node in nodes:
        assert node.expect(Verdict)
        node.send_done()
    for node in nodes:
        node.part()


def test_strangers_take_no_seat_and_the_port_is_open_on_loopback_only():
    port = free_port()
    doctor = start_node(0, port, env={"SLURM_JOB_ID": "7"})
    for data in GARBAGE:
        with MockNode(port) as stray:
            with contextlib.suppress(ConnectionError):
                stray.sock.sendall(data)
            assert stray.expect(Examine) is None
    with MockNode(port) as out_of_range:
        assert out_of_range.join(7).expect(Examine) is None
    with MockNode(port) as newer:
        newer.send(Knock(PROTOCOL + 1))
        assert newer.expect(Refusal).reason == "another-protocol"
    with MockNode(port) as foreign:
        foreign.join(1, job=job_digests(foreign.greeting.call_id, {"SLURM_JOB_ID": "8"}))
        assert foreign.expect(Refusal).reason == "another-job"
    sockets = psutil.Process(doctor.pid).net_connections("tcp")
    listening = [each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN]
    assert listening == ["127.0.0.1", "127.0.0.1"]  # The roll call and the echo.
    with MockNode(port).join(1, nnodes=3) as of_another_size:
        of_another_size.wait_until_seen()
        see_off(MockNode(port).join(1))  # It has no id, like a node that was started by hand.
        assert of_another_size.expect(Refusal).reason == "another-size"
    run = finish(doctor)
    assert run.codes == []
    assert run.exit_code == 0
    assert [arrival["node"] for arrival in run.report["facts"]["roll-call"]["arrivals"]] == [0, 1]


def test_a_doubled_rank_does_not_shut_out_a_late_node():
    port = free_port()
    doctor = start_node(0, port, nnodes=3)
    twins = [MockNode(port).join(1, nnodes=3) for _ in range(2)]
    time.sleep(1.5)
    late = start_node(2, port, nnodes=3)
    see_off(*twins)
    first, last = finish(doctor), finish(late)
    for run in (first, last):
        assert run.errors == ["stale-or-duplicate-ranks"]
        assert run.finding("stale-or-duplicate-ranks")["nodes"] == [1]
    claims = first.finding("stale-or-duplicate-ranks")["evidence"]
    assert len(set(claims)) == 2, "two machines have two aliases"


@pytest.mark.parametrize("name", ["SLURM_JOB_ID", "TORCHELASTIC_RUN_ID"])
def test_nodes_of_two_jobs_of_one_size_stay_apart(name):
    port = free_port()
    ours, theirs = start_node(0, port, env={name: "1001"}), start_node(1, port, env={name: "1002"})
    turned_away = finish(theirs)
    assert turned_away.errors == ["port-held-by-another-job"]
    assert "firewall" not in turned_away.out
    with MockNode(port) as own:
        see_off(own.join(1, job=job_digests(own.greeting.call_id, {"SLURM_JOB_ID": "1001", "--rdzv-id": "1001"})))
    run = finish(ours)
    assert run.exit_code == 0
    assert [each["reason"] for each in run.report["facts"]["roll-call"]["turned_away"]] == ["another-job"]


def test_node_0_of_a_second_job_says_whose_port_it_is():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        doctor = start_node(0, listener.getsockname()[1], env={"SLURM_JOB_ID": "8"})
        with MockLeader(listener) as only_looks:
            only_looks.greet()
        with MockLeader(listener) as first_job:
            hello = first_job.admit()
            assert list(hello.job) == ["SLURM_JOB_ID"]
            assert hello.job["SLURM_JOB_ID"] != "8"
            first_job.refuse("another-job", "SLURM_JOB_ID")
            assert finish(doctor).errors == ["port-held-by-another-job"]


def test_a_node_says_that_node_0_runs_another_version():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        doctor = start_node(1, listener.getsockname()[1])
        with MockLeader(listener) as older:
            older.sock.sendall(b'{"ddpdoctor":"Greeting","protocol":1,"token":"0011223344556677"}\n')
            assert older.expect(Hello, Greeting) is None
    assert finish(doctor).errors == ["doctor-version-mismatch"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs a second loopback address")
def test_a_port_that_is_taken_on_another_address_is_reported():
    with socket.create_server(("127.0.0.2", 0)) as other:
        run = finish(start_node(0, other.getsockname()[1], join_timeout=0.3))
    assert run.errors == ["port-in-use"]
