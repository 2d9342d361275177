"""This machine's names and interfaces, and the job's master as seen from here."""

from __future__ import annotations

import ipaddress
import re
import socket
from dataclasses import dataclass

from ddpdoctor import LOOPBACK, Context, Interpreter, Job, Section, join_endpoint, probe, release
from ddpdoctor.model.serialize import from_json

from ._sockets_child import examine

DEFAULT_PORT = 29500
FIRST_TORCHRUN_TO_PICK_A_PORT = (2, 13)
VIRTUAL_INTERFACES = re.compile(r"docker|br-|virbr|veth|cni|flannel|cali|tun|tap|tailscale|wg|vEthernet")


DIAL_FAILURES = {
    "refused": "was refused",
    "timed-out": "timed out",
    "not-permitted": "was not permitted",
    "unreachable": "found no route",
    "unresolved": "failed at the name",
    "stranger": "reached another program",
    "large-lost": "passed a small message and lost a large one",
}


@dataclass(frozen=True)
class Lookup:
    """What a host name resolves to."""

    host: str
    addresses: tuple[str, ...] = ()
    own_addresses: tuple[str, ...] = ()
    """Those of `addresses` that belong to this machine."""
    source: str | None = None
    """This machine's address on the route to the first."""
    error: str | None = None
    """no-such-name, no-answer or timed-out."""


@dataclass(frozen=True)
class Interface:
    """A network interface, with its IP addresses."""

    name: str
    addresses: tuple[str, ...]
    up: bool = True
    mtu: int = 0
    index: int = 0
    """The system's number for it."""

    @property
    def is_loopback(self) -> bool:
        return any(map(is_loopback, self.addresses))


@dataclass(frozen=True)
class Network(Section, id="network", title="Network", order=40):
    """This machine's names and interfaces, and what came of binding and connecting to the master port."""

    own_name: Lookup
    launchers_name: Lookup
    """The name that torchrun's c10d rendezvous gives the ranks as their master."""
    master: Lookup
    port: int
    port_is_named: bool
    launcher_uses_its_name: bool
    interfaces: tuple[Interface, ...]
    loopback: str = "ok"
    """How connecting to 127.0.0.1 went: ok, or a key of DIAL_FAILURES."""
    bind: str | None = None
    """ok, in-use or not-permitted. None where the port is not this process's to serve."""
    dial: str | None = None
    """How connecting to a listener of our own went, by the master's address."""
    owner: str | None = None

    @property
    def endpoint(self) -> str:
        """The master, as HOST:PORT."""
        return join_endpoint(self.master.host, self.port)

    def interface_with(self, address: str | None) -> Interface | None:
        """Return the interface that has this address."""
        return next((interface for interface in self.interfaces if address in interface.addresses), None)

    def best_interface(self) -> Interface | None:
        """Return the interface on the route to the master, else the likeliest to reach other machines."""
        on_route = self.interface_with(self.master.source)
        if on_route and not on_route.is_loopback:
            return on_route
        usable = [nic for nic in self.interfaces if nic.up and any("." in address for address in nic.addresses)]
        return min(usable, key=lambda nic: (bool(VIRTUAL_INTERFACES.match(nic.name)), nic.is_loopback), default=None)

    def summary(self) -> str:
        """Name the master, and leave judging it to the findings, since any of a dozen checks can mark this line."""
        return f"the master is {self.endpoint if self.port_is_named else self.master.host}"


def dial_failure(result: str | None) -> str:
    """Word a failed connection, as the end of a sentence that starts with "Connecting to the master"."""
    return DIAL_FAILURES.get(result or "", "failed")


def has_other_nodes(job: Job) -> bool:
    """Whether this process is part of a job on several nodes, and so has to give the others an address."""
    return job.nnodes > 1 and job.place is not None


def is_loopback(address: str) -> bool:
    """Whether an IP address, which may have a %scope, is a loopback address."""
    return ipaddress.ip_address(address.partition("%")[0]).is_loopback


@probe(Network, before_rendezvous=True)
def probe_network(context: Context) -> Network:
    """Look up the names and try the master port, in a child, since either can hang."""
    job = context.job
    picks_its_own = _launcher_picks_a_port(job, context.facts[Interpreter])
    has_default_port = job.launcher_info.serves_store and job.rendezvous == "static" and not picks_its_own
    port_is_named = job.master_port is not None or has_default_port or (job.nnodes > 1 and job.others_take_part)
    names = {
        "own_name": socket.gethostname(),
        "launchers_name": job.launcher_args.get("--local-addr"),
        "master": job.master_addr or ("localhost" if picks_its_own else LOOPBACK),
    }
    port = job.master_port or DEFAULT_PORT
    serves = None if job.node_rank is None else job.node_rank == 0 and not job.launcher_serves_store
    found = context.in_child(examine, names, port, serves, port_is_named, timeout=15).result()
    found.update({key: from_json(Lookup, found[key]) for key in names})
    return Network(
        **found,
        port=port,
        port_is_named=port_is_named,
        launcher_uses_its_name=picks_its_own or job.rendezvous == "c10d",
        interfaces=_interfaces(),
    )


def _launcher_picks_a_port(job: Job, python: Interpreter) -> bool:
    """Whether the launcher picks a free port itself.

    A recent torchrun that is given one node and no port behaves as with --standalone.
    """
    torch = release(python.packages.get("torch", "")) or ()
    bare = job.launcher_info.is_torchrun and job.rendezvous == "static" and job.master_port is None
    return job.rendezvous == "standalone" or (bare and job.nnodes == 1 and torch >= FIRST_TORCHRUN_TO_PICK_A_PORT)


def _interfaces() -> tuple[Interface, ...]:
    import psutil

    try:
        states = psutil.net_if_stats()
    except OSError:  # Sandboxes such as gVisor refuse the query.
        states = {}
    interfaces = []
    for name, entries in psutil.net_if_addrs().items():
        addresses = tuple(entry.address for entry in entries if entry.family in (socket.AF_INET, socket.AF_INET6))
        state = states.get(name) or states.get(name.partition(":")[0])  # An alias, eth0:1, is up if eth0 is.
        up, mtu = (state.isup, state.mtu) if state else (True, 0)
        interfaces.append(Interface(name, addresses, up, mtu, _index(name)))
    return tuple(interfaces)


def _index(name: str) -> int:
    try:
        return socket.if_nametoindex(name)
    except (OSError, ValueError):  # Windows knows its interfaces by other names here.
        return 0
