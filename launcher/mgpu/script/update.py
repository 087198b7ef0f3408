"""A Keras optimizer over a rank's own part of the weights.

These optimizers treat each element alone, so copies of the script's one can work on pieces of its
variables. What spans pieces is done around them: clipping by norm, the schedule and the loss scale.

Keras gives an optimizer an embedding's gradient as one row for each id in the batch, and squares those rows
before it adds up repeated ids. To train the same, such gradients stay in that form here too.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from mgpu.comm.buffers import after, view, write
from mgpu.comm.world import World
from mgpu.engine.flat_params import Bucket, FlatParams
from mgpu.engine.layout import Plan
from mgpu.engine.split import ceil_div, padded
from mgpu.run.checkpoints import WEIGHTS
from mgpu.script.rule import Key, Order, Rule, owner, state

_WORTH_COMPILING = 1 << 17

Slices = dict[str, list[tuple[np.ndarray, np.ndarray]]]
"""Parts of each sparse gradient: ids, and a row for each."""


@dataclass(frozen=True)
class _Piece:
    path: str
    start: int
    count: int
    weights: tf.Tensor
    gradients: tf.Tensor
    """Both views end in padding."""
    row: tuple[int, ...] | None
    """The shape of a row, if the gradient is sparse."""

    @property
    def covered(self) -> range:
        """The elements in the optimizer's variable, which holds whole rows for a sparse gradient."""
        width = math.prod(self.row or ())
        return range(self.start // width * width, ceil_div(self.start + self.count, width) * width)

    @property
    def shape(self) -> tuple[int, ...]:
        if self.row is None:
            return (len(self.weights),)
        return (len(self.covered) // math.prod(self.row), *self.row)

    def own(self, x: Any) -> Any:
        """Of the flattened variable."""
        return x[self.start - self.covered.start :][: self.count]

    def slices(self, parts: list[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
        first = self.covered.start // math.prod(self.shape[1:])
        inside = [(ids >= first) & (ids < first + self.shape[0]) for ids, _ in parts]
        ids, rows = ([part[i][kept] for part, kept in zip(parts, inside, strict=True)] for i in (0, 1))
        nothing = np.zeros((0, *self.shape[1:]), np.float32)
        return np.concatenate([np.zeros(0, np.int64), *ids]) - first, np.concatenate([nothing, *rows])


class _Group:
    """Pieces that one call updates: some dense ones, or one that is sparse."""

    def __init__(self, pieces: list[_Piece], rule: Rule, decayed: dict[str, bool], fuse: bool) -> None:
        self.pieces, self.sparse = pieces, pieces[0].row is not None
        optimizer, masters = rule.copy([p.shape for p in pieces], [decayed[p.path] for p in pieces])
        self.variables = {owner(v): v for v in state(optimizer)}
        self.variables |= {(index, WEIGHTS): master for index, master in enumerate(masters)}
        dense, large = [p.gradients for p in pieces], sum(p.count for p in pieces) >= _WORTH_COMPILING

        def compiled(function: Any) -> Any:
            return tf.function(function, jit_compile=fuse and large and not self.sparse, autograph=False)

        @compiled
        def update(gradients: Any, factors: tf.Tensor, rate: tf.Tensor, number: tf.Tensor) -> Any:
            optimizer._iterations.assign(number)
            optimizer.learning_rate = rate
            optimizer.apply([tf.scalar_mul(factors[i], gradient) for i, gradient in enumerate(gradients)])
            return [tf.cast(master, p.weights.dtype) for master, p in zip(masters, pieces, strict=True)]

        def apply(factors: tf.Tensor, rate: tf.Tensor, number: tf.Tensor, *slices: tf.Tensor) -> tf.Tensor:
            piece = pieces[0]
            given = [tf.IndexedSlices(slices[1], slices[0], tf.constant(piece.shape))] if slices else dense
            if slices and rule.global_clipnorm:  # Keras makes it dense as it clips.
                given = [tf.convert_to_tensor(given[0])]
            values = (update.python_function if slices else update)(given, factors, rate, number)
            if slices:
                values = [tf.pad(piece.own(tf.reshape(values[0], [-1])), [[0, len(dense[0]) - piece.count]])]
            return after([write(p.weights, x) for p, x in zip(pieces, values, strict=True)])

        specs = [tf.TensorSpec([len(pieces)]), tf.TensorSpec([]), tf.TensorSpec([], tf.int64)]
        specs += [tf.TensorSpec([None], tf.int64), tf.TensorSpec([None, *pieces[0].shape[1:]])] * self.sparse
        squares = compiled(lambda parts: tf.stack([tf.reduce_sum(tf.square(x)) for x in parts]))
        self.apply, self.squares = tf.function(apply, specs, autograph=False), lambda: squares(dense)


class Update:
    def __init__(
        self,
        store: FlatParams,
        world: World,
        plan: Plan,
        rule: Rule,
        decayed: dict[str, bool],
        sparse: set[str],
    ) -> None:
        """`decayed` lists the weights that are trained, and says whether weight decay applies to each."""
        self._store, self._world, self._rule, self._sparse = store, world, rule, sparse
        self._buckets = [b for b in store.buckets if any(slot.weight.path in decayed for slot in b.slots)]
        groups: list[list[_Piece]] = []
        for piece in (piece for bucket in self._buckets for piece in self._own_pieces(bucket, plan.piece)):
            together = [*(groups[-1] if groups else []), piece]
            if piece.path not in decayed:
                continue
            if (
                groups
                and sum(p.count for p in together) <= plan.piece
                and all(p.row is None for p in together)
            ):
                groups.pop()
            else:
                together = [piece]
            groups.append(together)
        self._groups = [_Group(pieces, rule, decayed, plan.xla != "none") for pieces in groups]

    def _own_pieces(self, bucket: Bucket, most: int) -> Iterator[_Piece]:
        for path, start, place in bucket.overlaps(bucket.first, bucket.share):
            row = self._store.shapes[path][1:] if path in self._sparse else None
            for done in range(0, place.stop - place.start, most):
                first, count = bucket.first + place.start + done, min(most, place.stop - place.start - done)
                weights, gradients = (
                    view(x, first, padded(count)) for x in (bucket.weights, bucket.gradients)
                )
                yield _Piece(path, start + done, count, weights, gradients, row)

    def _holding(self, key: Key) -> Iterator[tuple[_Piece | None, keras.Variable]]:
        for group in self._groups:
            if not key[0]:
                yield None, group.variables[None, key[1]]
            for index, piece in enumerate(group.pieces):
                if piece.path == key[0]:
                    yield piece, group.variables[index, key[1]]

    def load(self, key: Key, flat: np.ndarray) -> None:
        for piece, variable in self._holding(key):
            values, covered = np.array(variable.numpy()), piece.covered if piece else range(1)
            values.reshape(-1)[: len(covered)] = flat[covered.start : covered.stop]
            variable.assign(values)

    def dump(self, key: Key) -> list[tuple[int, np.ndarray]]:
        held = ((piece, np.ravel(variable.numpy())) for piece, variable in self._holding(key))
        return [(piece.start, piece.own(values)) if piece else (0, values) for piece, values in held]

    def apply(self, order: Order, slices: Slices) -> bool:
        """Takes the dense gradients from the store. Returns False for a step that is skipped."""
        factors = self._factors(order.scale, slices)
        if factors is not None:
            self._add_others(slices)
            for group in self._groups:
                first = group.pieces[0]
                own = np.array([factors.get(p.path, 1) / order.scale for p in group.pieces], np.float32)
                rows = first.slices(slices.get(first.path, [])) if group.sparse else ()
                group.apply(own, np.float32(order.rate), np.int64(order.number), *rows)
            for bucket in self._buckets:
                self._world.start_all_gather(bucket.holders, bucket.weights, bucket.own_weights)
        self._store.clear()
        self._world.finish()
        return factors is not None

    def _add_others(self, slices: Slices) -> None:
        """Those of the other ranks that hold the same rows."""
        copied = [slot.weight.path for b in self._buckets if len(b.holders) > 1 for slot in b.slots]
        for part in (
            self._world.share({p: slices.pop(p) for p in copied if p in slices}) if self._sparse else ()
        ):
            for path, parts in part.items():
                slices.setdefault(path, []).extend(parts)

    def _factors(self, scale: float, slices: Slices) -> dict[str, float] | None:
        """What clipping multiplies each weight's gradient by."""
        rule, own, squares = self._rule, Counter[str](), Counter[str]()
        if not (rule.clipnorm or rule.global_clipnorm or rule.scaled):
            return {}
        own.update({path: sum(float(np.vdot(x, x)) for _, x in parts) for path, parts in slices.items()})
        for group in (group for group in self._groups if not group.sparse):
            for piece, square in zip(group.pieces, group.squares().numpy().tolist(), strict=True):
                own.update({piece.path: square})
        for part in self._world.share(own):
            squares.update(part)
        if rule.scaled and not math.isfinite(squares.total()):
            return None
        if not (limit := rule.clipnorm or rule.global_clipnorm):
            return {}
        norms = {
            path: math.sqrt(x if rule.clipnorm else squares.total()) / scale for path, x in squares.items()
        }
        return {path: limit / max(norm, limit) for path, norm in norms.items()}
