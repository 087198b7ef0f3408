"""What a rank tells the launcher about an error."""

import contextlib
import traceback

from mgpu.comm import TransportOutOfMemory
from mgpu.errors import InputError, MgpuError
from mgpu.files import full_disk
from mgpu.worker.heartbeat import WORLD
from mgpu.worker.job import Job


def describe_failure(job: Job, rank: int, error: BaseException) -> dict[str, str]:
    """Logs the error that is being handled. Returns its cause and its message, for the launcher."""
    with contextlib.suppress(OSError):  # The disk may be full.
        traceback.print_exc()
    if isinstance(error, MgpuError):
        return {"cause": "input" if isinstance(error, InputError) else "error", "message": str(error)}
    if isinstance(error, TransportOutOfMemory):
        return {"cause": "reserve", "message": f"NCCL ran out of memory on rank {rank}."}
    if full := full_disk(error):
        return {"cause": "error", "message": f"Rank {rank} failed. {full}"}
    summary = traceback.format_exception_only(error)[0].strip()[:1000]
    return {
        "cause": "link" if WORLD in traceback.format_exc() else "error",  # As when a peer has died.
        "message": f"Rank {rank} failed with {summary}\nIts traceback is in {job.log(rank)}.",
    }
