"""The softmax loss over a table whose rows are spread over a vocabulary group.

The group gathers its hidden states, without padding. For one chunk of tokens at a time, each rank scores
its own rows, the ranks exchange two numbers a token, and each takes its gradients at once, so the logits
are gone before the next chunk. A reduce-scatter returns the gradient of the hidden states.
"""

from contextlib import AbstractContextManager

import numpy as np
import tensorflow as tf

from mgpu.comm.buffers import add, after
from mgpu.comm.world import World
from mgpu.engine.cut import Tensors
from mgpu.engine.layout import SHORT_TILE, Plan
from mgpu.engine.lookup import side_by_side
from mgpu.engine.passes import Work
from mgpu.engine.split import chunk_size
from mgpu.engine.store import Store
from mgpu.layers.tracing import Options, tracing, wide
from mgpu.model import PADDING, Loss


class LossPasses:
    def __init__(self, loss: Loss, dtype: tf.DType, store: Store, plan: Plan, world: World) -> None:
        self._loss, self._layer, self._dtype, self._store, self._world = loss, loss.layer, dtype, store, world
        self._group = plan.layout.vocab_group(world.rank)
        self._rows = plan.layout.rows(loss.layer.table.size, self._group.index(world.rank))
        self._tiles = [
            range(len(self._rows))[i : i + plan.loss_tile] for i in range(0, len(self._rows), plan.loss_tile)
        ]
        self._plan = plan
        self.guessing = False
        """Whether to note in `guesses` the likeliest of this rank's rows for each target."""
        self.guesses: list[tuple[np.ndarray, np.ndarray]] = []

        ints = tf.TensorSpec([None], tf.int32)
        hidden = tf.TensorSpec([None, loss.layer.table.width], dtype)
        logits = [tf.TensorSpec([None, len(tile)], dtype) for tile in self._tiles]
        statistics = tf.TensorSpec([None, None])
        self._score = tf.function(self._score_chunk, [hidden, ints, ints], autograph=False)
        self._total = tf.function(self._total_chunk, [statistics, ints], autograph=False)
        self._differentiate = tf.function(
            self._differentiate_chunk,
            [hidden, logits, ints, tf.TensorSpec([None]), tf.TensorSpec([])],
            autograph=False,
        )

    def _tracing(self, tile: range) -> AbstractContextManager[None]:
        xla = self._plan.xla
        return tracing(Options(fuse=xla == "blocks" or (xla == "kernels" and len(tile) > SHORT_TILE)))

    def _tile(self, tile: range, targets: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        rows, bias = (self._store.value(w, tile) for w in (self._layer.table.rows, self._layer.bias))
        return rows, bias, targets - (self._rows.start + tile.start)

    def _score_chunk(self, hidden: tf.Tensor, places: tf.Tensor, targets: tf.Tensor) -> tuple[tf.Tensor, ...]:
        hidden = tf.gather(hidden, places)
        logits: Tensors = []
        statistics: Tensors = []
        for tile in self._tiles:  # One after another, so that each is used while it is in cache.
            with tf.control_dependencies(statistics[-1:]), self._tracing(tile):
                scores, numbers = self._layer.score(hidden, *self._tile(tile, targets))
            logits.append(scores)
            statistics.append(numbers)
        return hidden, logits, self._layer.merge(tf.stack(statistics))

    def _total_chunk(self, statistics: tf.Tensor, targets: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        normaliser, expected = tf.unstack(
            self._layer.merge(tf.reshape(statistics, [len(self._group), 2, -1]))
        )
        losses = tf.cast(tf.where(targets == PADDING, 0.0, normaliser - expected), tf.float64)
        return normaliser, tf.reduce_sum(losses) / len(self._group)

    def _differentiate_chunk(
        self, hidden: tf.Tensor, logits: Tensors, targets: tf.Tensor, normaliser: tf.Tensor, seed: tf.Tensor
    ) -> tf.Tensor:
        layer, weights = self._layer, tf.where(targets == PADDING, 0.0, seed)
        total = tf.zeros(tf.shape(hidden))
        done: Tensors = []
        for tile, scores in zip(self._tiles, logits, strict=True):
            with tf.control_dependencies([total, *done]), self._tracing(tile):
                d_hidden, *parts = layer.differentiate(
                    scores, hidden, *self._tile(tile, targets), normaliser, weights
                )
            total += wide(d_hidden)
            done = [
                add(self._store.gradient(w, tile), d)
                for w, d in zip((layer.table.rows, layer.bias), parts, strict=True)
            ]
        with tf.control_dependencies([after(done)]):
            return tf.identity(total)

    def forward(self, work: Work) -> None:
        loss, group, width = self._loss, self._group, self._layer.table.width
        real = [
            np.flatnonzero((fields[loss.targets] != PADDING) | work.keep_padding) for fields in work.micro
        ]
        targets = side_by_side(
            [fields[loss.targets].ravel()[i] for fields, i in zip(work.micro, real, strict=True)]
        )
        own = real[group.index(self._world.rank)]
        given = work.values[loss.hidden]
        hidden = tf.gather(tf.reshape(given, [-1, width]), np.pad(own, (0, targets.shape[1] - len(own))))
        hidden = self._world.gathered(group, tf.cast(hidden, self._dtype))

        places = np.flatnonzero((targets != PADDING) | work.keep_padding).astype(np.int32)
        size = chunk_size(len(places), self._plan.loss_chunk)
        parts = [
            self._chunk(hidden, places[i : i + size], targets, size, work)
            for i in range(0, max(len(places), 1), size)
        ]
        del hidden
        if work.seed is not None:
            gradient = tf.concat(parts, 0)
            del parts
            gradient = gradient[: len(places)]
            gradient = self._world.summed(
                group, tf.scatter_nd(places[:, None], gradient, [targets.size, width])
            )
            gradient = tf.cast(gradient[: len(own)], given.dtype)
            gradient = tf.scatter_nd(own[:, None], gradient, [work.fields[loss.targets].size, width])
            work.add_gradient(loss.hidden, tf.reshape(gradient, given.shape))

    def _chunk(
        self, hidden: tf.Tensor, places: np.ndarray, targets: np.ndarray, size: int, work: Work
    ) -> tf.Tensor | None:
        padding = (0, size - len(places))
        targets = np.pad(targets.ravel()[places], padding, constant_values=PADDING)
        hidden, logits, statistics = self._score(hidden, np.pad(places, padding), targets)
        normaliser, total = self._total(self._world.gathered(self._group, statistics), targets)
        work.losses.append(total)
        if self.guessing:
            scores = (wide(tf.concat(logits, 1)) + self._store.value(self._layer.bias)).numpy()[: len(places)]
            self.guesses.append((scores.max(axis=1), scores.argmax(axis=1) + self._rows.start))
        if work.seed is None:
            return None
        return self._differentiate(hidden, logits, targets, normaliser, work.seed)

    def backward(self, work: Work) -> None:
        """All done in the forward pass, while the logits existed."""

    def weights(self, work: Work) -> None:
        """Likewise."""
