"""Builds the made-up Facts of a machine, for testing a check or a remedy on its own."""

from dataclasses import replace

from ddpdoctor import Facts, Interpreter, Job
from ddpdoctor.launchers.resolve import resolve_job
from ddpdoctor.model.job import RankInfo
from ddpdoctor_checks.facts.env import Variables
from ddpdoctor_checks.facts.host import Host
from ddpdoctor_checks.facts.limits import Limits
from ddpdoctor_checks.facts.nccl_config import read_settings
from ddpdoctor_checks.facts.network import Interface, Lookup, Network
from ddpdoctor_checks.facts.nvml import Gpu, Gpus
from ddpdoctor_checks.facts.placement import place
from ddpdoctor_checks.facts.rdma import Rdma
from ddpdoctor_checks.facts.torch_build import TorchBuild
from ddpdoctor_checks.facts.torch_devices import Device, Devices

MIB, GIB = 1024**2, 1024**3
LINUX = Host("Linux", "Ubuntu 22.04", machine="x86_64", cpus=8)
WINDOWS = Host("Windows", "Windows 11", machine="AMD64", cpus=8)
HANDLERS = ("env", "file", "tcp")
CPU_BUILD = TorchBuild("2.13.0+cpu", backends=("gloo",), handlers=HANDLERS)
CUDA_BUILD = TorchBuild("2.7.1+cu126", "12.6", backends=("gloo", "nccl"), nccl_version="2.26.2", handlers=HANDLERS)
OWN_NAME = Lookup("box", addresses=("10.0.0.1",), own_addresses=("10.0.0.1",), source="10.0.0.1")
NETWORK = Network(
    own_name=OWN_NAME,
    launchers_name=OWN_NAME,
    master=OWN_NAME,
    port=29500,
    port_is_named=True,
    launcher_uses_its_name=False,
    interfaces=(
        Interface("lo", ("127.0.0.1",)),
        Interface("eth0", ("10.0.0.1",)),
        Interface("eth1", ()),
        Interface("ib0", ("10.1.0.1",), up=False),
    ),
    bind="ok",
    dial="ok",
)


def machine(*sections, env=None, packages=None, gpus=None, visible=None, nvml=None, seen=None, **job):
    """Return the Facts of a healthy Linux machine, in which `sections` are added or replace the healthy ones.

    env: the environment's variables.
    packages: the installed packages' versions, besides torch's.
    gpus: what `cards` returns. With it, even empty, torch is a CUDA build, and without it a CPU build.
    visible: the indexes of the GPUs that torch sees, if not all.
    nvml, seen: more fields of the sections Gpus and Devices.
    job: fields of the Job.
    """
    env = env or {}
    given = Facts.of(*sections)
    host = given.get(Host) or LINUX
    build = given.get(TorchBuild) or (CPU_BUILD if gpus is None else CUDA_BUILD)
    python = "C:\\env\\python.exe" if host.system == "Windows" else "/env/bin/python"
    packages = {"torch": build.version, **(packages or {})}
    if job.get("nnodes", 1) > 1:
        job.setdefault("master_addr", OWN_NAME.host)
    job = given.get(Job) or resolve_job(Job(**job), env)
    inventory = Gpus(gpus, "560.35.03", "12.6") if gpus else Gpus(status=12, error="Library not found")
    devices = replace(_devices(build, gpus or (), visible), **seen or {})
    return Facts.of(
        job,
        Interpreter(python, "3.11.7", host.system, chosen_because="the active environment", packages=packages),
        host,
        build,
        NETWORK,
        Limits(),
        replace(inventory, **nvml or {}),
        devices,
        place(job, build, devices),
        Variables(env),
        read_settings(env, []),
        Rdma(),
    ).replacing(*sections)


def _devices(build, gpus, visible):
    if build.kind == "CPU":
        return Devices()
    shown = [gpu for gpu in gpus if visible is None or gpu.index in visible]
    return Devices(
        "nvidia" if build.cuda_version else None,
        tuple(Device(at, g.name, str(g.index), g.uuid, g.bus_id, g.capability, g) for at, g in enumerate(shown)),
        arch_list=("sm_70", "sm_80", "sm_86", "sm_90"),
        driver_status=0 if gpus else None,
        hidden=tuple(gpu for gpu in gpus if gpu not in shown),
    )


def cards(number, odd=None, **fields):
    """Return healthy A100s, but for `fields` on all of them, and for those that `odd` has by index."""
    healthy = {"name": "NVIDIA A100-SXM4-80GB", "capability": (8, 0), "memory": 80 * GIB, "memory_free": 79 * GIB}
    return tuple(
        Gpu(index, uuid=f"GPU-a{index}", bus_id=f"0000:0{index}:00.0", **{**healthy, **fields, **own})
        for index in range(number)
        for own in [(odd or {}).get(index, {})]
    )


def started_by(source, world_size):
    """Return the Job's `place` for rank 0 of a job that is already running."""
    return RankInfo(world_size=world_size, source=source)
