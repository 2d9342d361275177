"""How each training framework is told to use Gloo, to wait longer, or to look for unused parameters."""

from __future__ import annotations

from typing import Callable, Iterator, Literal, Mapping, NamedTuple

from ddpdoctor import Case, Change, Firing, Patch, Remedy, Step

IF_LAUNCHED = '"gloo" if "LOCAL_RANK" in os.environ else None'
"""accelerate takes any named backend to mean that a process group exists, and so would fail in a single process."""


class Argument(NamedTuple):
    """The parameter that names the backend, and the functions or classes that have it."""

    takers: tuple[str, ...]
    name: str
    position: int | None = None


class BackendSetting(NamedTuple):
    """How a range of a framework's versions is told to use Gloo. Other versions ignore it without a word."""

    how: str
    """The rest of a sentence that starts with the framework's name."""
    code: tuple[str, ...] = ()
    env: Mapping[str, str] = {}
    since: tuple[int, ...] = ()
    before: tuple[int, ...] = ()
    argument: Argument | None = None
    needs_a_launcher: bool = False
    """Gloo may be named only where a launcher started the process."""

    def covers(self, version: tuple[int, ...]) -> bool:
        return self.since <= version and (not self.before or version < self.before)

    def versions(self) -> list[str]:
        """Word the range, such as ["from 1.2", "before 1.6"]."""
        bounds = {"from": self.since, "before": self.before}
        return [f"{word} {'.'.join(map(str, bound))}" for word, bound in bounds.items() if bound]


class Snippet(NamedTuple):
    """A line of code, and the first release that takes it."""

    code: str
    since: tuple[int, ...] = ()


class Framework(NamedTuple):
    """A training framework, with the code for each setting that it has of its own, newest first."""

    name: str
    packages: tuple[str, ...]
    backend: tuple[BackendSetting, ...]
    timeout: tuple[Snippet, ...] = ()
    """Lets the ranks wait for two hours."""
    unused_parameters: tuple[Snippet, ...] = ()
    """Has DDP look for parameters that got no gradient."""
    checkpointing: tuple[Snippet, ...] = ()
    """Picks the gradient checkpointing that is not reentrant."""
    static_graph: tuple[Snippet, ...] = ()
    """Tells DDP that the graph is the same in every step."""
    module: str = ""
    """Its own part of a package that it shares with another framework."""
    overruled_by: str = ""
    """A package whose choice of backend holds, if the framework makes its process group through that."""


def _strategy(module: str, user: str, how: str = "takes a strategy:", since: tuple[int, ...] = ()) -> BackendSetting:
    code = (
        f"from {module}.strategies import DDPStrategy",
        f'{user}(strategy=DDPStrategy(process_group_backend="gloo"))',
    )
    return BackendSetting(how, code, since=since, argument=Argument(("DDPStrategy",), "process_group_backend"))


NO_SETTING = "has no setting for it: use `ddpdoctor run --fix`, or upgrade it."
LIGHTNING = Framework(
    "Lightning",
    ("lightning",),
    (_strategy("lightning.pytorch", "Trainer"),),
    timeout=(Snippet("Trainer(strategy=DDPStrategy(timeout=datetime.timedelta(hours=2)))", since=(1, 7)),),
    unused_parameters=(
        Snippet("Trainer(strategy=DDPStrategy(find_unused_parameters=True))", since=(1, 6)),
        Snippet("Trainer(plugins=[DDPPlugin(find_unused_parameters=True)])", since=(1, 2)),
    ),
)
# A framework comes before those that it builds on, since the job's code then calls only the first.
FRAMEWORKS = (
    LIGHTNING._replace(
        packages=("pytorch-lightning",),
        backend=(
            BackendSetting(NO_SETTING, before=(1, 2)),
            BackendSetting("reads this:", env={"PL_TORCH_DISTRIBUTED_BACKEND": "gloo"}, since=(1, 2), before=(1, 6)),
            _strategy("pytorch_lightning", "Trainer", since=(1, 6)),
        ),
    ),
    LIGHTNING,
    Framework(
        "Fabric",
        ("lightning",),
        (_strategy("lightning.fabric", "Fabric", "takes its own:", since=(1, 9)),),
        module="lightning.fabric",
    ),
    Framework("Fabric", ("lightning-fabric",), (_strategy("lightning_fabric", "Fabric"),)),
    Framework(
        "transformers",
        ("transformers",),
        (
            BackendSetting(NO_SETTING, before=(4, 28)),
            BackendSetting(
                "takes an argument:", ('TrainingArguments(xpu_backend="gloo")',), since=(4, 28), before=(4, 29)
            ),
            BackendSetting(
                "takes an argument, --ddp_backend on a launcher's command line, unless it runs DeepSpeed:",
                ("import os", f"TrainingArguments(ddp_backend={IF_LAUNCHED})"),
                since=(4, 29),
                argument=Argument(("TrainingArguments", "Seq2SeqTrainingArguments"), "ddp_backend"),
                needs_a_launcher=True,
            ),
        ),
        timeout=(Snippet("TrainingArguments(ddp_timeout=7200)", since=(4, 22)),),
        unused_parameters=(Snippet("TrainingArguments(ddp_find_unused_parameters=True)"),),
        checkpointing=(
            Snippet(
                'model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})',
                since=(4, 35),
            ),
        ),
        overruled_by="deepspeed",
    ),
    Framework(
        "accelerate",
        ("accelerate",),
        (
            BackendSetting(NO_SETTING, before=(0, 19)),
            BackendSetting(
                "takes a handler:",
                (
                    "import os",
                    "from accelerate import InitProcessGroupKwargs",
                    f"Accelerator(kwargs_handlers=[InitProcessGroupKwargs(backend={IF_LAUNCHED})])",
                ),
                since=(0, 19),
                argument=Argument(("InitProcessGroupKwargs",), "backend", 0),
                needs_a_launcher=True,
            ),
        ),
        timeout=(
            Snippet(
                "Accelerator(kwargs_handlers=[InitProcessGroupKwargs(timeout=datetime.timedelta(hours=2))])",
                since=(0, 6),
            ),
        ),
        unused_parameters=(
            Snippet("Accelerator(kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=True)])"),
        ),
        overruled_by="deepspeed",
    ),
    Framework(
        "DeepSpeed",
        ("deepspeed",),
        (
            BackendSetting(
                "needs this before deepspeed.initialize:",
                ('deepspeed.init_distributed(dist_backend="gloo")',),
                argument=Argument(("deepspeed.init_distributed",), "dist_backend", 0),
            ),
        ),
    ),
    Framework(
        "mmcv",
        ("mmcv", "mmcv-full"),
        (BackendSetting("reads its config:", ("dist_params = dict(backend='gloo')",), before=(2,)),),
        unused_parameters=(Snippet("find_unused_parameters = True"),),
    ),
    Framework(
        "mmengine",
        ("mmengine", "mmengine-lite"),
        (BackendSetting("reads its config:", ("env_cfg = dict(dist_cfg=dict(backend='gloo'))",)),),
        unused_parameters=(Snippet("find_unused_parameters = True"),),
    ),
    Framework(
        "BasicSR",
        ("basicsr",),
        (
            BackendSetting(
                "reads dist_params in its YAML only under Slurm, so change this call in basicsr/utils/options.py:",
                ("init_dist(args.launcher, backend='gloo')",),
            ),
        ),
    ),
    Framework("YOLOX", ("yolox",), (BackendSetting("takes an argument to tools/train.py:", ("--dist-backend gloo",)),)),
    Framework(
        "Ultralytics",
        ("ultralytics",),
        (BackendSetting("picks Gloo by itself where NCCL is missing, and has no setting."),),
    ),
    Framework(
        "detectron2",
        ("detectron2",),
        (BackendSetting("needs this edit in detectron2/engine/launch.py:", ('backend="gloo",',)),),
    ),
)
FRAMEWORK_PACKAGES = tuple(dict.fromkeys(name for framework in FRAMEWORKS for name in framework.packages))
PLAIN_TORCH = Framework(
    "torch",
    ("torch",),
    (),
    timeout=(Snippet("dist.init_process_group(..., timeout=datetime.timedelta(hours=2))"),),
    unused_parameters=(Snippet("DistributedDataParallel(model, find_unused_parameters=True)"),),
    checkpointing=(Snippet("checkpoint(function, *inputs, use_reentrant=False)", since=(1, 11)),),
    static_graph=(Snippet("DistributedDataParallel(model, static_graph=True)", since=(1, 11)),),
)


def setting_step(case: Case, setting: Callable[[Framework], tuple[Snippet, ...]]) -> Step:
    """Return a step with that setting's code, for the first of the job's frameworks that has one, or else for torch."""
    at_hand = [known for known in FRAMEWORKS if any(name in case.packages for name in known.packages)]
    framework = next(filter(setting, at_hand), PLAIN_TORCH)
    snippets, version = setting(framework), case.release(_installed(case, framework))
    fitting = next((snippet for snippet in snippets if snippet.since <= (version or ())), None)
    if fitting:
        return Step("", code=(fitting.code,))
    code, since = snippets[0]
    return Step(f"This needs {framework.name} {'.'.join(map(str, since))} or newer:", code=(code,))


def framework_called(firing: Firing) -> Framework | None:
    """Return the framework that the user's code called, on the way to where a patch fired."""
    for name in reversed(firing.through):
        in_it = [framework for framework in FRAMEWORKS if name.replace("_", "-") in framework.packages]
        if in_it and in_it[0].overruled_by not in firing.through:
            called = (framework for framework in in_it if firing.called.startswith(framework.module))
            return max(called, key=lambda framework: len(framework.module))
    return None


def _installed(case: Case, framework: Framework) -> str:
    """Return the package that the framework came in."""
    return next((name for name in framework.packages if name in case.packages), framework.packages[0])


def backend_settings(case: Case, framework: Framework) -> Iterator[BackendSetting]:
    """Yield the setting for the job's version of a framework, or all of them if that is unknown."""
    version = case.release(_installed(case, framework))
    return (setting for setting in framework.backend if version is None or setting.covers(version))


def gloo_steps_for(case: Case, framework: Framework) -> Iterator[Step]:
    """Yield the step that switches a framework to Gloo. An unknown version gets that of each range."""
    package = _installed(case, framework)
    for setting in backend_settings(case, framework):
        which = [case.packages[package]] if case.release(package) else setting.versions()
        commands = tuple(case.shell.set_variable(name, value) for name, value in setting.env.items())
        yield Step(" ".join([framework.name, *which, setting.how]), commands, setting.code)


def gloo_steps(case: Case) -> Iterator[Step]:
    """Yield the steps that switch each of the job's frameworks to Gloo."""
    for framework in FRAMEWORKS:
        if any(name in case.packages for name in framework.packages):
            yield from gloo_steps_for(case, framework)


def offer_to_fix(case: Case, *flags: str) -> tuple[Step, ...]:
    """Return the step that offers `run --fix` with these further flags, unless the job already runs under it."""
    command = " ".join(["ddpdoctor run --fix", *flags, "--"])
    step = Step("To leave the code alone, put this before your command:", code=(command,))
    return () if case.job.can_be_patched else (step,)


def patching(case: Case, patch: Patch, when: Change | None = None) -> Iterator[Remedy]:
    """Yield the remedy that applies a patch, if the job runs under `run --fix`."""
    if case.job.can_be_patched:
        yield Remedy(f"--fix {patch.does}.", "workaround", Change(patches=(patch.name,)), when=when or Change())


def use_gloo(case: Case, kind: Literal["cure", "workaround"], when: Change | None = None) -> Remedy:
    """Return the remedy that switches to Gloo, with a step for each of the job's frameworks."""
    return Remedy(
        "use Gloo." if kind == "cure" else "use Gloo, which also runs on GPUs, though slower than NCCL.",
        kind=kind,
        change=Change(backend="gloo"),
        when=when or Change(),
        steps=tuple(gloo_steps(case)),
    )
