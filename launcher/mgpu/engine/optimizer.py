"""The sharded optimizer: each rank holds and updates the state of its own part of every bucket."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from mgpu.checkpoints import WEIGHTS
from mgpu.comm.buffers import after, view, write
from mgpu.comm.world import World
from mgpu.engine.layout import SLOTS
from mgpu.engine.staged import Staged
from mgpu.engine.store import Bucket, Store

Reader = Callable[[str, int, np.ndarray], None]
"""Fills an array with the named weight's elements, from the given one on."""

_BETA1, _BETA2, _EPSILON, _MOMENTUM = 0.9, 0.999, 1e-8, 0.9
_WORTH_COMPILING = 1 << 17


@dataclass(frozen=True)
class _Piece:
    first: int
    weights: tf.Tensor
    gradients: tf.Tensor
    state: dict[str, tf.Variable]
    """The optimizer's slots, and a float32 master copy if the working weights have 16 bits."""
    fused: bool


def _update(
    weights: tf.Tensor, gradient: tf.Tensor, state: dict[str, tf.Variable], scale: tf.Tensor, rate: tf.Tensor
) -> tf.Tensor:
    step = gradient * scale
    if "adam_m" in state:
        m = state["adam_m"].assign(_BETA1 * state["adam_m"] + (1 - _BETA1) * step)
        v = state["adam_v"].assign(_BETA2 * state["adam_v"] + (1 - _BETA2) * step * step)
        step = m / (tf.sqrt(v) + _EPSILON)
    if "momentum" in state:
        step += _MOMENTUM * state["momentum"].assign(_MOMENTUM * state["momentum"] + step)
    if WEIGHTS in state:
        return tf.cast(state[WEIGHTS].assign_sub(rate * step), weights.dtype)
    return weights - rate * step


def _squares(gradient: tf.Tensor) -> tf.Tensor:
    """In float64: a deep model's first gradients can pass 1e19, whose square overflows float32."""
    return tf.reduce_sum(tf.square(tf.cast(gradient, tf.float64)))


def _compiled(function: Callable[..., tf.Tensor], fused: bool) -> Callable[..., tf.Tensor]:
    return tf.function(function, jit_compile=True, autograph=False) if fused else function


def _updater(kinds: tuple[str, ...], fused: bool) -> Staged:
    """Serves all pieces that have these kinds of state."""

    def update(
        weights: tf.Tensor, gradient: tf.Tensor, scale: tf.Tensor, rate: tf.Tensor, *state: tf.Variable
    ) -> tf.Tensor:
        named = dict(zip(kinds, state, strict=True))
        return after([write(weights, _compiled(_update, fused)(weights, gradient, named, scale, rate))])

    return Staged(update)


def _summer(fused: bool) -> Staged:
    return Staged(lambda total, gradient: total + _compiled(_squares, fused)(gradient))


class Optimizer:
    def __init__(self, name: str, store: Store, world: World, fuse: bool, piece: int) -> None:
        self.kinds = (WEIGHTS, *SLOTS[name])
        self._name, self._world, self._fuse, self._store = name, world, fuse, store
        self._pieces = {bucket: list(self._cut(bucket, piece)) for bucket in store.buckets}
        self._updater, self._summer = functools.cache(_updater), functools.cache(_summer)
        self._nothing = tf.zeros([], tf.float64)

    def _cut(self, bucket: Bucket, piece: int) -> Iterator[_Piece]:
        kinds = self.kinds[bucket.weights.dtype == tf.float32 :]
        for first in range(bucket.first, bucket.first + bucket.share, piece):
            count = min(piece, bucket.first + bucket.share - first)
            state = {kind: tf.Variable(tf.zeros([count]), trainable=False, shape=[None]) for kind in kinds}
            views = view(bucket.weights, first, count), view(bucket.gradients, first, count)
            yield _Piece(first, *views, state, fused=self._fuse and count >= _WORTH_COMPILING)

    def load(self, kind: str, read: Reader) -> None:
        for bucket, pieces in self._pieces.items():
            for piece in pieces:
                values = np.zeros(len(piece.weights), np.float32)
                for name, start, place in bucket.overlaps(piece.first, len(values)):
                    read(name, start, values[place])
                if kind in piece.state:
                    piece.state[kind].assign(values)
                if kind == WEIGHTS:
                    write(piece.weights, tf.cast(tf.constant(values), piece.weights.dtype))
            if kind == WEIGHTS:
                self._world.all_gather(bucket.holders, bucket.weights, bucket.own_weights)
        self._world.finish()

    def dump(self, kind: str) -> Iterator[tuple[str, int, np.ndarray]]:
        """This rank's ranges of each weight, by name and first element."""
        for bucket, pieces in self._pieces.items():
            for piece in pieces:
                values = piece.state.get(kind, piece.weights).numpy()
                for name, start, place in bucket.overlaps(piece.first, len(values)):
                    yield name, start, values[place]

    def apply(self, scale: float, rate: float, number: int) -> None:
        """Makes update `number`, from 1, with the summed gradients times `scale`."""
        if self._name == "adam":
            rate *= math.sqrt(1 - _BETA2**number) / (1 - _BETA1**number)
        arguments = tf.constant(scale, tf.float32), tf.constant(rate, tf.float32)
        for bucket, pieces in self._pieces.items():
            for piece in pieces:
                update = self._updater(tuple(piece.state), piece.fused)
                update(piece.weights, piece.gradients, *arguments, *piece.state.values())
            self._world.all_gather(bucket.holders, bucket.weights, bucket.own_weights)
        self._store.clear()
        self._world.finish()

    def squared_norm(self) -> float:
        """Of this rank's parts of the gradient, which no other rank counts."""
        total = self._nothing
        for piece in itertools.chain(*self._pieces.values()):
            (total,) = self._summer(piece.fused)(total, piece.gradients)
        return float(total)
