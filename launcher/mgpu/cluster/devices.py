"""Finding this machine's GPUs and cores, and sharing them among ranks."""

import csv
import os
import re
import shutil
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from mgpu.errors import InputError
from mgpu.job import GPU_RESERVE, Device
from mgpu.units import GIB, MIB, size

_RANK_OVERHEAD = 3 * GIB // 4
"""Host memory that a rank uses outside the allocator."""


@dataclass(frozen=True)
class Gpu:
    id: str
    """As CUDA_VISIBLE_DEVICES names it."""
    uuid: str
    name: str
    free: int
    """Bytes that no other program holds."""
    capability: float


def _nvidia_smi(*arguments: str, despite_errors: bool = False) -> list[str]:
    program = shutil.which("nvidia-smi")
    result = subprocess.run([program, *arguments], capture_output=True, text=True) if program else None
    return result.stdout.splitlines() if result and (despite_errors or result.returncode == 0) else []


def _installed() -> list[Gpu]:
    """Whole GPUs by index, then their MIG slices."""
    gpus = []
    query = "--query-gpu=index,uuid,name,memory.free,compute_cap"
    rows = csv.reader(_nvidia_smi(query, "--format=csv,noheader,nounits"), skipinitialspace=True)
    for index, uuid, name, free, capability in rows:
        # A GPU in MIG mode, or one that shares the host's memory, reports no figure.
        memory = int(free) * MIB if free.isdecimal() else psutil.virtual_memory().available
        gpus.append(Gpu(index, uuid, name, memory, float(capability)))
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
        names = (
            f" ({', '.join(gpu.name for gpu in found)}). Use --gpus {len(found)}, or rehearse"
            if found
            else ". Run"
        )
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


def cpu_has_bfloat16() -> bool:
    return re.search(r"\b(avx512_bf16|amx_bf16)\b", Path("/proc/cpuinfo").read_text()) is not None


def _core_shares(count: int, available: list[int]) -> list[list[int]]:
    each = len(available) // count
    return [
        available[rank * each : (rank + 1) * each] or [available[rank % len(available)]]
        for rank in range(count)
    ]


def gpu_devices(gpus: list[Gpu], cap: int | None, host_cores: list[int] | None = None) -> list[Device]:
    tightest = min(gpus, key=lambda gpu: gpu.free)
    usable = (tightest.free - GPU_RESERVE) // (64 * MIB) * 64 * MIB
    if usable <= 0:
        raise InputError(
            f"GPU {tightest.id} has only {size(tightest.free)} free. End the programs that hold it, "
            "or choose other GPUs with CUDA_VISIBLE_DEVICES."
        )
    shares = _core_shares(len(gpus), host_cores or cores())
    return [
        Device(memory=min(cap or usable, usable), cores=share, gpu=gpu.id, uuid=gpu.uuid)
        for gpu, share in zip(gpus, shares, strict=True)
    ]


def cpu_devices(
    count: int, cap: int | None, host_cores: list[int] | None = None, available: int | None = None
) -> list[Device]:
    """Without a cap, ranks share the memory that is available, rounded down so that plans can be cached."""
    share = max((available or psutil.virtual_memory().available) // count - _RANK_OVERHEAD, 256 * MIB)
    step = 1 << (share.bit_length() - 3)
    return [
        Device(memory=cap or share // step * step, cores=own)
        for own in _core_shares(count, host_cores or cores())
    ]
