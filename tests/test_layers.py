"""The recurrence driver against an unrolled loop under autodiff, in float64, and other layers."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from mgpu.engine.recipe_rule import _squares, _update
from mgpu.layers.cell_ops import Taps, floating
from mgpu.layers.cells import Lstm
from mgpu.layers.ctc import Ctc
from mgpu.layers.dropout import drop, keep_mask
from mgpu.layers.noise import at_site
from mgpu.layers.noise import normal as keyed_normal
from mgpu.layers.recurrence import recur
from mgpu.layers.tracing import Options, bound, tracing
from mgpu.models.nematus.cells import DecoderCell, EncoderCell, dropout_masks, orthogonal
from mgpu.models.nematus.settings import Model

TIME, ROWS, SOURCE = 5, 3, 4
DEEP = Model(
    name="nematus",
    embedding_size=4,
    state_size=6,
    rnn_enc_transition_depth=4,
    rnn_dec_base_transition_depth=8,
    rnn_layer_normalisation=True,
    rnn_use_dropout=True,
)


@pytest.fixture(autouse=True)
def float64():
    keras.config.set_dtype_policy("float64")
    yield
    keras.config.set_dtype_policy("float32")


def normal(*shape):
    return tf.constant(np.random.default_rng(shape).normal(size=shape))


def setting(kind):
    words, noise = normal(TIME, ROWS, 4), tf.constant([5, 6, 7], tf.int64)
    if kind == "lstm":
        return Lstm("lstm", 4, 6), [words], [normal(ROWS, 6), normal(ROWS, 6) / 2], {}
    *plain, kind = kind.split()  # Without dropout, gates and proposal share a product.
    cell = (EncoderCell if kind == "encoder" else DecoderCell)(kind, DEEP)
    context = dropout_masks(cell.projections(), noise, training=not plain)
    if kind == "encoder":
        return cell, [words, tf.range(TIME)[:, None] < [5, 2, 4]], [normal(ROWS, 6)], context
    attended = {"keys": normal(ROWS, SOURCE, 12), "values": normal(ROWS, SOURCE, 12) ** 3}
    return (
        cell,
        [words],
        [normal(ROWS, 6)],
        context | attended | {"mask": tf.sequence_mask([4, 1, 3], SOURCE)},
    )


def unrolled(cell, sequences, state, context, reverse):
    inputs, outputs = cell.project(sequences, context), {}
    for time in reversed(range(TIME)) if reverse else range(TIME):
        outputs[time], state = cell.step(Taps(), [x[time] for x in inputs], state, context)
    return [tf.stack(column) for column in zip(*map(outputs.get, range(TIME)), strict=True)], state


@pytest.mark.parametrize(
    ("kind", "options", "reverse"),
    [
        ("lstm", Options(), False),
        ("lstm", Options(span=2), True),
        ("encoder", Options(fuse=False), True),
        ("decoder", Options(), False),
        ("decoder", Options(fuse=False, span=3), False),
        ("lstm", Options(fuse=False, whole=True, span=2), True),
        ("plain encoder", Options(fuse=False, whole=True), True),
        ("plain decoder", Options(fuse=False, whole=True, span=3), False),
        ("decoder", Options(fuse=False, whole=True), False),
    ],
)
def test_recurrence_matches_an_unrolled_loop(kind, options, reverse):
    cell, *arguments = setting(kind)
    chance = np.random.default_rng(0)
    weights = [tf.constant(np.array(w) + 0.3 * chance.normal(size=w.shape)) for w in cell.weights]

    def score(run, weights, arguments):
        with bound(cell.weights, weights):
            results = tf.nest.flatten(run(cell, *arguments, reverse))
        return tf.add_n([tf.reduce_sum(tf.sin(x + i)) for i, x in enumerate(results)])

    @tf.function(autograph=False, jit_compile=options.whole)
    def lean(weights, arguments):
        with tracing(options):
            total = score(recur, weights, arguments)
            return total, tf.gradients(total, floating([weights, arguments]))

    with tf.GradientTape() as tape, tracing(Options(fuse=False)):
        tape.watch(floating([weights, arguments]))
        total = score(unrolled, weights, arguments)
    expected = [total, *tape.gradient(total, floating([weights, arguments]))]
    for found, wanted in zip(tf.nest.flatten(lean(weights, arguments)), expected, strict=True):
        assert np.abs(wanted).max() > 0
        np.testing.assert_allclose(found, wanted, rtol=1e-7, atol=1e-9)


def test_dropout_depends_on_the_example_and_site_alone():
    keys = tf.range(200, dtype=tf.int64)
    mask = keep_mask(keys, "here", 500, 0.2).numpy()
    np.testing.assert_array_equal(keep_mask(keys[7:9], "here", 500, 0.2), mask[7:9])
    assert mask.mean() == pytest.approx(0.8, abs=0.01)
    for other in (keep_mask(keys, "there", 500, 0.2).numpy(), np.roll(mask, 1, 0), np.roll(mask, 1, 1)):
        assert (mask & other).mean() == pytest.approx(0.64, abs=0.01)
    assert set(np.unique(drop(tf.ones(mask.shape), tf.constant(mask), 0.2))) == {0, 1.25}


def test_orthogonal_matrices_are_orthogonal_and_unbiased():
    q = orthogonal(tf.cast(normal(300, 300), tf.float32)).numpy()
    np.testing.assert_allclose(q.T @ q, np.eye(300), atol=1e-5)
    assert abs(np.trace(q)) < 4  # The trace of a uniformly random one is about N(0, 1).


def test_the_gradient_norm_survives_values_whose_square_overflows():
    assert float(_squares(tf.constant([3e30, 4e30]))) ** 0.5 == pytest.approx(5e30)


def test_nesterov_momentum_is_that_of_keras():
    theirs, optimizer = keras.Variable([1.0, 2.0]), keras.optimizers.SGD(0.1, momentum=0.9, nesterov=True)
    ours, state = tf.constant([1.0, 2.0]), {"momentum": tf.Variable([0.0, 0.0])}
    for gradient in tf.constant([[1.0, -2.0], [0.5, 3.0], [0.0, 1.0]]):
        optimizer.apply([gradient], [theirs])
        ours = _update(ours, gradient, state, tf.constant([1.0, 0.1, 1.0]))
    np.testing.assert_allclose(ours, theirs, rtol=1e-6)


def test_keyed_noise_is_standard_normal():
    values = keyed_normal(at_site(tf.range(400, dtype=tf.int64), "here"), 400).numpy()
    assert [values.mean(), values.var(), (values**4).mean() / 3] == pytest.approx([0, 1, 1], abs=0.02)


def test_ctc_matches_tensorflows_on_padded_rows_and_doubled_labels():
    labels, frames = np.array([[0, 0, 1, 1], [2, -1, -1, -1], [1, 0, 1, -1]], np.int32), [6, 1, 9]
    sparse = tf.sparse.map_values(tf.subtract, tf.sparse.from_dense(labels + 1), 1)

    @tf.function(autograph=False)
    def both(logits):
        real = tf.range(9)[:, None] < frames
        ours = Ctc("ctc")(tf.nn.log_softmax(logits), real, tf.constant(labels.T))
        theirs = tf.compat.v1.nn.ctc_loss(sparse, logits, frames)
        return [(costs, *tf.gradients(costs, logits)) for costs in (ours, theirs)]

    for found, wanted in zip(*both(normal(9, 3, 4)), strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-6)
