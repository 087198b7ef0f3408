"""What a rank does for a script. A Keras script runs once, on rank 0. A Horovod script runs on all."""

import gc
import os
import signal
import sys
import threading
import traceback
from contextlib import ExitStack, suppress
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn

from mgpu import limits
from mgpu.errors import MgpuError
from mgpu.files import full_disk
from mgpu.script.host import execute, flush_files, relayed, take_input, wind_up
from mgpu.script.request import Halt, Request
from mgpu.script.signals import Signals
from mgpu.worker.device_setup import environment, reserve, set_up_device
from mgpu.worker.job import Job, Reporter


def run(job: Job, rank: int, stop: threading.Event, report: Reporter) -> None:
    request = Request.model_validate(job.script)
    if request.horovod:
        return _horovod(job, rank, request, report)
    gc.disable()  # Importing makes millions of objects and frees few.
    _claim(job, rank)

    import tensorflow as tf

    from mgpu.comm.world import World
    from mgpu.script.crew import Crew

    crew = Crew(World(job.transport), Signals(job.run))
    gc.freeze()
    gc.enable()
    try:
        if rank:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)  # The script may want their weights, to save them.
            crew.serve()
        else:
            _keras(job, request, crew, stop, report)
    except tf.errors.ResourceExhaustedError as error:
        if full_disk(error):
            raise
        traceback.print_exc()
        report("failure", cause="memory", message=f"Rank {rank} ran out of memory.", orderly=False)


def _claim(job: Job, rank: int) -> None:
    device = job.devices[rank]
    if device.gpu and not rank:  # It reads the data for all.
        whole_host = {"cores": sorted(os.sched_getaffinity(0)), "cpu_quota": limits.cpu_quota()}
        device = device.model_copy(update=whole_host)
    set_up_device(device)

    import tensorflow as tf

    tf.config.experimental.enable_tensor_float_32_execution(True)  # As the script has it without mgpu.
    if not rank:
        tf.debugging.enable_traceback_filtering()
        tf.config.threading.set_inter_op_parallelism_threads(len(device.cores) + 1)
    reserve(device)


def _keras(job: Job, request: Request, crew: Any, stop: threading.Event, report: Reporter) -> None:
    import tensorflow as tf

    from mgpu.script.fitting import Fitting
    from mgpu.script.hooks import install

    output = ExitStack()

    def leave(halt: Halt) -> NoReturn:
        """Runs no more of the script, not even its `finally`, and puts back the files that it has changed."""
        flush_files()
        fitting.originals.restore()
        output.close()
        if isinstance(cause := halt.args[0], MgpuError):
            report("failure", cause="input", message=str(cause), orderly=False)
        else:
            report("end", reason=cause, status=0)
        crew.dismiss()
        os._exit(0)

    def finish() -> None:
        with suppress(KeyboardInterrupt), crew.undisturbed():
            fitting.close()
            crew.dismiss()
        wind_up(threads=not crew.broken)

    def halt_at_horovod(name: str, *_: Any) -> None:
        if name == "horovod":
            fitting.halt(Halt("horovod"))

    fitting = Fitting(crew, request, job.run, report, leave)
    install(fitting)
    if "horovod" not in sys.modules and find_spec("horovod"):
        sys.meta_path.insert(0, SimpleNamespace(find_spec=halt_at_horovod))
    crew.signals.install()
    if stop.is_set():
        leave(Halt("done"))
    take_input(Path(os.devnull))  # The input that mpirun gives a rank never ends.
    if not job.devices[0].route:
        take_input(request.stdin)
    report("training")
    with output:
        output.enter_context(relayed(report))
        try:
            status = execute(request, passing=tf.errors.ResourceExhaustedError)
        except Halt as halt:
            finish()
            leave(halt)
        except MgpuError:
            finish()
            raise
        except tf.errors.ResourceExhaustedError:
            flush_files()
            raise
        finish()
    report("end", reason="done" if fitting.opened or status else "unused", status=status)


def _horovod(job: Job, rank: int, request: Request, report: Reporter) -> None:
    os.environ.update(environment(job.devices[rank]))
    os.sched_setaffinity(0, job.devices[rank].cores)

    from mgpu.frontends.horovod.keras3 import mend

    mend()
    take_input(Path(os.devnull))
    with relayed(report):
        status = execute(request)
        wind_up(threads=not status)  # After a failure, its threads may wait for the other ranks forever.
    if status:
        raise MgpuError(f"The script exited with status {status} on rank {rank}.")
    if not rank:
        report("end", reason="done", status=0)
