"""How the nodes find each other: on the master port or, where a launcher serves that, through its store."""

from __future__ import annotations

import contextlib
import socket
import threading
import time
from typing import Callable, Iterator

from ddpdoctor.cluster.transport.messages import Greeting, unpack
from ddpdoctor.cluster.transport.wire import SILENCE_SECONDS, decode, with_small_segments
from ddpdoctor.model.job import Job
from ddpdoctor.model.nodes import CutOff
from ddpdoctor.model.trial import Call
from ddpdoctor.process.target import TargetPython, inside_file
from ddpdoctor.util.sockets import LOOPBACK, classify

CONNECT_SECONDS = 3.0
GREETING_SECONDS = 5.0
RETRY_SECONDS = 0.25
MAX_GREETING_BYTES = 256


class Connector:
    """Connects to node 0 until it greets. That happens in a thread, since looking a name up can block for long."""

    def __init__(self, host: str, port: int) -> None:
        self.failure: CutOff = "unresolved"
        """How the last attempt ended."""
        self.reached: tuple[socket.socket, Greeting] | None = None
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._keep_connecting, args=(host, port), daemon=True)
        self._thread.start()

    def wait(self, timeout: float) -> None:
        """Wait until node 0 has greeted, or for `timeout` seconds."""
        deadline = time.monotonic() + timeout
        while not self._ended.wait(0.05) and time.monotonic() < deadline:
            pass

    def close(self) -> None:
        """Stop connecting, and hang up."""
        self._ended.set()
        if self.reached:
            self.reached[0].close()

    def _keep_connecting(self, host: str, port: int) -> None:
        while not self._ended.is_set():
            try:
                for family, kind, _, _, address in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM):
                    if self._greeted(with_small_segments(socket.socket(family, kind)), address):
                        self._ended.set()
                        return
            except (OSError, UnicodeError):
                self.failure = "unresolved"
            self._ended.wait(RETRY_SECONDS)

    def _greeted(self, connection: socket.socket, address: tuple[object, ...]) -> bool:
        try:
            connection.settimeout(CONNECT_SECONDS)
            if self.failure == "unresolved":
                self.failure = "timed-out"
            connection.connect(address)
        except OSError as error:
            self.failure = classify(error)
            connection.close()
            return False
        self.failure = "silent"
        with contextlib.suppress(OSError), connection.makefile("rb", buffering=0) as stream:
            connection.settimeout(GREETING_SECONDS)
            greeting = unpack(decode(stream.readline(MAX_GREETING_BYTES)))
            if isinstance(greeting, Greeting) and not self._ended.is_set():
                self.reached = connection, greeting
                return True
        connection.close()
        return False


@contextlib.contextmanager
def relay(target: TargetPython, job: Job, function: str, *arguments: object) -> Iterator[Callable[[], int | None]]:
    """Run a function of inside/relay.py, and give a way to ask for the loopback port that it serves."""
    # Once the nodes have joined, heartbeats pass through the store. The doctor gives up first, and says on whom.
    seconds = target.options.join_timeout + 2 * SILENCE_SECONDS
    call = Call(inside_file("relay.py"), function, (job.master_addr, job.master_port, seconds, LOOPBACK, *arguments))
    timeouts = {"": target.options.join_timeout, "import": target.options.stage_timeout("import")}
    child = target.start(call, {}, timeouts)

    def port() -> int | None:
        child.wait(timeouts, until="port")
        return child.told.get("port")

    try:
        yield port
    finally:
        child.kill()
