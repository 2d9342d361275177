"""No healthy machine gets an alarm."""

import pytest

from tests.lab.doctor import examine
from tests.lab.pretend_gpus import QUIET, gpus_touched, pretend_machine

pytestmark = [pytest.mark.lab, pytest.mark.usefixtures("cpu_build")]

MACHINES = {
    "8 x H100": (["h100"], {}),
    "2 x RTX 4090": (["geforce", "count 2"], {}),
    "one GPU in a container": (["h100", "container"], {"KUBERNETES_SERVICE_HOST": "10.0.0.1"}),
    "one GPU in a virtual machine": (["h100-vm"], {}),
    "a Slurm cgroup": (["h100", "slurm-cgroup"], {"CUDA_VISIBLE_DEVICES": "0,1"}),
    "MIG": (["h100", "mig-instance"], {}),
    "MPS": (["h100", "mps"], {"CUDA_MPS_PIPE_DIRECTORY": "/run/mps"}),
    "GH200": (["h100", "gh200"], {}),
    "WSL 2": (["geforce", "wsl"], {}),
    "WDDM": (["geforce", "wddm"], {}),
    "driver 470": (["driver-470"], {}),
}


@pytest.mark.parametrize("name", MACHINES)
def test_every_gpu_is_tried_and_nothing_is_found(tmp_path, name):
    scenario, variables = MACHINES[name]
    env = {**pretend_machine(tmp_path, *scenario), **variables}
    run = examine(*QUIET, env=env)
    assert (run.exit_code, run.report["verdict"], run.codes) == (0, "ready", [])
    gpus = run.report["facts"]["gpus"]["gpus"]
    assert gpus_touched(tmp_path) == [gpu["index"] for gpu in gpus] != []
