"""What a probe across nodes can see and do."""

from __future__ import annotations

from dataclasses import replace
from typing import Mapping, Sequence

from ddpdoctor.cluster.incoming import word
from ddpdoctor.cluster.starter import ClusterStarter
from ddpdoctor.cluster.transport.coordinator import Coordinator, Peer
from ddpdoctor.cluster.transport.deadlines import SHORT_ANSWER_SECONDS
from ddpdoctor.cluster.transport.messages import Dials, Examined, FindPort
from ddpdoctor.examine.examination import Examination
from ddpdoctor.model.facts import Unavailable
from ddpdoctor.model.nodes import Dial
from ddpdoctor.model.report import Report
from ddpdoctor.model.trial import Plan, Trial
from ddpdoctor.model.words import numbered
from ddpdoctor.plugins.context import ConnectedCluster, Node
from ddpdoctor.trial.conclude import conclude
from ddpdoctor.util.sockets import LOOPBACK, loopback_address


class Cluster(ConnectedCluster):
    """The nodes that answered, as the probes of the `cluster` scope see them."""

    def __init__(
        self,
        coordinator: Coordinator,
        examined: Mapping[Peer, Examined],
        reports: Mapping[Peer, Report],
        examination: Examination,
    ) -> None:
        self.nodes = [Node(peer.node, reports[peer], told.ranks) for peer, told in examined.items()]
        self.nodes.sort(key=lambda node: node.rank)
        self._coordinator = coordinator
        self.starter = ClusterStarter(coordinator, examined, examination.catalog.env_rules())
        self._examination = examination
        self._plan = examination.local_plan()
        self._kinds = sorted({f"{word(told.backend)} on {word(told.device)}" for told in examined.values()})
        self._peers = {peer.node: peer for peer in examined}

    def plan(self) -> Plan:
        unfit = [node.rank for node in self.nodes if not node.ranks]
        if self._examination.options.passive:
            raise Unavailable("not run in a passive examination")
        if not self._coordinator.roll.is_orderly:
            raise Unavailable("not run, since the roll call failed")
        if unfit or self._plan is None:
            raise Unavailable(f"not run, since the job's ranks did not pass on {numbered('node', unfit)} alone")
        if len(self._kinds) > 1:
            raise Unavailable(f"not run, since the nodes differ: {', '.join(self._kinds)}")
        return self._plan

    def dial(self, dials: Sequence[Dial]) -> list[Dial]:
        wanted: dict[Peer, list[Dial]] = {}
        for dial in filter(self._can_be_made, dials):
            port = self._peers[dial.target].hello.echo_port
            wanted.setdefault(self._peers[dial.source], []).append(replace(dial, port=port))
        questions = {peer: Dials(tuple(map(self._as_made, its))) for peer, its in wanted.items()}
        answers = self._coordinator.ask(questions, Dials, "dials", SHORT_ANSWER_SECONDS)
        # Of an answer, only the result is taken on trust.
        return [
            replace(asked, result=word(answered.result))
            for peer, answer in answers.items()
            for asked, answered in zip(wanted[peer], answer.dials)
            if asked.target not in self._coordinator.lost
        ]

    def _can_be_made(self, dial: Dial) -> bool:
        """Whether the connection can show anything. From another machine, a listener on loopback is out of reach."""
        source, target = (self._peers[node].hello for node in (dial.source, dial.target))
        return source.on_loopback or not target.on_loopback or loopback_address(dial.address) is not None

    def _as_made(self, dial: Dial) -> Dial:
        """The connection to make. Nodes that joined on loopback listen only there, whatever their addresses."""
        share_loopback = all(self._peers[node].hello.on_loopback for node in (dial.source, dial.target))
        return replace(dial, address=LOOPBACK) if share_loopback else dial

    def run_among(self, groups: Sequence[Sequence[int]], masters: Mapping[int, str]) -> list[Trial]:
        plan = self.plan()
        questions = {self._peers[group[0]]: FindPort() for group in groups}
        ports = self._coordinator.ask(questions, FindPort, "port", SHORT_ANSWER_SECONDS)
        self.plan()  # It raises if a node was lost meanwhile.
        endpoints = [(masters.get(group[0]), ports[self._peers[group[0]]].port) for group in groups]
        results = self.starter.run_groups(plan, groups, endpoints)
        self.plan()
        return [conclude(plan, ended, self._examination.catalog) for ended in results]
