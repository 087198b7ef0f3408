"""Choosing the network interface by which each host talks to the others."""

import ipaddress
import os
import re
import socket
from collections import Counter
from dataclasses import dataclass

import psutil

from mgpu.errors import InputError

VARIABLE = "MGPU_NETWORK"
_ASSUMED_MEGABITS = 10_000

_PRIVATE = re.compile(r"docker|br-[0-9a-f]{12}|virbr|lx[cd]br|podman|cni|flannel|cilium|kube-|vboxnet|vmnet")
"""Bridges for containers and virtual machines. They look alike on all hosts, and lead to no other."""


@dataclass(frozen=True)
class Interface:
    """A network interface with an IPv4 address."""

    name: str
    address: str
    subnet: str
    megabits: int


def interfaces() -> list[Interface]:
    """This host's interfaces that are up and may lead to another."""
    found, states = [], psutil.net_if_stats()
    for name, entries in psutil.net_if_addrs().items():
        state = states.get(name)
        for entry in entries:
            if state and state.isup and entry.family == socket.AF_INET:
                own = ipaddress.IPv4Interface(f"{entry.address}/{entry.netmask}")
                if not (own.is_loopback or own.is_link_local):
                    found.append(Interface(name, entry.address, str(own.network), max(state.speed, 0)))
    return found


def usable(own: list[Interface]) -> list[Interface]:
    if asked := os.environ.get(VARIABLE):
        names = set(map(str.strip, asked.split(",")))
        return [interface for interface in own if names & {interface.name, interface.subnet}]
    return [interface for interface in own if not _PRIVATE.match(interface.name)]


def choose(hosts: dict[str, list[Interface]]) -> dict[str, Interface]:
    """The fastest subnet that all hosts are on, or else each one's fastest interface, for routers to join."""
    holders = Counter(address for own in hosts.values() for address in {i.address for i in own})
    options = {host: [i for i in usable(own) if holders[i.address] == 1] for host, own in hosts.items()}
    for host, own in options.items():
        if not own:
            listing = ", ".join(f"{i.name} on {i.subnet}" for i in hosts[host]) or "only lo"
            raise InputError(
                f"{host} has no IPv4 interface that leads to the other hosts. It has {listing}. "
                f"Set {VARIABLE} to the right names or subnet."
            )
    subnets = [{interface.subnet: interface for interface in own} for own in options.values()]
    if shared := [subnet for subnet in subnets[0] if all(subnet in own for own in subnets)]:
        best = max(shared, key=lambda subnet: min(own[subnet].megabits for own in subnets))
        return {host: own[best] for host, own in zip(options, subnets, strict=True)}
    return {host: max(own, key=lambda interface: interface.megabits) for host, own in options.items()}


def gigabytes(megabits: int) -> float:
    """A virtual machine's interface states no speed."""
    return (megabits or _ASSUMED_MEGABITS) / 8000
