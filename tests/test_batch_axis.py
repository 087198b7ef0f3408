"""Which graphs are proven to treat each row alone, and that none is which does not."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

from mgpu.script.batch_axis.facts import PerRow, summed_power
from mgpu.script.graphs import traced
from mgpu.script.trial import any_rows

SIZE = 4
"""Of every axis, so that no shape gives a mistake away."""
X = np.random.default_rng(0).normal(size=(SIZE,) * 3).astype("float32")
MATRIX = X[0]


def rows(x):
    return tf.shape(x)[0]


def repeated(step):
    return lambda x: tf.while_loop(lambda i, _: i < 3, lambda i, x: (i + 1, step(x)), (0, x))[1]


ALONE = {
    "merged rows": lambda x: tf.reshape(tf.reshape(x, [-1, SIZE]) @ MATRIX, [-1, SIZE, SIZE]),
    "tensordot": lambda x: tf.tensordot(x, MATRIX, 1),
    "attention": lambda x: tf.nn.softmax(tf.einsum("bqd,bkd->bqk", x, x), axis=1) @ x,
    "time first": lambda x: tf.transpose(tf.cumsum(tf.transpose(x, [1, 0, 2])), [1, 0, 2]),
    "slices": lambda x: x[..., None, ::-1][:, 1:, 0][: rows(x)],
    "class token": lambda x: tf.concat([tf.tile(X[:1, :1], [rows(x), 1, 1]), x], 1),
    "repeat": lambda x: ops.repeat(x, 2, axis=1),
    "take": lambda x: ops.take_along_axis(x, ops.argmax(x, 1, keepdims=True), 1),
    "loop": repeated(tf.tanh),
    "recurrence": layers.SimpleRNN(2, return_sequences=True),
    "dilation": layers.Conv1D(2, 2, dilation_rate=2),
    "groups": layers.GroupNormalization(2),
    "remat": keras.remat(lambda x: tf.tanh(x @ MATRIX + 1)),
}
MIXED = {
    "centred": lambda x: x - tf.reduce_mean(x, 0),
    "times zero": lambda x: x + 0 * tf.reduce_max(x),
    "row count": lambda x: x / tf.cast(rows(x), "float32"),
    "row number": lambda x: x + tf.cast(tf.range(rows(x)), "float32")[:, None, None],
    "a constant for each row": lambda x: x + X,
    "reversed": lambda x: x[::-1],
    "first row": lambda x: x + x[:1],
    "rolled": lambda x: tf.roll(x, 1, 0),
    "cumulative": tf.cumsum,
    "softmax": lambda x: tf.nn.softmax(x, 0),
    "transposed": lambda x: x + tf.transpose(x, [1, 0, 2]),
    "pairs": lambda x: tf.matmul(x[:, 0], x[:, 1], transpose_b=True),
    "einsum": lambda x: tf.einsum("abc,ad->dbc", x, MATRIX),
    "scrambled": lambda x: tf.reshape(tf.transpose(x, [1, 0, 2]), tf.shape(x)),
    "paired rows": lambda x: tf.reshape(tf.nn.softmax(tf.reshape(x, [-1, 2 * SIZE**2])), tf.shape(x)),
    "gathered": lambda x: tf.gather(x, tf.argmax(x[:, 0], 1)),
    "padded": lambda x: tf.pad(x, [[1, 0], [0, 0], [0, 0]])[: rows(x)],
    "stacked": lambda x: tf.reshape(tf.concat([x, -x], 0), [-1, 2, SIZE, SIZE]),
    "branch": lambda x: tf.cond(tf.reduce_any(x > 9), lambda: x, lambda: -x),
    "loop": repeated(lambda x: tf.reverse(x, [0])),
    "function": tf.function(lambda x: tf.cumsum(x), autograph=False),
    "gradient": tf.custom_gradient(lambda x: (tf.identity(x), lambda d: d / tf.norm(d))),
}
SUMS = {
    "sum": (lambda x: 0.1 * tf.reduce_sum(x * x), 0),
    "count": (lambda x: tf.cast(tf.size(x), "float32"), 0),
    "mean": (lambda x: 1 + tf.reduce_mean(tf.reduce_sum(x, 1)), -1),
    "divided sum": (lambda x: tf.reduce_sum(x) / tf.cast(rows(x), "float32"), -1),
    "sum and constant": (lambda x: tf.reduce_sum(x) + 1, None),
    "sum and mean": (lambda x: tf.reduce_sum(x) + tf.reduce_mean(x), None),
    "squared mean": (lambda x: tf.reduce_mean(x) * tf.reduce_mean(x), None),
    "weighted mean": (lambda x: tf.reduce_sum(x * x) / tf.reduce_sum(x), None),
    "rounded": (lambda x: tf.cast(tf.reduce_sum(x), "int32"), None),
}


def fact(function):
    def follow(x):
        loose, follower = any_rows(x)
        return follower.fact(function(loose))

    return traced(follow, [tf.TensorSpec(X.shape)])[2]


@pytest.mark.parametrize("name", ALONE)
def test_what_treats_rows_alone_is_proven_to(name):
    function = ALONE[name]
    parts = [function(tf.constant(part)) for part in (X[:1], X[1:])]
    np.testing.assert_allclose(np.concatenate(parts), function(tf.constant(X)), atol=1e-5)
    assert fact(function) == PerRow()


@pytest.mark.parametrize("name", MIXED)
def test_what_mixes_rows_is_not(name):
    assert fact(MIXED[name]) != PerRow()


@pytest.mark.parametrize("name", SUMS)
def test_sums_and_means_over_rows_are_told_from_other_figures(name):
    function, power = SUMS[name]
    assert summed_power(fact(function)) == power
