"""The variables that pick a network interface, and what Gloo and NCCL each make of them."""

from __future__ import annotations

from typing import Sequence

from ddpdoctor import EnvVar

from .nccl_config import is_before, nccl_list_selects
from .network import Interface

GLOO_VARIABLE = "GLOO_SOCKET_IFNAME"
NCCL_VARIABLE = "NCCL_SOCKET_IFNAME"
INTERFACE_VARIABLES = EnvVar(f"{GLOO_VARIABLE}|{NCCL_VARIABLE}", read_after_import=True, peers_may_set=True)
FAMILY_VARIABLE = "NCCL_SOCKET_FAMILY"
IP_VERSIONS = {"AF_INET": 4, "AF_INET6": 6}
"""The values of NCCL_SOCKET_FAMILY. NCCL ignores any other."""
# What NCCL tries, in order, when it is not told. Routes play no part in it.
NCCL_DEFAULTS = ("ib", "^docker,lo,virbr", "docker", "lo", "virbr")
OLD_NCCL_DEFAULTS = ("ib", "^docker,lo", "docker", "lo")
FIRST_TO_AVOID_VIRBR_AND_DOWN_LINKS = (2, 28)


def gloo_choice(value: str, interfaces: Sequence[Interface]) -> list[Interface]:
    """Return the interfaces that this value of GLOO_SOCKET_IFNAME names, or none if any is missing.

    Gloo needs every name in the list, exactly.
    """
    by_name = {interface.name: interface for interface in interfaces if interface.addresses}
    names = value.rstrip(",").split(",")
    return [by_name[name] for name in names] if all(name in by_name for name in names) else []


def predict_nccl(
    interfaces: Sequence[Interface], nccl: tuple[int, ...], ifname: str, family: str = ""
) -> tuple[str, str] | None:
    """Return the name and the address of the interface that this release of NCCL should take, if any.

    `ifname` and `family` are the values of NCCL_SOCKET_IFNAME and NCCL_SOCKET_FAMILY.
    """
    is_old = is_before(nccl, FIRST_TO_AVOID_VIRBR_AND_DOWN_LINKS)
    usable = [interface for interface in interfaces if interface.up or is_old]
    # NCCL takes the first that fits. The system lists all IPv4 addresses, then the IPv6 ones by interface.
    listed = {4: _addresses(usable, 4), 6: _addresses(sorted(usable, key=lambda interface: interface.index), 6)}
    candidates = listed[IP_VERSIONS[family]] if family in IP_VERSIONS else listed[4] + listed[6]
    defaults = OLD_NCCL_DEFAULTS if is_old else NCCL_DEFAULTS
    for wanted in [ifname] if len(ifname) > 1 else defaults:
        for name, address in candidates:
            if address != "::1" and nccl_list_selects(wanted, name):
                return name, address
    return None


def _addresses(interfaces: Sequence[Interface], ip_version: int) -> list[tuple[str, str]]:
    """List the addresses of one IP version, each after the name of its interface."""
    named = ((interface.name, address) for interface in interfaces for address in interface.addresses)
    return [(name, address) for name, address in named if (":" in address) == (ip_version == 6)]
