"""The devices that a job gets, on one host or several, and those that are left after a loss."""

import itertools
import socket
from collections import Counter
from dataclasses import dataclass, field, replace

from pydantic import TypeAdapter

from mgpu.cluster import devices, mpi, network, probe, shared_memory
from mgpu.cluster.devices import Gpu
from mgpu.cluster.hosts import MOST_RANKS, Entry
from mgpu.cluster.probe import Facts
from mgpu.errors import InputError
from mgpu.plan.hardware import Hardware, nearest_instance
from mgpu.units import counted
from mgpu.worker.job import Device

_WITHOUT_PEERS = {"NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1"}
"""These send NCCL through the network's code, in a process that may not open its host's other GPUs."""


@dataclass
class _Host:
    entry: Entry
    facts: Facts
    gpus: dict[str, tuple[Gpu, str]] = field(default_factory=dict)
    """Its GPUs by UUID, each with the route to the first task that sees it."""
    ranks: int = 0

    @property
    def name(self) -> str:
        """The name by which mpirun knows the host."""
        return self.facts.name.partition(".")[0]


def _probe_hosts(entries: list[Entry], gpus: bool, tasks: bool) -> list[_Host]:
    """Tasks of srun that share a host count as one."""
    labels = [f"{entry.name} (task {n})" if tasks else entry.name for n, entry in enumerate(entries)]
    routes = {label: entry.route for label, entry in zip(labels, entries, strict=True) if entry.route}
    answers = probe.answers(routes, "mgpu.cluster.probe:facts", gpus)
    here, hosts = probe.facts(gpus), dict[str, _Host]()
    for label, entry in zip(labels, entries, strict=True):
        facts = TypeAdapter(Facts).validate_python(answers[label]) if entry.route else here
        if not tasks and (facts.name, facts.interfaces) == (here.name, here.interfaces):
            entry = replace(entry, route="")
        new = _Host(entry, facts)
        host = hosts.setdefault(new.name, new)
        if host is not new:
            if not tasks:
                raise InputError(
                    f"{host.entry.name} and {entry.name} both call themselves {new.name}. "
                    "List a host once, and give each its own host name."
                )
            host.entry = replace(host.entry, tasks=host.entry.tasks + 1)
            cores = sorted({*host.facts.processor.cores, *facts.processor.cores})
            host.facts = replace(host.facts, processor=replace(host.facts.processor, cores=cores))
        for gpu in facts.gpus:
            host.gpus.setdefault(gpu.uuid, (gpu, entry.route))
    return list(hosts.values())


def _share(hosts: list[_Host], total: int | None, on_gpus: bool) -> None:
    """Hosts with slots are filled in their order, as by horovodrun. Others get even shares."""
    if total is None:
        for host in hosts:
            host.ranks = host.entry.slots or (len(host.gpus) if on_gpus else host.entry.tasks)
            if on_gpus and not 0 < host.ranks <= len(host.gpus):
                raise InputError(
                    f"{host.entry.name} has {len(host.gpus)} GPUs for its {host.ranks or 1} slots. "
                    "Give it fewer slots, leave it out, or count the ranks with --gpus N or --cpus N."
                )
        return
    room = [min(host.entry.slots or MOST_RANKS, len(host.gpus) if on_gpus else MOST_RANKS) for host in hosts]
    if sum(room) < total:
        listing = ", ".join(f"{host.entry.name}:{own}" for host, own in zip(hosts, room, strict=True))
        hint = f", or rehearse on the CPU with --cpus {total}" if on_gpus else ""
        raise InputError(
            f"{total} ranks are more than the {sum(room)} {'GPUs' if on_gpus else 'slots'} found "
            f"({listing}). Ask for fewer, or add a host{hint}."
        )
    places = [(index, turn) for index, own in enumerate(room) for turn in range(min(own, total))]
    if not all(host.entry.slots for host in hosts):
        places.sort(key=lambda place: place[1])
    for index, _ in places[:total]:
        hosts[index].ranks += 1


def _devices(host: _Host, on_gpus: bool, cap: int | None) -> list[Device]:
    facts, chosen = host.facts, list(host.gpus.values())[: host.ranks]
    if not on_gpus:
        return devices.cpu_devices(host.ranks, cap, facts.processor, facts.memory)
    try:
        found = devices.gpu_devices([gpu for gpu, _ in chosen], cap, facts.processor)
    except InputError as error:
        raise InputError(f"On {host.name}: {error}") from None
    if len({route for _, route in chosen}) > 1:  # Slurm has given each task its own.
        for device, (_, route) in zip(found, chosen, strict=True):
            device.task, device.environment = "" if route == host.entry.route else route, dict(_WITHOUT_PEERS)
    return found


def _fitted(hardware: Hardware, found: list[Device]) -> Hardware:
    """CPU ranks are timed on this host's cores, with as many of them as the least favoured rank has."""
    counts, here = Counter(device.host for device in found), devices.processor()

    def cores_at_work(host: str) -> int:
        own = [device for device in found if device.host == host]
        return min(len({core for device in own for core in device.cores}), sum(d.threads for d in own))

    for_each = min(here.core_count, *(cores_at_work(host) / count for host, count in counts.items()))
    total = max(round(len(found) * for_each), 1)
    if not any(device.route for device in found):
        total = min(total, here.core_count)
    return replace(
        hardware,
        count=len(found),
        cores=() if hardware.gpu else tuple(itertools.islice(itertools.cycle(here.cores), total)),
        hosts=tuple(counts.values()) if len(counts) > 1 else (),
    )


def _connect(hosts: list[_Host], found: list[Device]) -> tuple[int, str]:
    """Gives each device its host's interfaces. Returns the slowest one's megabits, and their names."""
    chosen = network.choose({host.name: host.facts.interfaces for host in hosts})
    among = not all(host.entry.route for host in hosts)  # Otherwise mpirun may be on another network.
    for host in hosts:
        control = [chosen[host.name]] if among else network.usable(host.facts.interfaces)
        settings = mpi.interface_settings(
            chosen[host.name].name, [i.name for i in control], host.facts.fabric.megabits > 0
        )
        for device in found:
            if device.host == host.name:
                device.environment |= settings
    names = "/".join(dict.fromkeys(interface.name for interface in chosen.values()))
    return min(interface.megabits for interface in chosen.values()), names


def assemble(
    entries: list[Entry], tasks: bool, gpus: bool | None, total: int | None, cap: int | None
) -> tuple[list[Device], Hardware, str]:
    """The devices: for the ranks, for the planner, and in words. With `gpus` None, GPUs if there are any."""
    hosts = _probe_hosts(entries or [Entry(socket.gethostname(), "")], gpus is not False, tasks)
    on_gpus = any(host.gpus for host in hosts) if gpus is None else gpus
    if on_gpus and not entries:
        devices.take_gpus(total or 1)  # It knows why there are too few.
    _share(hosts, total, on_gpus)
    hosts, found = [host for host in hosts if host.ranks], []
    used = [gpu for host in hosts for gpu, _ in list(host.gpus.values())[: host.ranks]] if on_gpus else []
    devices.refuse_slices(used)
    for host in hosts:
        own = _devices(host, on_gpus, cap)
        found += [device.model_copy(update={"host": host.name, "route": host.entry.route}) for device in own]
        if not host.entry.route:
            shared_memory.environment(host.ranks, on_gpus and not any(device.task for device in own))

    if on_gpus:
        oldest = min(used, key=lambda gpu: gpu.capability)
        nearest = nearest_instance(oldest.name, oldest.capability)
        hardware = Hardware(len(found), 0, oldest.capability >= 8, nearest, float16=oldest.capability >= 7)
        hardware = hardware.with_gpu_memory(devices.gpu_memory(used, cap))
        words = f"{len(used)} x {' / '.join(dict.fromkeys(gpu.name for gpu in used))}"
    else:
        memory = min(device.memory for device in found)
        hardware = Hardware(len(found), memory, all(host.facts.bfloat16 for host in hosts))
        cores = sum(host.facts.processor.core_count for host in hosts)
        words = f"{counted(len(found), 'CPU rank')} on {counted(cores, 'core')}"
        words = f"no GPU found, so {words}" if gpus is None else words
    for device in found:
        device.memory = hardware.memory
    if any(host.entry.route for host in hosts):
        megabits, names = _connect(hosts, found)
        if on_gpus:
            megabits = max(megabits, min(host.facts.fabric.nccl_megabits for host in hosts))
        hardware = replace(hardware, network_gbps=network.gigabytes(megabits))
        words += f" ({', '.join(f'{host.name}:{host.ranks}' for host in hosts)}, over {names})"
        if on_gpus and (hindered := next((host for host in hosts if host.facts.fabric.obstacle), None)):
            words += f"; NCCL cannot use InfiniBand on {hindered.name}: {hindered.facts.fabric.obstacle}"
    if any(device.task for device in found):
        words += "; Slurm hides them from each other, which slows NCCL (--gpus-per-node does not)"
    return found, _fitted(hardware, found), words


def survivors(found: list[Device], hardware: Hardware) -> tuple[list[Device], Hardware, list[str]]:
    """The devices that still answer, and the names of the hosts and GPUs that do not."""
    uuids: dict[str, list[str]] = {}
    for device in found:
        uuids.setdefault(device.task or device.route, []).extend(filter(None, [device.uuid]))
    routes = {route: route for route in uuids if route}
    everything = [uuid for own in uuids.values() for uuid in own]
    answers = probe.ask(routes, "mgpu.cluster.devices:answering", everything)
    answers[""] = devices.answering(uuids.get("", []))
    kept, lost = [], []
    for device in found:
        answer = answers[device.task or device.route]
        if isinstance(answer, InputError):
            lost.append(device.host)
        elif device.uuid and device.uuid not in answer:
            lost.append(f"GPU {device.gpu} of {device.host}")
        else:
            kept.append(device)
    if lost and kept:  # CUDA numbers the rest anew.
        kept = [device.model_copy(update={"gpu": device.uuid}) for device in kept]
        hardware = _fitted(hardware, kept)
    return kept, hardware, list(dict.fromkeys(lost))
