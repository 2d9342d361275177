"""Every wait between doctors ends, and names whom it was for. A node that is only slow is not given up."""

import contextlib
import os
import socket
import threading
from dataclasses import replace

import pytest

from ddpdoctor import Options, RollCall, free_port
from ddpdoctor.cluster import local_ranks
from ddpdoctor.cluster.transport.coordinator import Coordinator, Peer
from ddpdoctor.cluster.transport.deadlines import Deadlines
from ddpdoctor.cluster.transport.messages import Examine, Examined, Hello, Status, Working
from ddpdoctor.cluster.transport.uplink import Ended, Uplink
from ddpdoctor.cluster.transport.wire import ConnectionSet
from tests.lab.doctor import finish
from tests.lab.peers import Mock, MockLeader, MockNode, start_node

HASTY = "--timeout=0.5"
"""A doctor that owes an answer may then be quiet for 3.5 s."""
SLOW_PLUGIN = """
import time
from dataclasses import dataclass
from ddpdoctor import Section, probe

@dataclass(frozen=True)
class Slow(Section, id="slow"):
    pass

@probe(Slow, timeout=60)
def take_long(context):
    time.sleep(6 if context.job.node_rank else 0)
    return Slow()
"""


@pytest.fixture(scope="module")
def waits(tmp_path_factory):
    """The runs of real doctors in four jobs, which do their waiting side by side."""
    plugin = tmp_path_factory.mktemp("plugin")
    (plugin / "slow.py").write_text(SLOW_PLUGIN)
    (plugin / "slow-1.dist-info").mkdir()
    (plugin / "slow-1.dist-info/METADATA").write_text("Metadata-Version: 2.1\nName: slow\nVersion: 1\n")
    (plugin / "slow-1.dist-info/entry_points.txt").write_text("[ddpdoctor.checks]\nslow = slow\n")
    ports = [free_port() for _ in range(3)]
    with socket.create_server(("127.0.0.1", 0)) as listener:
        doctors = {
            "mute node": start_node(0, ports[0], HASTY),
            "no hello": start_node(0, ports[1], HASTY, join_timeout=7),
            "mute node 0": start_node(1, listener.getsockname()[1], HASTY),
        }
        with MockNode(ports[0]).join(1) as mute, MockNode(ports[1]), MockLeader(listener) as leader:
            leader.admit()
            leader.send(Examine(1, 1))
            for rank in (0, 1):
                slow = {"only": "host,slow", "env": {"PYTHONPATH": plugin}}
                doctors[f"slow {rank}"] = start_node(rank, ports[2], "--timeout=1", **slow)
            statuses = list(iter(lambda: mute.expect(Status), None))
            return {"statuses": statuses, **{name: finish(doctor) for name, doctor in doctors.items()}}


def test_a_node_that_sends_only_heartbeats_is_given_up_by_name(waits):
    run = waits["mute node"]
    assert run.errors == ["node-lost"]
    assert run.finding("node-lost")["nodes"] == [1]
    assert "waiting for its examination" in run.finding("node-lost")["summary"]
    assert waits["statuses"][-1].describe() == "Nodes are examining themselves: waiting for node 1"


def test_so_is_a_node_0_that_sends_only_heartbeats(waits):
    run = waits["mute node 0"]
    assert run.errors == ["node-lost"]
    assert run.finding("node-lost")["nodes"] == [0]
    assert "waiting for its next question or the verdict" in run.finding("node-lost")["summary"]


def test_a_connection_that_never_says_hello_is_dropped_and_mentioned(waits):
    run = waits["no hello"]
    assert run.errors == ["ranks-missing"]
    assert run.finding("ranks-missing")["evidence"] == ["Node 0 turned away 1 connection that never said who it was."]


def test_a_slow_node_is_waited_for(waits):
    for rank in (0, 1):
        assert waits[f"slow {rank}"].codes == []
        assert waits[f"slow {rank}"].exit_code == 0


def keep_sending(mock, message, until):
    while not until.wait(0.05):
        mock.send(message)


@pytest.fixture
def chatter():
    """Gives a socket whose other end sends one message over and over."""
    ours, theirs = socket.socketpair()
    ended = threading.Event()

    def start(message):
        def send():
            with Mock(theirs) as mock, contextlib.suppress(OSError):
                keep_sending(mock, message, ended)

        threading.Thread(target=send, daemon=True).start()
        return ours

    yield start
    ended.set()


def test_a_node_that_is_for_ever_at_work_is_given_up_when_its_time_is_over(chatter):
    with ConnectionSet() as connections:
        peer = Peer(connections.attach(chatter(Working())), Hello((1,), 2, 1), is_trusted=False, node=1)
        coordinator = Coordinator(connections, RollCall("node", 2), [peer], Deadlines.of(Options()), len)
        assert coordinator.ask({peer: Examine(1, 1)}, Examined, "examination", seconds=0.3) == {}
    [overdue] = coordinator.roll.overdue
    assert overdue.node == 1
    assert overdue.was_working


def test_so_is_a_node_0_that_is_for_ever_at_work(chatter):
    with ConnectionSet() as connections:
        uplink = Uplink(connections, chatter(Status("examination")), "call", quiet_seconds=60)
        uplink.expect("verdict", seconds=0.3)
        with pytest.raises(Ended) as ended:
            while True:
                uplink.receive()
    assert ended.value.overdue.awaited == "verdict"
    assert ended.value.overdue.was_working


def test_the_deadlines_follow_the_options_and_none_is_an_hour():
    usual = Deadlines.of(Options())
    assert max(vars(usual).values()) < 3600
    assert Deadlines.of(Options(budget=1000)).examination > usual.examination + 1000
    assert Deadlines.of(Options(timeout=1000)).starting > 1000
    assert Deadlines.of(Options(timeout=5)).trial < usual.trial
    assert Deadlines.of(Options(passive=True)).examination < usual.trial


def test_a_rank_gives_up_on_a_first_rank_that_lives_but_has_stopped(tmp_path, monkeypatch):
    monkeypatch.setattr(local_ranks, "MIN_QUIET_SECONDS", 0)
    deadlines = replace(Deadlines.of(Options()), quiet=0.1, join=0.1)
    assert not local_ranks.wait_for_report(str(tmp_path), 1, deadlines).had_joined
    (tmp_path / "examiner").write_text(str(os.getpid()))
    assert local_ranks.wait_for_report(str(tmp_path), 1, deadlines).had_joined
