"""Where a rank keeps its weights and gradients: a few flat buffers that never move.

Weights with the same users and precision share a bucket, frozen ones apart. Every rank that holds a bucket
has all of its working weights and gradients, but owns only an equal part: it receives that part of the summed
gradient, updates it, and sends the result to the others. Of a sharded bucket it holds only that part, and
`sharding.py` gathers the rest when a block needs it. A table is a bucket of its own with only this rank's
rows.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from mgpu.comm import ALIGNMENT
from mgpu.comm.buffers import after, view, write, zeros
from mgpu.comm.world import Ranks
from mgpu.engine.chain import Chain
from mgpu.engine.fast_call import FastCall
from mgpu.engine.layout import Plan
from mgpu.engine.split import ceil_div, padded
from mgpu.model import Lookup, Loss


@dataclass(frozen=True)
class Slot:
    """Elements `start` to `start + count` of a weight, flattened, lie at `offset` in its bucket."""

    weight: keras.Variable
    start: int
    count: int
    offset: int


class WeightGroup(NamedTuple):
    """The weights of one bucket, before any rank takes its part."""

    users: list[str]
    by_rows: bool
    dtype: tf.DType
    """In which the passes read them."""
    state_dtype: tf.DType
    """In which the optimizer keeps them and its slots."""
    weights: list[keras.Variable]


class Bucket:
    """Weights that lie one after another, with their gradients unless they are frozen."""

    def __init__(
        self, group: WeightGroup, slots: list[Slot], holders: Ranks, rank: int, sharded: bool
    ) -> None:
        self.slots, self.users, self.holders, self.state_dtype = (
            slots,
            group.users,
            holders,
            group.state_dtype,
        )
        self.sharded, self.replicated = sharded, len(holders) > 1 and not sharded
        end = slots[-1].offset + padded(slots[-1].count, slots[-1].weight.shape)
        self.share = padded(ceil_div(end, len(holders)))
        self.first = self.share * holders.index(rank)
        self.size = self.share * len(holders)
        self.held = range(self.first, self.first + self.share) if sharded else range(self.size)
        """The elements that `weights` and `gradients` have."""
        self.weights = zeros([len(self.held)], group.dtype)
        self.own_weights = view(self.weights, self.first - self.held.start, self.share)
        self.trained = slots[0].weight.trainable
        if self.trained:
            self.gradients = zeros([len(self.held)], tf.float32)
            self.own_gradients = view(self.gradients, self.first - self.held.start, self.share)

    def overlaps(self, first: int, count: int) -> Iterator[tuple[str, int, slice]]:
        """The weights in a range of the bucket: name, first element, and place in the range."""
        for slot in self.slots:
            low, high = max(first, slot.offset), min(first + count, slot.offset + slot.count)
            if low < high:
                yield slot.weight.path, slot.start + low - slot.offset, slice(low - first, high - first)


class FlatParams:
    """The buckets that one rank holds."""

    def __init__(self, chain: Chain, plan: Plan, rank: int) -> None:
        layout, self._piece = plan.layout, plan.piece
        self.shapes = {w.path: tuple(w.shape) for link in chain.links for w in link.weights}
        self.buckets: list[Bucket] = []
        self.groups: set[Ranks] = set()
        """The holders of every bucket, also of those on other ranks."""
        self._places: dict[str, tuple[Bucket, Slot]] = {}
        for group in grouped(chain):
            stages = tuple(sorted({plan.stage_of[user] for user in group.users}))
            sharded = plan.shard == "weights" and layout.can_shard(stages, group.by_rows)
            for shard in range(layout.vocab) if group.by_rows else [None]:
                holders = layout.holders(stages, shard)
                self.groups.add(holders)
                if rank not in holders:
                    continue
                slots, offset = [], 0
                for weight in group.weights:
                    rows = range(weight.shape[0]) if shard is None else layout.rows(weight.shape[0], shard)
                    width = math.prod(weight.shape[1:])
                    slots.append(Slot(weight, rows.start * width, len(rows) * width, offset))
                    offset += padded(slots[-1].count, weight.shape)
                self.buckets.append(Bucket(group, slots, holders, rank, sharded))
                self._places |= {slot.weight.path: (self.buckets[-1], slot) for slot in slots}
        self.trained = [bucket for bucket in self.buckets if bucket.trained]
        self.clear = FastCall(self._clear)
        """Zeroes the gradients."""

    def _clear(self) -> tf.Tensor:
        with tf.init_scope():
            parts = [
                view(b.gradients, i, min(self._piece, len(b.held) - i))
                for b in self.trained
                for i in range(0, len(b.held), self._piece)
            ]
        nothing = zeros([max(map(len, parts), default=0)], tf.float32)
        sized = {size: tf.slice(nothing, [0], [size]) for size in set(map(len, parts))}
        return after([write(part, sized[len(part)]) for part in parts])

    def held(self) -> dict[str, range]:
        """The elements that this rank has of each of its weights."""
        return {
            path: range(start, start + place.stop - place.start)
            for bucket in self.buckets
            for path, start, place in bucket.overlaps(bucket.held.start, len(bucket.held))
        }

    def sharded(self, weights: list[keras.Variable]) -> tuple[Bucket, ...]:
        """The sharded buckets that have any of these weights."""
        buckets = dict.fromkeys(self._places[weight.path][0] for weight in weights)
        return tuple(bucket for bucket in buckets if bucket.sharded)

    def load(self, path: str, flat: np.ndarray) -> None:
        """Takes the elements that this rank holds of a weight."""
        bucket, slot = self._places[path]
        start = max(slot.offset - bucket.held.start, 0)
        for done in range(0, len(flat), self._piece):
            values = flat[done : done + self._piece]
            values = np.pad(values, (0, padded(len(values)) - len(values)))
            write(view(bucket.weights, start + done, len(values)), tf.cast(values, bucket.weights.dtype))

    def _range(self, weight: keras.Variable, rows: range | None) -> tuple[Bucket, int, int]:
        bucket, slot = self._places[weight.path]
        width = math.prod(weight.shape[1:])
        return (
            (bucket, slot.offset, slot.count)
            if rows is None
            else (bucket, slot.offset + rows.start * width, len(rows) * width)
        )

    def value(self, weight: keras.Variable, rows: range | None = None) -> tf.Tensor:
        """This rank's rows of the working weight, or a range of them. For use inside a traced function."""
        bucket, start, count = self._range(weight, rows)
        if count % ALIGNMENT:  # Such a range has no lasting view.
            return tf.reshape(tf.slice(bucket.weights, [start], [count]), [-1, *weight.shape[1:]])
        with tf.init_scope():
            lasting = tf.reshape(view(bucket.weights, start, count), [-1, *weight.shape[1:]])
        return tf.convert_to_tensor(lasting)

    def gradient(self, weight: keras.Variable, rows: range | None = None) -> tf.Tensor:
        """The same of the gradient, as a flat view with padding. `rows` must start at an aligned row."""
        bucket, start, count = self._range(weight, rows)
        with tf.init_scope():
            return view(bucket.gradients, start, padded(count, weight.shape))

    def neighbours(self, weights: list[keras.Variable]) -> list[list[keras.Variable]]:
        """These weights in groups that each lie one after another in a bucket."""
        wanted = {weight.path for weight in weights}
        return [
            [slot.weight for slot in run]
            for bucket in self.buckets
            for chosen, run in itertools.groupby(bucket.slots, lambda slot: slot.weight.path in wanted)
            if chosen
        ]

    def gradients(self, neighbours: list[keras.Variable]) -> tf.Tensor:
        """One flat view of the gradients of a group of `neighbours`, with their padding."""
        bucket, start, _ = self._range(neighbours[0], None)
        with tf.init_scope():
            return view(bucket.gradients, start, sum(padded(math.prod(w.shape), w.shape) for w in neighbours))

    def table(self, weight: keras.Variable) -> tf.Tensor:
        """A view of this rank's rows, followed by rows of padding."""
        bucket, start, count = self._range(weight, None)
        return tf.reshape(view(bucket.weights, start, padded(count, weight.shape)), [-1, weight.shape[1]])


def as_stored(gradients: list[tf.Tensor]) -> tf.Tensor:
    """Gradients of known shapes as a bucket holds them: flat, padded and in float32."""
    parts = []
    for x in gradients:
        count = x.shape.num_elements()
        parts.append(tf.pad(tf.reshape(tf.cast(x, tf.float32), [-1]), [[0, padded(count, x.shape) - count]]))
    return tf.concat(parts, 0)


def as_bucket(bucket: Bucket, gradients: dict[str, tf.Tensor]) -> tf.Tensor:
    """The gradients of some of a bucket's weights, by path, as one tensor laid out like the bucket."""
    parts, end = [], 0
    for slot in (slot for slot in bucket.slots if slot.weight.path in gradients):
        parts += [
            tf.zeros([slot.offset - end]),
            tf.reshape(tf.cast(gradients[slot.weight.path], tf.float32), [-1]),
        ]
        end = slot.offset + slot.count
    return tf.concat([x for x in (*parts, tf.zeros([bucket.size - end])) if x.shape[0]], 0)


def grouped(chain: Chain) -> list[WeightGroup]:
    """The buckets of the whole model."""
    users: dict[str, list[str]] = {}
    weights: dict[str, tuple[keras.Variable, bool]] = {}
    for link in chain.links:
        for weight in link.weights:
            users.setdefault(weight.path, []).append(link.name)
            weights[weight.path] = (weight, isinstance(link, Lookup | Loss))
    groups: dict[object, WeightGroup] = {}
    for path, (weight, by_rows) in weights.items():
        dtypes = chain.storage_dtype(weight), chain.state_dtype(weight)
        key = tuple(users[path]), path if by_rows else "", dtypes, weight.trainable
        groups.setdefault(key, WeightGroup(users[path], by_rows, *dtypes, [])).weights.append(weight)
    return list(groups.values())
