"""The planner's one use of TensorFlow, as a process of its own: it traces the model and times the processor.

No weight is allocated, so a model of any size can be profiled on any machine.
"""

import gc
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from pydantic import BaseModel

from mgpu.errors import InputError
from mgpu.files import write_whole
from mgpu.plan.profile import Profile
from mgpu.recipe.load import Sections, check
from mgpu.recipe.settings import Precision, Recompute
from mgpu.worker.device_setup import set_up_device
from mgpu.worker.job import Device

_CORES = os.sched_getaffinity(0)
"""These are read before the process confines itself to one rank's share, for timing."""


class ProfileRequest(BaseModel):
    """What to profile, and the two files for the results. Each is written unless it exists."""

    recipe: Sections
    data: Path
    precision: Precision
    fuse: bool
    cores: list[int]
    profile: Path
    rates: Path | None


def _profile(request: ProfileRequest, ways: list[Recompute]) -> Profile:
    os.sched_setaffinity(0, _CORES)
    import tensorflow as tf

    from mgpu.engine.backward_split import trace
    from mgpu.engine.chain import Chain
    from mgpu.plan.graphs import Reader
    from mgpu.plan.tracer import profile_of

    recipe = check(request.recipe)
    task = recipe.task()
    examples = task.examples(request.data, "train")
    assert examples is not None
    settings = tf.nest.flatten([dict(recipe.model), dict(recipe.data)])
    sizes = [value for value in settings if type(value) is int and value]
    reader = Reader(examples.lengths.shape[1], sizes)
    chain = Chain(task, request.data, request.precision, reader.shape)
    return profile_of(chain, reader, ways, lambda block: trace(chain, block, ways[0], request.fuse))


def _whole_profile(request: ProfileRequest) -> Profile:
    """Tracing is slow and takes one core. TensorFlow has started no thread yet, so it is safe to fork."""
    from mgpu.plan.tracer import WAYS, merged

    with ProcessPoolExecutor(len(WAYS), multiprocessing.get_context("fork")) as pool:
        return merged(*pool.map(_profile, [request] * len(WAYS), WAYS))


def main() -> None:
    gc.disable()  # Tracing makes millions of objects and frees few. Scanning them takes seconds.
    request = ProfileRequest.model_validate_json(sys.stdin.read())
    set_up_device(Device(memory=1 << 30, cores=request.cores))
    import tensorflow as tf

    from mgpu.plan.calibrate import measure

    try:
        if not request.profile.exists():
            write_whole(request.profile, _whole_profile(request).model_dump_json())
    except InputError as error:
        print(error, flush=True)
        os._exit(error.exit_status)
    if request.rates and not request.rates.exists():
        write_whole(request.rates, measure(tf.as_dtype(request.precision)).model_dump_json())
    os._exit(0)
