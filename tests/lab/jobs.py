"""Independent jobs, on which the tests try what the doctor prints."""

import re
import shlex
import sys

from tests.lab.doctor import LAB

TRAIN = LAB / "train.py"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]


def assert_trained(*runs, ranks=2):
    """Every rank reached the end, with the same weights."""
    assert [run.exit_code for run in runs] == [0] * len(runs), "".join(run.out + run.err for run in runs)
    weights = dict(re.findall(r"rank (\d+) trained to (\[\[.*?\]\])", "".join(run.out for run in runs)))
    assert len(weights) == ranks, weights
    assert len(set(weights.values())) == 1, weights


def after_pasting(commands, command):
    """A command line that runs `command` in a shell into which `commands` were pasted."""
    return ["sh", "-ec", "\n".join([*commands, "exec " + shlex.join(map(str, command))])]


def printed_launcher_arguments(remedy):
    (step,) = [step for step in remedy["steps"] if "these arguments" in step["text"]]
    return shlex.split(step["code"][0])


def paste_edits(folder, printed):
    """Follow each "FILE:LINE becomes:" and "At FILE:LINE, replace `OLD` with:", in the order given."""
    step = r"(\S+):(\d+)(?:-(\d+))?(?: becomes?|,\s+replace\s+`([^`]+)`\s+with):"
    edits = re.findall(step + r"\n((?: {4}.*\n)+)", printed.replace("\r\n", "\n"))
    assert edits, printed
    for name, first, last, old, text in edits:
        path = folder / name.replace("\\", "/")
        lines = path.read_text().splitlines()
        if old:
            pattern = r"\s+".join(map(re.escape, old.split())).replace("<hidden>", ".+")
            before, after = re.split(rf"(?<!\d){pattern}(?!\d)", lines[int(first) - 1].lstrip())
            text = f"    {before}{text.strip()}{after}"
        indent = re.match(r"\s*", lines[int(first) - 1])[0]
        lines[int(first) - 1 : int(last or first)] = [indent + line[4:] for line in text.splitlines()]
        path.write_text("\n".join(lines) + "\n")
