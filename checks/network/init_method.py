"""Whether the init method is well formed, and names a store that this torch can make."""

from __future__ import annotations

import os
import re
import time
from dataclasses import dataclass, replace
from typing import Iterator

from ddpdoctor import (
    LOOPBACK,
    Case,
    Change,
    Context,
    Facts,
    Finding,
    InitMethod,
    Patch,
    Problem,
    Remedy,
    Section,
    Signature,
    Step,
    check,
    file_url,
    join_endpoint,
    port_number,
    probe,
    split_endpoint,
)

from ..facts.env import without_strays
from ..facts.torch_build import TorchBuild
from ..inside.patches import file_store_for_missing_handlers
from ..remedies.frameworks import offer_to_fix, patching
from ..remedies.install import upgrade_torch
from ..remedies.one_process import do_without_a_launcher
from ..remedies.permanent import edit_the_code
from ..remedies.rendezvous import file_store, unused_port

SCHEMES = ("env", "tcp", "file")
FILE_STORE = Patch(
    "file-store",
    "moves the rendezvous of env:// and tcp:// to a temporary file",
    file_store_for_missing_handlers,
    edit_the_code,
)


@dataclass(frozen=True)
class StoreFile(Section, id="store-file"):
    """The state of the file that a file:// init method names."""

    path: str | None = None
    folder_is_writable: bool = True
    leftover_bytes: int = 0


@probe(StoreFile)
def probe_store_file(context: Context) -> StoreFile:
    path = context.job.init.path
    if not path:
        return StoreFile()
    folder = os.path.dirname(path) or "."
    writable = os.path.isdir(folder) and os.access(folder, os.W_OK) and not os.path.isdir(path)
    if not os.path.isfile(path):
        return StoreFile(path, writable)
    # Where the job's other ranks don't wait for this examination, a store that is new is theirs.
    others_go_ahead = context.job.started_by is not None and not context.job.others_take_part
    is_in_use = others_go_ahead and time.time() - os.path.getmtime(path) < context.options.join_timeout
    return StoreFile(path, writable, 0 if is_in_use else os.path.getsize(path))


def _fix_rendezvous_handler_missing(case: Case) -> Iterator[Remedy]:
    """Advise a file store, or a torch that has the other handlers."""
    build = case.facts.get(TorchBuild)
    if case.job.nnodes == 1:
        yield from patching(case, FILE_STORE)
    only_gloo = not build.has_nccl if build else case.system == "Windows"
    yield Remedy(
        "use Gloo, and a file for the rendezvous." if only_gloo else "use a file for the rendezvous.",
        kind="workaround",
        change=Change(init_method=file_store(case), backend="gloo" if only_gloo else None),
        steps=offer_to_fix(case),
    )
    yield from do_without_a_launcher(case)
    # Only 1.7 has this fault, and the Python of such a log could not take a current wheel.
    case = replace(case, packages={**case.packages, "torch": case.packages.get("torch") or "1.7.1"})
    yield upgrade_torch(
        case, "upgrade to torch 1.8 or newer, which has env:// and tcp:// on Windows too.", at_least="1.8"
    )


def _fix_malformed_init_method(case: Case) -> Iterator[Remedy]:
    """Advise the URL that the job's init method most likely means."""
    url = without_strays(case.job.init_method or "")
    init = InitMethod.parse(re.sub("^tcp:/*", "tcp://", url))
    if not url:
        yield Remedy("write it as env://, tcp://HOST:PORT or file:///PATH, with no quotes inside the value.")
        return
    if not _fault_in(url):
        corrected = url
    elif re.fullmatch(r"env:?/*", url, re.IGNORECASE):
        corrected = "env://"
    elif init.scheme == "file" or re.match(r"[/.]|[A-Za-z]:[\\/]|file:", init.address):
        path = re.sub("^file:", "", init.address)
        corrected = file_url(path) if path else file_store(case)
    else:
        host, port = split_endpoint(init.address)
        corrected = f"tcp://{join_endpoint(host or LOOPBACK, port_number(port) or unused_port(case))}{init.query}"
    yield Remedy(f"write it as {corrected}", change=Change(init_method=corrected))


def _fix_store_file_unusable(case: Case) -> Iterator[Remedy]:
    """Advise a file in a folder that can be written to."""
    if case.job.nnodes > 1 or not case.live:
        yield Remedy("name a new file in a folder that exists, and that every node shares and can write to.")
    else:
        yield Remedy("name a file in a folder that can be written to.", change=Change(init_method=file_store(case)))


def _fix_stale_or_duplicate_ranks(case: Case) -> Iterator[Remedy]:
    """Advise deleting the old store, or giving every process its own rank.

    Details: `path`, a store file that an earlier run left.
    With `scanned`, each place has its own advice.
    """
    if case.details.get("scanned"):
        return
    if "path" in case.details:
        remove = {"powershell": ("Remove-Item", "-LiteralPath"), "cmd": ("del",)}.get(case.shell.name, ("rm",))
        step = Step("Once no job is using it:", (case.shell.command(*remove, case.details["path"]),))
        yield Remedy("delete the file that an earlier run left.", steps=(step,))
        return
    node_rank = case.flag("--node-rank") or "node rank"
    yield Remedy(f"give every node its own {node_rank}, from 0, and every process its own RANK.")
    if not case.live:
        yield Remedy("end the processes of earlier runs, and delete their file:// store.")
        yield Remedy("if the launcher restarted the job, read the first failure, further up the log.")


RENDEZVOUS_HANDLER_MISSING = Problem(
    code="rendezvous-handler-missing",
    title="This PyTorch build has no env:// or tcp:// rendezvous",
    why="On Windows, torch 1.7 knows only file://. Changing just the backend doesn't help: the rendezvous is first.",
    signatures=[Signature("No rendezvous handler for (?:env|tcp)://", "No rendezvous handler for env://")],
    remedies=_fix_rendezvous_handler_missing,
    stage="store",
)
MALFORMED_INIT_METHOD = Problem(
    code="malformed-init-method",
    title="The init method is not a URL that torch knows",
    why="It has to be env://, tcp://HOST:PORT or file:///PATH.",
    signatures=[
        Signature(r"No rendezvous handler for (?!(?:env|tcp|file)://)[\w.-]*://", "No rendezvous handler for ://"),
        Signature(r"rendezvous: (?:port number|path) missing", "tcp:// rendezvous: port number missing"),
    ],
    remedies=_fix_malformed_init_method,
    stage="store",
    explains=["hostname-unresolvable"],
)
STORE_FILE_UNUSABLE = Problem(
    code="store-file-unusable",
    title="The ranks can't create the file for their rendezvous",
    why="With file://, every rank opens that file to find the others, and torch makes no folder for it.",
    remedies=_fix_store_file_unusable,
    stage="store",
)
STORE_NOT_SERVED = Problem(
    code="store-not-served",
    title="Nobody serves the store that the init method names",
    why="Under torchrun every rank is a client of the launcher's own store, so on another port they all wait.",
    remedies=[Remedy("leave the rendezvous to torchrun.", change=Change(init_method="env://"))],
    stage="store",
)
STALE_OR_DUPLICATE_RANKS = Problem(
    code="stale-or-duplicate-ranks",
    title="A rank is claimed twice",
    why="Two processes have the same rank, or the store still holds those of an earlier run.",
    signatures=[
        Signature(
            r"store based barrier.{0,120}?world_size=(?P<world_size>\d{1,9}), worker_count=(?P<workers>\d{1,9})",
            "store based barrier on rank: 0, for key: store_based_barrier_key:1 (world_size=4, worker_count=16",
            when=lambda seen: int(seen["workers"]) > int(seen["world_size"]),
        )
    ],
    remedies=_fix_stale_or_duplicate_ranks,
    explains=["ranks-missing", "master-addr-not-local", "port-in-use"],
)


def _fault_in(url: str) -> str | None:
    """Say what is wrong with an init method, as the end of a sentence, or return None."""
    init = InitMethod.parse(url)
    if url != without_strays(url):
        return "has stray quotes or white space"
    if not (url and init.scheme):
        return "has no scheme"
    if init.scheme not in SCHEMES:
        return f"has the unknown scheme {init.scheme!r}"
    if init.scheme == "tcp" and not (init.host and init.port.isdecimal() and port_number(init.port)):
        return "needs a host and a port from 1 to 65535"
    return "names no file" if init.scheme == "file" and not re.search(r"[/\\].", init.address) else None


@check("network.init-method")
def init_method_is_a_url(facts: Facts) -> Iterator[Finding]:
    """The init method is well formed."""
    url = facts.job.init_method
    fault = _fault_in(url) if url is not None else None
    if fault:
        yield MALFORMED_INIT_METHOD.error(f"{url!r} {fault}.").about("init method")


@check("network.store-file", needs="network.init-method", predicts="store")
def store_file_is_usable(facts: Facts) -> Iterator[Finding]:
    """A file:// store can be created, and is not left from an earlier run."""
    file = facts[StoreFile]
    if not file.folder_is_writable:
        yield STORE_FILE_UNUSABLE.error(f"{file.path} is not a file in a folder that exists and can be written to.")
    elif file.leftover_bytes:
        summary = f"{file.path} already holds a store. A job that finds one can hang."
        yield STALE_OR_DUPLICATE_RANKS.warning(summary, path=file.path).about("store file")


@check("network.store-served", needs="network.init-method", predicts="store")
def store_is_served(facts: Facts) -> Iterator[Finding]:
    """Under torchrun, a tcp:// init method names the launcher's own port."""
    job = facts.job
    port = job.init.port
    if job.launcher_serves_store and job.init.scheme == "tcp" and port != str(job.master_port):
        yield STORE_NOT_SERVED.error(f"The init method names port {port}, and torchrun serves {job.master_port}.")


@check("torch.handlers", needs="torch.distributed")
def handler_is_registered(facts: Facts) -> Iterator[Finding]:
    """torch has a handler for the job's init method."""
    build, scheme = facts[TorchBuild], facts.job.init.scheme
    if scheme in SCHEMES and scheme not in build.handlers:
        known = ", ".join(f"{handler}://" for handler in build.handlers)
        yield RENDEZVOUS_HANDLER_MISSING.error(f"torch {build.version} knows {known}; the job uses {scheme}://.")
