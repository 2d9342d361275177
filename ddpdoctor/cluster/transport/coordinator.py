"""Node 0's questions to the nodes that joined the roll call, each under a deadline."""

from __future__ import annotations

import contextlib
import threading
import time
from dataclasses import dataclass, replace
from typing import Callable, Iterable, Mapping, Sequence, TypeVar

from ddpdoctor.cluster.transport.deadlines import REPEAT_SECONDS, Deadlines, repeating
from ddpdoctor.cluster.transport.messages import Hello, Starting, Status, Working, pack, unpack
from ddpdoctor.cluster.transport.wire import Connection, ConnectionSet, encode
from ddpdoctor.model.nodes import Awaited, Overdue, RollCall

TICK_SECONDS = 0.05

Answer = TypeVar("Answer")


@dataclass(eq=False)
class Peer:
    """A node that has a seat. Node 0 is its own first peer."""

    connection: Connection
    hello: Hello
    is_trusted: bool
    """It is node 0 itself, or has proved that it holds the token."""
    node: int = 0
    alias_group: int = 0
    """Marks the aliases in what it redacts. It is its node's number, unless an earlier peer claims that too."""


@dataclass
class Coordinator:
    """Asks the peers, and keeps track of those that are lost."""

    _connections: ConnectionSet
    _roll: RollCall
    peers: Sequence[Peer]
    deadlines: Deadlines
    _progress: Callable[[str], None]

    def __post_init__(self) -> None:
        self.lost: set[int] = set()
        self._by_connection = {peer.connection: peer for peer in self.peers}
        self._gone: set[Peer] = set()
        self._overdue: list[Overdue] = []
        self._awaited: Awaited = "verdict"
        self._waiting: dict[Connection, Peer] = {}
        self._one_question = threading.Lock()

    @property
    def roll(self) -> RollCall:
        """The roll call, with the nodes that were lost since."""
        return replace(self._roll, lost=tuple(sorted(self.lost)), overdue=tuple(self._overdue))

    def at_work(self) -> contextlib.AbstractContextManager[None]:
        """While the block runs, tell every node each second whom node 0 is waiting for."""
        return repeating(self._announce)

    def tell(self, peers: Iterable[Peer], message: object) -> None:
        """Send a message that has no answer."""
        encoded = encode(pack(message))
        for peer in peers:
            self._connections.send(peer.connection, encoded)

    def ask(
        self,
        questions: Mapping[Peer, object],
        kind: type[Answer],
        awaited: Awaited,
        seconds: float,
        on_news: Callable[[Mapping[Peer, Answer]], None] = lambda news: None,
    ) -> dict[Peer, Answer]:
        """Send each peer its question, unless that is None, and collect the answers of this `kind`.

        A peer is lost, and has no entry, if it hangs up, talks nonsense, falls quiet, or works for over `seconds`.
        `on_news` is called in every moment of the wait, with the answer that has just come, if any has.
        """
        with self._one_question:
            for peer, question in questions.items():
                if question is not None:
                    self._connections.send(peer.connection, pack(question))
            self._awaited = awaited
            self._waiting = {peer.connection: peer for peer in questions if peer not in self._gone}
            try:
                return self._collect(kind, seconds, on_news)
            finally:
                self._awaited, self._waiting = "verdict", {}

    def _collect(
        self, kind: type[Answer], seconds: float, on_news: Callable[[Mapping[Peer, Answer]], None]
    ) -> dict[Peer, Answer]:
        answers: dict[Peer, Answer] = {}
        started = next_relay = next_review = time.monotonic()
        last_word = dict.fromkeys(self._waiting, started)
        while self._waiting:
            connection, plain = self._connections.receive(TICK_SECONDS)
            message, now, news = unpack(plain), time.monotonic(), {}
            if connection in self._waiting and isinstance(message, kind):
                news[self._waiting.pop(connection)] = message
            elif connection in self._waiting and isinstance(message, Working):
                last_word[connection] = now
            elif connection in self._waiting and isinstance(message, Starting) and now > next_relay:
                next_relay = now + REPEAT_SECONDS
                self.tell(self._waiting.values(), message)
            elif connection in self._by_connection and message is None:
                self._lose(self._by_connection[connection])
            elif connection is not None and connection not in self._by_connection:
                self._connections.drop(connection)  # It was turned away, or connected as the roll call closed.
            is_late = now > started + seconds
            # What a peer said may still be in the queue, behind the reports of others.
            if is_late or (now > next_review and self._connections.is_drained()):
                next_review = now + 5 * TICK_SECONDS
                self._give_up_on_the_overdue(last_word, now - started, is_late)
            answers.update(news)
            on_news(news)
        return answers

    def _give_up_on_the_overdue(self, last_word: Mapping[Connection, float], waited: float, is_late: bool) -> None:
        for connection, peer in list(self._waiting.items()):
            is_quiet = time.monotonic() > last_word[connection] + self.deadlines.quiet
            if is_late or is_quiet:
                self._overdue.append(Overdue(peer.node, self._awaited, round(waited, 1), was_working=not is_quiet))
                self._lose(peer)

    def _lose(self, peer: Peer) -> None:
        self.lost.add(peer.node)
        self._gone.add(peer)
        self._waiting.pop(peer.connection, None)
        self._connections.drop(peer.connection)

    def _announce(self) -> None:
        nodes = sorted(peer.node for peer in list(self._waiting.values()))
        status = Status(self._awaited, "node", tuple(nodes), len(nodes))
        self._progress(status.describe())
        self.tell(self.peers, status)
