"""The blocks of the hierarchical MusicVAE. Sequences are [time, rows, width].

Given the conductor's output, bars do not depend on each other. They are folded into the rows, so the large
recurrences take 16 steps over 16 times as many rows.
"""

import itertools
import math

import keras
import tensorflow as tf

from mgpu.layers.cells import Lstm
from mgpu.layers.dense import Dense, Part
from mgpu.layers.noise import at_site, normal
from mgpu.layers.recurrence import Tensors
from mgpu.model import NOISE, PADDING, STEP, Block, Network, Total
from mgpu.models.musicvae.settings import Model
from mgpu.models.musicvae.trios import BARS, SIZES, STEPS

INSTRUMENTS = ("melody", "bass", "drums")


def _small() -> keras.Initializer:
    return keras.initializers.RandomNormal(stddev=0.001)


def _folded(tokens: tf.Tensor) -> tf.Tensor:
    """[bars x steps, rows] as [steps, bars x rows]."""
    return tf.reshape(tf.transpose(tf.reshape(tokens, [BARS, STEPS, -1]), [1, 0, 2]), [STEPS, -1])


class Encoder(Part):
    """Two-way LSTMs that sum up a sequence by the last output of each direction."""

    def __init__(self, name: str, inputs: int, sizes: tuple[int, ...]) -> None:
        super().__init__(name)
        widths = zip([inputs, *(2 * size for size in sizes)], sizes, strict=False)
        self.pairs = [
            [Lstm(f"{name}.{way}{number}", *shape) for way in ("forward", "backward")]
            for number, shape in enumerate(widths, 1)
        ]

    def call(self, x: tf.Tensor) -> tf.Tensor:
        for forward, backward in self.pairs:
            (early, last), (late, first) = forward.run(x), backward.run(x, reverse=True)
            x = tf.concat([early, late], -1)
        return tf.concat([last[0], first[0]], -1)


class BarEncoder(Encoder):
    """Sums up each bar's tokens as one vector."""

    def call(self, tokens: tf.Tensor) -> tf.Tensor:
        parts = [
            tf.one_hot(_folded(tokens[..., i]), size, dtype=self.compute_dtype)
            for i, size in enumerate(SIZES)
        ]
        bars = super().call(tf.concat(parts, -1))
        return tf.reshape(bars, [BARS, -1, bars.shape[-1]])


class Latent(Part):
    """Draws the latent vector from the distribution that a piece's encoding gives."""

    def __init__(self, model: Model) -> None:
        super().__init__("latent")
        shape = (2 * model.enc_rnn_size[-1], model.z_size)
        self.mean = Dense("latent.mean", *shape, start=_small())
        self.deviation = Dense("latent.deviation", *shape, start=_small())

    def call(self, piece: tf.Tensor, noise: tf.Tensor) -> Tensors:
        """The drawn vector, and its distribution's divergence from the prior."""
        mean, deviation = self.mean.whole(piece), tf.nn.softplus(self.deviation.whole(piece))
        z = mean + deviation * tf.cast(normal(at_site(noise, self.name), mean.shape[-1]), mean.dtype)
        return [z, tf.reduce_sum((mean**2 + deviation**2 - 1) / 2 - tf.math.log(deviation), -1)]


class Stack(Part):
    """LSTMs that start from a vector. With `steady`, the first also reads that vector at every step."""

    def __init__(self, name: str, vector: int, inputs: int, sizes: tuple[int, ...], steady: bool) -> None:
        super().__init__(name)
        self.sizes, self.steady = sizes, steady
        self.start = Dense(f"{name}.start", vector, 2 * sum(sizes), start=_small())
        self.lstms = [
            Lstm(f"{name}.lstm{number}", *shape, steady=vector if steady and number == 1 else 0)
            for number, shape in enumerate(itertools.pairwise([inputs, *sizes]), 1)
        ]

    def starts(self, vector: tf.Tensor) -> list[Tensors]:
        parts = tf.split(tf.tanh(self.start.whole(vector)), [size for size in self.sizes for _ in "ch"], -1)
        return [[tf.cast(h, self.compute_dtype), c] for c, h in zip(parts[::2], parts[1::2], strict=True)]

    def run(self, x: tf.Tensor, vector: tf.Tensor, states: list[Tensors]) -> tuple[tf.Tensor, list[Tensors]]:
        ends: list[Tensors] = []
        for lstm, state in zip(self.lstms, states, strict=True):
            x, end = lstm.run(x, state, vector if self.steady and not ends else None)
            ends.append(end)
        return x, ends


class Conductor(Stack):
    """Unfolds the latent vector into one vector for each bar."""

    def __init__(self, model: Model) -> None:
        super().__init__("conductor", model.z_size, 1, model.dec_rnn_size, steady=False)

    def call(self, z: tf.Tensor) -> tf.Tensor:
        silence = tf.zeros([BARS, keras.ops.shape(z)[0], 1], self.compute_dtype)
        return self.run(silence, z, self.starts(z))[0]


class Decoder(Stack):
    """Predicts one instrument's tokens in a bar from that bar's vector."""

    def __init__(self, model: Model, instrument: int) -> None:
        self.instrument, self.size, width = instrument, SIZES[instrument], model.dec_rnn_size[-1]
        super().__init__(INSTRUMENTS[instrument], width, self.size, model.dec_rnn_size, steady=True)
        self.output_layer = Dense(f"{self.name}.output", width, self.size)

    def logits(
        self, previous: tf.Tensor, bar: tf.Tensor, states: list[Tensors]
    ) -> tuple[tf.Tensor, list[Tensors]]:
        x, states = self.run(tf.one_hot(previous, self.size, dtype=self.compute_dtype), bar, states)
        return self.output_layer.whole(x), states

    def call(self, bars: tf.Tensor, tokens: tf.Tensor) -> tf.Tensor:
        """Returns the logits, with bars folded into the rows."""
        previous = tf.pad(tokens[:-1, :, self.instrument], [[1, 0], [0, 0]], constant_values=PADDING)
        bars = tf.reshape(bars, [-1, bars.shape[-1]])
        return self.logits(_folded(previous), bars, self.starts(bars))[0]


def targets(tokens: tf.Tensor) -> Tensors:
    """Each instrument's tokens, folded like its logits."""
    return [_folded(x) for x in tf.unstack(tokens, axis=-1)]


class Cost(Part):
    """Each example's reconstruction loss, plus its weighted divergence beyond the free bits."""

    def __init__(self, model: Model) -> None:
        super().__init__("cost")
        self.free, self.beta, self.rate = model.free_bits * math.log(2), model.max_beta, model.beta_rate

    @staticmethod
    def reconstruction(tokens: tf.Tensor, logits: Tensors) -> tf.Tensor:
        picked = [
            tf.gather(tf.nn.log_softmax(x), tf.maximum(ids, 0), batch_dims=2)
            for x, ids in zip(logits, targets(tokens), strict=True)
        ]
        return -tf.reduce_sum(tf.reshape(tf.add_n(picked), [STEPS * BARS, -1]), 0)

    def call(
        self,
        tokens: tf.Tensor,
        step: tf.Tensor,
        divergence: tf.Tensor,
        *logits: tf.Tensor,
        training: bool = False,
    ) -> tf.Tensor:
        beta = self.beta * (1 - self.rate ** tf.cast(step - 1, divergence.dtype) if training else 1)
        costs = self.reconstruction(tokens, list(logits)) + beta * tf.nn.relu(divergence - self.free)
        return costs * tf.cast(tokens[0, :, 0] != PADDING, costs.dtype)


def build(model: Model) -> Network:
    sizes = model.enc_rnn_size
    return Network(
        [
            Block(BarEncoder("bar_encoder", sum(SIZES), sizes), ("tokens",), ("heard",)),
            Block(Encoder("piece_encoder", 2 * sizes[-1], sizes), ("heard",), ("piece",)),
            Block(Latent(model), ("piece", NOISE), ("z", "divergence")),
            Block(Conductor(model), ("z",), ("bars",)),
            *(Block(Decoder(model, i), ("bars", "tokens"), (name,)) for i, name in enumerate(INSTRUMENTS)),
            Block(Cost(model), ("tokens", STEP, "divergence", *INSTRUMENTS), ("costs",)),
            Total("costs", mean_over="examples"),
        ]
    )
