"""Forms of two of Keras's functions that give the same results without touching a whole large tensor."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import keras
import tensorflow as tf
from keras.src import backend
from keras.src.backend.common.masking import set_keras_mask
from keras.src.losses.losses import LossFunctionWrapper

from mgpu.compat.patching import patched

_NUMPY = getattr(backend, "ops", backend).numpy
"""Keras 3.16 has moved it."""
_SPARSE = keras.losses.sparse_categorical_crossentropy
_DIVIDING = (keras.optimizers.RMSprop, keras.optimizers.Adagrad, keras.optimizers.Adadelta)


def _ignoring(targets: tf.Tensor, scores: tf.Tensor, ignore_class: int, **options: Any) -> tf.Tensor:
    """Keras also zeroes the logits of the ignored tokens, and takes the mask's shape from the logits."""
    if len(targets.shape) == len(scores.shape):
        targets = keras.ops.squeeze(targets, -1)
    real = keras.ops.not_equal(targets, keras.ops.cast(ignore_class, scores.dtype))
    if not options.get("from_logits"):
        scores = keras.ops.where(real[..., None], scores, 0)
    losses = keras.ops.where(real, _SPARSE(keras.ops.where(real, targets, 0), scores, **options), 0.0)
    set_keras_mask(losses, real)
    return losses


@contextmanager
def shortcuts() -> Iterator[None]:
    call, divide = LossFunctionWrapper.call, _NUMPY.divide

    def call_loss(loss: Any, *arguments: Any) -> Any:
        options = loss._fn_kwargs
        plain = loss.fn is _SPARSE and options.get("axis", -1) == -1
        with patched(loss, "fn", _ignoring if plain and options.get("ignore_class") is not None else loss.fn):
            return call(loss, *arguments)

    def divide_rows(x: Any, y: Any) -> Any:
        """Keras also looks for zeros in all other rows of `y`, where an epsilon rules them out."""
        if (
            isinstance(x, tf.IndexedSlices)
            and isinstance(y, tf.Tensor)
            and y.shape.rank == x.values.shape.rank
        ):
            return tf.IndexedSlices(x.values / tf.gather(y, x.indices), x.indices, x.dense_shape)
        return divide(x, y)

    def dividing_rows(kind: Any) -> Any:
        update_step = kind.update_step

        def step(optimizer: Any, *arguments: Any, **options: Any) -> Any:
            positive = isinstance(optimizer.epsilon, float) and optimizer.epsilon > 0
            with patched(_NUMPY, "divide", divide_rows if positive else divide):
                return update_step(optimizer, *arguments, **options)

        return patched(kind, "update_step", step)

    with ExitStack() as stack:
        for patch in (patched(LossFunctionWrapper, "call", call_loss), *map(dividing_rows, _DIVIDING)):
            stack.enter_context(patch)
        yield
