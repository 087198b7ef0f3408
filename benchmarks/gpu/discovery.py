"""Compares the GPUs that mgpu finds with those that CUDA's driver gives a process. Needs only the driver."""

import ctypes
import os
import subprocess
import sys
import uuid

from mgpu.cluster import mpi
from mgpu.cluster.devices import gpu_devices, take_gpus, visible_gpus
from mgpu.errors import InputError
from mgpu.units import GIB, size


def driver_uuids() -> list[str]:
    cuda, count, found = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(0), []
    if cuda.cuInit(0) == 0:
        cuda.cuDeviceGetCount(ctypes.byref(count))
    for index in range(count.value):
        raw = ctypes.create_string_buffer(16)
        cuda.cuDeviceGetUuid(raw, index)
        found.append(f"GPU-{uuid.UUID(bytes=raw.raw)}")
    return found


def agrees(entries: str) -> bool:
    os.environ["CUDA_VISIBLE_DEVICES"] = entries
    command = [sys.executable, __file__, "driver"]  # The driver reads the variable once in a process.
    expected = subprocess.check_output(command, env=mpi.environment(), text=True).split()
    try:
        found, remark = [gpu.uuid for gpu in visible_gpus()], ""
    except InputError as error:
        found, remark = [], f" ({error})"
    print(f"{entries!r}: the driver finds {len(expected)}, mgpu {len(found)}{remark}")
    return found == expected or "twice" in remark  # A GPU that is named twice is refused on purpose.


def hold(count: int) -> None:
    """Takes memory on the first GPU until this process ends."""
    cuda, context, pointer = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_void_p()
    assert not (
        cuda.cuInit(0)
        or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
        or cuda.cuCtxSetCurrent(context)
        or cuda.cuMemAlloc_v2(ctypes.byref(pointer), ctypes.c_size_t(count))
    )


def main() -> None:
    gpus = visible_gpus()
    name, beyond = gpus[0].uuid, len(gpus)
    indices = ["0", "", "-1", f"{beyond}", f"0,{beyond}", f"{beyond},0", "0,", " 0", "00", "0a", "0,0", "all"]
    names = [name, name[:8], name[:5], name.upper(), name.lower(), name[4:], f"{name},0", f"0,{name}"]
    wrong = [entries for entries in indices + names if not agrees(entries)]

    os.environ["CUDA_VISIBLE_DEVICES"] = name
    for count in (0, gpus[0].free // 2, gpus[0].free // 2 - 3 * GIB // 2):
        if count:
            hold(count)
        try:
            outcome = f"the allocator gets {size(gpu_devices(take_gpus(1), None)[0].memory)}"
        except InputError as error:
            outcome = str(error)
        print(f"With {size(count)} more held: {outcome}")
    sys.exit(f"They differ on {wrong}" if wrong else 0)


if __name__ == "__main__":
    if sys.argv[1:] == ["driver"]:
        print(*driver_uuids())
    else:
        main()
