"""The blocks of WaveNet. Sequences are [time, rows, width].

A causal convolution of two taps is one product of the two samples side by side. Each block computes only
the last stretch of time that reaches a scored sample, so nothing is padded by its dilation.
"""

from typing import Any

import tensorflow as tf

from mgpu.layers.cell_ops import fused
from mgpu.layers.dense import Dense, Part, biased, glorot
from mgpu.layers.recurrence import Tensors
from mgpu.layers.tracing import kernel, wide
from mgpu.layers.vocabulary import Softmax, Table
from mgpu.model import Block, Link, Loss, Network
from mgpu.models.wavenet.settings import Model


def _pairs(x: tf.Tensor, dilation: int, count: int) -> tf.Tensor:
    """The last `count` times of `x`, each after the one `dilation` earlier. Before the start is zero."""
    if (missing := count + dilation - x.shape[0]) > 0:
        x = tf.pad(x, [[missing, 0], [0, 0], [0, 0]])
    return tf.concat([x[-count - dilation : -dilation], x[-count:]], -1)


def _spread(d_pairs: tf.Tensor, d_last: tf.Tensor, dilation: int, length: int) -> tf.Tensor:
    """The gradient of a sequence of `length`, from those of its `_pairs` and of its last times."""
    early, late = tf.split(d_pairs, 2, axis=-1)
    before = max(length - early.shape[0], dilation)
    early = tf.pad(early, [[before - dilation, dilation], [0, 0], [0, 0]])
    return (early + tf.pad(late + d_last, [[before, 0], [0, 0], [0, 0]]))[-length:]


def _gate(product: tf.Tensor, bias: tf.Tensor | None) -> tf.Tensor:
    signal, gate = tf.split(biased(product, bias), 2, axis=-1)
    return tf.cast(tf.tanh(signal) * tf.sigmoid(gate), product.dtype)


def _plus(product: tf.Tensor, bias: tf.Tensor | None, x: tf.Tensor | None, dtype: tf.DType) -> tf.Tensor:
    y = product if bias is None and product.dtype == dtype else tf.cast(biased(product, bias), dtype)
    return y if x is None else x + y


class InputLayer(Part):
    """The first causal convolution, over one-hot samples."""

    def __init__(self, model: Model, count: int) -> None:
        super().__init__("entry")
        self.bins, self.count, width = model.nb_output_bins, count, model.nb_filters
        self.taps = Dense("entry.taps", 2 * self.bins, width, start=glorot(2 * self.bins, 2 * width))

    def encode(self, samples: tf.Tensor) -> tf.Tensor:
        return tf.one_hot(samples, self.bins, dtype=self.compute_dtype)

    def mix(self, pairs: tf.Tensor) -> tf.Tensor:
        return tf.cast(self.taps.whole(pairs), pairs.dtype)

    def call(self, samples: tf.Tensor) -> tf.Tensor:
        return self.mix(_pairs(self.encode(samples), 1, self.count))


class Residual(Part):
    """A gated dilated convolution. It passes on `x` and the float32 sum of skip outputs, if each is used."""

    def __init__(self, name: str, model: Model, dilation: int, count: int, scored: int, last: bool) -> None:
        super().__init__(name)
        self.dilation, self.count, self.scored, width = dilation, count, scored, model.nb_filters
        self.taps = Dense(f"{name}.taps", 2 * width, 2 * width, model.use_bias)
        self.skip = self.residual = None
        if model.use_skip_connections:
            self.skip = Dense(f"{name}.skip", width, width, model.use_bias)
        if not (last and self.skip):
            shared = self.skip if model.share_skip_weights else None
            self.residual = shared or Dense(f"{name}.residual", width, width, model.use_bias)

    def mix(self, pairs: tf.Tensor, x: tf.Tensor, skips: tf.Tensor | None) -> Tensors:
        z, outputs = fused(_gate, *self.taps.apart(pairs)), []
        if self.residual:
            outputs.append(_plus(*self.residual.apart(z), x, x.dtype))
        if self.skip:
            outputs.append(_plus(*self.skip.apart(z[-self.scored :]), skips, self.variable_dtype))
        return outputs

    def call(self, x: tf.Tensor, skips: tf.Tensor | None = None) -> Tensors:
        @tf.custom_gradient  # One kernel. Autodiff would pad and add three tensors, each in its own pass.
        def cut(x: tf.Tensor) -> Any:
            def gradient(d_pairs: tf.Tensor, d_last: tf.Tensor) -> tf.Tensor:
                return kernel(_spread)(d_pairs, d_last, self.dilation, x.shape[0])

            return (_pairs(x, self.dilation, self.count), x[-self.count :]), gradient

        pairs, last = cut(x)
        return self.mix(pairs, last, skips)


class Head(Part):
    """The dense layer between the residual blocks and the softmax."""

    def __init__(self, model: Model) -> None:
        super().__init__("head")
        self.dense = Dense("head.dense", model.nb_filters, model.nb_output_bins)

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return tf.cast(tf.nn.relu(self.dense.whole(tf.nn.relu(wide(x)))), self.compute_dtype)


def build(model: Model, length: int, scored: int) -> Network:
    dilations, bins = model.dilations, model.nb_output_bins
    counts = [min(scored + sum(dilations[done:]), length) for done in range(len(dilations) + 1)]
    chain: list[Link] = [Block(InputLayer(model, counts[0]), ("samples",), ("x0",))]
    for number, dilation in enumerate(dilations, 1):
        block = Residual(f"block{number}", model, dilation, counts[number], scored, number == len(dilations))
        writes = [f"{name}{number}" for name, part in (("x", block.residual), ("skips", block.skip)) if part]
        chain.append(Block(block, chain[-1].writes, tuple(writes)))
    softmax = Softmax("softmax", Table("output_projection", bins, bins, glorot(bins, bins)))
    head = Block(Head(model), chain[-1].writes, ("hidden",))
    return Network([*chain, head, Loss(softmax, "hidden", "target", mean_over="tokens")])
