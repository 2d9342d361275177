"""A node's connection to node 0: the handshake, and then messages under a deadline."""

from __future__ import annotations

import contextlib
import socket
import time
from typing import Iterator, TypeVar

from ddpdoctor.cluster.transport.connector import Connector
from ddpdoctor.cluster.transport.handshake import Credentials, Handshake
from ddpdoctor.cluster.transport.messages import Greeting, Welcome, pack, unpack
from ddpdoctor.cluster.transport.wire import ConnectionSet
from ddpdoctor.model.nodes import Awaited, CutOff, Overdue, Refusal

TICK_SECONDS = 0.02

Message = TypeVar("Message")


class Ended(Exception):
    """The talk with node 0 is over without a verdict, or never began. Without any reason, node 0 hung up."""

    def __init__(self, cut_off: CutOff | None = None, refusal: Refusal | None = None, overdue: Overdue | None = None):
        self.cut_off, self.refusal, self.overdue = cut_off, refusal, overdue


class Uplink:
    """One connection to node 0."""

    def __init__(self, connections: ConnectionSet, sock: socket.socket, call_id: str, quiet_seconds: float) -> None:
        self.call_id = call_id
        self.is_trusted = False
        """Node 0 has proved that it holds the token, or is this very process."""
        self._connections = connections
        self._connection = connections.attach(sock)
        self._quiet_seconds = quiet_seconds
        self._job_ids: tuple[str, ...] = ()
        self.expect("welcome", quiet_seconds)

    def shake_hands(self, greeting: Greeting, credentials: Credentials) -> None:
        """Answer node 0's greeting. It raises as `receive` does, also if node 0 can't prove what it has to."""
        self._job_ids = tuple(credentials.job_ids)
        handshake = Handshake(credentials.token, greeting)
        self.send(handshake.knock())  # Even if it is in vain, so that node 0 can say whom it turned away.
        refusal = handshake.refusal_of_greeting() or handshake.refusal_of_welcome(self.wait_for(Welcome))
        if refusal:
            raise Ended("turned-away", refusal)
        self._connection.signer = handshake.signer(on_node_0=False)
        self.is_trusted = credentials.token is not None

    def expect(self, awaited: Awaited, seconds: float) -> None:
        """Start a wait that may take this long, provided that node 0 keeps saying that it is at work."""
        self._awaited, self._seconds = awaited, seconds
        self._since = self._last_word = time.monotonic()

    def send(self, message: object) -> None:
        """Queue a message. Any thread may."""
        self._connections.send(self._connection, pack(message))

    def receive(self) -> object:
        """The next message, or None if none comes in a moment. It raises `Ended` once none will."""
        source, plain = self._connections.receive(TICK_SECONDS)
        now = time.monotonic()
        is_quiet = source is None and now > self._last_word + self._quiet_seconds
        if is_quiet or now > self._since + self._seconds:
            was_working = now <= self._last_word + self._quiet_seconds and self._last_word > self._since
            raise Ended(overdue=Overdue(0, self._awaited, round(now - self._since, 1), was_working))
        if source is None:
            return None
        self._last_word = now
        message = unpack(plain)
        if message is None:
            raise Ended
        if isinstance(message, Refusal):
            raise Ended("turned-away", self._vetted(message))
        return message

    def wait_for(self, kind: type[Message]) -> Message:
        """Receive until a message of this kind comes."""
        while not isinstance(message := self.receive(), kind):
            pass
        return message

    def close(self) -> None:
        """Hang up."""
        self._connections.drop(self._connection)

    def _vetted(self, refusal: Refusal) -> Refusal:
        """Keep node 0's detail only if it is a number, or the name of an id that this node has."""
        is_known = refusal.detail in self._job_ids or (refusal.detail.isdecimal() and len(refusal.detail) < 10)
        return Refusal(refusal.reason, refusal.detail if is_known else "")


@contextlib.contextmanager
def join(host: str, port: int, seconds: float, credentials: Credentials, quiet_seconds: float) -> Iterator[Uplink]:
    """Connect to node 0 within `seconds` and shake hands, or raise `Ended`."""
    with contextlib.closing(Connector(host, port)) as connector, ConnectionSet() as connections:
        connector.wait(seconds)
        if connector.reached is None:
            raise Ended(connector.failure)
        sock, greeting = connector.reached
        uplink = Uplink(connections, sock, greeting.call_id, quiet_seconds)
        uplink.shake_hands(greeting, credentials)
        yield uplink
