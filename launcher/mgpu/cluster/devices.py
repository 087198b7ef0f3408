"""Finding this machine's GPUs and cores, and sharing them among ranks."""

import csv
import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from mgpu import limits
from mgpu.cluster import topology
from mgpu.errors import InputError
from mgpu.plan.gpu_memory import GpuMemory
from mgpu.units import GIB, MIB, size
from mgpu.worker.job import Device

RANK_OVERHEAD = 3 * GIB // 4
"""Host memory that a rank uses outside the allocator."""


@dataclass(frozen=True)
class Gpu:
    """A GPU or a MIG slice, as nvidia-smi reports it."""

    id: str
    """CUDA_VISIBLE_DEVICES names it by this."""
    uuid: str
    name: str
    free: int
    """Bytes that no other program holds."""
    capability: float
    node: int | None = None
    """The NUMA node that it is attached to, on a host with several."""


@dataclass(frozen=True)
class Processor:
    """The part of a host's processors that a job may use."""

    cores: list[int]
    quota: int | None
    """How many cores' worth of time it gets, if a control group limits that."""
    topology: topology.Topology

    @property
    def core_count(self) -> int:
        return min(len(self.cores), self.quota or len(self.cores))


def _nvidia_smi(*arguments: str, despite_errors: bool = False) -> list[str]:
    program = shutil.which("nvidia-smi")
    result = subprocess.run([program, *arguments], capture_output=True, text=True) if program else None
    return result.stdout.splitlines() if result and (despite_errors or result.returncode == 0) else []


def _query(fields: str, units: str = "") -> Iterator[list[str]]:
    lines = _nvidia_smi(f"--query-gpu={fields}", f"--format=csv,noheader{units}")
    return csv.reader(lines, skipinitialspace=True)


def _numa_nodes() -> dict[str, int | None]:
    """Each GPU's NUMA node, by its UUID."""
    if not topology.has_several_nodes():
        return {}
    return {row[0]: topology.node_of_device(row[-1]) for row in _query("uuid,pci.bus_id")}


def _installed() -> list[Gpu]:
    """Whole GPUs by index, then their MIG slices."""
    gpus, nodes = [], _numa_nodes()
    for index, uuid, name, free, capability in _query("index,uuid,name,memory.free,compute_cap", ",nounits"):
        # A GPU in MIG mode, or one that shares the host's memory, reports no figure.
        memory = int(free) * MIB if free.isdecimal() else limits.available_memory()
        gpus.append(Gpu(index, uuid, name, memory, float(capability), nodes.get(uuid)))
    parent = 0
    for line in _nvidia_smi("-L") if gpus else []:
        if whole := re.match(r"GPU (\d+):", line):
            parent = int(whole[1])
        elif part := re.search(r"MIG \S*?(\d+)gb.*UUID: (MIG-[^)]+)", line):
            gpus.append(replace(gpus[parent], id=part[2], uuid=part[2], free=int(part[1]) * 10**9))
    return gpus


def _names(entry: str, gpu: Gpu) -> bool:
    """The driver reads an index up to its last digit, and the start of a UUID's digits in either case."""
    if index := re.match(r"[0-9]+", entry):
        return gpu.id == str(int(index[0]))
    return len(entry) > 4 and gpu.uuid.startswith(entry[:4] + entry[4:].lower())


def visible_gpus() -> list[Gpu]:
    installed = _installed()
    if "CUDA_VISIBLE_DEVICES" not in os.environ:
        return [gpu for gpu in installed if not gpu.id.startswith("MIG-")]
    visible: list[Gpu] = []
    for entry in map(str.strip, os.environ["CUDA_VISIBLE_DEVICES"].split(",")):
        matches = [gpu for gpu in installed if _names(entry, gpu)]
        if len(matches) != 1:  # CUDA, too, stops at the first entry that names no device.
            break
        if any(gpu.uuid == matches[0].uuid for gpu in visible):
            raise InputError(f"CUDA_VISIBLE_DEVICES names the GPU {entry} twice. List each one once.")
        visible.append(replace(matches[0], id=entry))
    return visible


def take_gpus(count: int) -> list[Gpu]:
    found = visible_gpus()
    if count > len(found):
        limit = os.environ.get("CUDA_VISIBLE_DEVICES")
        where = "" if limit is None else f" in CUDA_VISIBLE_DEVICES={limit}"
        listing = ", ".join(gpu.name for gpu in found)
        names = f" ({listing}). Use --gpus {len(found)}, or rehearse" if found else ". Run"
        raise InputError(
            f"--gpus {count} asks for more than the {len(found)} GPUs found{where}{names} "
            f"on the CPU with --cpus {count}."
        )
    refuse_slices(found[:count])
    return found[:count]


def refuse_slices(gpus: list[Gpu]) -> None:
    if len(gpus) > 1 and any(gpu.uuid.startswith("MIG-") for gpu in gpus):
        raise InputError("NCCL cannot connect MIG slices. Use --gpus 1, or whole GPUs.")


def answering(uuids: list[str]) -> list[str]:
    """Those of these GPUs that are here and work. The listing names them even when another is lost."""
    listing = "".join(_nvidia_smi("-L", despite_errors=True)) if uuids else ""
    return [uuid for uuid in uuids if f"UUID: {uuid})" in listing]


def cores() -> list[int]:
    return sorted(os.sched_getaffinity(0))


def processor() -> Processor:
    return Processor(cores(), limits.cpu_quota(), topology.read())


def cpu_has_bfloat16() -> bool:
    return re.search(r"\b(avx512_bf16|amx_bf16)\b", Path("/proc/cpuinfo").read_text()) is not None


def _devices(memory: int, nodes: list[int | None], host: Processor | None) -> list[Device]:
    """Makes a device for each of `nodes`, with its share of the cores and of the quota."""
    host = host or processor()
    quota = max(host.quota // len(nodes), 1) if host.quota else None
    shares = topology.shares(host.topology, host.cores, nodes)
    return [Device(memory=memory, cores=share, cpu_quota=quota) for share in shares]


def gpu_memory(gpus: list[Gpu], cap: int | None) -> GpuMemory:
    return GpuMemory.tightest([GpuMemory.of(gpu.free, gpu.capability, cap) for gpu in gpus])


def gpu_devices(gpus: list[Gpu], cap: int | None, host: Processor | None = None) -> list[Device]:
    memory = gpu_memory(gpus, cap).unplanned_limit(len(gpus))
    if not memory:
        tightest = min(gpus, key=lambda gpu: gpu.free)
        raise InputError(
            f"GPU {tightest.id} has only {size(tightest.free)} free. End the programs that hold it, "
            "or choose other GPUs with CUDA_VISIBLE_DEVICES."
        )
    found = _devices(memory, [gpu.node for gpu in gpus], host)
    for device, gpu in zip(found, gpus, strict=True):
        device.gpu, device.uuid, device.kind = gpu.id, gpu.uuid, f"{gpu.name} {gpu.capability}"
    return found


def cpu_devices(
    count: int, cap: int | None, host: Processor | None = None, available: int | None = None
) -> list[Device]:
    """Without a cap, ranks share the memory that is available, rounded down so that plans can be cached."""
    if available is None:
        available = limits.available_memory()
    share = max(available // count - RANK_OVERHEAD, 256 * MIB)
    step = 1 << (share.bit_length() - 3)
    return _devices(cap or share // step * step, [None] * count, host)
