"""What a rank does for a script. A Keras script runs once, on rank 0. A Horovod script runs on all."""

import _thread
import gc
import os
import sys
import threading
import time
import traceback
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

from mgpu import limits
from mgpu.claim import claim, environment, reserve
from mgpu.errors import MgpuError
from mgpu.job import Job, Reporter
from mgpu.script.host import execute, relayed, wind_up
from mgpu.script.request import Halt, Request


def run(job: Job, rank: int, stop: threading.Event, report: Reporter) -> None:
    request = Request.model_validate(job.script)
    if request.horovod:
        return _horovod(job, rank, request, report)
    gc.disable()  # Importing makes millions of objects and frees few.
    _claim(job, rank)

    import tensorflow as tf

    from mgpu.comm.world import World
    from mgpu.script.crew import Crew

    crew = Crew(World(job.transport))
    gc.freeze()
    gc.enable()
    try:
        if rank:
            crew.serve()
        else:
            _keras(job, request, crew, stop, report)
    except tf.errors.ResourceExhaustedError:
        traceback.print_exc()
        report("failure", cause="memory", message=f"Rank {rank} ran out of memory.", orderly=False)


def _claim(job: Job, rank: int) -> None:
    device = job.devices[rank]
    if device.gpu and not rank:  # It reads the data for all.
        whole_host = {"cores": sorted(os.sched_getaffinity(0)), "cpu_quota": limits.cpu_quota()}
        device = device.model_copy(update=whole_host)
    claim(device)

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

    fitting = Fitting(crew, request, job.run, report, stop)
    install(fitting)
    if "horovod" not in sys.modules and find_spec("horovod"):
        sys.meta_path.insert(0, SimpleNamespace(find_spec=_halt_at_horovod))
    _interrupt_upon(stop, lambda: not fitting.inside)
    report("training")
    try:
        with relayed(report):
            status = execute(request, passing=tf.errors.ResourceExhaustedError)
            fitting.close()
            if not crew.broken:
                crew.dismiss()
                wind_up()
    except Halt as halt:
        if isinstance(halt.args[0], MgpuError):
            raise halt.args[0] from None
        report("end", reason=halt.args[0], status=0)
        return crew.dismiss()
    report("end", reason="done" if fitting.opened or status else "unused", status=status)


def _halt_at_horovod(name: str, *_: Any) -> None:
    if name == "horovod":
        raise Halt("horovod")


def _interrupt_upon(stop: threading.Event, now: Any) -> None:
    """Gives the script a KeyboardInterrupt, unless its next step is about to."""

    def wait() -> None:
        while stop.wait():
            if now():
                stop.clear()
                _thread.interrupt_main()
            time.sleep(0.1)

    threading.Thread(target=wait, daemon=True).start()


def _horovod(job: Job, rank: int, request: Request, report: Reporter) -> None:
    os.environ.update(environment(job.devices[rank]))
    os.sched_setaffinity(0, job.devices[rank].cores)

    from mgpu.script.horovod import mend

    mend()
    with relayed(report):
        status = execute(request)
        if not status:
            wind_up()
    if status:
        raise MgpuError(f"The script exited with status {status} on rank {rank}.")
    if not rank:
        report("end", reason="done", status=0)
