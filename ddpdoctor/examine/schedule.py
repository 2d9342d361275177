"""Runs probes and checks side by side. Each waits for just what it reads, and none can hold up the rest."""

from __future__ import annotations

import contextlib
import threading
import time
import traceback
from typing import Any, Callable, Iterable, Iterator, Literal, Sequence

from ddpdoctor.diagnosis.verdict import any_error, check_result, not_ignored
from ddpdoctor.model.facts import Facts, Section, Unavailable, UnknownSection
from ddpdoctor.model.options import Options
from ddpdoctor.model.problem import Finding
from ddpdoctor.model.report import CheckResult
from ddpdoctor.model.serialize import to_json
from ddpdoctor.plugins.declare import DEFAULT_TIMEOUT, Check, Probe

TICK_SECONDS = 0.1
INTERRUPTED = "interrupted"

TaskStatus = Literal["running", "done", "skipped", "crashed"]


class Task:
    """Runs a function in a thread, under a timeout that doesn't count its waits for what has a deadline of its own."""

    def __init__(self, function: Callable[[Task], Any], timeout: float) -> None:
        self.status: TaskStatus = "running"
        self.value: Any = None
        self.detail = ""
        self.waits_for: Task | None = None
        self._timeout = timeout
        self._waits = 0
        self._since = time.monotonic()
        self._ended = threading.Event()
        threading.Thread(target=self._run, args=(function,), daemon=True).start()

    def _run(self, function: Callable[[Task], Any]) -> None:
        try:
            self.value = function(self)
            self._end("done", "")
        except Unavailable as reason:
            self._end("crashed" if isinstance(reason, UnknownSection) else "skipped", str(reason))
        except BaseException as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            self._end("crashed", f"{type(error).__name__}: {error} ({frame.filename}, line {frame.lineno})")

    def _end(self, status: TaskStatus, detail: str) -> None:
        if not self._ended.is_set():
            self.status, self.detail = status, detail
            self._ended.set()

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Stop this task's clock, and start it afresh afterwards."""
        self._waits += 1
        try:
            yield
        finally:
            self._since = time.monotonic()
            self._waits -= 1

    def wait_for(self, other: Task) -> Task:
        """Wait for another task, or raise RecursionError if that one waits for this."""
        self.waits_for = other
        try:
            behind: Task | None = other
            while behind is not None:
                if behind is self:
                    raise RecursionError("it needs itself, through the probes or checks that it reads")
                behind = behind.waits_for
            with self.waiting():
                return other.join()
        finally:
            self.waits_for = None

    def join(self) -> Task:
        """Wait until it ends, or mark it as crashed at its timeout."""
        while not self._ended.wait(TICK_SECONDS):
            if not self._waits and time.monotonic() - self._since > self._timeout:
                self._end("crashed", f"no answer within {self._timeout:g} s")
        return self


def is_named(id: str, names: Iterable[str]) -> bool:
    """Whether an id is among `names` or in a group that is: `torch` names `torch` and `torch.nccl`."""
    return any(id == name or id.startswith(f"{name}.") for name in names)


class Schedule:
    """Starts each probe and check of one scope once: when it is selected, or when another first needs it."""

    def __init__(
        self,
        probes: Sequence[Probe],
        checks: Sequence[Check],
        known: Facts,
        options: Options,
        run_probe: Callable[[Probe, Facts, Task], Section],
    ) -> None:
        self.probes = {probe.id: probe for probe in probes}
        self.checks = {check.id: check for check in checks}
        self.probe_tasks: dict[str, Task] = {}
        self.check_tasks: dict[str, Task] = {}
        self._known = known
        self._options = options
        self._run_probe = run_probe
        self._lock = threading.Lock()

    def run(self) -> None:
        """Run all that is selected, and wait for the end of all that this starts."""
        for probe_id in filter(self._is_chosen, self.probes):
            self._probe_task(probe_id)
        for check_id in filter(self._is_chosen, self.checks):
            self._check_task(check_id)
        # A task that is running can start others.
        while running := [task for task in self._tasks() if task.status == "running"]:
            running[0].join()

    def wait_until_port_is_free(self) -> None:
        """Wait for the probes that need the master port, unless they are skipped."""
        for probe in self.probes.values():
            if probe.before_rendezvous and not is_named(probe.id, self._options.skip):
                self._probe_task(probe.id).join()

    def failure_predicted(self, task: Task, stage: str) -> bool:
        """Have `task` wait for the checks that predict this stage, and say whether one found an error."""
        wanted = [id for id, check in self.checks.items() if check.predicts == stage]
        started = [self._check_task(id) for id in wanted if not is_named(id, self._options.skip)]
        found = [finding for each in started if task.wait_for(each).status == "done" for finding in each.value]
        return any_error(not_ignored(found, self._options.ignore))

    def findings_of(self, check_id: str) -> list[Finding]:
        """What a check found, if it has run to its end."""
        task = self.check_tasks.get(check_id)
        return task.value if task and task.status == "done" else []

    def result_of(self, check_id: str, findings: Sequence[Finding]) -> CheckResult:
        """How a check has fared so far, if these of its findings stand."""
        task = self.check_tasks.get(check_id)
        if task is None or task.status == "running":
            return CheckResult(check_id, "skipped", INTERRUPTED if task else "not selected")
        if task.status != "done":
            return CheckResult(check_id, task.status, task.detail)
        return check_result(check_id, findings, self._options.ignore)

    def judge_again(self, corrected: Section) -> None:
        """Run all checks again, with this section in place of what its probe found."""
        self.probe_tasks[corrected.section_id].value = corrected
        self.check_tasks.clear()
        self.run()

    def sections(self) -> list[Section]:
        """The sections whose probes have ended well so far."""
        return [task.value for task in list(self.probe_tasks.values()) if task.status == "done"]

    def _tasks(self) -> list[Task]:
        with self._lock:
            return [*self.probe_tasks.values(), *self.check_tasks.values()]

    def _is_chosen(self, id: str) -> bool:
        # Without the roll call, a job with a node missing would read as ready.
        return is_named(id, ["roll-call"]) or (
            not is_named(id, self._options.skip) and (not self._options.only or is_named(id, self._options.only))
        )

    def _probe_task(self, probe_id: str) -> Task:
        probe = self.probes[probe_id]

        def run(task: Task) -> Section:
            section = self._run_probe(probe, self._facts_for(task), task)
            if not isinstance(section, probe.section):
                raise TypeError(f"the probe returned {section!r}, not a {probe.section.__name__}")
            _try_out(section)
            return section

        return self._start_once(self.probe_tasks, probe_id, run, probe.timeout)

    def _check_task(self, check_id: str) -> Task:
        check = self.checks[check_id]

        def run(task: Task) -> object:
            for needed in check.needs:
                if not is_named(needed, self._options.skip):
                    self._require(task, needed)
            return check(self._facts_for(task))

        return self._start_once(self.check_tasks, check_id, run, DEFAULT_TIMEOUT)

    def _start_once(self, tasks: dict[str, Task], id: str, run: Callable[[Task], Any], timeout: float) -> Task:
        with self._lock:
            if id not in tasks:
                tasks[id] = Task(run, timeout)
            return tasks[id]

    def _require(self, task: Task, check_id: str) -> None:
        """Wait for a check that `task` needs, and skip `task` unless it found no error."""
        if check_id not in self.checks:
            raise LookupError(f"it needs the check {check_id}, which is not installed")
        needed = task.wait_for(self._check_task(check_id))
        if needed.status == "skipped":
            raise Unavailable(needed.detail)
        if needed.status == "crashed" or any_error(needed.value):
            raise Unavailable(f"{check_id} {'crashed' if needed.status == 'crashed' else 'failed'}")

    def _facts_for(self, task: Task) -> Facts:
        """Facts in which reading a section starts its probe and has `task` wait for it."""

        def find(section_id: str) -> Any:
            if section_id not in self.probes:
                return getattr(self._known, section_id)
            if is_named(section_id, self._options.skip):
                raise Unavailable(f"{section_id} was skipped on request")
            needed = task.wait_for(self._probe_task(section_id))
            if needed.status != "done":
                raise Unavailable(needed.detail if needed.status == "skipped" else f"the {section_id} probe crashed")
            return needed.value

        return Facts(find)


def _try_out(section: Section) -> None:
    """Call all that a report will call, so that a section which raises or hangs there crashes its own probe."""
    texts = [
        section.summary() if section.section_title else "",
        section.headline() or "",
        *section.tested(),
        *section.untested(),
    ]
    texts += [text for pair in section.comparable().items() for text in pair]
    texts += [cell for table in section.tables() for row in (table.columns, *table.rows) for cell in row]
    for text in texts:
        if not isinstance(text, str):
            raise TypeError(f"the methods of {type(section).__name__} have to give text, not {text!r}")
    to_json(section)
