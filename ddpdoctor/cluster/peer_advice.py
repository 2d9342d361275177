"""Writes the advice for a peer's finding on this node, so that no fix is in the words of a peer without the token."""

from __future__ import annotations

from dataclasses import replace
from typing import Iterable, Sequence

from ddpdoctor.cluster.transport.messages import may_be_asked
from ddpdoctor.cluster.transport.results import Found, Suggestion
from ddpdoctor.diagnosis.remedies import advise_safely, steps_for
from ddpdoctor.model.nodes import TOKEN_VARIABLE
from ddpdoctor.model.problem import Case, Finding
from ddpdoctor.model.remedy import Remedy
from ddpdoctor.model.words import numbered
from ddpdoctor.plugins.catalog import Catalog
from ddpdoctor.plugins.variables import EnvRules

SEE_ITS_OUTPUT = Remedy(
    f"read the doctor's output there for the exact steps. With the same {TOKEN_VARIABLE} on every node, "
    "they are shown here too."
)


def on_nodes(nodes: Sequence[int], remedy: Remedy) -> Remedy:
    """The remedy, marked as being for these nodes only."""
    return replace(remedy, summary=f"on {numbered('node', nodes)}: {remedy.summary}", nodes=tuple(nodes))


def words_of(finding: Finding) -> tuple[str, ...]:
    """The summary and then the evidence, as the node that made the finding wrote them."""
    return finding.evidence if finding.is_quotation else (finding.summary, *finding.evidence)


def suggestions_in(finding: Finding, rules: EnvRules) -> tuple[Suggestion, ...]:
    """The part of a finding's remedies that may pass between nodes."""
    return tuple(
        Suggestion(remedy.change, remedy.kind, remedy.proof == "passed", remedy.nodes)
        for remedy in finding.remedies
        if remedy.change and remedy.proof != "failed" and may_be_asked(remedy.change, rules)
    )


class PeerAdvice:
    """Takes nothing from a peer but a Change that peers may ask for, whether it was proved, and numbers of nodes."""

    def __init__(self, case: Case, catalog: Catalog) -> None:
        self._case, self._catalog, self._rules = case, catalog, catalog.env_rules()
        self._general: dict[str, tuple[Remedy, ...]] = {}

    def for_a_node(self, found: Found) -> tuple[Remedy, ...]:
        """The remedies for what another node found on itself."""
        remedies = (self._remedy(suggestion, of_one_node=True) for suggestion in self._allowed(found))
        return tuple(remedies) or self._in_general(found)

    def for_the_job(self, found: Found, node: int, own: Sequence[Finding]) -> tuple[Remedy, ...]:
        """The remedies for a finding of node 0's report. `own` are this node's findings of the same problem."""
        own_remedies = [remedy for finding in own for remedy in finding.remedies]
        own_changes = [remedy.change for remedy in own_remedies]
        remedies = [on_nodes([node], remedy) for remedy in own_remedies]
        for suggestion in self._allowed(found):
            if suggestion.change not in own_changes:
                remedy = self._remedy(suggestion, of_one_node=bool(suggestion.nodes))
                remedies.append(on_nodes(suggestion.nodes, remedy) if suggestion.nodes else remedy)
        if own or remedies:
            return tuple(remedies)
        general = self._in_general(found)
        return tuple(on_nodes(found.steps_are_on, remedy) if remedy is SEE_ITS_OUTPUT else remedy for remedy in general)

    def _allowed(self, found: Found) -> Iterable[Suggestion]:
        return (told for told in found.suggestions if told.change and may_be_asked(told.change, self._rules))

    def _remedy(self, suggestion: Suggestion, of_one_node: bool) -> Remedy:
        steps = tuple(steps_for(suggestion.change, replace(self._case, of_one_node=of_one_node)))
        commands = tuple(line for step in steps for line in step.commands)
        remedy = Remedy("make this change.", suggestion.kind, suggestion.change, steps, commands=commands)
        if suggestion.is_proved:
            return replace(remedy, proof="passed", proof_detail="as the other node reports")
        return remedy

    def _in_general(self, found: Found) -> tuple[Remedy, ...]:
        """What this node's catalog advises without knowing the other machine, and where the rest is."""
        if not found.steps_are_on:
            return ()
        if found.code not in self._general:
            self._general[found.code] = self._from_the_catalog(found.code)
        return self._general[found.code]

    def _from_the_catalog(self, code: str) -> tuple[Remedy, ...]:
        problem = self._catalog.problem(code)
        if problem is None:
            return (SEE_ITS_OUTPUT,)
        case = Case(self._case.shell, self._case.system, job=self._case.job)
        remedies = advise_safely(problem.info(""), case, []).remedies
        if not callable(problem.remedies):
            return remedies
        # Steps that are worked out without the facts of that machine may not work on it.
        return (*(Remedy(remedy.summary, remedy.kind) for remedy in remedies if not remedy.guess), SEE_ITS_OUTPUT)
