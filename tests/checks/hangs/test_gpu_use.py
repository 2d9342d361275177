"""What NVML adds to a rank's record."""

import sys

from tests.lab import nvml
from tests.lab.doctor import run

PRINT = (
    "from ddpdoctor.ranks.sources.gpus import gpus_by_pid; from ddpdoctor.plugins.catalog import Catalog\n"
    "for pid, gpu in sorted(gpus_by_pid(Catalog.installed()).items()): print(pid, gpu.index, gpu.use, gpu.fault)"
)


def test_a_gpu_that_runs_a_kernel_and_moves_no_memory_is_waiting(tmp_path):
    uses = {0: "100 0", 1: "98 45", 2: "0 0", 3: "100 0"}
    scenario = [
        line for gpu, use in uses.items() for line in (f"{gpu}.process {900 + gpu} 500", f"{gpu}.utilization {use}")
    ]
    done = run([sys.executable, "-c", PRINT], nvml.machine(tmp_path, "h100", *scenario, "3.remapped 0 8 0 1"))
    expected = ["900 0 waiting", "901 1 computing", "902 2 idle", "903 3 waiting failed to remap a bad memory row"]
    assert [line.strip() for line in done.out.splitlines()] == expected, done.err
