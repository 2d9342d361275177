"""When the trial fails on GPUs for no known reason: smaller trials that find the transport, GPU or link at fault."""

from __future__ import annotations

import time
from dataclasses import dataclass, replace
from typing import Callable, Iterator, Sequence

from ddpdoctor import (
    Case,
    Change,
    Context,
    EnvVar,
    Facts,
    Interpreter,
    Match,
    Options,
    Plan,
    Section,
    Shell,
    Table,
    Tier,
    Trial,
    Unavailable,
    count,
    numbered,
    probe,
)

from ..facts.nccl_config import NcclSettings, is_before, nccl_release
from ..facts.nvml import Gpus, read_inventory
from ..facts.placement import Placement
from ..facts.rdma import RDMA_OFF, Rdma
from ..facts.torch_devices import Device
from ..gpu.hardware import signs_of_damage
from ..gpu.interconnect import FIRST_NCCL_WITH_CUMEM, FIRST_NCCL_WITH_CUMEM_HOST
from ..inside.deep import disjoint_pairs
from .bandwidth import LOADER_STAGE

FIRST_STAGES = ("device", "process-group", "all-reduce")
SECONDS_PER_STAGE = 25.0
"""The trial has had its full time already. This is still enough for NCCL to connect eight GPUs."""
SWITCHES = {
    "NCCL_CUMEM_HOST_ENABLE": Change(env={"NCCL_CUMEM_HOST_ENABLE": "0"}),
    "NCCL_CUMEM_ENABLE": Change(env={"NCCL_CUMEM_ENABLE": "0"}),
    "NCCL_P2P_DISABLE": Change(env={"NCCL_P2P_DISABLE": "1"}),
    "NCCL_NVLS_ENABLE": Change(env={"NCCL_NVLS_ENABLE": "0"}),
    "NCCL_SHM_DISABLE": Change(env={"NCCL_SHM_DISABLE": "1"}),
    "NCCL_IB_DISABLE": Change(env=RDMA_OFF),
}
"""In the order in which they are tried. The first two cost no transport."""
SWITCH_VARIABLES = EnvVar("|".join(name for change in SWITCHES.values() for name in change.env), peers_may_set=True)
FIRST_CAPABILITY_WITH_NVLS = (9, 0)


@dataclass(frozen=True)
class Attempt:
    """One trial of the search, and its result."""

    what: str
    passed: bool
    result: str
    devices: tuple[int, ...] = ()
    """Empty for all of them."""


@dataclass(frozen=True)
class Search(Section, id="search", order=63):
    """What the search tried, and what it found."""

    attempts: tuple[Attempt, ...] = ()
    switch: str | None = None
    """The key of the one switch with which the trial passes."""
    gloo_passes: bool = False
    bad_gpus: tuple[int, ...] = ()
    """By the trial's device index, as is `bad_pair`."""
    bad_pair: tuple[int, ...] = ()
    new_damage: tuple[tuple[int, str], ...] = ()
    """What NVML showed after a hang and not before, by its index."""
    ended: str = ""
    """Why the search stopped early."""

    def tables(self) -> Iterator[Table]:
        shown = (attempt for attempt in self.attempts if not (attempt.passed and len(attempt.devices) == 2))
        rows = [(attempt.what, attempt.result) for attempt in shown]
        passed = len(self.attempts) - len(rows)
        if passed:
            rows.append((count(passed, "other pair"), "sums correct"))
        if self.ended:
            rows.append(("no more", self.ended))
        if rows:
            yield Table("The search for the fault", ("Tried", "Result"), tuple(rows))


class Stop(Exception):
    """Further trials would take too long, or show nothing."""


class Bisector:
    """Narrows a failed trial down to a transport, a GPU or a link, with smaller trials.

    `run` runs a trial, and `new_damage` reads the GPUs again.
    """

    def __init__(
        self,
        failed: Trial,
        cards: Sequence[Device],
        run: Callable[[Plan], Trial],
        new_damage: Callable[[], tuple[tuple[int, str], ...]],
        options: Options,
    ) -> None:
        self.found = Search()
        self._failed, self._cards, self._run, self._new_damage = failed, cards, run, new_damage
        self._deadline = time.monotonic() + options.budget
        self._stage_timeouts = _stage_timeouts(options)
        extras = failed.plan.extras if failed.failed_stage in failed.plan.extra_stages else ()
        self._plan: Plan = replace(failed.plan, extras=extras)

    def search(self, switches: Sequence[str], tries_gloo: bool) -> Search:
        """Run the search. `switches` are the keys of SWITCHES that are worth trying."""
        try:
            self._after(self._failed)
            if self._failed.failed_stage == "device":
                self._try_each_alone()
            else:
                self._try_transports(switches, tries_gloo)
                self._try_pairs()
        except Stop as reason:
            self.found = replace(self.found, ended=str(reason))
        return self.found

    def _try_each_alone(self) -> None:
        bad = tuple(index for index in range(len(self._cards)) if not self._passes_on(index))
        self.found = replace(self.found, bad_gpus=bad if len(bad) < len(self._cards) else ())

    def _try_transports(self, switches: Sequence[str], tries_gloo: bool) -> None:
        switch = next((name for name in switches if self._passes_with(SWITCHES[name])), None)
        if switch and self._passes(self._plan, "as it was"):
            raise Stop("the fault comes and goes")
        self.found = replace(self.found, switch=switch)
        if tries_gloo and not switch and self._passes_with(Change(backend="gloo")):
            self.found = replace(self.found, gloo_passes=True)

    def _try_pairs(self) -> None:
        """Find a pair that fails, and then whether one of its GPUs or their link is at fault."""
        everyone = range(len(self._cards))
        pairs = [pair for disjoint in disjoint_pairs(len(everyone)) for pair in disjoint if len(everyone) > 2]
        bad = next((pair for pair in pairs if not self._passes_on(*pair)), None)
        if bad is None:
            return
        guilty = self._gpus_at_fault(bad)
        # One pair of many that fail, such as all those between two CPUs, would otherwise get the blame.
        if not self._passes_on(*set(everyone).difference(guilty or bad[1:])):
            raise Stop("more than one GPU or link fails")
        self.found = replace(self.found, bad_gpus=guilty, bad_pair=() if guilty else bad)

    def _gpus_at_fault(self, pair: tuple[int, ...]) -> tuple[int, ...]:
        """Return the GPUs of a failed pair that fail with a third GPU too. With none, their link is at fault.

        It takes pairs that pass to tell a bad GPU from a bad link, and from a fault of the whole machine.
        """
        others = [index for index in range(len(self._cards)) if index not in pair]
        if len(others) > 1 and not self._passes_on(*others[:2]):
            raise Stop("pairs with no GPU in common fail")
        guilty = tuple(index for index in pair if not self._passes_on(index, others[0]))
        if len(guilty) == 2 and len(others) == 1:
            raise Stop("every pair fails")
        if not guilty and self._passes(replace(self._plan, device_indexes=pair), f"{self._name(pair)} again"):
            raise Stop("the fault comes and goes")
        return guilty

    def _name(self, indexes: Sequence[int]) -> str:
        gpus = numbered("GPU", (self._cards[index].number for index in indexes))
        return f"{gpus} alone" if len(indexes) == 1 else gpus

    def _passes_on(self, *indexes: int) -> bool:
        group = tuple(sorted(indexes))
        known = next((attempt for attempt in self.found.attempts if attempt.devices == group), None)
        return known.passed if known else self._passes(replace(self._plan, device_indexes=group), self._name(group))

    def _passes_with(self, change: Change) -> bool:
        return self._passes(self._plan + change, change.describe())

    def _passes(self, plan: Plan, what: str) -> bool:
        if time.monotonic() > self._deadline:
            raise Stop("--budget ran out")
        trial = self._run(replace(plan, stage_timeouts=self._stage_timeouts))
        devices = plan.device_indexes if plan.device_indexes != self._plan.device_indexes else ()
        attempt = Attempt(what, trial.passed, trial.result(), devices)
        self.found = replace(self.found, attempts=(*self.found.attempts, attempt))
        self._after(trial)
        return trial.passed

    def _after(self, trial: Trial) -> None:
        """Stop if a trial left new damage. A rank that is killed in a collective can take its GPU down."""
        if any(rank.outcome in ("hung", "crashed") for rank in trial.ranks):
            self.found = replace(self.found, new_damage=self._new_damage())
            if self.found.new_damage:
                raise Stop("a GPU has failed")


def damage_since(before: Gpus, after: Gpus) -> tuple[tuple[int, str], ...]:
    """Return the index of each GPU that is worse off in `after`, with a sentence on it."""
    now = {gpu.index: gpu for gpu in after.gpus}
    stuck = {stall.index for stall in after.stalls} - {stall.index for stall in before.stalls}
    found = []
    for gpu in before.gpus:
        if gpu.index in stuck or gpu.index not in now:
            found.append((gpu.index, f"{gpu.label} no longer answers."))
            continue
        new = [sign.text for sign in signs_of_damage(now[gpu.index]) if sign not in signs_of_damage(gpu)]
        if new:
            found.append((gpu.index, f"{gpu.label} {' and '.join(new)}."))
    return tuple(found)


def switches_that_apply(facts: Facts) -> list[str]:
    """Return the switches that turn off something here. Each one tried costs a wait for the deadline."""
    placement, settings, rdma = facts[Placement], facts.get(NcclSettings) or NcclSettings(), facts.get(Rdma) or Rdma()
    cards, nccl = placement.cards if placement.uses("nccl") else (), nccl_release(facts)
    # NVLS takes NVSwitches, and NCCL uses it only among more than two GPUs.
    with_nvls = [gpu for gpu in placement.gpus if gpu.nvlinks and (gpu.capability or ()) >= FIRST_CAPABILITY_WITH_NVLS]
    applies = {
        "NCCL_CUMEM_HOST_ENABLE": len(cards) > 1 and not is_before(nccl, FIRST_NCCL_WITH_CUMEM_HOST),
        "NCCL_CUMEM_ENABLE": not is_before(nccl, FIRST_NCCL_WITH_CUMEM),
        "NCCL_P2P_DISABLE": len(cards) > 1,
        "NCCL_NVLS_ENABLE": len(with_nvls) > 2,
        "NCCL_SHM_DISABLE": len(cards) > 1,
        "NCCL_IB_DISABLE": bool(rdma.ports),
    }
    return [key for key, change in SWITCHES.items() if cards and applies[key] and not _is_made(change, settings)]


def _is_made(change: Change, settings: NcclSettings) -> bool:
    return all(settings.value(name) == value for name, value in change.env.items())


def _has_a_fix(cause: Match, failed: Trial, context: Context) -> bool:
    """Whether the advice for the cause that a trial's error names is worth giving: it can't be tried, or it helps."""
    remedies = cause.problem.remedies
    if callable(remedies):
        python = context.facts[Interpreter]
        known = Case(Shell("sh"), python.system, packages=python.packages, job=context.job, facts=context.facts)
        remedies = list(remedies(replace(known, details=cause.details, live=True)))
    changes = [remedy.change for remedy in remedies if remedy.change and not remedy.when]
    timeouts = _stage_timeouts(context.options)
    trials = (context.run_trial(replace(failed.plan + change, stage_timeouts=timeouts)) for change in changes)
    return not changes or any(trial.failed_stage != failed.failed_stage for trial in trials)


def _stage_timeouts(options: Options) -> dict[str, float]:
    return {} if options.timeout else dict.fromkeys(FIRST_STAGES[1:], SECONDS_PER_STAGE)


@probe(Search)
def probe_search(context: Context) -> Search:
    """Search for the fault, if the trial failed on GPUs and no cause is named, or none of that cause's fixes helps."""
    facts = context.facts
    trial, placement = facts[Trial], facts[Placement]
    on_gpus = {*FIRST_STAGES, *trial.plan.extra_stages} - {LOADER_STAGE.name}
    if trial.failed_stage not in on_gpus or len(placement.cards) != trial.world_size:
        raise Unavailable("no trial failed on the GPUs")
    cause = next((match for match in trial.matches if match.tier == Tier.CAUSE), None)
    if cause and _has_a_fix(cause, trial, context):
        raise Unavailable("the trial's error names the cause")
    before = facts.get(Gpus) or Gpus()

    def new_damage() -> tuple[tuple[int, str], ...]:
        return damage_since(before, read_inventory(context)) if before.gpus else ()

    bisector = Bisector(trial, placement.cards, context.run_trial, new_damage, context.options)
    return bisector.search(switches_that_apply(facts), placement.device == "cuda" and placement.backend != "gloo")
