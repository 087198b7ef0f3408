"""Getting by with a small /dev/shm, such as Docker's 64 MiB."""

import os
import shutil
import tempfile

from mgpu.errors import InputError
from mgpu.units import GIB, MIB, size

_MPI = 17 * MIB
"""Open MPI maps a sparse file of 16 MiB for each rank. It cannot start without room for one."""
_NCCL = 96 * MIB
"""Each GPU gets this much. NCCL takes about 10 MiB for each connection that goes through the host."""


def free() -> int:
    return shutil.disk_usage("/dev/shm").free if os.access("/dev/shm", os.W_OK) else 0


def environment(ranks: int, gpus: bool) -> dict[str, str]:
    """Settings for this many ranks on this host. MPI's files can move elsewhere, but NCCL's cannot."""
    room, needed = free(), ranks * (_MPI + _NCCL)
    if gpus and ranks > 1 and room < needed and os.environ.get("NCCL_SHM_DISABLE") != "1":
        raise InputError(
            f"/dev/shm has {size(room)} free, and NCCL may need {size(needed)} for {ranks} GPUs. "
            f"Start the container with --shm-size={-(-needed // GIB)}g, or set NCCL_SHM_DISABLE=1, "
            "which can be slower."
        )
    return {"OMPI_MCA_btl_sm_backing_directory": tempfile.gettempdir()} if room < ranks * _MPI else {}
