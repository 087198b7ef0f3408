"""This host's InfiniBand and RoCE ports, and which of them NCCL can use."""

import contextlib
import ctypes
import os
import re
from dataclasses import dataclass
from pathlib import Path

_ADAPTERS = Path("/sys/class/infiniband")
_VERBS = "libibverbs.so.1"


@dataclass(frozen=True)
class Fabric:
    """The speed of a host's InfiniBand and RoCE ports, and how much of it NCCL can use."""

    megabits: int = 0
    """The speed of all active ports together."""
    nccl_megabits: int = 0
    obstacle: str = ""
    """Why NCCL can use none of the active ports, and falls back to sockets."""


@dataclass(frozen=True)
class _Port:
    adapter: str
    number: str
    megabits: int
    link_layer: str


def _active_ports() -> list[_Port]:
    ports = []
    for folder in sorted(_ADAPTERS.glob("*/ports/*")):
        with contextlib.suppress(OSError):  # The kernel refuses to read a rate that it does not know.
            state, rate = (folder / "state").read_text().split(), (folder / "rate").read_text().split()
            if state[-1] == "ACTIVE":
                layer, megabits = (folder / "link_layer").read_text().split()[0], round(1000 * float(rate[0]))
                ports.append(_Port(folder.parents[1].name, folder.name, megabits, layer))
    return ports


def active_megabits() -> int:
    return sum(port.megabits for port in _active_ports())


def _adapters_that_open() -> set[str]:
    """Asks as NCCL does. That takes the library, the adapter's provider, and access to /dev/infiniband."""
    verbs, count = ctypes.CDLL(_VERBS), ctypes.c_int()
    verbs.ibv_get_device_list.restype = ctypes.POINTER(ctypes.c_void_p)
    verbs.ibv_get_device_name.restype = ctypes.c_char_p
    verbs.ibv_open_device.restype = ctypes.c_void_p
    listing, names = verbs.ibv_get_device_list(ctypes.byref(count)), set[str]()
    if not listing:
        return names
    for device in map(ctypes.c_void_p, listing[: count.value]):
        if context := verbs.ibv_open_device(device):
            names.add(verbs.ibv_get_device_name(device).decode())
            verbs.ibv_close_device(ctypes.c_void_p(context))
    verbs.ibv_free_device_list(listing)
    return names


def _nccl_settings() -> dict[str, str]:
    """The environment wins over the user's file, and that over the site's."""
    settings: dict[str, str] = {}
    for name in ("/etc/nccl.conf", os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf")):
        with contextlib.suppress(OSError):
            settings.update(re.findall(r"(?m)^(NCCL_\w+)=(.*)$", Path(name).read_text(errors="replace")))
    return settings | dict(os.environ)


def _chosen(port: _Port, choice: str) -> bool:
    """NCCL_IB_HCA lists starts of names, each with an optional port.

    A leading `^` excludes them, and a leading `=` asks for whole names.
    """
    excluding, choice = choice.startswith("^"), choice.removeprefix("^")
    whole, choice = choice.startswith("="), choice.removeprefix("=")

    def matches(entry: str) -> bool:
        name, _, number = entry.partition(":")
        same_name = port.adapter == name if whole else port.adapter.startswith(name)
        return same_name and number.partition(":")[0] in ("", port.number)

    entries = [entry for entry in choice.split(",") if entry]
    return (not entries or any(map(matches, entries))) != excluding


def _usable_by_nccl(ports: list[_Port]) -> tuple[list[_Port], str]:
    """Also returns why there are none, in case there are none."""
    settings = _nccl_settings()
    if settings.get("NCCL_IB_DISABLE", "0") not in ("", "0"):
        return [], "NCCL_IB_DISABLE is set"
    if settings.get("NCCL_NET", "").lower() == "socket":
        return [], "NCCL_NET is Socket"
    try:
        opened = _adapters_that_open()
    except OSError:
        return [], f"{_VERBS} is not installed"
    if not (ports := [port for port in ports if port.adapter in opened]):
        return [], "no adapter opens, for lack of its verbs provider or of access to /dev/infiniband"
    if not (ports := [port for port in ports if port.link_layer in ("InfiniBand", "Ethernet")]):
        return [], "the adapters are neither InfiniBand nor RoCE, and need a plugin"
    choice = settings.get("NCCL_IB_HCA", "")
    return [port for port in ports if _chosen(port, choice)], "NCCL_IB_HCA names no active port"


def fabric() -> Fabric:
    if not (ports := _active_ports()):
        return Fabric()
    usable, obstacle = _usable_by_nccl(ports)
    return Fabric(active_megabits(), sum(port.megabits for port in usable), "" if usable else obstacle)
