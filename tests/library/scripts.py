"""Training scripts around the README's own lines."""

import re
import textwrap
from importlib.util import find_spec
from pathlib import Path

from tests.lab.manual import example
from tests.lab.windows import install_doctor

README_LINES = example("README.md", "preflight(")
IMPORTS = """
import os, sys, time
import torch, torch.distributed as dist
import ddpdoctor
"""
TRAINING = """
torch.manual_seed(0)
layer = torch.nn.Linear(3, 1, bias=False)
before = layer.weight.tolist()
torch.manual_seed(dist.get_rank())
for _ in range(3):
    layer(torch.randn(4, 3)).pow(2).sum().backward()
    dist.all_reduce(layer.weight.grad)
    layer.weight.data -= 0.01 * layer.weight.grad
    layer.weight.grad = None
assert layer.weight.tolist() != before
got = f"{report.verdict} {report.backend} {report.init_method} {dist.get_world_size()}"
sys.stdout.write(f"rank {dist.get_rank()} trained to {layer.weight.tolist()} with {got}\\n")
sys.stdout.flush()
dist.barrier()
dist.destroy_process_group()
import gc
gc.freeze()  # Or the exit takes a third of the CPU time.
"""


def at_top_level(lines=README_LINES):
    return IMPORTS + textwrap.dedent(lines) + TRAINING


def in_spawned_workers(lines=README_LINES, start="torch.multiprocessing.spawn(worker, nprocs=3)", prelude=""):
    worker = textwrap.indent(textwrap.dedent(lines) + TRAINING, "    ")
    main = textwrap.indent(textwrap.dedent(start), "    ")
    return (
        f"{IMPORTS}{textwrap.dedent(prelude)}\ndef worker(index, *_):\n{worker}\nif __name__ == '__main__':\n{main}\n"
    )


def doctor_for_another_python(folder):
    """A PYTHONPATH entry with the doctor, and those of its dependencies that the lab's Pythons lack."""
    site = install_doctor(folder / "site")
    for name in ("distro", "charset_normalizer", "pathspec"):
        origin = Path(find_spec(name).origin)
        source = origin.parent if origin.name == "__init__.py" else origin
        (site / source.name).symlink_to(source)
    return site


def saved(folder, text):
    (folder / "job.py").write_text(text)
    return folder / "job.py"


def the_answer(*runs, ranks):
    """Asserts that the ranks trained as one group from one answer, and returns its verdict and init method."""
    output = "".join(run.out + run.err for run in runs)
    assert [run.exit_code for run in runs] == [0] * len(runs), output
    lines = re.findall(r"rank (\d+) trained to (\[\[.*?\]\]) with (\S+) gloo (\S+) (\d+)", output)
    assert sorted(int(line[0]) for line in lines) == list(range(ranks)), output
    assert len({line[1:] for line in lines}) == 1, output
    assert int(lines[0][4]) == ranks
    return lines[0][2:4]
