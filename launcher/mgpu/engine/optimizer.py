"""The sharded optimizer: each rank holds and updates the state of its own part of every bucket.

What an update computes is up to a rule: a recipe's (`recipe_rule.py`) or a script's (`traced_rule.py`).
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from mgpu.comm.buffers import view, write
from mgpu.comm.world import World
from mgpu.engine import transfers
from mgpu.engine.flat_params import Bucket, FlatParams
from mgpu.engine.layout import Plan
from mgpu.engine.piece_state import DeviceState, HostState, new_variable
from mgpu.engine.split import padded
from mgpu.run.checkpoints import WEIGHTS

Reader = Callable[[str, int, np.ndarray], None]
"""Fills an array with the named weight's elements, from the given one on."""

_WORTH_COMPILING = 1 << 17


@dataclass(frozen=True, eq=False)
class Piece:
    """A range of a bucket that is updated at once."""

    first: int
    weights: tf.Tensor
    gradients: tf.Tensor | None
    """Frozen weights have none."""
    state: DeviceState
    """The optimizer's slots, and a master copy if the working weights are rounded to 16 bits."""
    dtype: tf.DType
    """That of the state."""
    fused: bool
    ranges: list[tuple[str, int, slice]]
    """The weights in it, as `Bucket.overlaps` gives them."""

    def value(self, kind: str) -> tf.Tensor:
        """On the device. It is a new tensor, for the reason that `DeviceState.read` gives."""
        if kind in self.state.variables:
            return self.state.read(kind)
        return tf.raw_ops.Identity(input=self.weights) if kind == WEIGHTS else tf.zeros(self.weights.shape)

    def to_host(self, kind: str) -> np.ndarray:
        return self.state.to_host(kind) if kind in self.state.variables else self.value(kind).numpy()

    def assign(self, kind: str, values: Any) -> None:
        if kind in self.state.variables:
            self.state.assign(kind, values)
        if kind == WEIGHTS:
            write(self.weights, tf.cast(tf.convert_to_tensor(values), self.weights.dtype))


class Optimizer:
    """The state of this rank's pieces."""

    def __init__(
        self, store: FlatParams, world: World, plan: Plan, slots: Sequence[str] | dict[str, list[str]]
    ) -> None:
        """`slots` name what is kept for all weights, or for each. In the second case no piece spans two."""
        self._world, self._plan, self._store, self._slots = world, plan, store, slots
        self.everyone = tuple(range(world.size))
        world.connect([self.everyone])
        self._shared = functools.cache(lambda kind, dtype: new_variable(0, dtype))
        self._pieces = {bucket: list(self._cut(bucket)) for bucket in store.buckets}
        self.pieces = [piece for bucket in store.trained for piece in self._pieces[bucket]]

    def _cut(self, bucket: Bucket) -> Iterator[Piece]:
        if not isinstance(self._slots, dict):
            yield from self._pieces_of(bucket, bucket.first, bucket.share, self._slots)
            return
        for path, _, place in bucket.overlaps(bucket.first, bucket.share) if bucket.trained else ():
            count = padded(place.stop - place.start)
            yield from self._pieces_of(bucket, bucket.first + place.start, count, self._slots[path])

    def _pieces_of(self, bucket: Bucket, start: int, size: int, slots: Sequence[str]) -> Iterator[Piece]:
        kinds = [*slots] if bucket.trained else []
        if bucket.weights.dtype != bucket.state_dtype:
            kinds.insert(0, WEIGHTS)
        xla, most = self._plan.xla, self._plan.piece
        for first in range(start, start + size, most):
            count = min(most, start + size - first)
            state, offset = self._state(kinds, count, bucket.state_dtype), first - bucket.first
            weights = view(bucket.own_weights, offset, count)
            gradients = view(bucket.own_gradients, offset, count) if bucket.trained else None
            fused = xla == "blocks" or (xla == "kernels" and count >= _WORTH_COMPILING)
            ranges = list(bucket.overlaps(first, count))
            yield Piece(first, weights, gradients, state, bucket.state_dtype, fused, ranges)

    def _state(self, kinds: list[str], count: int, dtype: tf.DType) -> DeviceState:
        if self._plan.offload == "optimizer" and kinds:
            return HostState({kind: self._shared(kind, dtype) for kind in kinds}, count)
        return DeviceState({kind: new_variable(count, dtype) for kind in kinds})

    def load(self, kind: str, read: Reader) -> None:
        """All ranks call this together."""
        for bucket, pieces in self._pieces.items():
            for piece in pieces:
                values = np.zeros(len(piece.weights), np.float32)
                for name, start, place in piece.ranges:
                    read(name, start, values[place])
                piece.assign(kind, values)
            if kind == WEIGHTS:
                transfers.share_weights(self._world, bucket)
        self._world.finish()

    def dump(self, kind: str) -> Iterator[tuple[str, int, np.ndarray]]:
        """This rank's ranges of each weight, by name and first element."""
        for pieces in self._pieces.values():
            for piece in pieces:
                values = piece.to_host(kind)
                for name, start, place in piece.ranges:
                    yield name, start, values[place]

    def update(self, step: Callable[[Piece], object]) -> None:
        """Has `step` change each piece, gives all ranks the new weights, and zeroes the gradients."""
        world, late = self._world, self._plan.xla == "blocks"
        for bucket in self._store.trained:
            for piece in self._pieces[bucket]:
                step(piece)
            if not late:  # Its weights travel while the next bucket is updated.
                transfers.share_weights(world, bucket)
        self._store.clear()
        # A GPU updates a bucket in less time than the host needs for another graph.
        for bucket in self._store.trained if late else ():
            transfers.share_weights(world, bucket)
        transfers.finish(world)
