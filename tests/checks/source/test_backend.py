"""Code that asks for NCCL on a machine that has none."""

import builtins
from unittest import mock

import pytest

from ddpdoctor_checks.source.backend import backend_exists
from tests.lab.cases import Scanned, each
from tests.scan.scanning import edits, mend, scan

NAMES_NCCL = {"a.py": 'import torch.distributed as dist\ndist.init_process_group("nccl")'}
CASES = {
    "on Windows": Scanned(backend_exists, NAMES_NCCL, "windows", "nccl-not-built"),
    "on a CUDA build for Linux": Scanned(backend_exists, NAMES_NCCL, "cuda", None),
}


@each(CASES)
def test_case(case, snapshot):
    case.verify(snapshot)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.py", 'dist.init_process_group("nccl")'),
        ("a.py", "start('é', backend='nccl')"),
        ("a.py", 'def start(launcher, backend="nccl", *, port=1): pass'),
        ("a.py", 'parser.add_argument("--dist-backend", default="nccl")'),
        ("a.py", 'backend = os.environ.get("HOW", "nccl")'),
        ("a.py", 'self.dist_backend = given or "nccl"'),
        ("a.py", 'config = {"backend": "nccl"}'),
        ("a.py", 'if args.distributed: init_dist(launcher, "nccl")'),
        ("a.yml", "dist_params: {port: 1, backend: nccl}"),
        ("a.yaml", "dist_backend: 'nccl'  # fast"),
        ("a.sh", "python train.py --dist-backend nccl \\"),
        ("a.yml", 'args: [train.py, "--backend", "nccl"]'),
        ("a.yml", "- --dist-backend=nccl"),
        ("a.yml", "command: python train.py --backend nccl"),
        ("a.yml", "env: [{name: DIST_BACKEND, value: nccl}]"),
        ("a.sh", "BACKEND=${1:-nccl}"),
        ("a.bat", 'set "DIST_BACKEND=nccl"'),
        ("a.ps1", '$backend = "nccl"'),
        ("a.json", '{"dist": {"backend": "nccl"}}'),
        ("a.json", '{"args": ["--backend", "nccl"]}'),
        ("a.toml", "dist_backend = 'nccl'"),
        ("a.ini", "backend: nccl"),
        ("Makefile", "BACKEND ?= nccl"),
        ("Dockerfile", "ENV DIST_BACKEND nccl"),
    ],
)
def test_nccl_is_found_only_where_it_is_missing(tmp_path, name, text):
    files = {name: f"\n{text}\n"}
    assert edits(scan(tmp_path, files)) == [("nccl-not-built", 2, None)]
    assert scan(tmp_path, files, "no torch").verdict == "warnings"
    assert scan(tmp_path, files, "cuda").verdict == "ready"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.py", 'backend = "nccl" if dist.is_nccl_available() else "gloo"'),
        ("a.py", 'backend = "gloo" if os.name == "nt" else "nccl"'),
        ("a.py", 'ok = sys.platform != "win32"\nif ok:\n    init_process_group("nccl")'),
        ("a.py", 'backend = "nccl"\nif platform.system() == "Windows":\n    backend = "gloo"'),
        ("a.py", 'def backend():\n    if sys.platform == "win32":\n        return "gloo"\n    return "nccl"'),
        ("a.py", 'try:\n    init_process_group("nccl")\nexcept RuntimeError:\n    init_process_group("gloo")'),
        ("a.py", 'if backend == "nccl": print("nccl")\nassert backend in ("gloo", "nccl")'),
        ("a.py", 'if backend == "nccl":\n    dist.init_process_group("nccl")'),
        ("a.py", 'parser.add_argument("--backend", default="gloo", choices=["gloo", "nccl"])'),
        ("a.py", '"""backend="nccl" is best."""\n# backend = "nccl"\nlibrary = "nccl"\nis_backend_available("nccl")'),
        ("a.yml", "# backend: nccl\ndependencies: [nccl]\nbackends: [nccl, gloo]\nbackend: gloo"),
        ("a.sh", "# --backend nccl\nexport NCCL_DEBUG=INFO\necho using backend nccl"),
        ("a.bat", "REM --backend nccl"),
        ("a.json", '{"backends": ["nccl", "gloo"], "backend": "gloo", "needs": "nccl"}'),
        ("a.toml", 'build-backend = "hatchling.build"\ndependencies = ["nvidia-nccl-cu12", "lightning"]'),
    ],
)
@pytest.mark.parametrize("machine", ["cpu", "windows", "no torch"])
def test_guarded_code_and_mere_mentions_are_left_alone(tmp_path, name, text, machine):
    assert edits(scan(tmp_path, {name: text}, machine)) == []


@pytest.mark.parametrize(("name", "text"), [("a.json", '["--backend",\n "nccl"]'), ("a.sh", "run --backend \\\n nccl")])
def test_a_value_on_the_line_after_its_flag(tmp_path, name, text):
    assert edits(scan(tmp_path, {name: text})) == [("nccl-not-built", 2, None)]


def backends_asked_for(program, has_nccl):
    """Run a program with mock modules, and return the arguments of its calls of start, Trainer and the like."""
    calls = []

    def note(*positional, **named):
        calls.append((positional, named))
        return named

    module = mock.Mock(is_nccl_available=lambda: has_nccl, environ={})
    module.distributed = module.strategies = module
    module.Trainer = module.DDPStrategy = module.init_distributed = note
    exec(program, {"__builtins__": {**vars(builtins), "__import__": lambda *_: module}, "start": note})
    return calls, module.environ


PROGRAMS = {
    "torch.distributed at hand": "import torch\nstart(backend='nccl')",
    "only another part of torch": "from torch.nn import Linear\ndef f(backend='nccl'):\n    start(backend)\nf()",
    "twice in a function": "from torch import nn\ndef f():\n    start(backend='nccl')\n    start(backend='nccl')\nf()",
    "twice on a line": "from torch import nn\nstart(backend='nccl'); start(backend='nccl')",
    "Lightning's strategy by name": "import pytorch_lightning as pl\npl.Trainer(strategy='ddp')",
    "Lightning's strategy": "from lightning.pytorch.strategies import DDPStrategy\nDDPStrategy()",
    "Lightning's variable": "import pytorch_lightning as pl\npl.Trainer(accelerator='ddp')",
    "DeepSpeed": "import deepspeed\ndeepspeed.init_distributed()",
}


@pytest.mark.parametrize("has_nccl", [False, True])
@pytest.mark.parametrize("program", PROGRAMS.values(), ids=list(PROGRAMS))
def test_an_edited_program_asks_for_gloo_only_without_nccl(tmp_path, program, has_nccl):
    mend(tmp_path, {"a.py": program}, "windows", deepspeed="0.10.0")
    assert ("gloo" in str(backends_asked_for((tmp_path / "a.py").read_text(), has_nccl))) != has_nccl


@pytest.mark.parametrize("program", PROGRAMS.values(), ids=list(PROGRAMS))
def test_an_edited_program_has_nothing_left_to_change(tmp_path, program):
    mend(tmp_path, {"a.py": program}, "windows", deepspeed="0.10.0")
    assert edits(scan(tmp_path, {}, "windows", deepspeed="0.10.0")) == []


def test_no_import_is_put_into_a_class(tmp_path):
    program = "from torch import nn\nclass A:\n    def start(self, backend='nccl'): pass"
    assert edits(scan(tmp_path, {"a.py": program})) == [("nccl-not-built", 3, None)]


def test_asking_for_cuda_is_no_guard_on_a_cuda_build_without_nccl(tmp_path):
    files = {"a.py": 'backend = "nccl" if torch.cuda.is_available() else "gloo"'}
    assert [scan(tmp_path, files, each).verdict for each in ("cpu", "windows")] == ["ready", "not-ready"]


def test_a_guard_for_another_system_is_no_guard(tmp_path):
    files = {"a.py": 'backend = "gloo" if sys.platform == "darwin" else "nccl"'}
    assert scan(tmp_path, files, "windows").verdict == "not-ready"


def test_the_replacement_keeps_nccl_for_other_machines(tmp_path):
    start = "import torch.distributed as dist\n"
    ((_, _, line),) = edits(scan(tmp_path, {"a.py": start + "dist.init_process_group(dist.Backend.NCCL)"}))
    assert line == "dist.init_process_group(dist.Backend.NCCL if dist.is_nccl_available() else dist.Backend.GLOO)"
    assert edits(scan(tmp_path, {"a.py": start + line})) == []


@pytest.mark.parametrize(("version", "switch"), [("1.5.9", "PL_TORCH_DISTRIBUTED_BACKEND"), ("2.1", "DDPStrategy(")])
def test_lightnings_own_choice_of_nccl(tmp_path, version, switch):
    files = {"a.py": 'import pytorch_lightning as pl\npl.Trainer(strategy="ddp")'}
    ((_, line, text),) = edits(scan(tmp_path, files, "windows", **{"pytorch-lightning": version}))
    assert line == 2 and switch in text
    assert edits(scan(tmp_path, files, "cpu")) == []


LIGHTNING = "import lightning as L\n"


@pytest.mark.parametrize(
    ("call", "edit"),
    [
        (
            'L.Trainer(strategy="ddp_find_unused_parameters_true")',
            "L.pytorch.strategies.DDPStrategy(process_group_backend",
        ),
        ('L.Trainer(accelerator="ddp")', 'os.environ["PL_TORCH_DISTRIBUTED_BACKEND"] = "gloo"'),
        ("L.Trainer(devices=2)", None),
        ('L.Trainer(strategy="ddp_spawn")', None),
    ],
)
def test_lightnings_other_ways_to_ddp(tmp_path, call, edit):
    ((_, _, text),) = edits(scan(tmp_path, {"a.py": LIGHTNING + call}, "windows"))
    assert edit in text if edit else text is None


@pytest.mark.parametrize(
    "call", ["L.Trainer(devices=1)", 'L.Trainer(devices=2, accelerator="cpu")', "L.Trainer(devices=2, **more)"]
)
def test_lightning_without_ddp_on_gpus(tmp_path, call):
    assert edits(scan(tmp_path, {"a.py": LIGHTNING + call}, "windows")) == []


@pytest.mark.parametrize(("version", "places"), [("1.7.7", 0), ("2.5.0", 1)])
def test_lightnings_variable_counts_only_where_it_is_read(tmp_path, version, places):
    files = {
        "a.py": 'import pytorch_lightning as pl\npl.Trainer(strategy="ddp")',
        "a.bat": "set PL_TORCH_DISTRIBUTED_BACKEND=gloo",
    }
    assert len(edits(scan(tmp_path, files, "windows", **{"pytorch-lightning": version}))) == places


@pytest.mark.parametrize(
    ("use", "places"),
    [
        ('os.environ["{}"] = "gloo"', 0),
        ('os.environ.setdefault("{}", "gloo")', 0),
        ('print(os.getenv("{}"))', 1),
        ("print(os.environ.get('{}'))", 1),
    ],
)
def test_reading_lightnings_variable_does_not_set_it(tmp_path, use, places):
    lines = ["import os, pytorch_lightning as pl", use.format("PL_TORCH_DISTRIBUTED_BACKEND"), "pl.Trainer(gpus=2)"]
    files = {"a.py": "\n".join(lines)}
    assert len(edits(scan(tmp_path, files, "windows", **{"pytorch-lightning": "1.5.10"}))) == places


def test_what_would_fail_next_on_gloo_is_listed(tmp_path):
    code = "import torch.distributed as dist\noptions = dist.ProcessGroupNCCL.Options()\ndist.barrier(device_ids=[0])"
    assert [line for _, line, _ in edits(scan(tmp_path, {"a.py": code}, "windows-1.11"))] == [2, 3]
    assert [line for _, line, _ in edits(scan(tmp_path, {"a.py": code}, "windows"))] == [2]


@pytest.mark.parametrize(("test", "listed"), [("launcher == 'slurm' and 'dist_params' in opt", 1), ("opt", 4)])
def test_settings_that_only_a_launch_under_slurm_reads_are_one_line(tmp_path, test, listed):
    code = f"def start(backend='nccl'): pass\nif {test}:\n    start(**opt['dist_params'])"
    files = {"a.py": code, **dict.fromkeys(("a.yml", "b.yml", "c.yml"), "dist_params: {backend: nccl}")}
    [finding] = scan(tmp_path, files).findings
    folded = [line for line in finding.evidence if line.startswith("Not listed: 3 places like")]
    assert (len(finding.evidence) - len(folded), len(folded)) == (listed, listed == 1)
