import pytest

from tests.logs.reading import codes
from tests.scan.scanning import edits, scan

PARSER = "parser.add_argument('--local_rank', type=int)"
LAUNCH = "python -m torch.distributed.launch train.py"
IMPORT = "import torch.multiprocessing as mp\n"


@pytest.mark.parametrize(
    ("log", "code"),
    [
        ("train.py: error: unrecognized arguments: --lr=1 --local-rank=0", "local-rank-arg"),
        ("train.py: error: unrecognized arguments: --lr=1", "user-code-error"),
        ("If your script expects `--local-rank` argument to be set, please", None),
        ("SignalException: Process 7 got signal: 1", "sighup-terminal-closed"),
        ("SignalException: Process 7 got signal: 15", "no-cause-in-log"),
        ("Received 15 death signal, shutting down workers", "no-cause-in-log"),
        ("RuntimeError: Cannot re-initialize CUDA in forked subprocess.", "fork-after-cuda-init"),
        ("tokenizers: The current process just got forked, after parallelism has already been used.", None),
        ("RuntimeError:\n    An attempt has been made to start a new process before the", "spawn-without-main-guard"),
    ],
)
def test_logs(log, code):
    assert codes(log) == [code] * bool(code)


@pytest.mark.parametrize(
    ("parser", "script", "machine", "verdict"),
    [
        (PARSER, LAUNCH, "cpu", "not-ready"),
        (PARSER, "", "cpu", "warnings"),
        (PARSER, LAUNCH, "no torch", "warnings"),
        (PARSER, LAUNCH, "windows-1.7", "ready"),
        (PARSER.replace("l_r", "l-r"), LAUNCH, "windows-1.7", "not-ready"),
        (PARSER, "torchrun train.py", "cpu", "ready"),
        (PARSER, LAUNCH.replace("train", "--use_env train"), "cpu", "ready"),
        (PARSER.replace("type", "'--local-rank', type"), LAUNCH, "cpu", "ready"),
    ],
)
def test_a_parser_with_one_spelling(tmp_path, parser, script, machine, verdict):
    report = scan(tmp_path, {"train.py": parser, "run.sh": script}, machine)
    assert report.verdict == verdict
    assert all("'--local_rank'" in text and "'--local-rank'" in text for _, _, text in edits(report))


@pytest.mark.parametrize(
    ("before", "unguarded"),
    [
        ("", "mp.spawn(work)\nprint('done')"),
        ("def main():\n    mp.spawn(work)\n", "main()"),
        ("mp.set_start_method('spawn')\n", "for rank in (0, 1):\n    mp.Process(target=work).start()"),
    ],
)
def test_spawning_without_a_guard(tmp_path, before, unguarded):
    guarded = 'if __name__ == "__main__":\n    ' + unguarded.replace("\n", "\n    ")
    found = edits(scan(tmp_path, {"a.py": IMPORT + before + unguarded}))
    assert found == [("spawn-without-main-guard", 2 + before.count("\n"), guarded)]
    assert edits(scan(tmp_path, {"a.py": IMPORT + before + guarded})) == []


@pytest.mark.parametrize(
    "text",
    [
        "def launch():\n    mp.spawn(work)",
        "mp.start_processes(work, start_method='fork')",
        "mp.Process(target=work).start()",
        "import pty\npty.spawn('sh')",
    ],
)
def test_what_needs_no_guard(tmp_path, text):
    assert edits(scan(tmp_path, {"a.py": IMPORT + text})) == []
