"""The host memory and processor time that this process may use.

Slurm, Docker and Kubernetes limit both through control groups, of version 1 or 2, while /proc/meminfo and the
list of cores go on describing the whole machine. A limit on any enclosing group applies too.
"""

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil

_PROCESS = Path("/proc/self")


class _MemoryLimit(NamedTuple):
    limit: int
    used: int
    """Without cached files, which the kernel drops when it needs the room."""


def _read(path: Path) -> str:
    """Empty if the file is missing, as those of a controller that is not enabled are."""
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""


def _numbers(path: Path) -> list[int]:
    """The words `max` and `-1` mean that there is no limit, and are left out."""
    return [int(word) for word in _read(path).split() if word.isdecimal()]


def _mounts(controller: str) -> Iterator[tuple[str, Path]]:
    """Each mount of that controller's hierarchy: the group at its top, and its folder.

    The one hierarchy of version 2 goes by the empty name.
    """
    for line in _read(_PROCESS / "mountinfo").splitlines():
        mount, _, file_system = line.partition(" - ")
        kind, *_, options = file_system.split(" ")
        if (kind == "cgroup2" and not controller) or (kind == "cgroup" and controller in options.split(",")):
            top, folder = map(_unescaped, mount.split(" ")[3:5])
            yield top, Path(folder)


def _unescaped(path: str) -> str:
    """The table of mounts writes a space or a backslash as its octal code."""
    return re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), path)


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's group and of those that enclose it, as far as they are mounted."""
    for line in _read(_PROCESS / "cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        for top, folder in _mounts(controller if controllers else ""):
            if PurePosixPath(group).is_relative_to(top):
                inner = PurePosixPath(group).relative_to(top)
                yield from (folder / part for part in (inner, *inner.parents))


def _memory_limits() -> Iterator[_MemoryLimit]:
    for group in _groups("memory"):
        entries = re.findall(r"(?m)^(\w+) (\d+)$", _read(group / "memory.stat"))
        stat = {name: int(value) for name, value in entries}
        if limits := _numbers(group / "memory.limit_in_bytes"):
            # Version 1 also tells of the limits above a container's mount.
            limits.append(stat.get("hierarchical_memory_limit", limits[0]))
            used = sum(_numbers(group / "memory.usage_in_bytes"))
            cached = stat.get("total_active_file", 0) + stat.get("total_inactive_file", 0)
        else:
            # Beyond memory.high, the kernel slows a group to a crawl.
            limits = _numbers(group / "memory.max") + _numbers(group / "memory.high")
            used = sum(_numbers(group / "memory.current"))
            cached = stat.get("active_file", 0) + stat.get("inactive_file", 0)
        if limits:
            yield _MemoryLimit(min(limits), max(used - cached, 0))


def total_memory() -> int:
    """Bytes that this process and its neighbours could hold at most."""
    return min([psutil.virtual_memory().total, *(group.limit for group in _memory_limits())])


def available_memory() -> int:
    """Bytes that this process can take now."""
    left = (max(group.limit - group.used, 0) for group in _memory_limits())
    return min([psutil.virtual_memory().available, *left])


def cpu_quota() -> int | None:
    """How many cores' worth of time this process and its neighbours get, rounded up, if that is limited."""
    quotas = []
    for group in _groups("cpu"):
        files = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        match [number for name in files for number in _numbers(group / name)]:
            case [quota, period]:
                quotas.append(math.ceil(quota / period))
    return min(quotas, default=None)


def core_count() -> int:
    """How many threads or workers can run at once."""
    allowed = len(os.sched_getaffinity(0))
    return min(allowed, cpu_quota() or allowed)
