"""A real Slurm cluster on the lab's hosts, with its own munge key, state and configuration."""

import os
import shutil
import subprocess
import time

import pytest

from tests.lab.doctor import run
from tests.lab.hosts import PATH

CONFIGURATION = """
ClusterName=lab
SlurmctldHost=host0
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd-%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
NodeName=host[0-{last}] CPUs=4
PartitionName=all Nodes=ALL Default=YES
"""


def start_slurm(network, folder):
    """Returns the command prefix under which `srun` reaches the cluster."""
    if not all(shutil.which(program, path=PATH) for program in ("slurmctld", "slurmd", "munged", "srun")):
        pytest.skip("needs slurm-wlm and munge")
    folder.mkdir()
    (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder, last=len(network.hosts) - 1))
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    (folder / "munge.key").write_bytes(os.urandom(128))
    settings = ["env", f"PATH={PATH}", f"SLURM_CONF={folder}/slurm.conf"]

    def daemon(host, *command):
        process = subprocess.Popen(
            [*host.enter, *settings, *command], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        network.callback(process.wait)
        network.callback(process.kill)

    first = network.hosts[0]
    files = [
        f"--{name}={folder}/munge.{name.split('-')[0]}" for name in ("socket", "key-file", "pid-file", "seed-file")
    ]
    daemon(first, "munged", "--foreground", "--force", *files)
    _wait_for((folder / "munge.socket").exists, folder)
    daemon(first, "slurmctld", "-D")
    for host in network.hosts:
        host.sh("mount -t tmpfs tmpfs /sys/fs/cgroup")  # slurmd must not touch the machine's own.
        daemon(host, "slurmd", "-D")
    prefix = [*first.enter, *settings]
    _wait_for(
        lambda: run([*prefix, "sinfo", "--noheader", "--format=%t %D"]).out == f"idle {len(network.hosts)}\n", folder
    )
    return prefix


def _wait_for(condition, folder):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "".join(log.read_text() for log in folder.glob("*.log"))
        time.sleep(0.2)
