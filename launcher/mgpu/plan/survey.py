"""The planner's one use of TensorFlow, as a process of its own: it traces the model and times the processor.

No weight is allocated, so a model of any size can be surveyed on any machine.
"""

import gc
import math
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from pydantic import BaseModel

from mgpu.claim import claim
from mgpu.errors import InputError
from mgpu.files import write_whole
from mgpu.job import Device
from mgpu.model import Block, Lookup, Total
from mgpu.plan.profile import BucketProfile, LinkProfile, Profile, gradient_name
from mgpu.recipe.load import Sections, check
from mgpu.recipe.settings import Precision, Recompute

_CORES = os.sched_getaffinity(0)
"""Before the process confines itself to one rank's share, for timing."""


class Request(BaseModel):
    """Each of the two files is written unless it exists."""

    recipe: Sections
    data: Path
    precision: Precision
    fuse: bool
    cores: list[int]
    profile: Path
    rates: Path | None


def _profile(request: Request, ways: list[Recompute]) -> Profile:
    """With the passes for `ways` to recompute, which share the trace of the first."""
    os.sched_setaffinity(0, _CORES)
    import tensorflow as tf

    from mgpu.engine.chain import Chain
    from mgpu.engine.cut import trace
    from mgpu.engine.initial import draw_shape
    from mgpu.engine.store import grouped
    from mgpu.plan.graphs import Reader

    recipe = check(request.recipe)
    task = recipe.task()
    examples = task.examples(request.data, "train")
    assert examples is not None
    settings = tf.nest.flatten([dict(recipe.model), dict(recipe.data)])
    sizes = [value for value in settings if type(value) is int and value]
    reader = Reader(examples.lengths.shape[1], sizes)
    chain = Chain(task, request.data, request.precision, reader.shape)
    links = []
    for link in chain.links:
        reads = [name for name in link.reads if name not in chain.fields]
        profile = LinkProfile(name=link.name, kind="block", reads=reads, writes=list(link.writes))
        if isinstance(link, Block):
            traced = trace(chain, link, ways[0], request.fuse)
            names = [
                *((x, name) for x, name in zip(traced.inputs, link.reads, strict=False) if name in reads),
                *zip(traced.outputs, link.writes, strict=False),
                *zip(traced.d_outputs, map(gradient_name, link.writes), strict=False),
            ]
            loops = any(op.type.endswith("While") for op in traced.graph.get_operations())
            profile.passes = {
                way: reader.passes(traced, way, names) for way in ways if loops or way != "time"
            }
        elif isinstance(link, Total):
            profile.kind, profile.ids = "total", reader.polynomial(0).tolist()
        else:
            table, ids = (
                (link.table, link.ids) if isinstance(link, Lookup) else (link.layer.table, link.targets)
            )
            profile.kind = "lookup" if isinstance(link, Lookup) else "loss"
            profile.table = (table.size, table.width)
            profile.ids = reader.polynomial(chain.specs[ids].shape.num_elements()).tolist()
        links.append(profile)
    buckets = [
        BucketProfile(
            users=users,
            by_rows=by_rows,
            itemsize=dtype.size,
            weights={weight.path: tuple(weight.shape) for weight in weights},
            drawn=max(math.prod(draw_shape(weight)) for weight in weights),
        )
        for users, by_rows, dtype, weights in grouped(chain)
    ]
    tensors = {
        name: reader.size(spec).tolist() for name, spec in chain.specs.items() if name not in chain.fields
    }
    return Profile(links=links, buckets=buckets, tensors=tensors, causal=chain.causal)


def _whole_profile(request: Request) -> Profile:
    """Tracing is slow and takes one core. TensorFlow has started no thread yet, so it is safe to fork."""
    with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
        profile, timewise = pool.map(_profile, [request] * 2, (["none", "block"], ["time"]))
    for link, other in zip(profile.links, timewise.links, strict=True):
        link.passes |= other.passes
    return profile


def main() -> None:
    gc.disable()  # Tracing makes millions of objects and frees few. Scanning them takes seconds.
    request = Request.model_validate_json(sys.stdin.read())
    claim(Device(memory=1 << 30, cores=request.cores))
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


if __name__ == "__main__":
    main()
