"""Embedding from a table whose rows are spread over a vocabulary group.

Each rank looks up the ids that it owns, for the whole group, and a reduce-scatter delivers the vectors.
Gradients return by all-gather and are added to just the rows that were used.
"""

import keras
import numpy as np
import tensorflow as tf

from mgpu.comm.buffers import after
from mgpu.comm.world import World
from mgpu.engine import transfers
from mgpu.engine.chain import Chain
from mgpu.engine.compiled import compiled_if
from mgpu.engine.fast_call import FastCall
from mgpu.engine.feed import Micro
from mgpu.engine.flat_params import FlatParams
from mgpu.engine.layout import Plan
from mgpu.engine.passes import Indices, Work
from mgpu.layers.tracing import wide
from mgpu.model import PADDING, Fields, Lookup


def side_by_side(arrays: list[np.ndarray], dtype: type = np.int32) -> np.ndarray:
    """[arrays, longest]: each one flattened and padded, since the parts of a collective are equal."""
    joined: np.ndarray = np.full((len(arrays), max(max(x.size for x in arrays), 1)), PADDING, dtype)
    for row, x in zip(joined, arrays, strict=True):
        row[: x.size] = x.ravel()
    return joined


def rows_or_zeros(table: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    """The table's rows, and zeros where `rows` has PADDING."""
    return tf.where(rows[:, None] >= 0, tf.gather(table, tf.maximum(rows, 0)), tf.zeros([], table.dtype))


class LookupPasses:
    """A rank's part in a lookup."""

    def __init__(self, lookup: Lookup, chain: Chain, store: FlatParams, plan: Plan, world: World) -> None:
        self._lookup, self._world, self._store = lookup, world, store
        self._table, self._dtype = store.table(lookup.table.rows), chain.specs[lookup.name].dtype
        self._differentiated = bool(chain.gradient_reads(lookup))
        self._group = plan.layout.vocab_group(world.rank)
        self._rows = plan.layout.rows(lookup.table.size, self._group.index(world.rank))
        whole = plan.xla == "blocks"
        self._gather = FastCall(compiled_if(whole, self._gather_rows))
        self._sum, self._scatter = compiled_if(whole, self._sum_rows), FastCall(self._scatter_rows)
        self._shape, self._flatten = FastCall(self._shape_rows), FastCall(self._flatten_rows)

    def _gather_rows(self, rows: tf.Tensor) -> tf.Tensor:
        """Ranks sum in float32."""
        vectors = rows_or_zeros(self._table, rows)
        return wide(vectors) if len(self._group) > 1 else vectors

    def _shape_rows(self, vectors: tf.Tensor, ids: tf.Tensor) -> tf.Tensor:
        shape = [*keras.ops.shape(ids), self._lookup.table.width]
        return tf.reshape(tf.cast(vectors[: tf.size(ids)], self._dtype), shape)

    def _flatten_rows(self, gradients: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
        gradients = tf.reshape(gradients, [-1, self._lookup.table.width])
        if len(self._group) == 1:
            return gradients
        return tf.pad(gradients, [[0, tf.size(rows) // len(self._group) - tf.shape(gradients)[0]], [0, 0]])

    def _sum_rows(self, gradients: tf.Tensor, segments: tf.Tensor, distinct: tf.Tensor) -> tf.Tensor:
        return tf.math.unsorted_segment_sum(wide(gradients), segments, tf.size(distinct))

    def _scatter_rows(self, gradients: tf.Tensor, segments: tf.Tensor, distinct: tf.Tensor) -> tf.Tensor:
        (sums,) = self._sum(gradients, segments, distinct)
        with tf.init_scope():
            table = tf.reshape(self._store.gradient(self._lookup.table.rows), self._table.shape)
        return after([tf.raw_ops.InplaceAdd(x=table, i=distinct, v=sums)])

    def prepare(self, micro: Micro, own: Fields, keep_padding: bool) -> Indices:
        """For each of the group's ids, `rows` has this rank's row and `segments` its place in `distinct`.

        InplaceAdd is not atomic on a GPU, so it must get each row once. Rows that the batch does not use fill
        `distinct` up, and have zeros added to them.
        """
        ids = side_by_side([fields[self._lookup.ids] for fields in micro]).ravel()
        held = (ids >= self._rows.start) & (ids < self._rows.stop)
        rows, segments = np.where(held, ids - self._rows.start, PADDING), np.full_like(ids, PADDING)
        used, segments[held] = np.unique(rows[held], return_inverse=True)
        count = min(len(ids), len(self._rows)) if keep_padding else max(len(used), 1)
        free = np.ones(count, bool)
        free[used[used < count]] = False
        distinct = np.concatenate([used, np.flatnonzero(free)], dtype=np.int32)[:count]
        return {"rows": rows, "segments": segments, "distinct": distinct, "ids": own[self._lookup.ids]}

    def forward(self, work: Work) -> None:
        indices = work.indices[self._lookup.name]
        vectors = transfers.reduce_scatter(self._world, self._group, *self._gather(indices["rows"]))
        (work.values[self._lookup.name],) = self._shape(vectors, indices["ids"])

    def backward(self, work: Work) -> None:
        """Ids have no gradient."""

    def weights(self, work: Work) -> None:
        if not self._differentiated:
            return
        indices, gradients = work.indices[self._lookup.name], work.gradients.pop(self._lookup.name)
        if self._lookup.table.rows.trainable:
            gradients = transfers.all_gather(
                self._world, self._group, *self._flatten(gradients, indices["rows"])
            )
            self._scatter(gradients, indices["segments"], indices["distinct"])
