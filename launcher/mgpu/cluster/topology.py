"""Sharing a host's cores among its ranks: whole physical cores, near each rank's GPU."""

import itertools
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

_SYS = Path("/sys")
_ENOUGH_CORES = 4
"""A GPU's rank that has fewer than this on its own NUMA node also takes spare cores of another."""


@dataclass(frozen=True)
class Topology:
    """The core and the NUMA node of each hardware thread, by the CPU number that Linux gives it."""

    core: dict[int, int] = field(default_factory=dict)
    """The lowest-numbered thread of the same physical core."""
    node: dict[int, int] = field(default_factory=dict)
    """The NUMA node."""

    def physical_cores(self, cpus: list[int]) -> list[list[int]]:
        """Those threads, grouped by their core, node after node."""

        def place(cpu: int) -> tuple[int, int]:
            return self.node.get(cpu, 0), self.core.get(cpu, cpu)

        return [sorted(threads) for _, threads in itertools.groupby(sorted(cpus, key=place), place)]


def _cpu_list(path: Path) -> list[int]:
    """`0-2,8` is 0, 1, 2 and 8."""
    ranges = (part.split("-") for part in path.read_text().strip().split(",") if part)
    return [cpu for ends in ranges for cpu in range(int(ends[0]), int(ends[-1]) + 1)]


def read() -> Topology:
    """The result is empty where /sys does not tell, as in some sandboxes."""
    system, core, node = _SYS / "devices" / "system", {}, {}
    for path in system.glob("cpu/cpu*/topology/thread_siblings_list"):
        threads = _cpu_list(path)
        core.update(dict.fromkeys(threads, threads[0]))
    for path in system.glob("node/node*/cpulist"):
        node.update(dict.fromkeys(_cpu_list(path), int(path.parent.name.removeprefix("node"))))
    return Topology(core, node)


def has_several_nodes() -> bool:
    return len(list(_SYS.glob("devices/system/node/node*"))) > 1


def node_of_device(bus_id: str) -> int | None:
    """The NUMA node of a PCI device, whose address may be written as nvidia-smi writes it."""
    domain, _, rest = bus_id.lower().partition(":")
    try:
        node = int((_SYS / "bus/pci/devices" / f"{int(domain, 16):04x}:{rest}" / "numa_node").read_text())
    except (OSError, ValueError):
        return None
    return node if node >= 0 else None


def shares(topology: Topology, cpus: list[int], nodes: list[int | None]) -> list[list[int]]:
    """The threads of each rank. `nodes` has the NUMA node of each rank's GPU, or None."""
    spare, ranks = topology.physical_cores(cpus), len(nodes)
    if len(spare) < ranks:  # Ranks have to share cores, and perhaps threads.
        threads = [cpu for turn in itertools.zip_longest(*spare) for cpu in turn if cpu is not None]
        return [[threads[rank % len(threads)]] for rank in range(ranks)]

    def take(count: int, candidates: list[list[int]]) -> list[list[int]]:
        taken = candidates[: max(count, 0)]
        for core in taken:
            spare.remove(core)
        return taken

    def spare_on(node: int | None) -> list[list[int]]:
        return [core for core in spare if topology.node.get(core[0], 0) == node]

    even = len(spare) // ranks
    near = {node: min(len(spare_on(node)) // count, even) for node, count in Counter(nodes).items()}
    owned = [take(near[node], spare_on(node)) for node in nodes]
    for own, node in zip(owned, nodes, strict=True):
        wanted = even if node is None else min(even, _ENOUGH_CORES)
        own += take(wanted - len(own), spare)
    return [sorted(cpu for core in own for cpu in core) for own in owned]
