"""Which layouts are possible, and what to say about one that is not."""

import math
from collections.abc import Iterator
from dataclasses import asdict, replace

from mgpu.engine.layout import Layout
from mgpu.errors import InputError
from mgpu.plan.problem import Problem, Storage
from mgpu.recipe.settings import Offload, Parallel, Shard

AXES = ("data", "stages", "vocab")


def _divisors(number: int) -> list[int]:
    return [d for d in range(1, number + 1) if number % d == 0]


def _smallest_table(problem: Problem) -> int:
    return min((link.table[0] for link in problem.profile.links if link.table[0]), default=1)


def _possible(problem: Problem) -> Iterator[Layout]:
    for stages in _divisors(problem.devices):
        for vocab in _divisors(problem.devices // stages):
            if stages <= len(problem.profile.links) and vocab <= _smallest_table(problem):
                yield Layout(problem.devices // stages, stages, vocab)


def _distance(layout: Layout, pins: Parallel) -> float:
    return sum(abs(math.log(getattr(layout, axis) / pin)) for axis in AXES if (pin := getattr(pins, axis)))


def _why_not(problem: Problem) -> str:
    pins, devices, links = problem.pins, problem.devices, problem.profile.links
    if pins.stages and pins.stages > len(links):
        return f"the model has only {len(links)} blocks ({', '.join(link.name for link in links)})"
    if pins.vocab and pins.vocab > _smallest_table(problem):
        rows = _smallest_table(problem)
        return f"the smallest table has only {rows} rows" if rows > 1 else "the model has no vocabulary table"
    if not any(
        _distance(layout, pins.model_copy(update={"vocab": None})) == 0 for layout in _possible(problem)
    ):
        return f"data x stages must be the device count, {devices}, with at most {len(links)} stages"
    return "vocab must divide data"


def allowed(problem: Problem) -> list[Layout]:
    """The ways to arrange the devices that agree with the pins, each with one micro-batch."""
    pins = problem.pins
    if pins.split == "time" and not problem.profile.causal:
        raise InputError(
            "parallel.split=time needs a model that runs one way in time. Use parallel.split=rows."
        )
    if pins.split == "time" and (pins.microbatches or 1) > min(problem.longest):
        raise InputError(
            f"Examples of {min(problem.longest)} steps cannot be cut into {pins.microbatches}. "
            "Use fewer microbatches."
        )
    ranked = sorted(_possible(problem), key=lambda layout: _distance(layout, pins))
    if agreeing := [layout for layout in ranked if _distance(layout, pins) == 0]:
        return agreeing
    asked = ",".join(f"{axis}={pin}" for axis in AXES if (pin := getattr(pins, axis)))
    nearest = [",".join(f"{axis}={asdict(layout)[axis]}" for axis in AXES) for layout in ranked[:3]]
    options = "".join(f"\n  --layout {layout}" for layout in nearest)
    raise InputError(f"The layout {asked} cannot work: {_why_not(problem)}. The nearest that can:{options}")


def orders(problem: Problem, layout: Layout) -> list[Layout]:
    """A host holds either whole stages, and sums their gradients inside, or whole pipelines."""
    differs = problem.hosts and layout.stages > 1 and layout.vocab < layout.data
    return [layout, replace(layout, by_pipeline=True)] if differs else [layout]


def storages(problem: Problem, layout: Layout) -> list[Storage]:
    """Those that agree with the pins, the fastest first."""
    pins, buckets = problem.pins, problem.profile.buckets
    shards: list[Shard] = ["optimizer", "weights"] if layout.data > 1 else ["optimizer"]
    has_state = any(bucket.master or (bucket.trained and problem.slots) for bucket in buckets)
    offloads: list[Offload] = ["none", "optimizer"] if has_state else ["none"]
    return [
        Storage(shard, offload)
        for offload in ([pins.offload] if pins.offload else offloads)
        for shard in ([pins.shard] if pins.shard else shards)
    ]


def with_microbatches(problem: Problem, layout: Layout) -> Iterator[tuple[Layout, bool]]:
    """Each count worth trying, with whether it cuts along time."""
    pins = problem.pins
    if not problem.profile.separable:
        yield layout, False
        return
    timewise = problem.profile.causal and layout.stages > 1
    for split in [pins.split] if pins.split else ["rows", "time"] if timewise else ["rows"]:
        most = min(problem.longest) if split == "time" else -(-problem.batch_size // (2 * layout.data))
        counts = sorted({min(count, most) for count in (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 128, 256)})
        for count in [pins.microbatches] if pins.microbatches else counts:
            if split == "rows" or count <= most:
                yield replace(layout, microbatches=count), split == "time"
