import gc
import os
import signal
from importlib import metadata

import pytest
from hypothesis import settings

from tests.lab import pythons
from tests.lab.hosts import Network
from tests.lab.slurm import start_slurm
from tests.lab.windows import Windows, install_doctor

# A shell starts background jobs with Ctrl-C ignored, and the doctors under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Or each import of torch starts threads for numpy, which spin.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
gc.set_threshold(100_000)  # Collecting the tests makes many objects, and little garbage.

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=100)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture(scope="session")
def lab_python():
    """Gives an interpreter from tests/lab/pythons.py by name, and fails the test if it is not built."""

    def find(name):
        return pythons.find(name) or pytest.fail(f"{name} is not built: python -m tests.lab.pythons {name}")

    return find


@pytest.fixture(scope="session")
def cpu_build():
    if not metadata.version("torch").endswith("+cpu"):
        pytest.skip("needs a CPU build of torch in the tests' environment")


@pytest.fixture
def network(tmp_path):
    with Network(tmp_path) as made:
        yield made


@pytest.fixture
def host(network):
    """One machine of its own, whose names, ports, mounts and interfaces a test can break."""
    return network.add()


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    """The command prefix under which `srun` reaches a real cluster of two hosts."""
    if os.geteuid():
        pytest.skip("slurmd needs root")
    folder = tmp_path_factory.mktemp("slurm")
    with Network(folder, as_root=True) as network:
        network.add(), network.add()
        yield start_slurm(network, folder / "slurm")


@pytest.fixture(scope="session")
def windows(lab_python, tmp_path_factory):
    """Gives Windows Python with that version of torch, and the doctor installed."""
    site = install_doctor(tmp_path_factory.mktemp("windows") / "site")
    return lambda torch: Windows(lab_python(f"windows-{torch}"), site)
