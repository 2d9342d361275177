"""Makes a report from a peer without the token safe to show: its words become quotations, its advice this node's."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any, Iterable, Mapping

from ddpdoctor.cluster.peer_advice import PeerAdvice
from ddpdoctor.cluster.transport.handshake import digest
from ddpdoctor.cluster.transport.messages import PLAIN_VALUE, Examined, may_be_asked
from ddpdoctor.model.facts import Section
from ddpdoctor.model.nodes import RollCall
from ddpdoctor.model.problem import Case, Finding
from ddpdoctor.model.report import CheckResult, Configuration, Report, Subject
from ddpdoctor.model.trial import Rank, Trial
from ddpdoctor.plugins.catalog import Catalog
from ddpdoctor.plugins.declare import Probe

QUOTED = "Another node's doctor reports:"
"""The summary of a peer's finding. The peer's own is the first line of its evidence."""
NO_TRIAL_ACROSS_NODES = "an all-reduce across nodes"
MAX_QUOTE_LENGTH = 200
WORD = re.compile(r"\w[\w.:,+-]{0,79}", re.ASCII)
LABEL = re.compile(r"\w[\w.-]{0,79}(?: [\w.-]{1,20}){0,2}", re.ASCII)


def word(text: str) -> str:
    """A name from a fixed vocabulary, such as a stage or a backend, or "unknown" if `text` is more than a word."""
    return text if WORD.fullmatch(text) else "unknown"


def vetted_rank(rank: Rank) -> Rank:
    """A peer's rank. Its error and stack are only ever shown as evidence."""
    notes = {name: word(value) if isinstance(value, str) else value for name, value in rank.notes.items()}
    return replace(rank, stage=word(rank.stage), notes=notes)


def wording(finding: Finding) -> str:
    """What the node that found this said of it."""
    return finding.evidence[0] if finding.summary == QUOTED else finding.summary


class Incoming:
    """Vets the reports of peers against this node's own report and catalog."""

    def __init__(self, own: Report, case: Case, catalog: Catalog) -> None:
        self._own, self._job, self._catalog = own, case.job, catalog
        self._rules = catalog.env_rules()
        self._advice = PeerAdvice(case, catalog)
        self._sections: dict[str, type[Section]] = {probe.id: probe.section for probe in catalog.of(Probe)}
        self._titles = {RollCall.section_title, *(section.section_title for section in self._sections.values())}
        self._own_words = {
            *("", "env://", NO_TRIAL_ACROSS_NODES, *RollCall("node", 1).untested(), *own.untested),
            *(check.detail for check in own.checks),
            *(subject.detail for subject in own.subjects),
        }
        self._shown_by_digest: dict[str, dict[str, str]] = {}

    def examined(self, examined: Examined, call_id: str) -> Examined:
        """On node 0, another node's report on itself."""
        report = replace(
            self._report(examined.report),
            findings=tuple(map(self._finding_of_a_node, examined.report.findings)),
            key_facts=self._key_facts(examined, call_id),
            facts={id: section for id, section in examined.report.facts.items() if self._is_usable(id, section)},
        )
        backend, _, device = examined.runs_on.partition(" on ")
        runs_on = f"{word(backend)} on {word(device)}" if examined.runs_on else ""
        return replace(examined, report=report, runs_on=runs_on)

    def verdict(self, verdict: Report, node: int) -> Report:
        """On another node, node 0's report on the job. The findings that are this node's own are shown in full."""
        own, report = self._own, self._report(verdict)
        known = {*own.tested, *(each for trial in report.trials for each in trial.tested())}
        is_usable = verdict.backend in (None, "gloo", "nccl", own.backend, self._job.backend)
        return replace(
            report,
            tool=own.tool,
            schema_version=own.schema_version,
            findings=tuple(self._finding_of_the_job(finding, node) for finding in verdict.findings),
            headline=(*own.headline, f"node {node}"),
            tables=own.tables,
            key_facts=own.key_facts,
            tested=tuple(each for each in verdict.tested if each in known),
            working=self._working(verdict.working, report.trials),
            backend=verdict.backend if is_usable else own.backend,
            # No Change to the init method is tried across nodes, so it is the job's own.
            init_method=verdict.init_method and (self._job.init_method or "env://"),
        )

    def _report(self, report: Report) -> Report:
        """The parts that are vetted alike in both directions."""
        trials = [each for each in report.trials if not each.change or may_be_asked(each.change, self._rules)]
        return replace(
            report,
            checks=tuple(CheckResult(word(each.id), each.status, self._quoted(each.detail)) for each in report.checks),
            subjects=tuple(
                Subject(each.title, each.status, self._quoted(each.detail))
                for each in report.subjects
                if each.title in self._titles
            ),
            trials=tuple(map(self._trial, trials)),
            untested=tuple(map(self._quoted, report.untested)),
            ignored=tuple(map(word, report.ignored)),
        )

    def _quoted(self, text: str) -> str:
        """The text as one short line in quotes, unless this node says the very same."""
        if text in self._own_words or WORD.fullmatch(text):
            return text
        return '"' + " ".join(text.replace('"', "'").split())[:MAX_QUOTE_LENGTH] + '"'

    def _trial(self, trial: Trial) -> Trial:
        return replace(
            trial,
            backend=word(trial.backend),
            device=word(trial.device),
            launcher=word(trial.launcher),
            failed_stage=trial.failed_stage and word(trial.failed_stage),
            init_method=self._quoted(trial.init_method),
            rendezvous=trial.rendezvous and word(trial.rendezvous),
            earlier_failure=self._quoted(trial.earlier_failure),
            ranks=tuple(map(vetted_rank, trial.ranks)),
        )

    def _working(self, working: Configuration | None, trials: Iterable[Trial]) -> Configuration | None:
        """What is known to work, described from the trial that showed it."""
        if working is None:
            return None
        proofs = [trial for trial in trials if trial.passed and trial.change == working.change]
        return Configuration(proofs[-1].setup(), proofs[-1].launcher, proofs[-1].change) if proofs else None

    def _finding_of_a_node(self, finding: Finding) -> Finding:
        """If this node has found the very same, its own finding speaks for both."""
        for own in self._own.findings:
            is_alike = (own.code, own.severity, own.summary) == (finding.code, finding.severity, finding.summary)
            if is_alike and self._advice.changes_in(own) == self._advice.changes_in(finding):
                return replace(own, location=None)
        return replace(self._as_quotation(finding), remedies=self._advice.for_a_node(finding))

    def _finding_of_the_job(self, finding: Finding, node: int) -> Finding:
        own = [each for each in self._own.findings if each.code == finding.code and node in finding.nodes]
        quotation = self._as_quotation(finding)
        remedies = self._advice.for_the_job(finding, node, own)
        if not own:
            return replace(quotation, remedies=remedies)
        in_full = replace(own[0], severity=finding.severity, nodes=finding.nodes, ranks=finding.ranks)
        others = [each for each in quotation.evidence if each not in (QUOTED, in_full.summary)]
        return replace(in_full, remedies=remedies).adding(*(each.summary for each in own[1:]), *others)

    def _as_quotation(self, finding: Finding) -> Finding:
        problem = self._catalog.problem(finding.code)
        said = finding.evidence if finding.summary == QUOTED and finding.evidence else None
        return Finding(
            code=word(finding.code),
            severity=finding.severity,
            summary=QUOTED,
            title=problem.title if problem else "A problem that this node's doctor doesn't know",
            why=problem.why if problem else "",
            evidence=said or (finding.summary, *finding.evidence),
            nodes=finding.nodes,
            ranks=finding.ranks,
            stage=finding.stage and word(finding.stage),
            caveat=problem.caveat if problem else None,
        )

    def _key_facts(self, examined: Examined, call_id: str) -> dict[str, str]:
        """Key facts that are equal between any two nodes if, and only if, their true values are."""
        comparable = {}
        for label, shown in examined.report.key_facts.items():
            own = self._own.key_facts.get(label)
            first = {} if own is None else {digest(call_id, label, own): own}
            known = self._shown_by_digest.setdefault(label, first)
            true = examined.digests.get(label) or digest(call_id, label, shown)
            if true not in known:
                known[true] = f"{shown} (value {len(known) + 1})" if shown in known.values() else shown
            is_readable = own is not None or LABEL.fullmatch(label)
            comparable[label if is_readable else f"fact {digest(call_id, label)[:6]}"] = known[true]
        return comparable

    def _is_usable(self, section_id: str, section: Any) -> bool:
        """Whether the fields that came unredacted, and can end up in a command as values, are plain."""
        needed = self._sections[section_id].needed_by_peers if section_id in self._sections else ()
        if not needed:
            return section_id != "node"  # The merged report puts the node's number there.
        return isinstance(section, Mapping) and all(PLAIN_VALUE.fullmatch(str(section.get(name))) for name in needed)
