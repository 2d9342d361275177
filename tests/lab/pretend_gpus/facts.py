"""Made-up Facts of a machine with GPUs."""

from dataclasses import replace

from ddpdoctor import Facts, Interpreter, Job
from ddpdoctor_checks.devices import Device, Devices
from ddpdoctor_checks.gpus import Gpu, Gpus
from ddpdoctor_checks.host import Host
from ddpdoctor_checks.infiniband import Rdma
from ddpdoctor_checks.nccl_settings import read_settings
from ddpdoctor_checks.placement import place
from ddpdoctor_checks.torch_build import TorchBuild
from ddpdoctor_checks.variables import Variables

GIB = 1024**3
BUILD = TorchBuild("2.7.1+cu126", "12.6", backends=("gloo", "nccl"), nccl_version="2.26.2")
LINUX = Host("Linux", "Ubuntu 22.04", machine="x86_64")


def cards(number, odd=None, **fields):
    """Healthy A100s, but for `fields` on all of them, and for those that `odd` has by index."""
    healthy = {"name": "NVIDIA A100-SXM4-80GB", "capability": (8, 0), "memory": 80 * GIB, "memory_free": 79 * GIB}
    return tuple(
        Gpu(index, uuid=f"GPU-a{index}", bus_id=f"0000:0{index}:00.0", **{**healthy, **fields, **own})
        for index in range(number)
        for own in [(odd or {}).get(index, {})]
    )


def gpu_facts(gpus, *sections, visible=None, env=None, packages=None, build=BUILD, nvml=None, seen=None, **job):
    """torch sees the GPUs whose indexes are in `visible`. `nvml` and `seen` have more fields of Gpus and Devices."""
    shown = [gpu for gpu in gpus if visible is None or gpu.index in visible]
    devices = Devices(
        "nvidia" if build.cuda_version else None,
        tuple(Device(at, g.name, str(g.index), g.uuid, g.bus_id, g.capability, g) for at, g in enumerate(shown)),
        arch_list=("sm_70", "sm_80", "sm_86", "sm_90"),
        driver_status=0 if gpus else None,
        hidden=tuple(gpu for gpu in gpus if gpu not in shown),
    )
    devices, job = replace(devices, **seen or {}), Job(**job)
    inventory = Gpus(gpus, "560.35.03", "12.6") if gpus else Gpus(status=12, error="Library not found")
    return Facts.of(
        job,
        Interpreter("/env/bin/python", "3.11.7", "Linux", packages={"torch": build.version, **(packages or {})}),
        LINUX,
        build,
        replace(inventory, **nvml or {}),
        devices,
        place(job, build, devices),
        Variables(env or {}),
        read_settings(env or {}, []),
        Rdma(),
    ).replacing(*sections)


def told(check, facts):
    """All the words of a check's findings."""
    return "\n".join(line for finding in check(facts) for line in (finding.summary, *finding.evidence))
