"""The program of each rank: runs its front end, and reports how it ended."""

import contextlib
import faulthandler
import os
import signal
import socket
import sys
import threading

from mgpu.cluster import mpi, remote, shared_memory
from mgpu.errors import MgpuError
from mgpu.frontends.horovod.program import run as run_horovod_script
from mgpu.frontends.keras.worker import serve
from mgpu.frontends.recipe.worker import train
from mgpu.worker.failures import describe_failure
from mgpu.worker.job import Job, Reporter

_MOVED = "--in-its-task"


def _move_to_task(job: Job, route: str) -> None:
    """Only that task of srun may use the GPU. This process stands in for the rank, and ends as it does."""
    status, _ = remote.call(route, [*remote.PYTHON, "mgpu.worker.main", _MOVED], job.hang_seconds / 2, {})
    if status is None or status < 0:
        os.kill(os.getpid(), -status if status and status != -signal.SIGTERM else signal.SIGKILL)
    os._exit(status or 0)


def _settle(job: Job, rank: int) -> None:
    """Adapts the job and the environment to this rank's host."""
    device = job.devices[rank]
    if device.host not in ("", socket.gethostname().partition(".")[0]):
        raise MgpuError(f"mpirun put rank {rank} on {socket.gethostname()}, not on {device.host}.")
    neighbours = [other for other in job.devices if other.host == device.host]
    os.environ.update(device.environment | dict(os.environ))
    os.environ.update(shared_memory.environment(len(neighbours), device.gpu is not None) | dict(os.environ))
    job.data = device.data or job.data
    if device.gpu and job.script and job.script["horovod"]:  # It picks gpus[hvd.local_rank()].
        device.gpu = ",".join(str(other.gpu) for other in neighbours)


def main() -> None:
    stop = threading.Event()
    signal.signal(signal.SIGUSR1, lambda *_: stop.set())
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    job, rank = Job.from_environment(), mpi.own_rank()
    if job.devices[rank].task and _MOVED not in sys.argv:
        _move_to_task(job, job.devices[rank].task)
    report = Reporter(job.log(rank))
    faulthandler.enable()
    status = 0
    try:
        _settle(job, rank)
        if job.script is None:
            train(job, rank, stop, report)
        elif job.script["horovod"]:
            run_horovod_script(job, rank, report)
            return  # Python's own exit closes the files that the script has left open.
        else:
            serve(job, rank, report)
    except BaseException as error:
        report("failure", **describe_failure(job, rank, error), orderly=False)
        status = 1
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    os._exit(status)  # No thread that the model started may keep the rank alive.


if __name__ == "__main__":
    main()
