import pytest

from tests.logs.reading import advice, codes, explain, traceback

SAME_MODEL = (
    "RuntimeError: DDP expects same model across all ranks, but Rank 1 has 4 params, while rank 0 has inconsistent"
)


@pytest.mark.parametrize(
    ("error", "library", "code"),
    [
        ("AttributeError: 'Namespace' object has no attribute 'gpu'", None, "user-code-error"),
        ("FileNotFoundError: [Errno 2] No such file: /data/cuda/a.pt", "serialization.py", "user-code-error"),
        ("RuntimeError: running_mean should contain 3 elements", "nn/functional.py", "user-code-error"),
        ("engine.BadConfig: no such model", None, "user-code-error"),
        ("StopIteration", None, "user-code-error"),
        ("RuntimeError: CUDA error: an illegal memory access was encountered", None, "no-cause-in-log"),
        ("RuntimeError: Unknown error", "distributed/rendezvous.py", "no-cause-in-log"),
        ("ImportError: libGL.so.1: cannot open shared object file", None, "no-cause-in-log"),
        ("OSError: [Errno 28] No space left on device", None, "no-cause-in-log"),
        ("ModuleNotFoundError: No module named 'cv2'", None, "missing-module"),
        ("ModuleNotFoundError: No module named 'torch'", None, "torch-missing"),
        ("ModuleNotFoundError: No module named 'torch._C._distributed_c10d'", None, "distributed-not-available"),
        (f"{SAME_MODEL} 0 params.", "distributed/utils.py", "first-collective-failed"),
        (f"{SAME_MODEL} 2 params.", "distributed/utils.py", "ddp-models-differ"),
        ("RuntimeError: Expected to have finished reduction in the prior iteration", None, "ddp-unused-parameters"),
        ("RuntimeError: Expected to mark a variable ready only once.", None, "ddp-marked-ready-twice"),
        ("RuntimeError: CUDA error: device-side assert triggered", None, "device-side-assert"),
        ("RuntimeError: Tensors must be CUDA and dense", None, "cpu-tensor-on-nccl"),
        ("AssertionError: Default process group is not initialized", None, "process-group-not-initialized"),
    ],
)
def test_exceptions(error, library, code):
    assert codes(traceback(error, library)) == [code]


@pytest.mark.parametrize(
    "line",
    [
        "Compile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.",
        "[W reducer.cpp:1300] Warning: find_unused_parameters=True was specified in DDP constructor, but did not find",
        "No module named 'apex', falling back to torch",
        "UserWarning: torch.utils.checkpoint: the use_reentrant parameter should be passed explicitly.",
        "Default process group initialized with backend nccl; tensors are on CUDA",
    ],
)
def test_look_alikes_are_quiet(line):
    assert codes(line) == []


@pytest.mark.parametrize(("source", "code"), [("raise Lost(why)", "user-code-error"), ("send(x)", "no-cause-in-log")])
def test_an_error_that_sounds_like_the_machines_is_the_codes_if_it_raised_it(source, code):
    log = traceback("LostError: the connection timed out", None).replace("prepare(arguments)", source)
    assert codes(log) == [code]


def test_own_errors_get_no_advice_about_the_environment():
    (finding,) = explain(traceback("KeyError: 'labels'", None)).findings
    assert [(remedy.change, remedy.steps) for remedy in finding.remedies] == [(None, ())]


@pytest.mark.parametrize(("module", "installs"), [("cv2", True), ("utils", False), ("mmcv._ext", False)])
def test_pip_is_only_told_names_that_are_known(module, installs):
    (finding,) = explain(f"ModuleNotFoundError: No module named '{module}'").findings
    assert ("pip install" in advice(finding)) == installs
