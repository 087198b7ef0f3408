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
from mgpu.engine.staged import Staged
from mgpu.engine.store import Store
from mgpu.layers.tracing import Options, kernel, tracing, wide
from mgpu.model import PADDING, Loss


def _top(logits: tf.Tensor, bias: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Each token's highest logit and its first place. XLA's own argmax is slow on CPU."""
    logits = wide(logits) + bias
    top, count = tf.reduce_max(logits, 1), logits.shape[1]
    return top, tf.reduce_min(tf.where(logits == top[:, None], tf.range(count), count), 1)


def _filled(values: np.ndarray, size: int, filler: int = 0) -> np.ndarray:
    return np.concatenate([values, np.full(size - len(values), filler, values.dtype)])


def _best(guesses: np.ndarray) -> np.ndarray:
    """[score and id, token] of the first highest among several such."""
    return np.take_along_axis(guesses, guesses[:, :1].argmax(axis=0)[None], axis=0)[0]


def likeliest(shards: list[list[np.ndarray]]) -> np.ndarray:
    """Each token's id, from the guesses of all ranks that share a table."""
    return _best(np.stack([np.concatenate(chunks, axis=1) for chunks in shards]))[1].astype(np.int32)


class LossPasses:
    def __init__(self, loss: Loss, dtype: tf.DType, store: Store, plan: Plan, world: World) -> None:
        self._loss, self._layer, self._dtype, self._store, self._world = loss, loss.layer, dtype, store, world
        self._group = plan.layout.vocab_group(world.rank)
        self._rows = plan.layout.rows(loss.layer.table.size, self._group.index(world.rank))
        self._tiles = [
            range(len(self._rows))[i : i + plan.loss_tile] for i in range(0, len(self._rows), plan.loss_tile)
        ]
        self._plan = plan
        self.guesses: list[np.ndarray] | None = None
        """If a list, it gets the score and id of the likeliest of this rank's rows for each target."""

        ints = tf.TensorSpec([None], tf.int32)
        hidden = tf.TensorSpec([None, loss.layer.table.width], dtype)
        logits = [tf.TensorSpec([None, len(tile)], dtype) for tile in self._tiles]
        statistics, numbers = tf.TensorSpec([None, None]), tf.TensorSpec([None])
        self._pick = Staged(self._pick_tokens)
        self._score = Staged(self._score_chunk, [hidden, ints, ints])
        self._total = Staged(self._total_chunk, [statistics, numbers])
        self._guess = Staged(self._guess_chunk, logits)
        self._differentiate = Staged(self._differentiate_chunk, [hidden, ints, numbers, numbers, *logits])
        self._spread, self._return = Staged(self._spread_tokens), Staged(self._return_tokens)

    def _pick_tokens(self, given: tf.Tensor, places: tf.Tensor) -> tf.Tensor:
        return tf.cast(tf.gather(tf.reshape(given, [-1, self._layer.table.width]), places), self._dtype)

    def _spread_tokens(self, gradient: tf.Tensor, places: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
        return tf.scatter_nd(places[:, None], gradient[: tf.size(places)], [count, self._layer.table.width])

    def _return_tokens(
        self, gradient: tf.Tensor, places: tf.Tensor, count: tf.Tensor, like: tf.Tensor
    ) -> tf.Tensor:
        return tf.reshape(self._spread_tokens(tf.cast(gradient, like.dtype), places, count), tf.shape(like))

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
        return hidden, self._layer.merge(tf.stack(statistics)), *logits

    def _total_chunk(self, statistics: tf.Tensor, scales: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        normaliser, expected = tf.unstack(
            self._layer.merge(tf.reshape(statistics, [len(self._group), 2, -1]))
        )
        losses = tf.cast(tf.where(scales == 0, 0.0, scales * (normaliser - expected)), tf.float64)
        return normaliser, tf.reduce_sum(losses) / len(self._group)

    def _guess_chunk(self, *logits: tf.Tensor) -> tf.Tensor:
        found: Tensors = []
        for tile, scores in zip(self._tiles, logits, strict=True):
            with tf.control_dependencies(found[-1:]), self._tracing(tile):
                top, place = kernel(_top)(scores, self._store.value(self._layer.bias, tile))
            found.append(
                tf.stack([tf.cast(x, tf.float64) for x in (top, place + self._rows.start + tile.start)])
            )
        return tf.stack(found)

    def _differentiate_chunk(
        self,
        hidden: tf.Tensor,
        targets: tf.Tensor,
        normaliser: tf.Tensor,
        weights: tf.Tensor,
        *logits: tf.Tensor,
    ) -> tf.Tensor:
        layer, total = self._layer, tf.zeros(tf.shape(hidden))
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
        loss, group = self._loss, self._group
        real = [
            np.flatnonzero((fields[loss.targets] != PADDING) | work.keep_padding) for fields in work.micro
        ]
        targets = side_by_side(
            [fields[loss.targets].ravel()[i] for fields, i in zip(work.micro, real, strict=True)]
        )
        scales = (targets != PADDING).astype(np.float32)
        if loss.scales:
            pairs = zip(work.micro, real, strict=True)
            scales *= side_by_side([fields[loss.scales].ravel()[i] for fields, i in pairs], np.float32)
        own = real[group.index(self._world.rank)]
        given = work.values[loss.hidden]
        hidden = self._world.gathered(group, *self._pick(given, _filled(own, targets.shape[1])))

        places = np.flatnonzero((targets != PADDING) | work.keep_padding).astype(np.int32)
        size = chunk_size(len(places), self._plan.loss_chunk)
        parts = [
            self._chunk(hidden, places[i : i + size], targets, scales, size, work)
            for i in range(0, max(len(places), 1), size)
        ]
        del hidden
        if work.seed is not None:
            gradient = tf.concat(parts, 0) if parts[1:] else parts[0]
            del parts
            gradient = self._world.summed(group, *self._spread(gradient, places, np.int32(targets.size)))
            count = np.int32(work.fields[loss.targets].size)
            work.add_gradient(loss.hidden, *self._return(gradient, own.astype(np.int32), count, given))

    def _chunk(
        self,
        hidden: tf.Tensor,
        places: np.ndarray,
        targets: np.ndarray,
        scales: np.ndarray,
        size: int,
        work: Work,
    ) -> tf.Tensor | None:
        targets = tf.constant(_filled(targets.ravel()[places], size, PADDING))
        scales = _filled(scales.ravel()[places], size)
        hidden, statistics, *logits = self._score(hidden, _filled(places, size), targets)
        normaliser, total = self._total(self._world.gathered(self._group, statistics), scales)
        work.losses.append(total)
        if self.guesses is not None:
            self.guesses.append(_best(self._guess(*logits)[0].numpy())[:, : len(places)])
        if work.seed is None:
            return None
        return self._differentiate(hidden, targets, normaliser, scales * np.float32(work.seed), *logits)[0]

    def backward(self, work: Work) -> None:
        """All done in the forward pass, while the logits existed."""

    def weights(self, work: Work) -> None:
        """Likewise."""
