"""Has the doctors on a job's nodes pool what they see. They call the roll as a check does, on a port of their own.

Every node gets all the records and judges them itself, so no advice crosses the wire.
"""

from __future__ import annotations

import contextlib
import os
import socket
from dataclasses import dataclass, replace
from typing import Callable, Mapping

from ddpdoctor.cluster.transport.connector import Connector
from ddpdoctor.cluster.transport.coordinator import Coordinator
from ddpdoctor.cluster.transport.deadlines import Deadlines, repeating
from ddpdoctor.cluster.transport.handshake import job_digests, read_token
from ddpdoctor.cluster.transport.messages import Examine, Hello, RanksSeen, Working
from ddpdoctor.cluster.transport.roll_call import Credentials, RollCaller
from ddpdoctor.cluster.transport.uplink import Ended, Uplink
from ddpdoctor.cluster.transport.wire import ConnectionSet, room_for, with_small_segments
from ddpdoctor.launchers.environment import JOB_PORTS, job_from_env
from ddpdoctor.launchers.job_ids import job_ids
from ddpdoctor.model.errors import UsageError
from ddpdoctor.model.init_method import port_number
from ddpdoctor.model.job import STATIC_PORT, Job
from ddpdoctor.model.nodes import RollCall
from ddpdoctor.model.options import Options
from ddpdoctor.model.ranks import RankProcess, RankStates
from ddpdoctor.model.report import Report
from ddpdoctor.model.serialize import from_json, to_json
from ddpdoctor.output.redact import Redactor
from ddpdoctor.ranks.find.jobs import RunningJob
from ddpdoctor.ranks.merge import merge_ranks
from ddpdoctor.util.sockets import listen, loopback_address

PORT_OFFSET = 7919
ANSWER_SECONDS = 60.0
"""For a node to answer, beyond the time that it may watch."""


@dataclass(frozen=True)
class MeetingPoint:
    """Where a job's doctors meet, and this node's place among them."""

    host: str
    port: int
    leads: bool
    roll: RollCall
    seats: tuple[int, ...]
    node: int | None
    job_ids: Mapping[str, str]


def meeting_point_of(job: RunningJob, given: Job) -> MeetingPoint | None:
    """Work it out from the ranks' variables and the `given` flags. It is None if there is nobody to meet."""
    variables, processes = job.ranks[-1][0].variables, [*job.processes(), *job.missing()]
    if given.nnodes == 1 and len(processes) >= (job.world_size or 0):
        return None
    told = Job(master_addr=variables.get("MASTER_ADDR"), master_port=port_number(variables.get("MASTER_PORT", "")))
    with contextlib.suppress(UsageError):
        told = job_from_env(told, variables)
    host, ranks = given.master_addr or told.master_addr, tuple(who.rank for who in processes if who.rank is not None)
    node = given.node_rank if given.node_rank is not None else processes[0].node
    seats: tuple[int, ...]
    if given.nnodes > 1 and node is not None:
        roll, seats, leads = RollCall("node", given.nnodes), (node,), node == 0
    elif job.world_size and len(ranks) == len(processes):
        roll, seats, leads = RollCall("rank", job.world_size), ranks, 0 in ranks
    elif given.nnodes > 1:
        raise UsageError("this job's ranks don't show which node this is; give each node its --node-rank")
    else:
        return None
    if host is None and given.nnodes > 1:
        raise UsageError("this job's ranks don't show where its first node is; give every node --master-addr")
    if host is None:
        return None
    port = given.master_port
    if port in (None, told.master_port):  # The job has that one.
        port = JOB_PORTS[((told.master_port or STATIC_PORT) + PORT_OFFSET) % len(JOB_PORTS)]
    # The doctors connect past the launcher's store, so that store keeps no other job's doctor out.
    across_nodes = replace(
        told, master_addr=host, nnodes=max(2, told.nnodes, given.nnodes), launcher_serves_store=False
    )
    ids = job_ids(across_nodes, variables)
    if "MASTER_PORT" in variables:
        ids["MASTER_PORT"] = variables["MASTER_PORT"]
    return MeetingPoint(host, port or 0, leads, roll, seats, node, ids)


@dataclass
class Meeting:
    """One meeting. `look` gives this node's records, and may take up to `watch_seconds`."""

    point: MeetingPoint
    look: Callable[[], RankStates]
    join_seconds: float
    watch_seconds: float
    progress: Callable[[str], None] = lambda activity: None
    trouble: str = ""
    """Why the other nodes could not be met, where that is known."""
    has_followed: bool = False

    def __post_init__(self) -> None:
        self._credentials = Credentials(read_token(os.environ), self.point.job_ids, socket.gethostname())
        self._deadlines = Deadlines.of(Options(join_timeout=self.join_seconds))

    def hold(self) -> RankStates:
        """Return the records of all nodes that came, which are at least this node's."""
        own: list[RankStates] = []

        def look_once() -> RankStates:
            own[:] = own or [self.look()]
            return own[0]

        with ConnectionSet() as connections:
            leads = self.point.leads and self._listen(connections)
            everyones = self._lead(connections, look_once) if leads else self._follow(connections, look_once)
        if everyones is None:
            return look_once()
        return replace(everyones, pid=own[0].pid, slurm_job=own[0].slurm_job, nnodes=own[0].nnodes)

    def with_its_trouble(self, report: Report) -> Report:
        """The report, which says why the other nodes could not be met if that is known."""
        because = [f"the other nodes, since {self.trouble}"] if self.trouble else []
        return replace(report, untested=(*report.untested, *because))

    def _listen(self, connections: ConnectionSet) -> bool:
        """Take the port. If it is taken, another doctor on this node may be leading."""
        with contextlib.suppress(OSError):
            connections.listen(with_small_segments(listen(self.point.port, loopback_address(self.point.host))))
            return True
        return False

    def _lead(self, connections: ConnectionSet, look: Callable[[], RankStates]) -> RankStates | None:
        caller = RollCaller(connections, self.point.roll, self._credentials, self._deadlines)
        own_end, callers_end = socket.socketpair()
        with room_for(self.point.roll.expected), ConnectionSet() as own_connections:
            Uplink.to_this_process(own_connections, own_end, caller.call_id).send(self._hello(caller.call_id))
            roll, (_, *peers) = caller.call(connections.attach(callers_end), self.progress)
        if roll.turned_away:
            self.trouble = f"a doctor was turned away ({roll.turned_away[0].reason})"
        if not peers:
            return None
        coordinator = Coordinator(connections, roll, peers, self._deadlines, self.progress)
        with coordinator.at_work():
            for peer in peers:
                coordinator.tell([peer], Examine(peer.node, peer.alias_group))
            own = self._shared(look(), 0)
            answers = coordinator.ask(dict.fromkeys(peers), RanksSeen, "examination", self._answer_seconds)
        parts = [own, *(answer.ranks for answer in answers.values())]
        everyones = merge_ranks(parts, roll.seat_name == "node" and len(parts) >= roll.expected)
        coordinator.tell(answers, RanksSeen(everyones))
        return everyones

    def _follow(self, connections: ConnectionSet, look: Callable[[], RankStates]) -> RankStates | None:
        self.progress(f"Waiting for the first node's doctor at {self.point.host}:{self.point.port}")
        with contextlib.closing(Connector(self.point.host, self.point.port)) as connector:
            connector.wait(self.join_seconds)
            if connector.reached is None:
                return None
            sock, greeting = connector.reached
            with contextlib.closing(Uplink(connections, sock, greeting.call_id, self._deadlines.quiet)) as uplink:
                try:
                    uplink.shake_hands(greeting, self._credentials)
                    uplink.send(self._hello(greeting.call_id))
                    return self._answer(uplink, look)
                except Ended as ended:
                    self.trouble = f"this doctor was turned away ({ended.refusal.reason})" if ended.refusal else ""
        return None

    def _answer(self, uplink: Uplink, look: Callable[[], RankStates]) -> RankStates:
        uplink.expect("roll-call", self.join_seconds + self._answer_seconds)
        while not isinstance(question := uplink.receive(), Examine):
            pass
        with repeating(lambda: uplink.send(Working())):
            uplink.send(RanksSeen(self._shared(look(), question.alias_group)))
        uplink.expect("verdict", 2 * self._answer_seconds)
        while not isinstance(verdict := uplink.receive(), RanksSeen):
            pass
        self.has_followed = True
        return verdict.ranks

    @property
    def _answer_seconds(self) -> float:
        return 2 * self.watch_seconds + ANSWER_SECONDS

    def _hello(self, call_id: str) -> Hello:
        point = self.point
        return Hello(point.seats, point.roll.expected, point.node, job_digests(call_id, point.job_ids))

    def _shared(self, states: RankStates, alias_group: int) -> RankStates:
        """This node's records as its peers get them: with its number, and redacted unless they hold the token."""
        node = alias_group if self.point.node is None else self.point.node
        numbered = tuple(
            replace(same, ranks=tuple(_on_node(who, node) for who in same.ranks)) for same in states.states
        )
        document = to_json(replace(states, states=numbered))
        if self._credentials.token is None:
            document = Redactor(document, alias_group).redact(document)
        return from_json(RankStates, document)


def _on_node(who: RankProcess, node: int) -> RankProcess:
    """Give a rank its node, unless only RAS has told of it."""
    if who.pid is None or who.node is not None:
        return who
    return replace(who, node=node, label=who.label and f"{who.label} of node {node}")
