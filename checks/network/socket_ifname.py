"""Whether the settings that pick an interface for Gloo and NCCL leave them one that this machine has."""

from __future__ import annotations

from typing import Iterator

from ddpdoctor import Case, Change, Facts, Finding, Problem, Remedy, Signature, Tier, check

from ..facts.env import Variables
from ..facts.interface_choice import (
    FAMILY_VARIABLE,
    GLOO_VARIABLE,
    IP_VERSIONS,
    NCCL_VARIABLE,
    gloo_choice,
    predict_nccl,
)
from ..facts.nccl_choice import known_settings, nccl_choice, steers_the_choice
from ..facts.nccl_config import nccl_release
from ..facts.network import Network
from ..facts.placement import Placement


def _fix_socket_ifname_not_found(case: Case) -> Iterator[Remedy]:
    """Advise the interface that was likely meant, or leaving the choice to the library.

    Details: `variable`; its `value`; `from_a_file`, whether nccl.conf sets it. A log has none of them.
    """
    variable, network = case.details.get("variable"), case.facts.get(Network)
    if variable is None or network is None:
        listing = {"Windows": "ipconfig", "Darwin": "ifconfig"}.get(case.system, "ip -brief address")
        yield Remedy(
            f"unset {GLOO_VARIABLE} and {NCCL_VARIABLE}, or set them to the name of an interface that this node has. "
            "Gloo takes exact names only, and neither takes an IP address.",
            commands=(listing,),
        )
        return
    value = case.details["value"]
    meant = [nic for nic in network.interfaces if nic.addresses and nic.name.lower().startswith(value.lower())]
    interface = network.interface_with(value) or next(iter(meant), None) or network.best_interface()
    if interface and variable != FAMILY_VARIABLE:
        yield Remedy(f"name {interface.name}, which this machine has.", change=Change(env={variable: interface.name}))
    if case.details["from_a_file"]:
        yield Remedy("delete that line, to leave the choice to the library.")
    else:
        yield Remedy("leave the choice to the library.", change=Change(env={variable: None}))


SOCKET_IFNAME_NOT_FOUND = Problem(
    code="socket-ifname-not-found",
    title="The network interface that a variable names isn't here",
    why="Interface names differ between machines, so one copied from a guide or another node seldom fits.",
    signatures=[
        "no socket interface found",
        "ifa != nullptr. Unable to find address for:",
        Signature(
            r"connecting to address with family \d+ is neither AF_INET",
            "ncclSocketInit: connecting to address  with family 59936 is neither AF_INET(2) nor AF_INET6(10)",
        ),
        Signature("Unable to find address for:", "Unable to find address for: eth9", tier=Tier.SYMPTOM),
    ],
    remedies=_fix_socket_ifname_not_found,
    stage="process-group",
)


def nccl_interface_findings(facts: Facts, in_a_file: bool) -> Iterator[Finding]:
    """Yield a finding if a setting leaves NCCL no interface: one in nccl.conf, or one in the environment."""
    settings = known_settings(facts)
    if not steers_the_choice(settings):
        return
    choice = nccl_choice(facts)
    if choice.interface:
        return
    in_any_family = predict_nccl(facts[Network].interfaces, nccl_release(facts), choice.ifname)
    if choice.family in IP_VERSIONS and in_any_family:
        variable, value = FAMILY_VARIABLE, choice.family
        fault = f"no interface that NCCL may take has an IPv{IP_VERSIONS[value]} address for it."
        hints = [f"Without it, NCCL would take {in_any_family[0]}."]
    elif len(choice.ifname) > 1:
        variable, value = NCCL_VARIABLE, choice.ifname
        fault, *hints = _why_no_match(value, facts[Network])
    else:
        return
    setting = settings.settings.get(variable)
    # Where the library read another value than we did, it has it from a file that we don't know.
    origin = setting.origin if setting and setting.value == value else " in nccl.conf"
    if bool(origin) == in_a_file:
        yield _not_found(facts, variable, value, origin, fault, *hints)


def _why_no_match(value: str, network: Network) -> list[str]:
    """Say which interfaces there are, as the end of a sentence, and then what may be wrong with this name."""
    usable = ", ".join(nic.name for nic in network.interfaces if nic.up and nic.addresses)
    sentences = [f"this machine has {usable or 'no usable interface'}."]
    if network.interface_with(value):
        sentences.append("That is an address; it has to be an interface's name.")
    if any(value == interface.name for interface in network.interfaces):
        sentences.append("That interface is down or has no address.")
    return sentences


def _not_found(facts: Facts, variable: str, value: str, origin: str, fault: str, *hints: str) -> Finding:
    """Make the finding, which is an error if the job uses the variable's library."""
    placement = facts.get(Placement)
    in_use = placement is not None and placement.uses("gloo" if variable == GLOO_VARIABLE else "nccl")
    return SOCKET_IFNAME_NOT_FOUND.finding(
        "error" if in_use else "warning",
        f"{variable} is {value!r}{origin}; {fault}",
        *hints,
        variable=variable,
        value=value,
        from_a_file=bool(origin),
    ).about(variable + origin)


@check("network.interfaces")
def named_interfaces_exist(facts: Facts) -> Iterator[Finding]:
    """GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME each match an interface."""
    value, network = facts[Variables].values.get(GLOO_VARIABLE, ""), facts[Network]
    if len(value) > 1 and not gloo_choice(value, network.interfaces):  # Gloo ignores a single character.
        sentences = _why_no_match(value, network)
        if value[0] in "^=":
            sentences.append("That is NCCL's syntax; Gloo takes exact names only.")
        yield _not_found(facts, GLOO_VARIABLE, value, "", *sentences)
    yield from nccl_interface_findings(facts, in_a_file=False)
