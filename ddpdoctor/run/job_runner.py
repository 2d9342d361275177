"""`ddpdoctor run` from start to end: examine what the command shows, run it under the hook, and say what happened."""

from __future__ import annotations

import contextlib
import os
import sys
from dataclasses import replace
from typing import Iterator, Sequence

from ddpdoctor.diagnosis.parts import ReportPart
from ddpdoctor.examine.judge import judge
from ddpdoctor.launchers.command import Command
from ddpdoctor.model.activity import JobActivity, PythonpathUse
from ddpdoctor.model.errors import UsageError
from ddpdoctor.model.frontend import Role
from ddpdoctor.model.job import Job
from ddpdoctor.model.options import Options
from ddpdoctor.model.problem import Case, Finding
from ddpdoctor.model.remedy import Change, Step
from ddpdoctor.model.report import CheckResult, Report
from ddpdoctor.output.delivery import Destination
from ddpdoctor.output.progress import Progress
from ddpdoctor.output.terminal import Page, write_finding, write_report
from ddpdoctor.plugins.catalog import Catalog
from ddpdoctor.plugins.patches import Patch, hook_variables
from ddpdoctor.process.workspace import NoTemporaryFolder, Workspace, changed
from ddpdoctor.ranks.records import recorder_list
from ddpdoctor.run import closing, held
from ddpdoctor.run.decision import Decision, Examiner, RunFlags, announce, say
from ddpdoctor.run.execute import Ending, Execution
from ddpdoctor.run.hangs import KILLED_EXIT, HangHandler
from ddpdoctor.run.in_job import ANY_LAUNCHER, how_to_call
from ddpdoctor.run.permanent import steps_for_patches, steps_for_settings
from ddpdoctor.run.pythonpath import scripts_named_by, sparing_pythonpath, uses_of_pythonpath
from ddpdoctor.run.rank_watch import RankWatcher
from ddpdoctor.run.record_watch import RecordWatcher
from ddpdoctor.run.watch import JobWatcher


class JobRunner:
    """One run of the user's command. Standard output is the job's, so the doctor speaks on standard error."""

    def __init__(
        self, command: Command, job: Job, options: Options, flags: RunFlags, catalog: Catalog, output: Destination
    ) -> None:
        self._command, self._job, self._options, self._flags = command, job, options, flags
        self._catalog, self._output = catalog, output
        self._variables = dict(os.environ)
        self._decisions: list[Decision] = []
        self._faults: list[str] = []
        self._lacks = ""
        """What this machine lacks for an examination or the hook."""
        self._told: set[str] = set()
        """The codes of the `run` scope's findings that have been printed."""
        self._progress = Progress(None)
        self._folder = ""
        """The job's own, if it has the hook."""
        self._pythonpath_uses: tuple[PythonpathUse, ...] = ()
        self._ranks: RankWatcher | None = None
        self._watcher: JobWatcher | None = None
        self._hangs: HangHandler | None = None
        self._records: RecordWatcher | None = None

    @property
    def _latest(self) -> Decision | None:
        return self._decisions[-1] if self._decisions else None

    def dry_run(self) -> int:
        """Only examine the job that the command describes, and return the exit code for that."""
        decision = self._examine()
        return 1 if decision.stopped else 0 if decision.change else decision.report.exit_code()

    def run(self, examines_first: bool, with_hook: bool) -> int:
        """Run the job unless its examination stops it, and return its exit code, whatever becomes of the doctor."""
        with Workspace(with_folder=False) as workspace, contextlib.ExitStack() as watching:
            # `--fix` may change what torchrun has to start with.
            starts_early = self._job.launcher_info.is_torchrun and not self._flags.fix
            execution = self._prepare(workspace, with_hook) if starts_early else None
            if execution and self._folder:
                with self._surviving_faults():
                    held.start_held(self._command, execution, self._folder)
            if examines_first:
                with self._surviving_faults():
                    self._examine()
            first = self._latest
            if first and first.stopped:
                return 1
            execution = execution or self._prepare(workspace, with_hook)
            if self._folder:
                with self._surviving_faults():
                    self._watch(execution.words, watching)
            if self._lacks:
                say(f"ddpdoctor: the job runs without the doctor's help: {self._lacks}")
            ending = execution.finish(self._on_start)
        self._progress.stop()
        return self._finish(ending, speaks_for_node=first is None or first.role is not None)

    @contextlib.contextmanager
    def _surviving_faults(self) -> Iterator[None]:
        try:
            yield
        except NoTemporaryFolder as error:
            self._lacks = str(error)
        except UsageError:
            raise
        except Exception as error:
            self._faults.append(f"{type(error).__name__}: {error}")

    def _examine(self) -> Decision:
        """Examine the job that the command describes."""
        if self._command.gpus:  # For the examination only: the job's own variables have been kept.
            os.environ["CUDA_VISIBLE_DEVICES"] = self._command.gpus
        with Progress(sys.stderr) as progress:

            def on_decision(decision: Decision) -> None:
                progress.stop()
                role = decision.role or Role.LEADER
                is_last_word = decision.stopped or self._flags.dry_run
                output = self._output if is_last_word else replace(self._output, stdout=sys.stderr, format=None)
                announce(decision, self._flags, lambda: output.deliver_as_node(decision.report, role, self._job))

            def on_interrupt(report: Report) -> None:
                progress.stop()
                self._output.deliver(report, self._output.stdout)

            def on_advice(findings: list[Finding]) -> None:
                progress.stop()
                self._output.deliver_advice(findings, self._job)

            listeners = (on_decision, progress, on_interrupt, on_advice)
            examiner = Examiner("before", self._job, self._flags, self._catalog, self._variables, *listeners)
            self._decisions.append(examiner.run(self._options))
        return self._decisions[-1]

    def _prepare(self, workspace: Workspace, with_hook: bool) -> Execution:
        """The command with what has been decided so far, and with the hook's variables."""
        change = self._latest.change if self._latest else Change()
        env = changed(self._variables, change.env)
        words = self._command.with_flags(change.launcher_args, self._case().release("torch"))
        # `python -c` is a helper, and is left alone unless it needs a patch.
        if with_hook and (change.patches or not self._command.runs_inline_code):
            with self._surviving_faults():
                folder = workspace.new_folder("-job")
                uses = uses_of_pythonpath(scripts_named_by(words, env), env)
                hook = self._hook_variables(change, folder, env)
                env.update(sparing_pythonpath(hook, uses, env) if uses else hook)
                self._folder, self._pythonpath_uses = folder, uses
        return Execution(words, env, workspace, output=2 if self._output.takes_stdout else 1)

    def _watch(self, words: Sequence[str], watching: contextlib.ExitStack) -> None:
        """Follow the job until `watching` is closed."""
        folder, uses = self._folder, self._pythonpath_uses
        activity = JobActivity(
            fix=self._flags.fix,
            examined=bool(self._decisions),
            unhooked=(self._command.python_and_options,) if self._command.ignores_pythonpath else (),
            is_wrapped=not self._command.is_readable,
            hook_is_on_pythonpath=not uses,
            pythonpath_uses=uses,
        )
        listeners = (self._on_decision, self._on_progress, self._tell_new)
        self._watcher = JobWatcher(folder, words, activity, *listeners)
        watching.enter_context(self._watcher)
        ranks = self._ranks = RankWatcher(folder, self._flags.hang_timeout, self._catalog)
        self._hangs = HangHandler(ranks, self._flags, self._options, self._catalog, self._output, self._case)
        self._records = RecordWatcher(ranks, self._options, self._catalog, self._case, self._tell_once)
        watching.enter_context(ranks)

    def _finish(self, ending: Ending, speaks_for_node: bool) -> int:
        """Have the last word, and return the exit code."""
        if self._hangs:
            self._hangs.wait_for_the_kill()
        killed_for = self._hangs and self._hangs.killed_for
        try:
            if killed_for:
                self._output.deliver(killed_for, None)
                say(closing.cause_line(killed_for, KILLED_EXIT))
            elif ending.was_told_to_stop:
                self._say_where_the_ranks_were()
            elif speaks_for_node:
                self._close(ending)
        except Exception as error:  # The job has run, and its exit code is what counts.
            say(f"ddpdoctor: the report on the job failed: {type(error).__name__}: {error}")
        for loss in ending.losses:
            say(f"ddpdoctor: some of the job's output was lost: {loss}")
        return KILLED_EXIT if killed_for else ending.exit_code or int(bool(ending.losses))

    def _hook_variables(self, change: Change, folder: str, env: dict[str, str]) -> dict[str, str]:
        patches = [patch for patch in self._catalog.of(Patch) if patch.name in change.patches]
        run = how_to_call(self._job, self._options, self._flags, self._examined(), self._joins_as())
        return hook_variables(patches, folder, env, {**run, "recorders": recorder_list(self._catalog, self._options)})

    def _on_start(self, pid: int) -> None:
        if self._hangs:
            self._hangs.command_pid = pid
        if self._folder:
            held.release(self._folder)

    def _say_where_the_ranks_were(self) -> None:
        report = self._hangs and self._hangs.after_cancelling()
        if report:
            self._output.deliver(report, sys.stderr)

    def _examined(self) -> str:
        """What the hook need not examine again: the whole "job", one Python, or nothing."""
        if self._job.launcher_info.is_torchrun or (self._decisions and self._job.place):
            return "job"
        return self._case().python if self._decisions else ""

    def _joins_as(self) -> str | None:
        """The launcher that is known to run under the doctor on every node of the job."""
        if self._job.place and self._job.place.local_size == 1:  # As under `srun ddpdoctor run`.
            return ANY_LAUNCHER
        return self._job.launcher if self._command.runs_on_each_node else None

    def _case(self) -> Case:
        return closing.case_of(self._latest, self._job, self._options, self._catalog)

    def _on_progress(self, activity: str) -> None:
        if not self._progress.is_running:
            self._progress = Progress(sys.stderr, redraws=False).start()  # The job may be printing too.
        self._progress(activity)

    def _on_decision(self, decision: Decision) -> None:
        """Announce an examination that the hook asked for."""
        self._progress.stop()
        said_before = {line for earlier in self._decisions for line in earlier.said}
        self._decisions.append(decision)
        decision = replace(decision, said=tuple(line for line in decision.said if line not in said_before))
        announce(decision, self._flags, lambda: write_report(decision.report, sys.stderr, self._output.verbose))

    def _judge(self, activity: JobActivity) -> ReportPart:
        """What the checks of the `run` scope find. Without the hook, they have nothing to go by."""
        if not self._watcher:
            return ReportPart.of_section(activity)
        return judge("run", activity, self._case(), self._options, self._catalog)

    def _tell_new(self, activity: JobActivity) -> None:
        self._tell_once(self._judge(activity).findings)

    def _tell_once(self, findings: Sequence[Finding]) -> None:
        """Print, once, each finding about the running job."""
        for finding in findings:
            if finding.code not in (*self._told, *self._options.ignore):
                self._told.add(finding.code)
                page = Page(sys.stderr)
                write_finding(page, finding, self._output.verbose)
                page.flush()

    def _close(self, ending: Ending) -> None:
        """Say what happened: how to keep what --fix changed, and last of all why the job failed."""
        activity = replace(self._watcher.activity if self._watcher else JobActivity(), exit_code=ending.exit_code)
        watched = sum(self._watched_parts(activity), ReportPart())
        latest = self._latest
        output = self._output.for_node(latest.role if latest and latest.role else Role.LEADER, self._job)
        if not ending.exit_code:
            closing.write_permanent(self._permanent_steps(activity))
        if ending.has_failed and not (latest and latest.stopped):
            report = (self._failure(ending, activity) + watched).report("explain")
            output.deliver(report, sys.stderr)
        else:
            found = self._examination(ending) + watched + self._waits()
            report = found.report("check", latest.report if latest else None)
            self._tell_new(activity)
            output.deliver(report, None)
        if ending.has_failed:
            say(closing.cause_line(report, ending.exit_code))
        elif not (latest or watched.findings or self._faults or self._lacks or ending.exit_code):
            say("ddpdoctor: no launcher or process group started while the command ran, so nothing was examined.")

    def _watched_parts(self, activity: JobActivity) -> Iterator[ReportPart]:
        """Yield the part of each source that goes into the last report, however the job has ended."""
        yield self._judge(activity)
        if self._records:
            yield self._records.part
        for fault in (
            *self._faults,
            *(self._watcher.faults if self._watcher else ()),
            *(self._ranks.faults if self._ranks else ()),
        ):
            say(f"ddpdoctor: a fault in the doctor or its hook, which the job went on without: {fault}")
            yield ReportPart(checks=(CheckResult("hook", "crashed", fault),))

    def _failure(self, ending: Ending, activity: JobActivity) -> ReportPart:
        output = closing.failure_part(ending.transcript.open(), self._latest, self._case(), activity, self._catalog)
        return self._hangs.behind(output) if self._hangs else output

    def _examination(self, ending: Ending) -> ReportPart:
        # A wrapper can exit with 0 after its job has failed, as with `torchrun train.py | tee log`.
        exit_code_counts = self._command.is_readable or bool(self._watcher and self._watcher.has_joined)
        return closing.examination_part(self._latest, exit_code_counts and not ending.exit_code, self._catalog)

    def _waits(self) -> ReportPart:
        return self._hangs.waits_that_ended() if self._hangs else ReportPart()

    def _permanent_steps(self, activity: JobActivity) -> Iterator[Step]:
        for decision in self._decisions:
            case = closing.case_of(decision, self._job, self._options, self._catalog)
            yield from steps_for_settings(decision, case, activity)
        yield from steps_for_patches(self._decisions, self._case(), activity, self._catalog)
