"""Whether the names that the ranks connect to lead to the right machine."""

from __future__ import annotations

from typing import Iterator

from ddpdoctor import LOOPBACK, NO_LAUNCHER, Case, Change, Facts, Finding, Problem, Remedy, Signature, Step, Tier, check

from ..facts.env import Variables
from ..facts.host import Host
from ..facts.network import Lookup, Network, dial_failure, is_loopback
from ..remedies.rendezvous import move_master, unused_port

LOOKUP_FAILURES = {
    "no-such-name": "there is no such name",
    "no-answer": "the name server gave no answer",
    "timed-out": "the look-up timed out",
}


def _fix_unreachable_name(case: Case) -> Iterator[Remedy]:
    """Advise an address in place of the name, or making the name resolve.

    Details: `own_name`, if the name is the one that torchrun gives this machine, and not the master's.
    """
    own_name = case.details.get("own_name")
    may_use_own_name = not case.live and case.job.users_launcher and case.flag("--rdzv-backend")
    if case.job.nnodes > 1:
        yield Remedy("give node 0's IP address as the master, or a name that every node resolves to it.")
    elif own_name or case.job.rendezvous == "standalone" or may_use_own_name:
        change = Change(launcher_args={"--local-addr": LOOPBACK})
        yield Remedy("tell torchrun the address to use for this machine.", "workaround", change)
        static = {"--rdzv-backend": "static", "--master-addr": LOOPBACK, "--master-port": str(unused_port(case))}
        change = Change(launcher_args={**static, "--standalone": None, "--rdzv-endpoint": None})
        yield Remedy("on one machine, put torchrun's rendezvous at the loopback address.", "workaround", change)
    else:
        yield Remedy(f"on one machine, use {LOOPBACK} as the master.", change=move_master(case, address=LOOPBACK))
    if own_name and not own_name.isdecimal() and case.job.nnodes == 1:
        hosts = r"C:\Windows\System32\drivers\etc\hosts" if case.system == "Windows" else "/etc/hosts"
        steps = [Step(f"As administrator, put this line in {hosts}:", code=(f"{LOOPBACK} {own_name}",))]
        host = case.facts[Host].container if case.live else ""
        if host:
            steps.append(Step(f"In Docker that is --add-host {own_name}:{LOOPBACK}; in Kubernetes, hostAliases."))
        yield Remedy("make the name resolve to this machine.", steps=tuple(steps))


def _fix_numeric_hostname(case: Case) -> Iterator[Remedy]:
    """Advise an address in place of the name, or a name with a letter in it.

    Details: `own_name`, if the name is the one that torchrun gives this machine, and not the master's.
    """
    yield from _fix_unreachable_name(case)
    yield Remedy("give the machine a name with a letter in it (Docker: --hostname; Kubernetes: spec.hostname).")


def _fix_loopback_unusable(case: Case) -> Iterator[Remedy]:
    """Advise bringing the interface up, or allowing connections to it.

    Details: `down`, whether the interface is down.
    """
    if case.details.get("down") and case.system == "Linux":
        yield Remedy("bring the loopback interface up.", commands=("sudo ip link set lo up",))
    else:
        yield Remedy(f"allow Python's connections to {LOOPBACK} in the firewall, VPN client or sandbox.")


def as_rendezvous_host(case: Case) -> Change:
    """Return the Change that tells torchrun on node 0 to serve the c10d store."""
    settings = ",".join(filter(None, (case.job.launcher_args.get("--rdzv-conf"), "is_host=1")))
    change = Change(launcher_args={"--rdzv-conf": settings})
    return Change(per_node={"0": change}) if case.job.nnodes > 1 else change


def _fix_rendezvous_host_unrecognised(case: Case) -> Iterator[Remedy]:
    """Advise telling torchrun that it is the host."""
    yield Remedy("tell torchrun that it is the host.", change=as_rendezvous_host(case))


HOSTNAME_UNRESOLVABLE = Problem(
    code="hostname-unresolvable",
    title="A name that the ranks connect to doesn't resolve",
    why="torch keeps retrying the look-up, so the job hangs without an error.",
    signatures=[
        Signature(
            r"network addresses of \((?P<host>[^,()]{0,253}), \d+\) cannot be retrieved \(gai error: -?\d+",
            "The IPv6 network addresses of (node0, 29500) cannot be retrieved (gai error: -2",
            tier=Tier.SYMPTOM,
        ),
        Signature(r"ValueError: host not found", "ValueError: host not found: Name or service not known"),
        "rp != nullptr. Unable to find address for:",
        "interface or hostname can't be empty",
    ],
    remedies=_fix_unreachable_name,
    stage="store",
    explains=["store-connect-timeout"],
)
NUMERIC_HOSTNAME = Problem(
    code="numeric-hostname",
    title="The host name is a number",
    why="The resolver reads an all-digit name as an IP address, and the ranks connect to that address.",
    signatures=[
        Signature(
            r"connect to \[?(?:::ffff:)?0\.(?!0\.0\.0)\d+\.\d+\.\d+", "failed to connect to [::ffff:0.18.214.135]"
        ),
        Signature(r"(?:network address of|connect to) \(\d{2,}, \d+\)", "any network address of (1234567, 47389)"),
    ],
    remedies=_fix_numeric_hostname,
    stage="store",
    explains=["store-connect-timeout"],
)
MASTER_ADDR_NOT_LOCAL = Problem(
    code="master-addr-not-local",
    title="The master's address is not this machine's",
    why="Rank 0 serves the store here, while every rank looks for it there, until they time out.",
    remedies=_fix_unreachable_name,
    stage="store",
    explains=["store-connect-timeout", "ranks-missing"],
)
LOOPBACK_UNUSABLE = Problem(
    code="loopback-unusable",
    title="This machine can't connect to itself",
    why="Ranks on one machine reach each other through the loopback interface, whichever address they use.",
    remedies=_fix_loopback_unusable,
    stage="store",
    explains=["master-addr-not-local", "store-connect-timeout"],
)
RENDEZVOUS_HOST_UNRECOGNISED = Problem(
    code="rendezvous-host-unrecognised",
    title="torchrun won't recognise this machine as the rendezvous host",
    why="It serves the c10d store only if the endpoint is the host name or an address of that name. Else nobody does.",
    remedies=_fix_rendezvous_host_unrecognised,
    stage="store",
    explains=["store-connect-timeout"],
)


def _is_numeric(lookup: Lookup) -> bool:
    return lookup.host.isdecimal() and not lookup.own_addresses


def _topics_of(lookup: Lookup) -> list[str]:
    """Return what a finding on this name is about. A loopback address is not the machine's while loopback is down."""
    return [lookup.host, "loopback"] if any(map(is_loopback, lookup.addresses)) else [lookup.host]


def _source_of_master(facts: Facts) -> str:
    """Return where the job's master was given. A fault there can explain a fault of the name."""
    job = facts.job
    if job.launcher == NO_LAUNCHER and job.init.scheme == "tcp":
        return "init method"
    from_variable = job.launcher == NO_LAUNCHER and facts[Variables].values.get("MASTER_ADDR") == job.master_addr
    return "MASTER_ADDR" if from_variable else "--master-addr"


@check("network.loopback", predicts="store")
def loopback_works(facts: Facts) -> Iterator[Finding]:
    """This machine can connect to itself."""
    network = facts[Network]
    if network.loopback != "ok":
        down = not any(interface.up and interface.is_loopback for interface in network.interfaces)
        failure = dial_failure(network.loopback)
        evidence = "Its interface is down." if down else ""
        yield LOOPBACK_UNUSABLE.error(f"Connecting to {LOOPBACK} {failure}.", evidence, down=down).about("loopback")


@check("network.master", predicts="store")
def master_is_reachable(facts: Facts) -> Iterator[Finding]:
    """The master's name resolves and, on node 0, leads to this machine."""
    network, job = facts[Network], facts.job
    master = network.master
    topics = (*_topics_of(master), _source_of_master(facts))
    if master.error:
        summary = f"The master is {master.host!r}, and {LOOKUP_FAILURES[master.error]}."
        yield HOSTNAME_UNRESOLVABLE.error(summary).about(*topics)
    elif _is_numeric(master):
        summary = f"The master is {master.host!r}, which is read as {master.addresses[0]}."
        yield NUMERIC_HOSTNAME.error(summary).about(*topics)
    elif network.dial not in (None, "ok") and not master.own_addresses:
        own = ", ".join(address for nic in network.interfaces for address in nic.addresses if "%" not in address)
        resolved = "" if master.host in master.addresses else f", which is {master.addresses[0]}"
        yield MASTER_ADDR_NOT_LOCAL.error(
            f"This is node 0, but the master is {master.host!r}{resolved}.",
            f"Connecting to it {dial_failure(network.dial)}.",
            f"This machine has {own}.",
        ).about(*topics)
    elif job.nnodes == 1:
        yield from unrecognised_host(facts)


def unrecognised_host(facts: Facts) -> Iterator[Finding]:
    """Yield a finding if torchrun would not see that the c10d endpoint is this machine."""
    network = facts[Network]
    master, own = network.master, network.own_name
    recognised = (
        "is_host" in facts.job.launcher_args.get("--rdzv-conf", "")
        or master.host in ("localhost", own.host)
        or (master.host in master.addresses and is_loopback(master.host))
        or bool(set(master.addresses) & set(own.addresses))
    )
    if facts.job.rendezvous == "c10d" and network.dial == "ok" and not recognised:
        resolved = ", ".join(own.addresses) or "nothing"
        yield RENDEZVOUS_HOST_UNRECOGNISED.error(
            f"The endpoint is {master.host!r}; the host name resolves to {resolved}."
        )


@check("network.hostname", predicts="store")
def own_name_resolves(facts: Facts) -> Iterator[Finding]:
    """The name that torchrun gives this machine leads back to it."""
    network = facts[Network]
    name = network.launchers_name
    if name.own_addresses or facts.job.started_by:
        return
    if name.error:
        problem, fault = HOSTNAME_UNRESOLVABLE, LOOKUP_FAILURES[name.error]
    else:
        problem = NUMERIC_HOSTNAME if _is_numeric(name) else MASTER_ADDR_NOT_LOCAL
        fault = f"that leads to {name.addresses[0]}"
    summary = f"torchrun gives this machine the name {name.host!r}, and {fault}."
    if network.launcher_uses_its_name:
        yield problem.error(summary, own_name=name.host).about(*_topics_of(name))
    elif facts.job.rendezvous is None and name.error != "timed-out":
        summary = f"{summary} With --standalone or c10d rendezvous it will hang."
        yield problem.warning(summary, own_name=name.host).about(*_topics_of(name))
