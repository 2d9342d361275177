"""DDPDOCTOR_TOKEN: who is let in with it, and that it stays where it is."""

import base64
import socket
from dataclasses import replace

import pytest

from ddpdoctor import Finding, Remedy, Step, free_port
from ddpdoctor.cluster.transport.handshake import Handshake, greet, read_token
from ddpdoctor.cluster.transport.messages import Examine, Hello, Knock, Verdict, Welcome
from ddpdoctor.cluster.transport.wire import Signer
from ddpdoctor.model.nodes import Refusal
from tests.lab.doctor import DOCTOR, finish, run, sabotage
from tests.lab.peers import MockLeader, MockNode, RecordingProxy, report_with, start_node

SECRET = "correct-horse-7f3a9c"
TOKEN = {"DDPDOCTOR_TOKEN": SECRET}
KEY = SECRET.encode()


def test_full_reports_travel_and_the_token_does_not():
    port, path = free_port(), "/home/alice/topology.xml"
    with RecordingProxy(port) as proxy:
        first = start_node(0, port, env=TOKEN, only="host,torch,variables,drift")
        variables = {"DDPDOCTOR_TOKEN": f'"{SECRET}"\r', "NCCL_TOPO_FILE": path}
        second = start_node(1, proxy.port, env=variables, only="host,torch,variables,drift")
        runs = [finish(first), finish(second)]
    for each in runs:
        assert each.codes == ["node-drift"]
        assert SECRET not in each.out + each.err
    assert runs[0].report["findings"] == runs[1].report["findings"]
    assert path.encode() in proxy.up
    assert path.encode() in proxy.down
    for spelling in (KEY, KEY.hex().encode(), base64.b64encode(KEY)[:24]):
        assert spelling not in proxy.up + proxy.down


def test_node_0_lets_in_only_those_who_prove_the_token():
    port = free_port()
    doctor = start_node(0, port, env=TOKEN)
    with MockNode(port) as genuine:
        recorded = genuine.shake_hands(KEY).handshake.knock()
    attempts = {
        "none": lambda greeting: Handshake(None, greeting).knock(),
        "another": lambda greeting: Handshake(b"another", greeting).knock(),
        "replayed": lambda greeting: recorded,
        "empty": lambda greeting: replace(recorded, proof=""),
    }
    reasons = {}
    for name, knock in attempts.items():
        with MockNode(port) as stranger:
            stranger.send(knock(stranger.greeting))
            stranger.send(Hello((1,), 2, 1))
            reasons[name] = stranger.expect(Welcome, Refusal).reason
            assert len(stranger.heard.split()) == 2, "the greeting and the refusal are all that it gets"
    assert reasons == {
        "none": "token-only-on-node-0",
        **dict.fromkeys(("another", "replayed", "empty"), "token-differs"),
    }
    with MockNode(port) as unsigned:
        unsigned.shake_hands(KEY).signer = None
        unsigned.send(Hello((1,), 2, 1))
        assert unsigned.expect(Examine) is None
    assert finish(start_node(1, port, env={"DDPDOCTOR_TOKEN": "another"})).errors == ["token-mismatch"]

    remedy = Remedy("mend it.", steps=(Step("", ("mend --it",)),), commands=("mend --it",))
    friend = MockNode(port).join(1, token=KEY).answer(report_with(Finding("odd", "error", "Odd.", remedies=(remedy,))))
    assert friend.expect(Verdict)
    friend.send_done()
    friend.part()
    assert finish(doctor).finding("odd")["remedies"][0]["commands"] == ["mend --it"]


@pytest.mark.parametrize("claims_a_token", [False, True])
def test_a_node_tells_nothing_to_a_node_0_that_cannot_prove_the_token(claims_a_token):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        doctor = start_node(1, listener.getsockname()[1], env=TOKEN)
        with MockLeader(listener) as stranger:
            stranger.greet(b"a guess" if claims_a_token else None)
            knock = stranger.expect(Knock)
            assert bool(knock.proof) == claims_a_token
            stranger.send(Welcome(knock.proof))  # The node's own proof, sent back.
            assert stranger.expect(object) is None
    assert finish(doctor).errors == ["token-mismatch"]


def test_a_welcome_is_good_for_one_knock_only():
    greeting = greet("call", KEY)
    assert Handshake(KEY, greeting).refusal_of_welcome(Handshake(KEY, greeting).welcome()).reason == "token-differs"


def test_a_signed_line_cannot_be_repeated_changed_or_sent_back():
    line = Signer(b"up", b"down").sign(b"{}\n").strip()
    receiver = Signer(b"down", b"up")
    assert receiver.verify(line) == b"{}"
    assert receiver.verify(line) == b""
    assert Signer(b"down", b"up").verify(line + b" ") == b""
    assert Signer(b"up", b"down").verify(line) == b""


@pytest.mark.parametrize(
    ("value", "token"),
    [("abc", b"abc"), ("'abc' \r", b"abc"), ("\u201cabc\u201d", b"abc"), ("a'b", b"a'b"), ('""', None)],
)
def test_strays_around_the_token_do_not_count(value, token):
    assert read_token({"DDPDOCTOR_TOKEN": value}) == token


def test_a_trials_ranks_do_not_get_the_token():
    if_it_is_there = sabotage({"does": "raise", "says": SECRET, "if": TOKEN})
    done = run([*DOCTOR, "--json", "--no-redact", "--only=trial", "--backend=gloo"], {**TOKEN, **if_it_is_there})
    assert done.report["trials"][0]["passed"]
