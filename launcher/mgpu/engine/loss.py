"""The softmax loss over a table whose rows are spread over a vocabulary group.

The group gathers its hidden states, without padding. For one chunk of tokens at a time, each rank scores
its own rows, the ranks exchange two numbers a token, and each takes its gradients at once, so the logits
are gone before the next chunk. A reduce-scatter returns the gradient of the hidden states.
"""

import functools
from contextlib import AbstractContextManager

import numpy as np
import tensorflow as tf

from mgpu.comm.buffers import add, after
from mgpu.comm.world import Named, World
from mgpu.engine import transfers
from mgpu.engine.chain import Chain
from mgpu.engine.compiled import compiled_if
from mgpu.engine.fast_call import FastCall
from mgpu.engine.feed import Micro
from mgpu.engine.flat_params import FlatParams, as_stored
from mgpu.engine.layout import SHORT_TILE, Plan
from mgpu.engine.lookup import rows_or_zeros, side_by_side
from mgpu.engine.passes import Indices, Work
from mgpu.engine.split import chunk_size
from mgpu.engine.subgraphs import Tensors
from mgpu.layers.tracing import Options, kernel, tracing, wide
from mgpu.model import PADDING, Fields, Loss

GUESSES, _LOSSES, _GRADIENT = "guesses", "losses", "gradient"


def _top(logits: tf.Tensor, bias: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Each token's highest logit and its first place. XLA's own argmax is slow on CPU."""
    logits = wide(logits) + bias
    top, count = tf.reduce_max(logits, 1), logits.shape[1]
    return top, tf.reduce_min(tf.where(logits == top[:, None], tf.range(count), count), 1)


def _filled(values: np.ndarray, size: int, filler: int = 0) -> np.ndarray:
    return np.concatenate([values, np.full(size - len(values), filler, values.dtype)])


def _inverse(places: np.ndarray, size: int, filler: int) -> np.ndarray:
    """For each number below `size`, where it stands in `places`."""
    inverse = np.full(size, filler, np.int32)
    inverse[places] = np.arange(len(places))
    return inverse


def _likeliest(guesses: tf.Tensor) -> tf.Tensor:
    """Each token's id, from [tiles, score and id, tokens]. Among equal scores it is the first."""
    scores, ids = tf.unstack(guesses, 2, axis=1)
    return tf.cast(tf.reduce_min(tf.where(scores == tf.reduce_max(scores, 0), ids, ids + 2**40), 0), tf.int64)


class LossPasses:
    """A rank's part in the loss."""

    def __init__(self, loss: Loss, chain: Chain, store: FlatParams, plan: Plan, world: World) -> None:
        dtype = chain.storage_dtype(loss.layer.table.rows)
        self._returns_gradient = bool(chain.gradient_writes(loss))
        self._loss, self._layer, self._dtype, self._store, self._world = loss, loss.layer, dtype, store, world
        self._group = plan.layout.vocab_group(world.rank)
        self._rows = plan.layout.rows(loss.layer.table.size, self._group.index(world.rank))
        self._tiles = [
            range(len(self._rows))[i : i + plan.loss_tile] for i in range(0, len(self._rows), plan.loss_tile)
        ]
        self._plan = plan

        compiled = functools.partial(compiled_if, plan.xla == "blocks")
        ints = tf.TensorSpec([None], tf.int32)
        hidden = tf.TensorSpec([None, loss.layer.table.width], dtype)
        logits = [tf.TensorSpec([None, len(tile)], dtype) for tile in self._tiles]
        statistics, numbers = tf.TensorSpec([None, None]), tf.TensorSpec([None])
        self._pick = FastCall(self._pick_tokens)
        self._score = FastCall(compiled(self._score_chunk), [hidden, ints, ints])
        self._total = FastCall(compiled(self._total_chunk), [statistics, numbers])
        self._guess, self._choose = FastCall(self._guess_chunk, logits), FastCall(_likeliest)
        self._differentiate_tiles = [compiled(self._differentiate_tile) for _ in self._tiles]
        self._differentiate = FastCall(
            self._differentiate_chunk, [hidden, ints, numbers, numbers, tf.TensorSpec([]), *logits]
        )
        self._joiner = functools.cache(lambda *_: FastCall(lambda *parts: tf.concat(parts, 0)))
        self._spread, self._return = (
            FastCall(lambda x, places: tf.gather(x, places)),
            FastCall(compiled(self._return_tokens)),
        )

    def _pick_tokens(self, given: tf.Tensor, places: tf.Tensor) -> tf.Tensor:
        return tf.cast(tf.gather(tf.reshape(given, [-1, self._layer.table.width]), places), self._dtype)

    def _return_tokens(self, gradient: tf.Tensor, sources: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
        return tf.reshape(rows_or_zeros(tf.cast(gradient, like.dtype), sources), tf.shape(like))

    def _tracing(self, words: int) -> AbstractContextManager[None]:
        return tracing(Options(fuse=self._plan.xla == "kernels" and words > SHORT_TILE))

    def _weights(self, tile: range) -> Tensors:
        return [self._store.value(weight, tile) for weight in (self._layer.table.rows, self._layer.bias)]

    def _score_chunk(self, hidden: tf.Tensor, places: tf.Tensor, targets: tf.Tensor) -> tuple[tf.Tensor, ...]:
        hidden = tf.gather(hidden, places)
        logits: Tensors = []
        statistics: Tensors = []
        for tile in self._tiles:  # One after another, so that each is used while it is in cache.
            with tf.control_dependencies(statistics[-1:]), self._tracing(len(tile)):
                rows, bias = self._weights(tile)
                scores, numbers = self._layer.score(hidden, rows, bias, targets - tile.start)
            logits.append(scores)
            statistics.append(numbers)
        return hidden, self._layer.merge(tf.stack(statistics)), *logits

    def _total_chunk(self, statistics: tf.Tensor, scales: tf.Tensor) -> tuple[tf.Tensor, ...]:
        normaliser, expected = tf.unstack(
            self._layer.merge(tf.reshape(statistics, [len(self._group), 2, -1]))
        )
        losses = tf.cast(tf.where(scales == 0, 0.0, scales * (normaliser - expected)), tf.float64)
        each = [normaliser - expected] if self._loss.writes else []
        return normaliser, tf.reduce_sum(losses) / len(self._group), *each

    def _guess_chunk(self, *logits: tf.Tensor) -> tf.Tensor:
        found: Tensors = []
        for tile, scores in zip(self._tiles, logits, strict=True):
            with tf.control_dependencies(found[-1:]), self._tracing(len(tile)):
                top, place = kernel(_top)(scores, self._store.value(self._layer.bias, tile))
            found.append(
                tf.stack([tf.cast(x, tf.float64) for x in (top, place + self._rows.start + tile.start)])
            )
        return tf.stack(found)

    def _differentiate_tile(
        self,
        logits: tf.Tensor,
        rows: tf.Tensor,
        bias: tf.Tensor,
        start: tf.Tensor,
        hidden: tf.Tensor,
        targets: tf.Tensor,
        normaliser: tf.Tensor,
        scales: tf.Tensor,
        loss_scale: tf.Tensor,
        *earlier: tf.Tensor,
    ) -> Tensors:
        """The gradient of `hidden`, added to that from the `earlier` tiles, and those of the weights."""
        with self._tracing(logits.shape[1]):
            d_hidden, *d_weights = self._layer.differentiate(
                logits,
                hidden,
                rows,
                bias,
                targets - tf.cast(start, tf.int32),
                normaliser,
                scales * loss_scale,
            )
        if self._plan.xla == "blocks":
            d_weights = [as_stored([d]) for d in d_weights]
        return [sum(earlier, wide(d_hidden)), *d_weights]

    def _differentiate_chunk(
        self,
        hidden: tf.Tensor,
        targets: tf.Tensor,
        normaliser: tf.Tensor,
        scales: tf.Tensor,
        loss_scale: tf.Tensor,
        *logits: tf.Tensor,
    ) -> tf.Tensor:
        total: Tensors = []
        done: Tensors = []
        for tile, scores, differentiate in zip(self._tiles, logits, self._differentiate_tiles, strict=True):
            start = tf.constant(tile.start, tf.int64)  # As an input, it lets equal tiles share a program.
            with tf.control_dependencies([*total, *done]):
                d_hidden, *parts = differentiate(
                    scores,
                    *self._weights(tile),
                    start,
                    hidden,
                    targets,
                    normaliser,
                    scales,
                    loss_scale,
                    *total,
                )
            weights = self._layer.table.rows, self._layer.bias
            total = [d_hidden]
            pairs = zip(weights, parts, strict=True)
            done = [add(self._store.gradient(weight, tile), d) for weight, d in pairs if weight.trainable]
        with tf.control_dependencies([after(done)]):
            return tf.identity(total[0])

    def prepare(self, micro: Micro, own: Fields, keep_padding: bool) -> Indices:
        """The group's tokens lie side by side. `picked` and `returned` lead from this rank's hidden states
        to its part of them and back, and each chunk's `places` and `spread` from all of them to the chunks
        and back. `own` bounds its part of the chunks. Targets count from this rank's first row."""
        loss = self._loss
        real = [np.flatnonzero((fields[loss.targets] != PADDING) | keep_padding) for fields in micro]
        pairs = list(zip(micro, real, strict=True))
        targets = side_by_side([fields[loss.targets].ravel()[i] for fields, i in pairs])
        scales = (targets != PADDING).astype(np.float32)
        if loss.scales:
            scales *= side_by_side([fields[loss.scales].ravel()[i] for fields, i in pairs], np.float32)
        picked = real[self._group.index(self._world.rank)].astype(np.int32)
        places = np.flatnonzero((targets != PADDING) | keep_padding).astype(np.int32)
        size = chunk_size(len(places), self._plan.loss_chunk)
        chunks = [places[i : i + size] for i in range(0, max(len(places), 1), size)]
        start = sum(map(len, real[: self._group.index(self._world.rank)]))
        return {
            "own": np.array([start, start + len(picked)], np.int32),
            "picked": _filled(picked, targets.shape[1]),
            "returned": _inverse(picked, own[loss.targets].size, PADDING),
            "spread": _inverse(places, targets.size, 0),
            "chunks": [
                {
                    "places": _filled(chunk, size),
                    "targets": _filled(targets.ravel()[chunk], size, PADDING) - self._rows.start,
                    "scales": _filled(scales.ravel()[chunk], size),
                }
                for chunk in chunks
            ],
        }

    def forward(self, work: Work) -> None:
        world, group, indices = self._world, self._group, work.indices[self._loss.name]
        given = work.values[self._loss.hidden]
        hidden = transfers.all_gather(world, group, *self._pick(given, indices["picked"]))
        guessing = len(self._loss.writes) > 1 or "guessing" in indices
        chunks = [self._chunk(hidden, chunk, work, guessing) for chunk in indices["chunks"]]
        del hidden
        found = {name: self._joined([chunk.pop(name) for chunk in chunks]) for name in [*chunks[0]]}
        for name in found.keys() - {_GRADIENT}:
            found[name] = found[name][slice(*indices["own"])]
        work.values.update(zip(self._loss.writes, (found.get(_LOSSES), found.get(GUESSES)), strict=False))
        if "guessing" in indices:
            work.results[GUESSES] = found[GUESSES]
        if _GRADIENT in found and self._returns_gradient:
            gradient = found.pop(_GRADIENT)
            if len(group) > 1:  # A rank that is alone has its tokens in the order of its chunks.
                (gradient,) = self._spread(gradient, indices["spread"])
                gradient = transfers.reduce_scatter(world, group, gradient)
            work.add_gradient(self._loss.hidden, *self._return(gradient, indices["returned"], given))

    def _joined(self, parts: Tensors) -> tf.Tensor:
        first, *others = parts
        return self._joiner(len(parts), first.dtype, len(first.shape))(*parts)[0] if others else first

    def _chunk(self, hidden: tf.Tensor, chunk: Indices, work: Work, guessing: bool) -> Named:
        """Returns what is wanted of each token."""
        targets, scales, world, group = chunk["targets"], chunk["scales"], self._world, self._group
        hidden, statistics, *logits = self._score(hidden, chunk["places"], targets)
        normaliser, total, *each = self._total(transfers.all_gather(world, group, statistics), scales)
        work.losses.append(total)
        found = dict(zip([_LOSSES], each, strict=False))
        if guessing:
            (found[GUESSES],) = self._choose(transfers.all_gather(world, group, *self._guess(*logits)))
        if work.loss_scale is not None:
            (found[_GRADIENT],) = self._differentiate(
                hidden, targets, normaliser, scales, work.loss_scale, *logits
            )
        return found

    def backward(self, work: Work) -> None:
        """The forward pass took the gradient of the hidden states, while the logits existed."""

    def weights(self, work: Work) -> None:
        """The forward pass took the gradients of the weights too."""
