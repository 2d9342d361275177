"""The doctors' own sockets and messages, on loopback."""

import contextlib
import socket

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ddpdoctor import Change, Dial
from ddpdoctor.cluster.transport.echo import Echo, connect_all, name_of
from ddpdoctor.cluster.transport.messages import KINDS, may_be_asked, unpack
from ddpdoctor.plugins.catalog import Catalog
from ddpdoctor.util.sockets import loopback_address
from tests.lab.crowd import gather_crowd


@pytest.mark.parametrize(
    ("host", "address"),
    [
        ("127.0.0.1", "127.0.0.1"),
        ("127.0.1.1", "127.0.1.1"),
        ("LocalHost", "127.0.0.1"),
        ("[::1]", "::1"),
        ("127.example.com", None),
        ("node0", None),
        ("10.0.0.1", None),
    ],
)
def test_a_master_is_loopback_only_if_it_is_given_so(host, address):
    assert loopback_address(host) == address


def test_a_dial_knows_the_node_it_meant_from_any_other_listener():
    with contextlib.closing(Echo(on_loopback=True)) as echo, socket.socket() as closed:
        echo.name = name_of("call", 1)
        closed.bind(("127.0.0.1", 0))
        with socket.create_connection(("127.0.0.1", echo.port)) as stray:
            stray.sendall(b"\0" * 10)
            targets = [
                (1, "127.0.0.1", echo.port),
                (2, "127.0.0.1", echo.port),
                (1, *closed.getsockname()),
                (1, "localhost", echo.port),
            ]
            results = [dial.result for dial in connect_all([Dial(0, *target) for target in targets], "call")]
    assert results == ["ok", "stranger", "refused", "unreachable"]


JSON = st.recursive(
    st.none() | st.integers() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=5,
)
FIELDS = sorted({name for kind in KINDS.values() for name in kind.__dataclass_fields__})


@given(st.sampled_from(sorted(KINDS)) | JSON, st.dictionaries(st.sampled_from(FIELDS), JSON))
def test_any_json_is_a_message_or_nothing(kind, fields):
    message = unpack({"ddpdoctor": kind, **fields})
    assert message is None or type(message) is KINDS[kind]


@pytest.mark.parametrize(
    ("change", "allowed"),
    [
        (Change(env={"GLOO_SOCKET_IFNAME": "Ethernet 2"}, backend="gloo"), True),
        (Change(env={"LD_PRELOAD": "x.so"}), False),
        (Change(env={"NCCL_NET_PLUGIN": "x"}), False),
        (Change(env={"NCCL_SOCKET_IFNAME": "a\nb"}), False),
        (Change(per_node={"1": Change(env={"PYTHONPATH": "x"})}), False),
        (Change(init_method="file:///etc/passwd"), False),
        (Change(launcher_args={"--no-python": ""}), False),
        (Change(patches=("any",)), False),
        (Change(launcher_args={"--local-addr": "--no-python"}), False),
        (Change(per_node={"0; reboot": Change(backend="gloo")}), False),
    ],
)
def test_what_a_peer_may_ask_for(change, allowed):
    assert may_be_asked(change, Catalog.installed().env_rules()) == allowed


def test_a_crowd_is_folded_into_one_finding_on_one_screen():
    report, text, _ = gather_crowd(100, sick=range(3, 18))
    assert [(finding.code, finding.nodes) for finding in report.findings] == [("shm-too-small", tuple(range(3, 18)))]
    assert "(nodes 3-17)" in text
    assert len(text.splitlines()) <= 40
    assert report.facts["roll-call"]["lost"] == []
    assert report.facts["drift"]["nodes"] == 100
