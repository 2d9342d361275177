"""Node 0's part once the roll call is over: it gathers the reports, checks across nodes, and tells the result."""

from __future__ import annotations

from dataclasses import replace
from typing import Callable

from ddpdoctor.cluster.incoming import Incoming
from ddpdoctor.cluster.merge import merge
from ddpdoctor.cluster.outgoing import Outgoing
from ddpdoctor.cluster.peer_advice import SEE_ITS_OUTPUT
from ddpdoctor.cluster.starter import ClusterStarter
from ddpdoctor.cluster.transport.coordinator import Coordinator
from ddpdoctor.cluster.transport.deadlines import SHORT_ANSWER_SECONDS
from ddpdoctor.cluster.transport.messages import Done, Examine, Examined, Verdict
from ddpdoctor.cluster.transport.roll_call import Peer
from ddpdoctor.cluster.view import Cluster
from ddpdoctor.examine.examination import Examination
from ddpdoctor.model.report import Report

PARTING_SECONDS = 2.0
RANKS_SENT = 2
"""Of each trial, those most to blame."""


class Leader:
    """Takes the nodes that have a seat from their own examinations to one report."""

    def __init__(self, examination: Examination, coordinator: Coordinator, call_id: str) -> None:
        self._examination, self._coordinator, self._call_id = examination, coordinator, call_id
        self._others = coordinator.peers[1:]

    def run(self, finalize: Callable[[Report], Report], show: Callable[[Report], None]) -> Report:
        """Return the job's report, once every node has shown it."""
        coordinator = self._coordinator
        with coordinator.at_work():
            questions = {peer: Examine(peer.node, peer.alias_group) for peer in coordinator.peers}
            examined = coordinator.ask(questions, Examined, "examination", coordinator.deadlines.examination)
            reports = self._reports_in(examined)
            nodes = [(peer.node, reports[peer]) for peer in self._others if peer in reports]
            across = self._check_across(examined, reports)
            spans_nodes = bool(self._others) or not coordinator.roll.is_orderly
            own = self._examination.report()
            report = finalize(merge([(0, own), *nodes], across, self._examination.catalog, spans_nodes))
            coordinator.tell(self._others, self._verdict(report, own, _advisers(nodes)))
            try:
                show(report)
            finally:
                coordinator.ask(dict.fromkeys(self._others), Done, "parting", SHORT_ANSWER_SECONDS)
        coordinator.ask(dict.fromkeys(self._others, Done()), Done, "parting", PARTING_SECONDS)  # Each hangs up.
        return report

    def _reports_in(self, examined: dict[Peer, Examined]) -> dict[Peer, Report]:
        """Each node's report on itself. Only a node with the token may word it."""
        incoming = Incoming(self._examination.finish(), self._examination.case, self._examination.catalog)
        reports = {}
        for peer in filter(examined.__contains__, self._coordinator.peers):
            worded = examined[peer].report if peer.is_trusted else None
            reports[peer] = worded or incoming.node_report(examined[peer].results, self._call_id)
        return reports

    def _check_across(self, examined: dict[Peer, Examined], reports: dict[Peer, Report]) -> list[Report]:
        """The reports of the roll call's checks and, if there are distinct nodes to compare, of the cluster's."""
        coordinator, examination = self._coordinator, self._examination
        are_distinct = len({peer.node for peer in examined}) == len(examined)
        across = []
        if examined and are_distinct and (len(examined) > 1 or coordinator.roll.is_orderly):
            starter = ClusterStarter(coordinator, examined, examination.catalog.env_rules())
            cluster = Cluster(coordinator, examined, reports, starter, examination)
            across.append(examination.run_scope("cluster", cluster=cluster, starter=starter))
        # It is judged last, since a node can be lost at any time.
        return [examination.run_scope("roll-call", coordinator.roll), *across]

    def _verdict(self, report: Report, own: Report, advisers: tuple[int, ...]) -> Verdict:
        trials = tuple(replace(trial, ranks=trial.ranks[:RANKS_SENT]) for trial in report.trials)
        short = replace(report, facts={}, trials=trials)
        if all(peer.is_trusted for peer in self._others):
            return Verdict(short, advisers=advisers)
        return Verdict(results=Outgoing(own, 0, self._examination.catalog).results(short), advisers=advisers)


def _advisers(nodes: list[tuple[int, Report]]) -> tuple[int, ...]:
    """For each error and warning whose exact advice stayed on its nodes, the first of them."""
    first: dict[str, int] = {}
    for node, report in nodes:
        for finding in report.findings:
            if finding.severity != "info" and SEE_ITS_OUTPUT in finding.remedies:
                first.setdefault(finding.code, node)
    return tuple(sorted(set(first.values())))
