"""Embedding from a table whose rows are spread over a vocabulary group.

Each rank looks up the ids that it owns, for the whole group, and a reduce-scatter delivers the vectors.
Gradients return by all-gather and are added to just the rows that were used.
"""

import numpy as np
import tensorflow as tf

from mgpu.comm.buffers import after
from mgpu.comm.world import World
from mgpu.engine.layout import Plan
from mgpu.engine.passes import Work
from mgpu.engine.staged import Staged
from mgpu.engine.store import Store
from mgpu.layers.tracing import wide
from mgpu.model import PADDING, Lookup


def side_by_side(arrays: list[np.ndarray], dtype: type = np.int32) -> np.ndarray:
    """[arrays, longest]: each one flattened and padded, since the parts of a collective are equal."""
    joined: np.ndarray = np.full((len(arrays), max(max(x.size for x in arrays), 1)), PADDING, dtype)
    for row, x in zip(joined, arrays, strict=True):
        row[: x.size] = x.ravel()
    return joined


class LookupPasses:
    def __init__(self, lookup: Lookup, dtype: tf.DType, store: Store, plan: Plan, world: World) -> None:
        self._lookup, self._dtype, self._world = lookup, dtype, world
        self._table, self._gradients = store.table(lookup.table.rows)
        self._group = plan.layout.vocab_group(world.rank)
        self._rows = plan.layout.rows(lookup.table.size, self._group.index(world.rank))
        self._gather, self._shape = Staged(self._gather_rows), Staged(self._shape_rows)
        self._flatten, self._scatter = Staged(self._flatten_rows), Staged(self._scatter_rows)

    def _gather_rows(self, places: tf.Tensor, rows: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
        vectors = wide(tf.gather(self._table, rows))
        return tf.scatter_nd(places[:, None], vectors, [count, self._lookup.table.width])

    def _shape_rows(self, vectors: tf.Tensor, count: tf.Tensor, shape: tf.Tensor) -> tf.Tensor:
        return tf.reshape(tf.cast(vectors[:count], self._dtype), shape)

    def _flatten_rows(self, gradients: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
        gradients = tf.reshape(gradients, [-1, self._lookup.table.width])
        return tf.pad(gradients, [[0, count - tf.shape(gradients)[0]], [0, 0]])

    def _scatter_rows(
        self, gradients: tf.Tensor, places: tf.Tensor, distinct: tf.Tensor, index: tf.Tensor
    ) -> tf.Tensor:
        sums = tf.math.unsorted_segment_sum(wide(tf.gather(gradients, places)), index, tf.size(distinct))
        return after([tf.raw_ops.InplaceAdd(x=self._gradients, i=distinct, v=sums)])

    def forward(self, work: Work) -> None:
        lookup = self._lookup
        ids = side_by_side([fields[lookup.ids] for fields in work.micro])
        places = np.flatnonzero((ids >= self._rows.start) & (ids < self._rows.stop)).astype(np.int32)
        rows = ids.ravel()[places] - self._rows.start
        vectors = self._world.summed(self._group, *self._gather(places, rows, np.int32(ids.size)))
        own = work.fields[lookup.ids]
        shape = np.array([*own.shape, lookup.table.width], np.int32)
        (work.values[lookup.name],) = self._shape(vectors, np.int32(own.size), shape)
        work.saved[lookup.name] = (places, rows, ids.shape[1])

    def backward(self, work: Work) -> None:
        """Ids have no gradient."""

    def weights(self, work: Work) -> None:
        places, rows, longest = work.saved.pop(self._lookup.name)
        (gradients,) = self._flatten(work.gradients.pop(self._lookup.name), np.int32(longest))
        gradients = self._world.gathered(self._group, gradients)
        if len(rows):
            self.add_rows(gradients, places, rows)

    def add_rows(self, gradients: tf.Tensor, places: np.ndarray, rows: np.ndarray) -> None:
        """Adds the gradients at `places` to these of this rank's rows."""
        # InplaceAdd is not atomic on a GPU, and the host would wait for one to find the distinct rows.
        self._scatter(gradients, places, *np.unique(rows, return_inverse=True))
