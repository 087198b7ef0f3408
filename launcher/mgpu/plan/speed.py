"""The time of a step on the data's typical batches."""

import functools
import math

import numpy as np

from mgpu.engine.layout import Cost, Layout
from mgpu.engine.split import Splitter, bucket, ceil_div, chunk_size
from mgpu.plan import links, memory
from mgpu.plan.problem import Choice, Problem
from mgpu.plan.profile import LinkProfile, monomials
from mgpu.recipe.settings import Recompute

_HOST_CALLS = {"block": 2.0, "lookup": 4.0, "loss": 4.0, "total": 1.0}
"""The executor's own work around a pass, in calls into TensorFlow."""
_UNTRANSPOSED = 1.25
"""The profile's forward passes have `Options.transpose`, and ranges of time run this much slower without."""
_HOST_COPIES = 4
"""A CPU rank reads and writes each offloaded byte about so often on its way in, and again on its way out."""
_HOST_BYTE_SECONDS = 1 / 4e9
"""Between a GPU and the host's pageable memory. It is assumed, not measured."""


class Load:
    """What a rank gets in a mean step under one layout, and the seconds that each link takes over it."""

    def __init__(self, problem: Problem, layout: Layout, along_time: bool) -> None:
        self._problem, self._layout = problem, layout
        self._between_shards = links.between_shards(problem, layout)
        self._slowing = np.array([_UNTRANSPOSED if along_time and problem.xla == "kernels" else 1, 1, 1])
        splitter = Splitter(layout, problem.batch_size, problem.longest, along_time)
        static = problem.xla == "blocks"
        self._micros, self._tokens, shapes = [], [], []
        for batch in problem.batches:
            lengths, count = np.array(batch.lengths), layout.microbatches
            if layout.stages == 1 and not along_time and not static:
                most_rows = (splitter.worst_rows * np.array(problem.longest) // lengths).min()
                count = min(count, ceil_div(batch.rows, layout.data * int(most_rows)))
            rows = bucket(ceil_div(batch.rows, layout.data * (1 if along_time else count)))
            shapes.append(count * monomials([rows, *lengths / (count if along_time else 1)]))
            self._micros.append(count)
            self._tokens.append(ceil_div(batch.tokens * layout.vocab, layout.data * count))
        self.micros, self.shape = float(np.mean(self._micros)), np.mean(shapes, axis=0)
        self.seconds = functools.cache(self._seconds)

    def _seconds(self, index: int, recompute: Recompute, loss_chunk: int) -> np.ndarray:
        """Of a link's three passes, over all micro-batches."""
        problem, rates = self._problem, self._problem.rates
        link = problem.profile.links[index]
        overhead = self.micros * rates.calls * _HOST_CALLS[link.kind]
        if link.kind == "total":
            return np.array([overhead, 0, 0])
        if link.kind == "loss":
            chunks = [
                count * self._loss(link, n, loss_chunk)
                for count, n in zip(self._micros, self._tokens, strict=True)
            ]
            return np.array([overhead + np.mean(chunks), 0, 0])
        if link.kind == "lookup":
            vectors = self.shape @ link.ids * link.table[1]
            seconds = (
                overhead
                + 24 * vectors * rates.bytes
                + self._exchange(self.micros, 4 * vectors * self._layout.vocab)
            )
            return np.array([seconds, 0, seconds])
        passes = np.array([rates.vector @ np.array(one.work) @ self.shape for one in link.passes[recompute]])
        weights = sum(bucket.elements for bucket in problem.profile.used[index] if bucket.trained)
        return passes * self._slowing + overhead + np.array([0, 0, self.micros * self._accumulate(weights)])

    def _accumulate(self, elements: float) -> float:
        widening = 4 + self._problem.itemsize if self._problem.itemsize < 4 else 0
        return elements * (12 + widening) * self._problem.rates.bytes

    def _exchange(self, count: float, whole_bytes: float) -> float:
        rates, shards = self._problem.rates, self._layout.vocab
        if shards == 1:
            return 0
        inside = count * rates.transfers + whole_bytes * (1 - 1 / shards) * rates.transfer_bytes
        return inside + self._between_shards.seconds(count, whole_bytes)

    def _loss(self, link: LinkProfile, tokens: int, limit: int) -> float:
        problem, rates = self._problem, self._problem.rates
        words, width = link.table[0] / self._layout.vocab, link.table[1]
        size = chunk_size(tokens, limit)
        chunks, tiles = ceil_div(tokens, size), np.ceil(words / problem.loss_tile)
        chunk = (
            size * words * (6 * width * rates.flops + 3 * (rates.kernel_elements + rates.reduced_elements))
            + 2 * words * width * rates.matrix_elements
            + self._accumulate(words * width + tiles * size * width)
            + tiles * (5 * rates.kernels + 40 * rates.operations)
            + 5 * rates.calls
        )
        moving = 24 * tokens * width * rates.bytes
        return chunks * chunk + moving + self._exchange(2 + chunks, tokens * width * (4 + problem.itemsize))


@functools.lru_cache(1024)
def load(problem: Problem, layout: Layout, along_time: bool) -> Load:
    return Load(problem, layout, along_time)


@functools.lru_cache(1024)
def _sharding_seconds(choice: Choice) -> np.ndarray:
    """[link, pass] for one micro-batch: gathering weights twice, and scattering gradients.

    None of it is taken to hide behind the passes. A GPU may do better.
    """
    problem, copies, rates = choice.problem, choice.layout.data, choice.problem.rates
    seconds = np.zeros((len(problem.profile.links), 3))
    for index, buckets in enumerate(problem.profile.used):
        for profile in filter(choice.is_sharded, buckets):
            link = links.between_holders(problem, choice.layout, choice.stages(profile), False)
            sizes = profile.elements * np.array([profile.itemsize, profile.itemsize, 4 * profile.trained])
            inside = rates.transfers + 2 * rates.calls + sizes * (1 - 1 / copies) * rates.transfer_bytes
            seconds[index] += (inside + link.latency + link.byte * sizes + sizes * rates.bytes) * (sizes > 0)
    return seconds


def link_seconds(choice: Choice) -> np.ndarray:
    """[link, pass] over all micro-batches."""
    work = load(choice.problem, choice.layout, choice.along_time)
    chunks = [choice.loss_chunk if link.kind == "loss" else 0 for link in choice.problem.profile.links]
    seconds = np.array([*map(work.seconds, range(len(chunks)), choice.recompute, chunks)])
    if choice.storage.shard == "weights":
        seconds += work.micros * _sharding_seconds(choice.placement)
    return seconds


def stage_costs(choice: Choice) -> tuple[Cost, ...]:
    """For one of `layout.microbatches`, with the transfers that each pass waits for."""
    problem, work = choice.problem, load(choice.problem, choice.layout, choice.along_time)

    def transfer(index: int) -> float:
        size = sum(work.shape @ problem.profile.tensors[name] for name in choice.crossing(index))
        if not size:
            return 0
        link = links.between_stages(problem, choice.layout, choice.starts.index(index))
        inside = work.micros * problem.rates.transfers + size * problem.rates.transfer_bytes
        return inside + link.seconds(work.micros, size)

    seconds = link_seconds(choice)
    totals = [
        seconds[span].sum(axis=0) + np.array([transfer(span.start), transfer(span.stop), 0])
        for span in choice.spans
    ]
    return tuple(Cost(*(total / choice.layout.microbatches).tolist()) for total in totals)


@functools.lru_cache(4096)
def update_seconds(choice: Choice, stage: int) -> float:
    """Summing the gradients, the update itself, and sharing the new weights."""
    rates, piece, total = choice.problem.rates, choice.problem.piece, 0.0
    to_the_host = _HOST_COPIES * rates.bytes if choice.problem.cores else _HOST_BYTE_SECONDS
    for profile, elements, holders, sharded in (x for x in choice.buckets(stage) if x.bucket.trained):
        own = elements / holders
        total += 2 * math.ceil(own / piece) * rates.calls
        total += (own * (28 + 12 * choice.problem.slots) + (own if sharded else elements) * 8) * rates.bytes
        if choice.storage.offload == "optimizer":
            total += 2 * own * memory.optimizer_bytes(choice, profile) * to_the_host
            total += 8 * math.ceil(own / piece) * rates.calls
        if sharded:
            continue
        if holders > 1:
            total += 2 * rates.transfers + (elements - own) * (4 + profile.itemsize) * rates.transfer_bytes
        link = links.between_holders(choice.problem, choice.layout, choice.stages(profile), profile.by_rows)
        total += link.seconds(2, elements * (4 + profile.itemsize))
    return total


def step_seconds(choice: Choice, passes: float) -> float:
    """A whole step whose schedule takes `passes` seconds."""
    problem, ranks = choice.problem, choice.layout.ranks
    seconds = passes + max(update_seconds(choice.placement, stage) for stage in range(choice.layout.stages))
    seconds += problem.rates.step
    if problem.cores:
        seconds *= max(ranks / problem.cores, 1)
    return float(seconds)
