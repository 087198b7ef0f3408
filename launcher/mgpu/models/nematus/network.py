"""The blocks of Nematus. Sequences are [time, rows, width]."""

import keras
import tensorflow as tf

from mgpu.layers.recurrence import Tensors, recur
from mgpu.layers.tracing import wide
from mgpu.layers.vocabulary import Softmax, Table
from mgpu.model import NOISE, Block, Lookup, Loss, Network
from mgpu.models.nematus.cells import DecoderCell, EncoderCell, Projection, dropout_masks
from mgpu.models.nematus.settings import Model

_SOURCE_MULTIPLE = 8
"""Attention pads the source to a multiple of this, which bounds the compilations of its kernel."""


class Encoder(keras.Layer):
    """Reads the source sentence in one direction."""

    def __init__(self, name: str, model: Model, reverse: bool) -> None:
        super().__init__(name=name)
        self.cell, self.size, self.reverse = EncoderCell(name, model), model.state_size, reverse

    def call(self, words: tf.Tensor, real: tf.Tensor, noise: tf.Tensor, training: bool = False) -> Tensors:
        start = tf.zeros([keras.ops.shape(words)[1], self.size], words.dtype)
        masks = dropout_masks(self.cell.projections(), noise, training)
        return recur(self.cell, [words, real], [start], masks, self.reverse)[0]


class Bridge(keras.Layer):
    """What the decoder needs of the source: attention's keys and values, and its first state."""

    def __init__(self, model: Model) -> None:
        super().__init__(name="bridge")
        width = 2 * model.state_size
        self.keys = Projection("bridge.keys", model, (width, width), bias=True)
        self.start = Projection("bridge.start", model, (width, model.state_size), bias=True)

    def call(
        self,
        forward: tf.Tensor,
        backward: tf.Tensor,
        real: tf.Tensor,
        noise: tf.Tensor,
        training: bool = False,
    ) -> Tensors:
        masks = dropout_masks([self.keys, self.start], noise, training)
        values = tf.concat([forward, backward], -1)
        total = tf.reduce_sum(wide(values), 0)
        mean = total / tf.maximum(tf.reduce_sum(tf.cast(real, total.dtype), 0), 1)[:, None]
        start = tf.tanh(self.start.whole(tf.cast(mean, values.dtype), masks))
        keys = self.keys.whole(values, masks)
        return [_by_row(tf.cast(keys, values.dtype)), _by_row(values), tf.cast(start, values.dtype)]


def _by_row(x: tf.Tensor) -> tf.Tensor:
    rest = range(2, x.shape.rank)
    padding = [[0, -keras.ops.shape(x)[0] % _SOURCE_MULTIPLE], [0, 0], *([0, 0] for _ in rest)]
    return tf.transpose(tf.pad(x, padding), [1, 0, *rest])


class Decoder(keras.Layer):
    """Reads the target sentence so far, attending to the source at each word."""

    def __init__(self, model: Model) -> None:
        super().__init__(name="decoder")
        self.cell = DecoderCell("decoder", model)

    def call(
        self,
        words: tf.Tensor,
        keys: tf.Tensor,
        values: tf.Tensor,
        start: tf.Tensor,
        real: tf.Tensor,
        noise: tf.Tensor,
        training: bool = False,
    ) -> Tensors:
        context = {"keys": keys, "values": values, "mask": _by_row(real)}
        context |= dropout_masks(self.cell.projections(), noise, training)
        return recur(self.cell, [words], [start], context)[0]


class Readout(keras.Layer):
    """Joins the previous word, the decoder's state and its context into the softmax's input."""

    def __init__(self, model: Model) -> None:
        super().__init__(name="readout")
        width, size = model.embedding_size, model.state_size
        self.parts = [
            Projection("readout.word", model, (width, width), bias=True, embedded=True),
            Projection("readout.state", model, (size, width), bias=True),
            Projection("readout.context", model, (2 * size, width), bias=True),
        ]

    def call(
        self,
        words: tf.Tensor,
        states: tf.Tensor,
        attended: tf.Tensor,
        noise: tf.Tensor,
        training: bool = False,
    ) -> Tensors:
        masks = dropout_masks(self.parts, noise, training)
        terms = [p.whole(x, masks) for p, x in zip(self.parts, (words, states, attended), strict=True)]
        return [tf.cast(tf.tanh(tf.add_n(terms)), words.dtype)]


def build(model: Model, source_size: int, target_size: int) -> Network:
    def table(name: str, size: int) -> Table:
        return Table(name, size, model.embedding_size, keras.initializers.RandomNormal(stddev=0.01))

    target = table("target_embedding", target_size)
    source = target if model.tie_encoder_decoder_embeddings else table("source_embedding", source_size)
    output = target if model.tie_decoder_embeddings else table("output_projection", target_size)
    encoded = ("source_words", "source_mask", NOISE)
    return Network(
        [
            Lookup("source_words", source, ids="source"),
            Block(Encoder("encoder_forward", model, reverse=False), encoded, ("forward",)),
            Block(Encoder("encoder_backward", model, reverse=True), encoded, ("backward",)),
            Block(Bridge(model), ("forward", "backward", "source_mask", NOISE), ("keys", "values", "start")),
            Lookup("target_words", target, ids="previous"),
            Block(
                Decoder(model),
                ("target_words", "keys", "values", "start", "source_mask", NOISE),
                ("states", "attended"),
            ),
            Block(Readout(model), ("target_words", "states", "attended", NOISE), ("hidden",)),
            Loss(Softmax("softmax", output, model.label_smoothing), "hidden", "target", mean_over="examples"),
        ]
    )
