"""The blocks of DeepSpeech. Sequences are [time, rows, width]."""

import functools
from collections.abc import Callable

import keras
import tensorflow as tf

from mgpu.layers.cell_ops import fused
from mgpu.layers.cells import Lstm
from mgpu.layers.ctc import Ctc
from mgpu.layers.dense import Dense, Part, biased
from mgpu.layers.dropout import drop
from mgpu.layers.noise import at_site, hashed, over_time
from mgpu.model import NOISE, Block, Network, Total
from mgpu.models.deepspeech.features import COEFFICIENTS, CONTEXT
from mgpu.models.deepspeech.settings import Model

_WINDOW = 2 * CONTEXT + 1


def _in_context(features: tf.Tensor) -> tf.Tensor:
    """Each frame with those around it, oldest first, and zeros past the ends."""
    length, rows, _ = keras.ops.shape(features)
    times = tf.range(length)[:, None] + tf.range(-CONTEXT, CONTEXT + 1)
    inside = tf.clip_by_value(times, 0, length - 1)
    windows = tf.gather(features, inside) * tf.cast(inside == times, features.dtype)[..., None, None]
    return tf.reshape(tf.transpose(windows, [0, 2, 1, 3]), [length, rows, _WINDOW * COEFFICIENTS])


@functools.cache
def _activation(limit: float, rate: float) -> Callable[..., tf.Tensor]:
    """Dropout is part of the kernel, so its mask is made again for the gradient and never stored."""

    def activate(product: tf.Tensor, bias: tf.Tensor, keys: tf.Tensor) -> tf.Tensor:
        x = tf.minimum(tf.nn.relu(biased(product, bias)), limit)
        keep = hashed(keys, tf.range(x.shape[-1], dtype=tf.int64)) >= rate if rate else None
        return tf.cast(drop(x, keep, rate), product.dtype)

    return activate


class Clipped(Part):
    """A dense layer with a clipped ReLU, and dropout with a new mask for each frame."""

    def __init__(self, name: str, model: Model, rate: float | None, first: bool = False) -> None:
        super().__init__(name)
        inputs = _WINDOW * COEFFICIENTS if first else model.n_hidden
        self.dense = Dense(f"{name}.dense", inputs, model.n_hidden)
        self.limit, self.first = model.relu_clip, first
        self.rate = model.dropout_rate if rate is None else rate

    def call(self, x: tf.Tensor, noise: tf.Tensor, training: bool = False) -> tf.Tensor:
        x = _in_context(tf.cast(x, self.compute_dtype)) if self.first else x
        keys = over_time(at_site(noise, self.name), x)
        return fused(_activation(self.limit, self.rate if training else 0.0), *self.dense.apart(x), keys)


class Classes(Part):
    """The output layer: each frame's log-probabilities of the characters and the blank."""

    def __init__(self, model: Model, count: int) -> None:
        super().__init__("layer6")
        self.dense = Dense("layer6.dense", model.n_hidden, count)

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return tf.nn.log_softmax(self.dense.whole(x))


def build(model: Model, classes: int) -> Network:
    def block(layer: keras.Layer, reads: str) -> Block:
        return Block(layer, (reads, NOISE), (layer.name,), carries_state=isinstance(layer, Lstm))

    return Network(
        [
            block(Clipped("layer1", model, model.dropout_rate, first=True), "features"),
            block(Clipped("layer2", model, model.dropout_rate2), "layer1"),
            block(Clipped("layer3", model, model.dropout_rate3), "layer2"),
            block(Lstm("lstm", model.n_hidden, model.n_hidden), "layer3"),
            block(Clipped("layer5", model, model.dropout_rate6), "lstm"),
            Block(Classes(model, classes), ("layer5",), ("log_probabilities",)),
            Block(Ctc("ctc"), ("log_probabilities", "frames", "labels"), ("costs",)),
            Total("costs", mean_over="examples"),
        ]
    )
