from importlib import metadata

import pytest
from hypothesis import settings

from tests.lab import pythons

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=100)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def lab_python():
    """Gives an interpreter from tests/lab/pythons.py by name, or skips the test if it is not built."""

    def find(name):
        return pythons.find(name) or pytest.skip(f"{name} is not built: python -m tests.lab.pythons {name}")

    return find


@pytest.fixture(scope="session")
def cpu_build():
    if not metadata.version("torch").endswith("+cpu"):
        pytest.skip("needs a CPU build of torch in the tests' environment")
