"""The CTC loss as a recurrence, so that it compiles under XLA and takes memory in frames x labels.

TensorFlow's own operation runs only on a CPU, and its dense form takes labels squared for each frame.
"""

import keras
import tensorflow as tf

from mgpu.layers.cell_ops import Taps
from mgpu.layers.recurrence import Cell, Context, Tensors, recur
from mgpu.model import PADDING

_NEVER = -1e30
_LABEL_MULTIPLE = 8
"""Labels are padded to a multiple of this, which bounds the compilations of the kernel."""


def _either(*paths: tf.Tensor) -> tf.Tensor:
    return tf.reduce_logsumexp(tf.stack(paths), 0)


def _advance(state: Tensors, labels: tf.Tensor, blank: tf.Tensor, real: tf.Tensor, new: tf.Tensor) -> Tensors:
    """The log-probability of all paths that are still before the first label, on each, and after each."""
    before, on, after = state
    skipping = tf.where(new, tf.roll(on, 1, 1), tf.constant(_NEVER, on.dtype))
    entering = _either(on, tf.concat([before, after[:, :-1]], 1), skipping)
    following = [before + blank, entering + labels, _either(on, after) + blank]
    return [tf.where(real[:, None], x, old) for x, old in zip(following, state, strict=True)]


class Ctc(Cell):
    """Each row's negative log-likelihood. The blank is the last class."""

    def __init__(self, name: str) -> None:
        super().__init__(name=name, autocast=False)

    def step(self, taps: Taps, inputs: Tensors, state: Tensors, context: Context) -> tuple[Tensors, Tensors]:
        return [], taps.pointwise(_advance, state, *inputs, context["new"])

    def call(self, log_probabilities: tf.Tensor, frames: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        """Takes [time, rows, classes], its [time, rows] mask, and [length, rows] labels, 1 or more a row."""
        dtype, spare = log_probabilities.dtype, -keras.ops.shape(labels)[0] % _LABEL_MULTIPLE
        labels = tf.transpose(tf.pad(labels, [[0, spare], [0, 0]], constant_values=PADDING))
        rows, length = keras.ops.shape(labels)
        wanted = tf.one_hot(labels, log_probabilities.shape[-1], axis=1, dtype=dtype)
        emitted = tf.transpose(tf.transpose(log_probabilities, [1, 0, 2]) @ wanted, [1, 0, 2])
        new = (labels != tf.roll(labels, 1, 1)) & (tf.range(length) > 0)
        never = tf.fill([rows, length], tf.constant(_NEVER, dtype))
        start = [tf.zeros([rows, 1], dtype), never, never]
        _, (_, on, after) = recur(self, [emitted, log_probabilities[..., -1:], frames], start, {"new": new})
        last = tf.range(length) == tf.reduce_sum(tf.cast(labels != PADDING, tf.int32), 1)[:, None] - 1
        return -tf.reduce_sum(tf.where(last, _either(on, after), tf.zeros([], dtype)), 1)
