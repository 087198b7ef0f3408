"""The program of each rank: claims its device, trains, and reports how it ended."""

import contextlib
import faulthandler
import gc
import os
import signal
import socket
import sys
import threading
import traceback

from mgpu.claim import claim, reserve
from mgpu.cluster import mpi, remote, shared_memory
from mgpu.comm import TransportOutOfMemory
from mgpu.engine.layout import Plan
from mgpu.errors import InputError, MgpuError
from mgpu.files import full_disk
from mgpu.inference.judge import judge
from mgpu.job import Job, Reporter
from mgpu.pulse import WORLD, Pulse
from mgpu.recipe.load import BUNDLED, load
from mgpu.runs import Marker, read_marker
from mgpu.script.host import flush_files

_MOVED = "--in-its-task"


def _failure(job: Job, rank: int, error: BaseException) -> dict[str, str]:
    """Logs the error that is being handled. Returns its cause and its message, for the launcher."""
    with contextlib.suppress(OSError):  # The disk may be full.
        traceback.print_exc()
    if isinstance(error, MgpuError):
        return {"cause": "input" if isinstance(error, InputError) else "error", "message": str(error)}
    if isinstance(error, TransportOutOfMemory):
        advice = " Leave it more with a lower --memory." if job.script else ""
        return {"cause": "reserve", "message": f"NCCL ran out of memory on rank {rank}.{advice}"}
    if full := full_disk(error):
        return {"cause": "error", "message": f"Rank {rank} failed. {full}"}
    summary = traceback.format_exception_only(error)[0].strip()[:1000]
    return {
        "cause": "link" if WORLD in traceback.format_exc() else "error",  # As when a peer has died.
        "message": f"Rank {rank} failed with {summary}\nIts traceback is in {job.log(rank)}.",
    }


def _train(job: Job, rank: int, stop: threading.Event, report: Reporter) -> None:
    def terminated(*_: object) -> None:
        stop.set()
        report("terminated", rank=rank)

    signal.signal(signal.SIGTERM, terminated)
    pulse = Pulse(report, rank, min(job.hang_seconds / 8, 2))
    gc.disable()  # Importing and tracing make millions of objects and free few. Scanning them takes seconds.
    claim(job.devices[rank])
    reserve(job.devices[rank])

    import tensorflow as tf

    with pulse.joining():
        from mgpu.comm.world import Alarm, World
    from mgpu.engine.loop import Loop
    from mgpu.engine.trainer import Trainer, ValidationOutOfMemory

    world, loop = World(job.transport), None
    pulse.mark = lambda: world.waited
    pulse.stalled = lambda: world.stalled
    try:
        plan = Plan.model_validate_json((job.run / "plan.json").read_bytes())
        recipe = load(job.run / "recipe.yaml")
        trainer = Trainer(recipe, job.data, plan, world)
        loop = Loop(trainer, job.run, stop, report, judge, pulse.patient)
        marker = read_marker(job.run) or Marker()
        loop.restore(marker.scale, marker.earlier_scale)
        reason = loop.train(job.steps, job.profile)
    except Exception as error:
        # Weights change only after all ranks have finished a step's passes. If this one failed sooner,
        # every rank still has the last step's state, and saving it loses nothing.
        rescue = loop is not None and loop.rescuable
        if not isinstance(error, Alarm):
            failure = _failure(job, rank, error)
            if isinstance(error, tf.errors.ResourceExhaustedError) and not full_disk(error):
                message = f"Rank {rank} ran out of memory. Its log is {job.log(rank)}."
                failure = {"cause": "memory", "message": message}
            elif isinstance(error, ValidationOutOfMemory):
                message = f"Rank {rank} ran out of memory in validation. Its log is {job.log(rank)}."
                failure = {"cause": "validation", "message": message}
            rescue &= failure["cause"] not in ("link", "reserve")  # Other GPUs may be stuck in the transfer.
            report("failure", **failure, orderly=rescue)
        if not (loop and rescue):
            os._exit(1)
        world.abandon()
        traceback.clear_frames(error.__traceback__)
        loop.save()
        os._exit(1)

    count = trainer.settings.samples
    lines = trainer.task.samples(job.data, count, trainer.predict) if count and reason != "stopped" else []
    if rank == 0:
        for line in lines:
            report("sample", text=line)
        report("end", reason=reason, step=trainer.progress.step)
    if recipe.model.name not in BUNDLED:  # A rank skips Python's exit, which flushes a user's files.
        gc.unfreeze()
        flush_files()
    world.close()


def _move_to_task(job: Job, route: str) -> None:
    """Only that task of srun may use the GPU. This process stands in for the rank, and ends as it does."""
    status, _ = remote.call(route, [*remote.PYTHON, "mgpu.rank", _MOVED], job.hang_seconds / 2, {})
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
        if job.script:
            from mgpu.script.program import run

            run(job, rank, stop, report)
        else:
            _train(job, rank, stop, report)
    except BaseException as error:
        report("failure", **_failure(job, rank, error), orderly=False)
        status = 1
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    os._exit(status)  # No thread that the model started may keep the rank alive.


if __name__ == "__main__":
    main()
