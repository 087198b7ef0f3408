"""Nematus's normalised product and GRU, and the encoder and decoder cells that chain them."""

from typing import Any

import keras
import tensorflow as tf

from mgpu.layers.cell_ops import Taps
from mgpu.layers.dropout import drop, keep_mask
from mgpu.layers.normalisation import all_normalised, normalised
from mgpu.layers.recurrence import Cell, Context, Tensors
from mgpu.layers.tracing import options, times, wide
from mgpu.models.nematus.settings import Model

Term = tuple[tf.Tensor, tf.Tensor, tf.Tensor | None, tf.Tensor | None]
"""A product with the bias, gain and offset that `finish` applies to it."""


class Start(keras.Initializer):
    """Nematus's initializer: orthogonal if each of the `parts` is square, else N(0, 0.01 squared)."""

    def __init__(self, parts: int = 1, seed: int | None = None) -> None:
        self.parts, self.seed = parts, seed

    def get_config(self) -> dict[str, Any]:
        return {"parts": self.parts, "seed": self.seed}

    def __call__(self, shape: tuple[int, ...], dtype: str | None = None) -> tf.Tensor:
        normal = keras.random.normal(shape, dtype=dtype, seed=self.seed)
        if shape[0] * self.parts != shape[-1] or len(shape) == 1 or not tf.executing_eagerly():
            return normal * 0.01
        return tf.concat([orthogonal(part) for part in tf.split(normal, self.parts, axis=1)], axis=1)


def orthogonal(normal: tf.Tensor, band: int = 128) -> tf.Tensor:
    """A uniformly random orthogonal matrix, from a square one of normal values.

    The Householder reflections in a normal matrix's QR factorisation are themselves those of independent
    normal vectors, so they are taken directly. Multiplied a band at a time, that is 5x faster than QR.
    """
    vectors = tf.linalg.band_part(normal, -1, 0)
    leading = tf.linalg.diag_part(vectors)
    signs = tf.cast(tf.where(leading < 0, -1, 1), normal.dtype)
    vectors = tf.linalg.set_diag(vectors, leading + signs * tf.norm(vectors, axis=0))
    result = tf.linalg.diag(-signs)
    for start in reversed(range(0, len(normal), band)):
        v = vectors[:, start : start + band]
        gram = tf.matmul(v, v, transpose_a=True)
        upper = tf.linalg.set_diag(gram, tf.linalg.diag_part(gram) / 2)
        mixing = tf.linalg.triangular_solve(upper, tf.eye(len(gram), dtype=gram.dtype), lower=False)
        result -= v @ (mixing @ tf.matmul(v, result, transpose_a=True))
    return result


class Projection(keras.Layer):
    """Dropout, a product, and optionally a bias and layer normalisation."""

    def __init__(
        self,
        name: str,
        model: Model,
        shape: tuple[int, int],
        bias: bool,
        embedded: bool = False,
        parts: int = 1,
    ) -> None:
        super().__init__(name=name)
        rate = model.rnn_dropout_embedding if embedded else model.rnn_dropout_hidden
        self.rate = rate if model.rnn_use_dropout else 0.0
        self.kernel = self.add_weight(shape, Start(parts), name="kernel")

        def vector(name: str, start: str, wanted: bool) -> keras.Variable | None:
            return self.add_weight(shape[1:], start, name=name, autocast=False) if wanted else None

        self.bias = vector("bias", "zeros", bias)
        self.gain = vector("gain", "ones", model.rnn_layer_normalisation)
        self.offset = vector("offset", "zeros", model.rnn_layer_normalisation)
        self.built = True

    def over_time(self, x: tf.Tensor, masks: Context) -> tf.Tensor:
        return times(drop(x, masks.get(self.name), self.rate), tf.cast(self.kernel, x.dtype))

    def in_step(self, taps: Taps, x: tf.Tensor, masks: Context) -> Term:
        return self.term(taps.product(drop(x, masks.get(self.name), self.rate), self.kernel))

    def term(self, product: tf.Tensor) -> Term:
        bias, gain, offset = (v if v is None else v.value for v in (self.bias, self.gain, self.offset))
        # Zeros for a missing bias let cells with and without one share a compiled kernel.
        bias = tf.zeros(product.shape[-1], self.variable_dtype) if bias is None else bias
        return product, bias, gain, offset

    def whole(self, x: tf.Tensor, masks: Context) -> tf.Tensor:
        return finish(self.term(self.over_time(x, masks)))


def _terms(projections: list[Projection], taps: Taps, x: tf.Tensor, masks: Context) -> list[Term]:
    """Projections of one tensor share a product, unless each drops other features of it."""
    if any(p.name in masks for p in projections):
        return [p.in_step(taps, x, masks) for p in projections]
    products = taps.products(x, [p.kernel for p in projections])
    return [p.term(product) for p, product in zip(projections, products, strict=True)]


def dropout_masks(projections: list[Projection], noise: tf.Tensor, training: bool) -> Context:
    dropping = [p for p in projections if training and p.rate]
    return {p.name: keep_mask(noise, p.name, p.kernel.shape[0], p.rate) for p in dropping}


def finish(term: Term) -> tf.Tensor:
    product, bias, gain, offset = term
    x = wide(product) + bias
    return x if gain is None else normalised(x, gain, offset)


def _finish_all(terms: list[Term]) -> Tensors:
    products, biases, gains, offsets = map(list, zip(*terms, strict=True))
    if gains[0] is None or not options().whole:
        return [finish(term) for term in terms]
    return all_normalised([wide(product) for product in products], biases, gains, offsets)


def _gru(h: tf.Tensor, from_state: list[Term], from_input: list[Term]) -> tf.Tensor:
    gates, proposal, *extra = _finish_all([*from_state, *from_input])
    extra_gates, extra_proposal = extra or (0.0, 0.0)
    reset, update = tf.split(tf.sigmoid(gates + extra_gates), 2, axis=-1)
    proposal = tf.tanh(reset * proposal + extra_proposal)
    return tf.cast(update * wide(h) + (1 - update) * proposal, h.dtype)


def _scores(keys: tf.Tensor, query: tf.Tensor, v: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(tf.tanh(wide(keys) + query[:, None]) * v, -1)


def _gru_products(
    name: str, model: Model, inputs: int, bias: bool, embedded: bool = False
) -> list[Projection]:
    size = model.state_size
    return [
        Projection(f"{name}_gates", model, (inputs, 2 * size), bias, embedded, parts=2),
        Projection(f"{name}_proposal", model, (inputs, size), bias, embedded),
    ]


class Transition(Cell):
    """A chain of GRUs for each token, of which the first takes the token's embedding."""

    def __init__(self, name: str, model: Model, depth: int, later_biases: bool) -> None:
        super().__init__(name=name, autocast=False)
        self.embedded = _gru_products(f"{name}.gru1.input", model, model.embedding_size, True, embedded=True)
        self.recurrent = [
            _gru_products(f"{name}.gru{i + 1}.state", model, model.state_size, later_biases and i > 0)
            for i in range(depth)
        ]
        self.built = True

    def projections(self) -> list[Projection]:
        return [*self.embedded, *(p for pair in self.recurrent for p in pair)]

    def project(self, sequences: Tensors, context: Context) -> Tensors:
        return [*(p.over_time(sequences[0], context) for p in self.embedded), *sequences[1:]]

    def gru(self, taps: Taps, index: int, h: tf.Tensor, from_input: list[Term], masks: Context) -> tf.Tensor:
        return taps.pointwise(_gru, h, _terms(self.recurrent[index], taps, h, masks), from_input)

    def first_gru(self, taps: Taps, inputs: Tensors, h: tf.Tensor, masks: Context) -> tf.Tensor:
        return self.gru(taps, 0, h, [p.term(x) for p, x in zip(self.embedded, inputs, strict=False)], masks)


class EncoderCell(Transition):
    """The encoder's step, which takes embeddings and their mask. The state is zero on padding."""

    def __init__(self, name: str, model: Model) -> None:
        # The original also gives the later cells biases, which it never uses.
        super().__init__(name, model, model.rnn_enc_transition_depth, later_biases=False)

    def step(self, taps: Taps, inputs: Tensors, state: Tensors, context: Context) -> tuple[Tensors, Tensors]:
        h = self.first_gru(taps, inputs, state[0], context)
        for index in range(1, len(self.recurrent)):
            h = self.gru(taps, index, h, [], context)
        h *= tf.cast(inputs[-1][:, None], h.dtype)
        return [h], [h]


class DecoderCell(Transition):
    """The decoder's step, which attends after its first GRU to [rows, source] `keys`, `values` and `mask`."""

    def __init__(self, name: str, model: Model) -> None:
        super().__init__(name, model, model.rnn_dec_base_transition_depth, later_biases=True)
        width = 2 * model.state_size
        self.query = Projection(f"{name}.attention.query", model, (model.state_size, width), bias=False)
        self.v = self.add_weight((width,), Start(), name="attention.v", autocast=False)
        self.attended = _gru_products(f"{name}.gru2.input", model, width, bias=False)

    def projections(self) -> list[Projection]:
        return [*super().projections(), self.query, *self.attended]

    def step(self, taps: Taps, inputs: Tensors, state: Tensors, context: Context) -> tuple[Tensors, Tensors]:
        h = self.first_gru(taps, inputs, state[0], context)
        query = taps.pointwise(finish, self.query.in_step(taps, h, context))
        scores = taps.pointwise(_scores, context["keys"], query, self.v.value)
        weights = tf.nn.softmax(tf.where(context["mask"], scores, scores.dtype.min))
        attended = taps.product(tf.cast(weights, h.dtype), context["values"])
        h = self.gru(taps, 1, h, _terms(self.attended, taps, attended, context), context)
        for index in range(2, len(self.recurrent)):
            h = self.gru(taps, index, h, [], context)
        return [h, attended], [h]
