"""The sharded optimizer: each rank holds and updates the state of its own part of every bucket.

What an update computes is up to a rule: a recipe's (`recipe_rule.py`) or a script's (`traced_rule.py`).
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from mgpu.comm.buffers import view, write
from mgpu.comm.world import World
from mgpu.engine import transfers
from mgpu.engine.flat_params import Bucket, FlatParams
from mgpu.engine.layout import Plan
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
    state: dict[str, tf.Variable]
    """The optimizer's slots, and a float32 master copy if the working weights have 16 bits."""
    fused: bool
    ranges: list[tuple[str, int, slice]]
    """The weights in it, as `Bucket.overlaps` gives them."""

    def value(self, kind: str) -> tf.Tensor:
        """A GPU's tensor keeps the host copy that it first made, so each reading makes a new tensor."""
        if kind not in self.state and kind != WEIGHTS:
            return tf.zeros(self.weights.shape)
        return tf.raw_ops.Identity(input=self.state.get(kind, self.weights))


class Optimizer:
    """The state of this rank's pieces."""

    def __init__(
        self, store: FlatParams, world: World, plan: Plan, slots: Sequence[str] | dict[str, list[str]]
    ) -> None:
        """`slots` name what is kept for all weights, or for each. In the second case no piece spans two."""
        self._world, self._plan, self._store, self._slots = world, plan, store, slots
        self.everyone = tuple(range(world.size))
        world.connect([self.everyone])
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
        if bucket.weights.dtype != tf.float32:
            kinds.insert(0, WEIGHTS)
        xla, most = self._plan.xla, self._plan.piece
        for first in range(start, start + size, most):
            count = min(most, start + size - first)
            state = {kind: tf.Variable(tf.zeros([count]), trainable=False, shape=[None]) for kind in kinds}
            gradients = view(bucket.gradients, first, count) if bucket.trained else None
            fused = xla == "blocks" or (xla == "kernels" and count >= _WORTH_COMPILING)
            ranges = list(bucket.overlaps(first, count))
            yield Piece(first, view(bucket.weights, first, count), gradients, state, fused, ranges)

    def load(self, kind: str, read: Reader) -> None:
        """All ranks call this together."""
        for bucket, pieces in self._pieces.items():
            for piece in pieces:
                values = np.zeros(len(piece.weights), np.float32)
                for name, start, place in piece.ranges:
                    read(name, start, values[place])
                if kind in piece.state:
                    piece.state[kind].assign(values)
                if kind == WEIGHTS:
                    write(piece.weights, tf.cast(tf.constant(values), piece.weights.dtype))
            if kind == WEIGHTS:
                transfers.share_weights(self._world, bucket)
        self._world.finish()

    def dump(self, kind: str) -> Iterator[tuple[str, int, np.ndarray]]:
        """This rank's ranges of each weight, by name and first element."""
        for pieces in self._pieces.values():
            for piece in pieces:
                values = piece.value(kind).numpy()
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
