"""A stage's peak memory on the worst batch, by following its program."""

import bisect
import functools
import math
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mgpu.comm import ALIGNMENT
from mgpu.engine.layout import SHORT_TILE
from mgpu.engine.schedule import Instruction
from mgpu.engine.split import ceil_div
from mgpu.plan.problem import Choice
from mgpu.plan.profile import BucketProfile, LinkProfile, gradient_name, monomials
from mgpu.units import MIB

_HOLES = 0.08
"""The share of short-lived memory that is free, but in pieces too small to use."""
_GATHERED_ROUNDING = 1.25
"""What the allocator's rounding makes of the few large buffers of sharded weights. It is fitted."""
_MOVED_ROUNDING = 0.08
"""What it adds to an optimizer's state that updates move into free blocks: once for the holes that those
buffers leave, and once for a script's update, which moves all of the state. It is fitted too."""
_DRAW_COPIES = 6
"""Of a weight while it is drawn, for an orthogonal matrix."""


@dataclass(frozen=True)
class StageMemory:
    """The bytes on each of a stage's devices."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    """Stored for the backward pass."""
    buffers: int
    """Working space."""

    @property
    def state(self) -> int:
        return self.weights + self.gradients + self.optimizer

    @property
    def peak(self) -> int:
        return self.state + self.activations + self.buffers

    @property
    def needed(self) -> int:
        """The smallest cap that this should run in."""
        return self.peak + int(_HOLES * (self.activations + self.buffers))


class Effect(NamedTuple):
    """What one action does to the memory of its micro-batch."""

    peak: float
    after: float


def _with_rounding(short_lived: float, lasting: float) -> float:
    """The allocator hands out a free block whole if it is less than twice the size asked for. That waste
    averages out as tensors get more numerous. The margin is fitted to the fixed cases of the benchmark."""
    return 1.11 * short_lived + math.sqrt(short_lived * MIB) + 0.015 * lasting + MIB / 2


def optimizer_bytes(choice: Choice, bucket: BucketProfile) -> int:
    """For each of the bucket's weights."""
    return 4 * bucket.master + bucket.slot_itemsize * choice.problem.slots * bucket.trained


@functools.lru_cache(4096)
def _kept(choice: Choice, stage: int) -> tuple[int, int, int]:
    """The bytes of a rank's weights, gradients and optimizer, wherever they lie."""
    weights = gradients = optimizer = 0.0
    for bucket, elements, holders, sharded in choice.buckets(stage):
        elements += bucket.padding + ALIGNMENT * holders
        own = elements / holders
        weights += (own if sharded else elements) * bucket.itemsize
        gradients += (own if sharded else elements) * 4 * bucket.trained
        optimizer += own * optimizer_bytes(choice, bucket)
    return int(weights), int(gradients), int(optimizer)


def state(choice: Choice, stage: int) -> tuple[int, int, int]:
    """Those that lie on the device. An offloaded optimizer has one piece there."""
    weights, gradients, optimizer = _kept(choice.placement, stage)
    if choice.storage.offload == "optimizer":
        optimizer = min(optimizer, 4 * (1 + choice.problem.slots) * choice.problem.piece)
    return weights, gradients, optimizer


def offloaded(choice: Choice) -> int:
    """The most bytes that a rank keeps in its host's memory."""
    if choice.storage.offload == "none":
        return 0
    return max(_kept(choice.placement, stage)[2] for stage in range(choice.layout.stages))


def worst_shape(choice: Choice) -> np.ndarray:
    pieces = choice.layout.microbatches if choice.along_time else 1
    return monomials([choice.splitter.worst_rows, *(ceil_div(n, pieces) for n in choice.problem.longest)])


def logits(choice: Choice, loss: LinkProfile) -> tuple[int, int]:
    """Tokens and words."""
    return choice.loss_chunk, ceil_div(loss.table[0], choice.layout.vocab)


def _vocabulary_peaks(choice: Choice, link: LinkProfile, shape: np.ndarray) -> list[float]:
    """The scratch memory of `engine.lookup` and `engine.loss`, for each pass."""
    if link.kind == "total":
        return [0, 0, 0]
    itemsize, shards, width = choice.problem.itemsize, choice.layout.vocab, link.table[1]
    vectors = shape @ link.ids * shards * width
    if link.kind == "lookup":
        return [8 * vectors, 0, (8 + (itemsize if shards > 1 else 0)) * vectors]
    tokens, words = logits(choice, link)
    tile = min(choice.problem.loss_tile, words)
    earlier = max(vectors - tokens * width, 0)
    unfused = tile if choice.problem.xla == "none" else min(tile, SHORT_TILE)
    copies = 6 if itemsize == 4 else 12  # Bytes a logit, fitted. XLA widens 16-bit logits before it reduces.
    scratch = max(tile * copies, unfused * 16)
    if choice.problem.xla == "blocks" and not choice.problem.cores:
        scratch = tile * itemsize  # A GPU's kernels make only the gradient of the logits.
    per_tile = tokens * scratch + tile * width * (4 + itemsize)
    chunk = tokens * (words * itemsize + width * (8 + 2 * itemsize)) + per_tile
    return [max(itemsize * vectors + 4 * earlier + chunk, 8 * (vectors + tokens * width / 8)), 0, 0]


class _Gathering:
    """The whole weights and gradients of sharded buckets on a stage, as `engine.sharding` moves them."""

    def __init__(self, choice: Choice, stage: int) -> None:
        self._weights, self._gradients = dict[int, float](), dict[int, float]()
        for index in choice.spans[stage] if choice.storage.shard == "weights" else ():
            if buckets := [*filter(choice.is_sharded, choice.problem.profile.used[index])]:
                sizes = [x.elements + x.padding + ALIGNMENT * choice.layout.data for x in buckets]
                self._weights[index] = sum(n * x.itemsize for n, x in zip(sizes, buckets, strict=True))
                whole = sum(4 * n for n, x in zip(sizes, buckets, strict=True) if x.trained)
                self._gradients[index] = whole * (1 + 1 / choice.layout.data)
        self._order = [*self._weights]

    def extra(self, index: int, number: int, reads_weights: bool, joined: bool) -> float:
        """During a pass: its weights and the next block's, and its gradients or the last block's."""
        if not self._order:
            return 0
        before = self._order[: bisect.bisect_left(self._order, index)]
        later = self._order[bisect.bisect_right(self._order, index) :]
        # After the stage's last block comes either end, for another micro-batch or the way back.
        following = (before[-1:] if number else later[:1]) or {self._order[0], self._order[-1]} - {index}
        total = max((self._weights[other] for other in following), default=0)
        if index in self._weights and (reads_weights or not following):
            total += self._weights[index]
        if number == 2 and index in self._weights:
            return total + self._gradients[index]
        return total + (self._gradients[later[0]] if later and number and joined else 0)


class _Walk:
    """Follows one micro-batch through a stage, as the executor does."""

    def __init__(self, choice: Choice, stage: int) -> None:
        self._choice, self._span, self._shape = choice, choice.spans[stage], worst_shape(choice)
        self._sizes = {name: self._shape @ size for name, size in choice.problem.profile.tensors.items()}
        self._sizes |= {gradient_name(name): size for name, size in self._sizes.items()}
        self._flowing: set[str] = set()
        self._pinned: dict[int, list[str]] = {}
        self._held: dict[int, float] = {}
        self._gathering = _Gathering(choice, stage)

    def size(self, names: set[str]) -> float:
        return sum(self._sizes[name] for name in names)

    def _now(self) -> float:
        return sum(self._held.values()) + self.size(self._flowing.union(*self._pinned.values()))

    def _pass(self, index: int, number: int, joined: bool = False) -> float:
        """A backward pass may be `joined` with the pass for the weights."""
        choice, link = self._choice, self._choice.problem.profile.links[index]
        reads_weights = link.kind == "block" and choice.passes(index)[number].reads_weights
        before = self._now() + _GATHERED_ROUNDING * self._gathering.extra(
            index, number, reads_weights, joined
        )
        if link.kind != "block":
            kept = (link.gradient_writes, link.gradient_reads, [])[number]
            self._pinned[index] = [*map(gradient_name, kept)]
            return before + _vocabulary_peaks(choice, link, self._shape)[number]
        profile = choice.passes(index)[number]
        extra = (profile.peaks @ self._shape).max()
        if number == 2:
            extra += self._accumulation(index)
        self._held[index], self._pinned[index] = self._shape @ profile.held, profile.pinned
        return before + extra

    def _accumulation(self, index: int) -> float:
        """What a block needs, besides its weights' gradients, to add them to the store."""
        problem = self._choice.problem
        trained = [bucket for bucket in problem.profile.used[index] if bucket.trained]
        sharded = [*filter(self._choice.is_sharded, trained)]
        resident = [bucket for bucket in trained if bucket not in sharded]
        if problem.xla == "blocks":
            # All are joined in float32, and the largest one's product needs about its size in scratch memory.
            largest = max((bucket.largest for bucket in trained), default=0)
            return 4 * sum(bucket.elements for bucket in resident) + problem.itemsize * largest
        # One gradient at a time is widened or padded, but all of a sharded bucket's are widened at once.
        widened = 4 * sum(bucket.elements for bucket in sharded if bucket.itemsize < 4)
        return widened + (8 - problem.itemsize) * max((bucket.largest for bucket in resident), default=0)

    def forward(self) -> Effect:
        peak = 0.0
        for index in self._span:
            self._flowing = self._choice.crossing(index)
            peak = max(peak, self._pass(index, 0))
        self._flowing = set()
        return Effect(peak, self._now())

    def backward(self, numbers: list[int]) -> Effect:
        peak = 0.0
        for index in reversed(self._span):
            for number in numbers:
                if 1 in numbers:
                    self._flowing = set(
                        map(gradient_name, self._choice.returning(index + 1 if number == 1 else index))
                    )
                peak = max(peak, self._pass(index, number, joined=2 in numbers))
        self._flowing = set()
        return Effect(peak, self._now())


def estimate(choice: Choice, stage: int, program: list[Instruction]) -> StageMemory:
    split, joined = _Walk(choice, stage), _Walk(choice, stage)
    joined.forward()
    effects = {"forward": split.forward(), "backward": split.backward([1]), "weights": split.backward([2])}
    effects["backward+weights"] = joined.backward([1, 2])
    held: Counter[int] = Counter()
    peak = stored = total = 0.0
    for action, micro, _ in program:
        if action in effects:
            others = total - held[micro]
            held[micro] = int(effects[action].after)
            total = others + held[micro]
            peak, stored = max(peak, others + effects[action].peak), max(stored, total)
    span = choice.spans[stage]
    peak += split.size(choice.crossing(span.start)) + split.size(choice.crossing(span.stop))  # In transit.

    buckets = list(choice.buckets(stage))
    trained = [x.elements / (x.holders if x.sharded else 1) for x in buckets if x.bucket.trained]
    piece = min(choice.problem.piece, max(trained, default=0))
    drawing = 4 * _DRAW_COPIES * max((x.bucket.drawn for x in buckets), default=0)
    lasting = state(choice, stage)
    peak = _with_rounding(max(peak, 12 * piece, drawing), sum(lasting))
    causes = any(x.sharded for x in buckets) + choice.problem.profile.from_script
    peak += causes * _MOVED_ROUNDING * lasting[2]
    return StageMemory(*lasting, int(stored), int(peak - stored))
