"""The hosts that the user names, on the command line or in a file."""

import re
import socket
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from mgpu.errors import InputError

MOST_RANKS = 4096
_LARGEST_FILE = 1 << 20

_HOST = re.compile(r"(?:(?P<user>\w[\w.-]*)@)?(?P<name>\w[\w.-]*)(?::(?P<count>\d+))?", re.ASCII)
_WORD = re.compile(r"(?:(?P<key>[\w-]+)=)?(?P<value>\d{1,9})", re.ASCII)
_KEYS = {"slots": "count", "count": "count", "cpu": "count", "max_slots": "most", "port": "port"}
_FORMS = "Write `name`, `name:4` or `name slots=4`."


@dataclass(frozen=True)
class Entry:
    """A host that the user or Slurm has named for a job."""

    name: str
    route: str
    """How to run a program there, as `remote.call` takes it. Empty for this host."""
    slots: int | None = None
    """The most ranks that it takes."""
    tasks: int = 1
    """The CPU ranks that it gets, unless something else counts them."""


def is_local(name: str) -> bool:
    own = socket.gethostname().lower()
    addresses = {entry.address for entries in psutil.net_if_addrs().values() for entry in entries}
    return name in ("localhost", own, own.partition(".")[0], *addresses)


def _entry(text: str, where: str) -> Entry:
    first, *words = re.sub(r"\s*([:=])\s*", r"\1", text).split()
    if not (host := _HOST.fullmatch(first)):
        raise InputError(f"{where}: {first!r} is not a host's name or IPv4 address. {_FORMS}")
    numbers = {"count": int(host["count"][:9])} if host["count"] else {}
    for word in words:
        pair = _WORD.fullmatch(word)
        key = _KEYS.get((pair["key"] or "slots").lower().replace("-", "_")) if pair else None
        if not (pair and key) or key in numbers:
            raise InputError(f"{where}: {word!r} does not belong after {first}. {_FORMS}")
        numbers[key] = int(pair["value"])
    slots = numbers.get("count", numbers.get("most"))
    if slots is not None and not 0 < slots <= MOST_RANKS:
        raise InputError(f"{where}: {host['name']} needs from 1 to {MOST_RANKS} slots, not {slots}.")
    name, user = host["name"].lower(), f"{host['user']}@" if host["user"] else ""
    port = f":{numbers['port']}" if "port" in numbers else ""
    if is_local(name) and not port:
        return Entry(socket.gethostname(), "", slots)
    return Entry(name, f"ssh://{user}{host['name']}{port}", slots)


def _entries(lines: Iterable[tuple[str, str]], source: str) -> list[Entry]:
    """A name that repeats adds up its slots, as in PBS's node file. Each bare name then stands for one."""
    listed = [_entry(part, where) for where, line in lines for part in re.split("[,;]", line) if part.strip()]
    if not listed:
        raise InputError(f"{source} names no host. {_FORMS}")
    if len({entry.name for entry in listed}) == len(listed):
        return listed
    merged: dict[str, Entry] = {}
    for entry in listed:
        before = merged.get(entry.name, replace(entry, slots=0))
        merged[entry.name] = replace(before, slots=(before.slots or 0) + (entry.slots or 1))
    return list(merged.values())


def from_option(text: str) -> list[Entry]:
    return _entries([("--hosts", text)], "--hosts")


def from_file(path: Path) -> list[Entry]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_LARGEST_FILE + 1)
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as that.") from None
    if len(text) > _LARGEST_FILE:
        raise InputError(f"{path} is larger than 1 MiB, so it is not a host file.")
    lines = enumerate(text.split("\n"), 1)
    return _entries(((f"{path}, line {n}", line.partition("#")[0]) for n, line in lines), str(path))
