"""Proves remedies: the trial has to fail without a remedy's Change and pass with it, in new processes."""

from __future__ import annotations

from dataclasses import replace
from typing import Callable, Iterator, Sequence

from ddpdoctor.model.launcher import NO_LAUNCHER
from ddpdoctor.model.problem import Finding
from ddpdoctor.model.remedy import Change, Remedy
from ddpdoctor.model.signature import Tier
from ddpdoctor.model.trial import Plan, Trial, stage_order
from ddpdoctor.trial.runner import NotTried

MAX_TRIALS = 16
MAX_FAULTS_AT_ONCE = 4


class Prover:
    """Tries the remedies of findings, starting from the job's own trial, `baseline`.

    `run` runs a trial, `diagnose` gives a trial's errors, and remedies whose Change passes `prefer` are tried first.
    `run_for_a_patch` runs the trials that prove a patch, which no budget cuts short: the job may not start without it.
    """

    def __init__(
        self,
        baseline: Trial,
        findings: Sequence[Finding],
        run: Callable[[Plan], Trial],
        diagnose: Callable[[Trial], list[Finding]],
        prefer: Callable[[Change], bool] = bool,
        run_for_a_patch: Callable[[Plan], Trial] | None = None,
    ) -> None:
        self.findings = list(findings)
        """Up to date after every trial, so that an interruption loses nothing."""
        self.working: Trial | None = baseline if baseline.passed else None
        self._baseline = baseline
        self._trials = [baseline]
        self._run = self._run_within_budget = run
        self._run_for_a_patch = run_for_a_patch or run
        self._diagnose = diagnose
        self._prefer = prefer

    def prove(self) -> None:
        """Try each finding's remedies until one passes. `findings` and `working` hold the result."""
        index = 0
        while index < len(self.findings):  # Faults that were hidden behind others are added on the way.
            finding = self.findings[index]
            # Any other warning is about something that a trial doesn't meet.
            if finding.severity == "error" or (finding.severity == "warning" and finding.stage):
                self._prove_finding(index)
            index += 1

    def _prove_finding(self, index: int) -> None:
        remedies = list(self.findings[index].remedies)
        for position, remedy in sorted(enumerate(remedies), key=lambda each: self._comes_later(each[1])):
            if not remedy.change or any(done.proof == "passed" and done.when == remedy.when for done in remedies):
                continue
            self._run = self._run_for_a_patch if remedy.change.patches else self._run_within_budget
            try:
                remedies[position] = self._try(remedy, remedy.change, self.findings[index])
            except NotTried as reason:
                remedies[position] = replace(remedy, proof_detail=str(reason))
            self.findings[index] = replace(self.findings[index], remedies=tuple(remedies))
        self.findings[index] = self._dismissed_if_absent(self.findings[index])

    def _comes_later(self, remedy: Remedy) -> bool:
        return not (remedy.change and self._prefer(remedy.change))

    def _dismissed_if_absent(self, finding: Finding) -> Finding:
        """Turn a warning about how the job might be run into a note, if running it so passed."""
        conditions = [remedy.when for remedy in finding.remedies if remedy.change]
        if finding.severity == "warning" and conditions and all(conditions):
            trials = [self._known(self._base_plan(when)) for when in conditions]
            if all(trial and trial.passed for trial in trials):
                return replace(finding, severity="info", remedies=()).adding(
                    f"The trial passed {conditions[0].describe()}, so this may not affect you."
                )
        return finding

    def _base_plan(self, when: Change) -> Plan:
        """The plan to try a remedy on. A variant starts from what works, so that only its own fault is left."""
        start: Plan = (self.working if when and self.working else self._baseline).plan
        return start + when

    def _try(self, remedy: Remedy, change: Change, finding: Finding) -> Remedy:
        """The remedy with its proof, and with whatever else had to change for the trial to pass."""
        base_plan = self._base_plan(remedy.when)
        # While the job itself can't be made to work, a variant of it would fail whatever the remedy is worth.
        if base_plan + change == base_plan or (remedy.when and self.working is None) or self._trial(base_plan).passed:
            return remedy
        known = self.working.change if self.working and not remedy.when else None
        if known is not None and known + change == known:  # It is part of what works.
            return self._confirmed(remedy, base_plan, change, known)
        for combined in self._completions(base_plan, change, {finding.code}, remedy.guess):
            return self._confirmed(remedy, base_plan, change, combined)
        return self._unproved(remedy, base_plan, change)

    def _unproved(self, remedy: Remedy, base_plan: Plan, change: Change) -> Remedy:
        """A remedy with which no trial passed. It has failed, unless it got the trial to a later stage."""
        before, after = self._trial(base_plan), self._trial(base_plan + change)
        reached = [stage_order(trial.failed_stage, base_plan.extra_stages) for trial in (before, after)]
        if reached[1] > reached[0] and not remedy.guess:
            return replace(remedy, proof_detail=f"the trial got further with it, and then {after.result()}")
        return replace(remedy, proof="failed", proof_detail=after.summary())

    def _confirmed(self, remedy: Remedy, base_plan: Plan, change: Change, combined: Change) -> Remedy:
        """A remedy whose `change` is part of `combined`, which passes. It is proved if the rest alone fails."""
        # A guess that seems to help may only have met a fault that comes and goes.
        without = self._trial(base_plan + (combined - change), again=remedy.guess)
        if without.passed:
            return replace(remedy, guess=False, proof_detail="the trial then passed without it too")
        passed = self._trial(base_plan + combined)
        if remedy.when and self.working:
            combined = (self.working.change or Change()) + combined
        self.working = self.working or passed
        launcher = ", no launcher" if passed.launcher == NO_LAUNCHER else ""
        together = f", together with {(combined - change).describe()}" if combined - change else ""
        return replace(remedy, proof="passed", change=combined, proof_detail=f"{passed.setup()}{launcher}{together}")

    def _completions(self, base_plan: Plan, change: Change, fixed_codes: set[str], guess: bool) -> Iterator[Change]:
        """Yield `change` if it is enough, or else with the remedies for whatever stands in its way next."""
        trial = self._trial(base_plan + change)
        if trial.passed:
            yield change
        elif len(fixed_codes) < MAX_FAULTS_AT_ONCE:
            for obstacle in self._obstacles(trial, fixed_codes, guess):
                for remedy in sorted(obstacle.remedies, key=self._comes_later):
                    # What the first Change set must stand, or it would get the credit for another's work.
                    addition = (remedy.change or Change()) - change
                    if addition and not remedy.guess and base_plan + remedy.when == base_plan:
                        yield from self._completions(base_plan, change + addition, fixed_codes | {obstacle.code}, guess)

    def _obstacles(self, trial: Trial, fixed_codes: set[str], guess: bool) -> list[Finding]:
        """The faults that a failed trial shows besides those fixed. None if it still shows one of those."""
        # What a check has seen comes with better remedies than what an error message suggests.
        known = {finding.code: finding for finding in reversed(self.findings)}
        causes = [finding for finding in self._diagnose(trial) if finding.tier == Tier.CAUSE]
        shown = [replace(known.get(finding.code, finding), severity="error") for finding in causes]
        if any(finding.code in fixed_codes for finding in shown):
            return []
        errors = {code: finding for code, finding in known.items() if finding.severity == "error"}
        # A guess can run into a fault that the job itself never would.
        for hidden in [] if guess else shown:
            if hidden.code not in errors:
                self._reveal(hidden.adding(f"It shows with {trial.plan.change.describe()}."))
        predicted = [error for error in errors.values() if error.stage == trial.failed_stage]
        return [
            *shown,
            *(error for error in predicted if error.code not in {*fixed_codes, *(each.code for each in shown)}),
        ]

    def _reveal(self, hidden: Finding) -> None:
        """Add a finding that showed only once another fault was cured."""
        if self._baseline.passed:
            hidden = replace(hidden, severity="warning")
        if all((hidden.code, hidden.severity) != (known.code, known.severity) for known in self.findings):
            self.findings.append(hidden)

    def _known(self, plan: Plan) -> Trial | None:
        return next((trial for trial in self._trials if trial.plan == plan), None)

    def _trial(self, plan: Plan, again: bool = False) -> Trial:
        """The trial of a plan, which is run only once unless `again`."""
        trial = None if again else self._known(plan)
        if trial is None:
            if len(self._trials) > MAX_TRIALS:
                raise NotTried(f"{MAX_TRIALS} trials are the most that one examination runs")
            trial = self._run(plan)
            self._trials.append(trial)
        return trial
