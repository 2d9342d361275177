"""Code whose ranks meet in a way that this torch can't."""

import pytest

from ddpdoctor_checks.source.init_method import init_method_has_a_handler, init_method_is_usable, launcher_can_start
from tests.lab.cases import Scanned, each
from tests.scan.scanning import edits, scan

URL = "file:///C:/Users/Public/ddp-store"
RANKS = 'rank=int(os.environ["RANK"]), world_size=int(os.environ["WORLD_SIZE"])'
MEETS_BY_ENV = {"a.py": "init_process_group('gloo')"}
CASES = {
    "env on torch 1.7 for Windows": Scanned(
        init_method_has_a_handler, MEETS_BY_ENV, "windows-1.7", "rendezvous-handler-missing"
    ),
    "env on a later torch": Scanned(init_method_has_a_handler, MEETS_BY_ENV, "windows", None),
    "env without libuv": Scanned(init_method_is_usable, MEETS_BY_ENV, "windows-2.4", "libuv-not-built"),
    "env with libuv": Scanned(init_method_is_usable, MEETS_BY_ENV, "cpu", None),
    "torchrun without libuv": Scanned(launcher_can_start, {"a.bat": "torchrun a.py"}, "windows-2.4", "libuv-not-built"),
    "torchrun with libuv": Scanned(launcher_can_start, {"a.bat": "torchrun a.py"}, "cpu", None),
}


@each(CASES)
def test_case(case, snapshot):
    case.verify(snapshot)


@pytest.mark.parametrize(
    ("name", "text", "mended"),
    [
        ("a.py", "init_process_group('gloo')", f"init_process_group('gloo', init_method=\"{URL}\", {RANKS})"),
        ("a.py", "init_process_group(b, 'env://',  # why\n)", f'init_process_group(b, "{URL}", {RANKS},  # why'),
        ("a.py", "init_process_group(b, f'tcp://{a}', t, 2, r)", f'init_process_group(b, "{URL}", t, 2, r)'),
        ("a.py", "dist_url = 'tcp://%s' % a", f'dist_url = "{URL}"'),
        ("a.sh", "train --dist-url 'tcp://h:1' -v", f"train --dist-url '{URL}' -v"),
        ("a.yml", "init_method: tcp://h:1", f"init_method: {URL}"),
    ],
)
def test_a_scheme_without_a_handler(tmp_path, name, text, mended):
    first = "import os\n" if name == "a.py" else "\n"
    assert edits(scan(tmp_path, {name: first + text}, "windows-1.7")) == [("rendezvous-handler-missing", 2, mended)]
    assert edits(scan(tmp_path, {}, "windows")) == []
    rest = "".join(text.partition("\n")[1:])
    assert edits(scan(tmp_path, {name: first + mended + rest}, "windows-1.7")) == []


@pytest.mark.parametrize(
    "text",
    [
        "init_process_group('gloo', store=store)",
        "init_process_group('gloo', init_method=url)",
        "if os.name != 'nt':\n    init_process_group('gloo')",
    ],
)
def test_what_does_not_need_the_handler(tmp_path, text):
    assert edits(scan(tmp_path, {"a.py": text}, "windows-1.7")) == []


def test_an_address_without_a_scheme(tmp_path):
    found = edits(scan(tmp_path, {"a.py": "init_process_group(b, 'host:1')"}))
    assert found == [("malformed-init-method", 1, "init_process_group(b, 'tcp://host:1')")]


def test_a_store_that_asks_for_libuv(tmp_path):
    found = edits(scan(tmp_path, {"a.py": "init_process_group(b)"}, "windows-2.4"))
    assert found == [
        ("libuv-not-built", 1, 'import os\nos.environ.setdefault("USE_LIBUV", "0")\ninit_process_group(b)')
    ]
    assert edits(scan(tmp_path, {"run.bat": "set USE_LIBUV=0"}, "windows-2.4")) == []


def test_two_faults_in_one_call_get_one_replacement(tmp_path):
    found = edits(scan(tmp_path, {"a.py": "import os, torch\ninit_process_group(\n    'nccl',\n)"}, "windows-1.7"))
    mended = f"    'nccl' if torch.distributed.is_nccl_available() else 'gloo', init_method=\"{URL}\", {RANKS},"
    assert sorted(found) == [("nccl-not-built", 3, mended), ("rendezvous-handler-missing", 3, mended)]


@pytest.mark.parametrize(
    "files",
    [
        {"a.sh": "train --dist-url env://"},
        {"a.sh": "train --dist-url tcp://$(hostname -I | cut -f1):1"},
        {"a.py": "dist_url = 'tcp://a:1'", "b.py": "if args.dist_url.startswith('tcp'): pass"},
        {"a.py": "init_process_group('gloo', **options)"},
        {"a.py": "rank = -1\ninit_process_group('gloo', rank=rank)"},
    ],
)
def test_a_url_that_cannot_be_swapped_safely_gets_advice(tmp_path, files):
    assert edits(scan(tmp_path, files, "windows-1.7")) in (
        [("rendezvous-handler-missing", line, None)] for line in (1, 2)
    )


@pytest.mark.parametrize(
    ("files", "verdict"),
    [
        ({"run.bat": "set USE_LIBUV=0\ntorchrun train.py"}, "not-ready"),
        ({"a.py": "os.environ['USE_LIBUV'] = '0'\nos.environ['RANK']\ninit_process_group()"}, "warnings"),
        ({"a.py": "os.environ['USE_LIBUV'] = os.environ['RANK'] = '0'\ninit_process_group()"}, "ready"),
        ({"run.bat": "torchrun --rdzv-conf store_type=file train.py"}, "ready"),
    ],
)
def test_the_launchers_own_store_is_still_said_once_the_code_is_mended(tmp_path, files, verdict):
    assert scan(tmp_path, files, "windows-2.4").verdict == verdict
