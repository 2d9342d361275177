"""Logs to test with, and a quick way to explain them."""

import functools
import io

from ddpdoctor.plugins.catalog import Catalog
from ddpdoctor.ranks.explain import explain_files

TORCH = "/opt/env/lib/python3.10/site-packages/torch"
NO_NCCL = "RuntimeError: Distributed package doesn't have NCCL built in"
OUT_OF_MEMORY = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"
FINISHED = "Training finished\n"
PEER_CLOSED = "RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer [10.0.0.2]:4410"


def traceback(error, library="distributed/distributed_c10d.py", source="return call()", rank=None):
    text = """Traceback (most recent call last):
  File "/home/ada/project/train.py", line 40, in <module>
    main()
  File "/home/ada/project/engine/setup.py", line 17, in start
    prepare(arguments)
"""
    if library:
        text += f'  File "{TORCH}/{library}", line 1302, in helper\n    {source}\n'
    return prefixed(f"{text}{error}\n", "" if rank is None else f"[rank{rank}]: ")


def launcher(exit_code=1, rank=1, time="10:00:05"):
    return f"""E0301 {time}.000000 77 torch/distributed/elastic/multiprocessing/api.py:869] failed \
(exitcode: {exit_code}) local_rank: {rank} (pid: 81) of binary: /opt/env/bin/python
Traceback (most recent call last):
  File "/opt/env/bin/torchrun", line 8, in <module>
    sys.exit(main())
  File "{TORCH}/distributed/launcher/api.py", line 264, in launch_agent
    raise ChildFailedError(
torch.distributed.elastic.multiprocessing.errors.ChildFailedError:
============================================================
train.py FAILED
------------------------------------------------------------
Root Cause (first observed failure):
[0]:
  host      : gpu-07
  rank      : {rank} (local_rank: {rank})
  exitcode  : {exit_code} (pid: 81)
  error_file: <N/A>
"""


def steps(number, first=0):
    return "".join(f"epoch 1 step {step} loss {1 / (step + 1):.4f}\n" for step in range(first, first + number))


def prefixed(text, prefix):
    return "".join(prefix + line for line in text.splitlines(keepends=True))


@functools.lru_cache(maxsize=None)
def catalog():
    return Catalog.installed(with_scan_rules=True)


def explain(*logs, **options):
    streams = [io.BytesIO(log.encode() if isinstance(log, str) else log) for log in logs]
    return explain_files([(f"node{index}.log", each) for index, each in enumerate(streams)], catalog(), **options)


def codes(*logs, **options):
    return [finding.code for finding in explain(*logs, **options).findings]


def advice(finding):
    parts = [
        part for remedy in finding.remedies for step in remedy.steps for part in (step.text, *step.commands, *step.code)
    ]
    return "\n".join([*(remedy.summary for remedy in finding.remedies), *parts])
