"""A model's call spread over the ranks by rows, which gives every rank the results of the whole call.

So a training step can be left as it is, whatever it does with them. Two operations lead between what all
ranks have alike and what each has of its own, and each is the other's gradient, to any order.
"""

from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import keras
import tensorflow as tf
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask

from mgpu.engine.backward_split import Tensors
from mgpu.script.calls import (
    Isolated,
    Normalization,
    count_rows,
    padded_text,
    pick_rows,
    seeds,
    weight_values,
)
from mgpu.script.graphs import per_example

OWN_SCOPE = "own_rows"
"""Random operations under this name draw other numbers on each rank."""
SEED_STRIDE = 1_000_003
_EXACT = 1 << 24
"""Float32 holds the whole numbers up to this."""
_ACTIVATIONS = {"Softmax": tf.nn.softmax, "Sigmoid": tf.sigmoid}


class Rows:
    def __init__(
        self, rank: tf.Tensor, ranks: int, total: Callable[[tf.Tensor], tf.Tensor], idle: set[int]
    ) -> None:
        """`total` sums a flat float32 tensor over the ranks. Weights with an `idle` id get no gradient."""
        self._rank, self._ranks, self._total, self._idle = rank, ranks, total, idle

    def summed(self, tensors: Tensors) -> Tensors:
        @tf.custom_gradient
        def run(*own: tf.Tensor) -> Any:
            flat = self._total(tf.concat([tf.reshape(tf.cast(x, tf.float32), [-1]) for x in own], 0))
            parts = tf.split(flat, tf.stack([tf.size(x) for x in own]), num=len(own))
            shaped = [tf.reshape(tf.cast(p, x.dtype), tf.shape(x)) for p, x in zip(parts, own, strict=True)]
            return shaped, lambda *d: self.entering([*map(tf.convert_to_tensor, d)])

        return tf.nest.flatten(run(*tensors)) if tensors else []

    def entering(self, tensors: Tensors) -> Tensors:
        """Marks tensors that all ranks have alike as going into work that differs."""

        @tf.custom_gradient
        def run(*alike: tf.Tensor) -> Any:
            return [*map(tf.identity, alike)], self._summed_gradients

        return tf.nest.flatten(run(*tensors)) if tensors else []

    def _of_each(self, count: tf.Tensor) -> tf.Tensor:
        own = tf.one_hot(self._rank, self._ranks) * tf.cast(count, tf.float32)
        return tf.ensure_shape(tf.cast(self._total(own), tf.int32), [self._ranks])

    def _summed_gradients(self, *gradients: Any) -> list[Any]:
        """An embedding's stays a list of rows, on which Keras's optimizers act differently."""
        gradients = tuple(
            d if isinstance(d, tf.IndexedSlices) and per_example(d.indices) else tf.convert_to_tensor(d)
            for d in gradients
        )
        sparse = [d for d in gradients if isinstance(d, tf.IndexedSlices)]
        parts = [d for d in gradients if not isinstance(d, tf.IndexedSlices)]
        dense = len(parts)
        for d in sparse:
            count = self._of_each(tf.size(d.indices))
            before, after = tf.reduce_sum(count[: self._rank]), tf.reduce_sum(count[self._rank + 1 :])
            parts += [_between(x, before, after) for x in (d.values, d.indices // _EXACT, d.indices % _EXACT)]
        totals = self.summed(parts)
        sums, slices = iter(totals[:dense]), iter(totals[dense:])

        def joined(d: tf.IndexedSlices) -> tf.IndexedSlices:
            values, high, low = (_rows_like(next(slices), x) for x in (d.values, d.indices, d.indices))
            return tf.IndexedSlices(values, high * _EXACT + low, d.dense_shape)

        return [joined(d) if isinstance(d, tf.IndexedSlices) else next(sums) for d in gradients]

    def call(self, model: keras.Model, arguments: Any, means: list[bool]) -> Any:
        rows = count_rows(arguments)
        first, end = (rows * rank // self._ranks for rank in (self._rank, self._rank + 1))
        present, share = tf.cast(end > first, tf.float32), tf.cast((end - first) / rows, tf.float32)

        def own(x: tf.Tensor) -> tf.Tensor:
            """A rank without rows works on one all the same, and counts it for nothing."""
            x = self.entering([x])[0] if x.dtype.is_floating else x
            return x[first : tf.maximum(end, first + 1)]

        weights, offset = weight_values(model), tf.stack([self._rank * SEED_STRIDE, 0])
        trained = [(v, x) for v, x in weights if id(v) not in self._idle]
        values = [*zip((v for v, _ in trained), self.entering([x for _, x in trained]), strict=True)]
        values += [(v, tf.stop_gradient(x)) for v, x in weights if id(v) in self._idle]
        values += [(state, state.value + tf.cast(offset, state.dtype)) for state in seeds(model)]
        moments = patch.object(Normalization, "_moments", self._moments(present))
        with tf.name_scope(OWN_SCOPE), moments, padded_text(lambda n: tf.reduce_max(self._of_each(n))):
            given = pick_rows(arguments, own)
            call = Isolated(model, given, values)
        for whole, part in zip(tf.nest.flatten(arguments), tf.nest.flatten(given), strict=True):
            if get_keras_mask(whole) is not None and get_keras_mask(part) is None:
                set_keras_mask(whole, None)  # Attention deletes the masks on its inputs.

        outputs = [x for x in tf.nest.flatten(call.outputs) if tf.is_tensor(x)]
        parts = [_before_activation(x) for x in outputs]
        parts += [mask for x in outputs if (mask := get_keras_mask(x)) is not None]
        pairs = zip(call.figures, means, strict=True)
        figures = [tf.cast(x, tf.float32) * (share if mean else present) for x, mean in pairs]
        totals = self.summed([*(_between(x[: end - first], first, rows - end) for x in parts), *figures])
        joined = {id(x): _rows_like(total, x) for x, total in zip(parts, totals, strict=False)}

        sums = iter(totals[len(parts) :])
        for (layer, loss), total in zip(call.losses, sums, strict=False):
            layer.add_loss(tf.cast(total, loss.dtype))
        for (variable, _), total in zip(call.others, sums, strict=True):
            variable.assign_add(total if "float" in variable.dtype else tf.round(total))
        for variable, value in call.statistics:
            variable.assign(value)
        for state, value in call.seeds:
            state.assign(value - tf.cast(offset, state.dtype))

        def restored(x: Any) -> Any:
            if not tf.is_tensor(x):
                return x
            logits = result = joined[id(_before_activation(x))]
            if _before_activation(x) is not x:
                result = _ACTIVATIONS[x.op.type](logits)
                if hasattr(x, "_keras_logits"):
                    result._keras_logits = logits
            set_keras_mask(result, joined.get(id(get_keras_mask(x))))
            return result

        static = next(x.shape[0] for x in tf.nest.flatten(arguments) if tf.is_tensor(x) and x.shape.rank)
        for x in joined.values():
            x.set_shape([static, *x.shape[1:]])
        return tf.nest.map_structure(restored, call.outputs)

    def _moments(self, present: tf.Tensor) -> Callable[..., Any]:
        """Batch normalisation's mean and variance over all ranks' rows, from those of each."""
        local = Normalization._moments

        def moments(layer: Normalization, x: tf.Tensor, mask: tf.Tensor | None) -> tuple[Any, Any]:
            mean, variance = local(layer, x, mask)
            count = tf.size(x) if mask is None else tf.math.count_nonzero(mask)
            own = tf.stack([mean, variance, tf.ones_like(mean) * tf.cast(count, mean.dtype) * present])
            slot = tf.reshape(tf.one_hot(self._rank, self._ranks), [1, -1, *[1] * mean.shape.rank])
            means, variances, counts = tf.unstack(self.entering(self.summed([own[:, None] * slot]))[0], 3)
            shares = tf.stop_gradient(tf.math.divide_no_nan(counts, tf.reduce_sum(counts, 0)))
            mean = tf.reduce_sum(shares * means, 0)
            return mean, tf.reduce_sum(shares * (variances + tf.square(means - mean)), 0)

        return moments


def _before_activation(x: tf.Tensor) -> tf.Tensor:
    """Keras's losses go back to the logits when they can, so it is those that travel."""
    return x.op.inputs[0] if x.op.type in _ACTIVATIONS else x


def _between(x: tf.Tensor, before: tf.Tensor, after: tf.Tensor) -> tf.Tensor:
    """With zeros for the other ranks' rows, so that a sum joins them."""
    return tf.pad(tf.cast(x, tf.float32), [[before, after], *[[0, 0]] * (x.shape.rank - 1)])


def _rows_like(total: tf.Tensor, part: tf.Tensor) -> tf.Tensor:
    return tf.ensure_shape(tf.cast(total, part.dtype), [None, *part.shape[1:]])


def total_of(world: Any, flat: tf.Tensor) -> tf.Tensor:
    everyone, count = tuple(range(world.size)), len(flat)
    padded = tf.pad(flat, [[0, -count % world.size]]) if count % world.size else flat
    return (
        tf.slice(world.all_gather(everyone, world.reduce_scatter(everyone, padded)), [0], [count])
        if count
        else flat
    )
