"""Whether the master's port can be served and connected to."""

from __future__ import annotations

from typing import Iterator

from ddpdoctor import Case, Facts, Finding, Problem, Remedy, Signature, Step, Tier, check

from ..facts.network import Network, dial_failure
from ..remedies.rendezvous import move_master, unused_port


def _another_port(case: Case) -> Remedy:
    return Remedy("use another port.", change=move_master(case, port=unused_port(case)))


def _fix_port_in_use(case: Case) -> Iterator[Remedy]:
    """Advise another port, or ending the process that holds this one.

    Details: `unused`, whether the job doesn't name the port, and so needs no advice.
    """
    if case.details.get("unused"):
        return
    yield _another_port(case)
    if not case.live:
        change = move_master(case, port=unused_port(case))
        flag = case.flag("--master-port")
        if flag and case.job.users_launcher and not change.launcher_args:
            yield Remedy(f"under {case.launcher.command}, which ignores MASTER_PORT, pass {flag} instead.")
        yield Remedy("if the job collides with itself, start one launcher a node, not one a GPU or a Slurm task.")
    yield Remedy("if the listener is left from a run that crashed, end that one process.")


def _fix_port_not_permitted(case: Case) -> Iterator[Remedy]:
    """Advise another port, and on Windows how to list the reserved ones."""
    yield _another_port(case)
    if case.system == "Windows":
        step = Step("To list the ranges:", ("netsh interface ipv4 show excludedportrange protocol=tcp",))
        yield Remedy("stay out of the ports that Hyper-V and WSL reserve.", steps=(step,))


def _fix_store_connect_timeout(case: Case) -> Iterator[Remedy]:
    """Advise another port, or opening this one in the firewall.

    Details: `port`, as a string.
    With `scanned`, each place has its own advice.
    """
    if case.details.get("scanned"):
        return
    port = case.details.get("port")
    if case.live and case.job.nnodes == 1:
        yield _another_port(case)
    if not case.live:
        yield Remedy("make sure that node 0 started, and that every node names the same master address and port.")
        if flag := case.flag("--rdzv-conf"):
            yield Remedy(f"if node 0 timed out too, it didn't recognise itself: add {flag} is_host=1 there.")
    yield Remedy(f"allow TCP {f'port {port}' if port else 'on the master port'} into node 0, in every firewall.")


PORT_IN_USE = Problem(
    code="port-in-use",
    title="The master port is in use",
    why="Static rendezvous fails on it, and c10d rendezvous hangs without a word.",
    signatures=[
        Signature(
            r"(?:RuntimeError:|errno: \d+ -|message:|Errno \d+\]) Address already in use",
            "RuntimeError: Address already in use",
        ),
        "name: EADDRINUSE",
        "is used by a process already",
        Signature(r"(?:DistNetworkError:|WinError 10048\]) (?:Address already|Only one)", "[WinError 10048] Only one"),
        Signature(
            r"on port `\d+`, but another process is utilizing it",
            "on port `29500`, but another process is utilizing it",
        ),
        Signature(
            r"failed to (?:bind|listen) .{0,80}?\(system error: 10048",
            "failed to bind to [::]:29500 (system error: 10048",
        ),
    ],
    remedies=_fix_port_in_use,
    stage="store",
    explains=["store-connect-timeout", "ranks-missing", "process-group-not-initialized"],
)
PORT_NOT_PERMITTED = Problem(
    code="port-not-permitted",
    title="This user may not open the master port",
    why="Ports below 1024 need privileges, and Windows reserves whole ranges.",
    signatures=[
        "name: EACCES",
        Signature(
            r"failed to (?:bind|listen) .{0,80}?\((?:system error: 10013|errno: 13 -)",
            "failed to bind to [::]:80 (errno: 13 - Permission denied)",
        ),
    ],
    remedies=_fix_port_not_permitted,
    stage="store",
    explains=["store-connect-timeout", "ranks-missing"],
)
STORE_CONNECT_TIMEOUT = Problem(
    code="store-connect-timeout",
    title="The master port can't be reached",
    why="Every rank has to connect to it first. A longer timeout or an NCCL variable changes nothing.",
    signatures=[
        Signature(
            r"client socket has timed out after \d+m?s while trying to connect to(?: \([^,]+, (?P<port>\d+))?",
            "The client socket has timed out after 60s while trying to connect to (node0, 29500)",
            tier=Tier.SYMPTOM,
        ),
        Signature(r"connect\(\) timed out\.", "connect() timed out. Original timeout was 60000 ms.", tier=Tier.SYMPTOM),
        Signature(
            "client socket has failed to connect to any network address",
            "The client socket has failed to connect to any network address",
            tier=Tier.SYMPTOM,
        ),
        Signature(
            r"server socket on .{1,300}?has timed out, will retry|TCP client failed to connect/validate to host"
            r"|client socket has failed to connect to .{1,300}?\(errno: (?:110|113) -",
            "The server socket on [node0]:29500 has timed out, will retry.",
            tier=Tier.SYMPTOM,
            if_last=Tier.SYMPTOM,
        ),
        Signature(
            "The connection to the C10d store has failed",
            "RendezvousConnectionError: The connection to the C10d store has failed",
            tier=Tier.ECHO,
        ),
    ],
    remedies=_fix_store_connect_timeout,
    stage="store",
)
HARMLESS_SOCKET_WARNING = Problem(
    code="harmless-socket-warning",
    title="A socket warning that does no harm",
    why="torch tries each address of the master in turn, and warns of those that don't work. A name such as "
    "kubernetes.docker.internal is only what the loopback address is called there.",
    signatures=[
        Signature(
            r"client socket has failed to connect to .{0,300}?\(system error: (?:10049|10051)",
            "The client socket has failed to connect to [kubernetes.docker.internal]:29500 (system error: 10049",
        ),
        Signature(
            r"socket cannot be initialized .{0,300}?\(errno: 97",
            "The server socket cannot be initialized on [::]:29500 (errno: 97",
        ),
        "The hostname of the client socket cannot be retrieved",
    ],
    remedies=[Remedy("leave it. Only if it repeats for ever is something wrong: then nobody is serving the store.")],
    tier=Tier.NOISE,
)


@check("network.port", needs="network.loopback", predicts="store")
def port_is_usable(facts: Facts) -> Iterator[Finding]:
    """The master port is free, permitted and not filtered."""
    return (finding.about("master port") for finding in _port_findings(facts))


def _port_findings(facts: Facts) -> Iterator[Finding]:
    network = facts[Network]
    if facts.job.init.scheme == "file" and facts.job.rendezvous is None:
        return
    is_local = bool(network.master.own_addresses)
    taken = network.bind == "in-use" or (is_local and network.dial == "stranger")
    held = f"Port {network.port} is held by {network.owner or 'another process'}."
    if not network.port_is_named:
        if taken:
            yield PORT_IN_USE.info(f"{held} That matters only to a job that uses this default port.", unused=True)
    elif taken and facts.job.rendezvous == "c10d" and not facts.job.others_take_part:
        yield PORT_IN_USE.warning(f"{held} That is in order only if it is this elastic job's own launcher.")
    elif taken:
        yield PORT_IN_USE.error(held)
    elif network.bind == "not-permitted":
        yield PORT_NOT_PERMITTED.error(f"Binding port {network.port} was denied.")
    elif is_local and network.dial not in (None, "ok"):
        failure = dial_failure(network.dial)
        summary = f"{network.endpoint} can be opened, but connecting to it from this same machine {failure}."
        yield STORE_CONNECT_TIMEOUT.error(summary, port=str(network.port))
