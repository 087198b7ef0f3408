"""The partitioner's rules: each gives the script's own values and gradients, and exchanges only what it must.

Threads stand for the ranks here. `test_scripts.py` runs real ones.
"""

import functools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

from mgpu.engine.backward_split import trace
from mgpu.engine.collectives import Collectives
from mgpu.engine.graph_chain import FIRST_ROW, ROW_COUNTS, SHARE
from mgpu.engine.layout import Layout
from mgpu.engine.program import Program
from mgpu.engine.subgraphs import EXTERNAL, Part, Subgraphs
from mgpu.frontends.keras.capture import capture
from mgpu.frontends.keras.dealing import Deal
from mgpu.frontends.keras.partition.blocks import RowsOnly
from mgpu.frontends.keras.partition.chain import on_the_engine
from mgpu.frontends.keras.partition.copies import on_whole_copies
from mgpu.frontends.keras.partition.lowering import Step
from mgpu.layers.tracing import Options
from mgpu.model import Lookup, Loss

RANKS = 3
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
    "padded time": lambda x: tf.pad(x, [[0, 0], [1, 2], [0, 0]]),
    "pooling": lambda x: layers.MaxPooling2D()(layers.UpSampling2D(3)(x[..., None])),
    "transposed convolution": layers.Conv1DTranspose(2, 3),
    "lean recurrence": layers.Bidirectional(layers.GRU(2, return_sequences=True)),
    "dense cross-entropy": lambda x: tf.nn.softmax_cross_entropy_with_logits(tf.nn.softmax(x), 2 * x),
    "row count": lambda x: x / tf.cast(rows(x), "float32"),
    "dropout": lambda x: keras.random.dropout(x, 0.4, seed=3),
    "noise": lambda x: x * keras.random.normal((rows(x), 1, 1), seed=3),
    "time-first noise": lambda x: x * tf.transpose(keras.random.uniform((SIZE, rows(x)), seed=3))[..., None],
    "truncated noise": lambda x: x * keras.random.truncated_normal(tf.shape(x), seed=3),
    "groups": layers.GroupNormalization(2),
    "remat": keras.remat(lambda x: tf.tanh(x @ MATRIX + 1)),
}
MIXED = {
    "centred": lambda x: x - tf.reduce_mean(x, 0),
    "times zero": lambda x: x + 0 * tf.reduce_max(x),
    "row number": lambda x: x + tf.cast(tf.range(rows(x)), "float32")[:, None, None],
    "reversed": lambda x: x[::-1],
    "first row": lambda x: x + x[:1],
    "rolled": lambda x: tf.roll(x, 1, 0),
    "cumulative": tf.cumsum,
    "softmax": lambda x: tf.nn.softmax(x, 0),
    "transposed": lambda x: x[:, : rows(x)] + tf.transpose(x[:, : rows(x)], [1, 0, 2]),
    "pairs": lambda x: tf.matmul(x[:, 0], x[:, 1], transpose_b=True),
    "einsum": lambda x: tf.einsum("abc,ad->dbc", x, tf.constant(MATRIX)[: rows(x)]) ** 2,
    "scrambled": lambda x: tf.reshape(tf.transpose(x, [1, 0, 2]), tf.shape(x)),
    "paired rows": lambda x: tf.reshape(tf.nn.softmax(tf.reshape(x, [-1, 2 * SIZE**2])), tf.shape(x)),
    "batch normalisation": functools.partial(layers.BatchNormalization(), training=True),
    "map": lambda x: tf.map_fn(tf.tanh, x),
    "python": lambda x: tf.ensure_shape(tf.py_function(lambda y: y * y[:1], [x], x.dtype), x.shape),
    "gathered": lambda x: tf.gather(x, tf.argmax(x[:, 0], 1) % 2),
    "padded": lambda x: tf.pad(x, [[1, 0], [0, 0], [0, 0]])[: rows(x)],
    "stacked": lambda x: tf.reshape(tf.concat([x, -x], 0), [-1, 2, SIZE, SIZE]),
    "two batches": lambda x: tf.tanh(tf.concat([x, 2 * x], 0) @ MATRIX),
    "first of two batches": lambda x: tf.tanh(tf.concat([x, 2 * x], 0))[: rows(x)],
    "halves of two batches": lambda x: tf.multiply(*tf.split(tf.tanh(tf.concat([x, 2 * x], 0)), 2)),
    "two batches and a tiled one": lambda x: tf.concat([x, 2 * x], 0) * tf.tile(x, [2, 1, 1]),
    "two batches with dropout": lambda x: keras.random.dropout(tf.concat([x, 2 * x], 0), 0.4, seed=3),
    "branch": lambda x: tf.cond(tf.reduce_any(x > 9), lambda: x, lambda: -x),
    "loop": repeated(lambda x: tf.reverse(x, [0])),
    "function": tf.function(lambda x: tf.cumsum(x), autograph=False),
    "gradient": tf.custom_gradient(lambda x: (tf.identity(x), lambda d: d / tf.norm(d))),
}
SUMS = {
    "sum": lambda x: 0.1 * tf.reduce_sum(x * x),
    "mean": lambda x: 1 + tf.reduce_mean(tf.reduce_sum(x, 1)),
    "divided sum": lambda x: tf.reduce_sum(x) / tf.cast(rows(x), "float32"),
    "sum and mean": lambda x: tf.reduce_sum(x) + tf.reduce_mean(x) + 1,
    "product over rows": lambda x: tf.matmul(x[:, 0], x[:, 1], transpose_a=True),
}
SUMS_THAT_FEED_BACK = {
    "squared mean": lambda x: tf.reduce_mean(x) ** 2,
    "weighted mean": lambda x: tf.reduce_sum(x * x) / (tf.reduce_sum(tf.abs(x)) + 1),
    "maximum": lambda x: tf.reduce_max(x),
}


class ThreadWorld:
    """A rank's collectives, among threads."""

    def __init__(self, rank, board, barrier):
        self.rank, self.board, self.barrier = rank, board, barrier

    def all_gather(self, ranks, part):
        self.board[self.rank] = part
        self.barrier.wait()
        whole = tf.concat(self.board, 0)
        self.barrier.wait()
        return whole

    def all_reduce(self, ranks, flat):
        return tf.reduce_sum(self.all_gather(ranks, flat[None]), 0)


@pytest.fixture(autouse=True)
def deep_recursion():
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(10**5)
    yield
    sys.setrecursionlimit(limit)


def lowered(function, *specs):
    captured = capture(function, specs, Options(fuse=False))
    step = Step(captured)
    return captured.function, step, set(step.batch)


def program(graph, handles, perform=None):
    opened, (weights, inputs, outputs) = graph.open()
    return Program(Subgraphs(opened, weights), Part(inputs, outputs), lambda: handles, perform, once=True)


def run_split(split, x):
    """The step's outputs, and each rank's variables afterwards."""
    copies = [[tf.Variable(location.variable) for location in split.held] for _ in range(RANKS)]
    board, barrier, lock, answers = (
        [None] * RANKS,
        threading.Barrier(RANKS, timeout=600),
        threading.Lock(),
        {},
    )

    def serve(number, inputs):
        with lock:
            if number not in answers:
                answers[number] = program(split.callbacks[number], split.handles)(*inputs)
        return answers[number]

    def exchange(tasks):
        values = {field.name: np.asarray(y) for field, y in zip(split.fields, tasks[0].inputs, strict=False)}
        deal = Deal(split.fields, values, len(x), Layout(RANKS), 1)

        def rank(number):
            perform = Collectives(ThreadWorld(number, board, barrier), tuple(range(RANKS)), serve)
            ((fields,),) = deal.micros(number, {*values, FIRST_ROW, ROW_COUNTS, SHARE}, set())
            try:
                run = program(split.work.graph, [variable.handle for variable in copies[number]], perform)
                outputs = run(*(fields[name] for name in split.work.fields))
            except Exception:
                barrier.abort()
                raise
            return [{name: y.numpy() for name, y in zip(split.work.results, outputs, strict=False)}]

        with ThreadPoolExecutor(RANKS) as pool:
            return [[*deal.join(split.results, list(pool.map(rank, range(RANKS)))), np.True_]]

    return program(split.script_graph, split.handles, exchange)(tf.constant(x))[:-2], copies


def compare(function):
    """Trains a weight that comes before `function`, both ways. Returns the step as the engine gets it."""
    weight = tf.Variable(MATRIX)
    function(tf.constant(X))  # It builds the layers.

    def step(x):
        with tf.GradientTape() as tape:
            y = function(tf.einsum("abc,cd->abd", x, weight))
            loss = tf.reduce_sum(tf.exp(y / 8)) if y.shape.rank and y.shape[0] is None else tf.reduce_sum(y)
        weight.assign_sub(tape.gradient(loss, weight))
        return y, loss

    own, lowered_step, with_rows = lowered(step, tf.TensorSpec([None, SIZE, SIZE]))
    split = on_whole_copies(lowered_step, with_rows, set(), lambda variable: str(id(variable)), xla=False)
    for x in (X, X[:2]):  # The parts are uneven, and then one is empty.
        weight.assign(MATRIX)
        outputs, copies = run_split(split, x)
        for found, expected in zip(outputs, tf.nest.flatten(own(tf.constant(x))), strict=True):
            np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)
        index = [location.variable is weight for location in split.held].index(True)
        assert np.abs(weight - MATRIX).max() > 1e-4
        for variables in copies:
            np.testing.assert_allclose(variables[index], weight, rtol=1e-4, atol=1e-4)
    return on_the_engine(lowered_step, with_rows, set(), lambda variable: str(id(variable)), RANKS)


@pytest.mark.parametrize("name", ALONE | SUMS)
def test_what_treats_rows_alone_or_only_sums_them_needs_no_exchange(name):
    split = compare((ALONE | SUMS)[name])
    assert not split.gathered
    assert split.work.chain.separable or name == "truncated noise"  # The script's process draws that.


@pytest.mark.parametrize("name", MIXED | SUMS_THAT_FEED_BACK)
def test_what_mixes_rows_is_exact_and_rules_out_micro_batches(name):
    assert not compare((MIXED | SUMS_THAT_FEED_BACK)[name]).work.chain.separable


def test_a_sum_over_rows_is_exchanged_but_an_operation_without_a_rule_is_named():
    assert not compare(MIXED["batch normalisation"]).gathered
    assert compare(MIXED["cumulative"]).gathered.startswith("the Cumsum ")


def engine_work(optimizer, *stack, loss="mse", targets=(), **options):
    model = keras.Sequential([keras.Input((3,), dtype="int32"), layers.Embedding(1000, 4), *stack])
    model.compile(optimizer, loss, **options)
    specs = tf.TensorSpec([None, None], tf.int32), tf.TensorSpec([None, None, *targets])
    model.input_spec = None
    _, step, with_rows = lowered(lambda x, y: model.train_step((x, y)), *specs)
    return on_the_engine(step, with_rows, set(), lambda variable: variable.name, RANKS).work


def whole_weights(work):
    return {f.weight for f in (*work.update.assignments, *work.update.reductions) if f.whole}


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda: keras.optimizers.Adam(amsgrad=True, clipvalue=1.0, use_ema=True),
        lambda: keras.optimizers.AdamW(global_clipnorm=1.0, gradient_accumulation_steps=2),
        lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(momentum=0.9, clipnorm=1.0)),
        *(getattr(keras.optimizers, name) for name in ("RMSprop", "Adagrad", "Adadelta", "Nadam", "Lamb")),
    ],
)
def test_an_update_that_treats_elements_alone_runs_on_pieces(optimizer):
    work = engine_work(optimizer(), layers.Dense(5), layers.Dense(1), targets=[1])
    assert not whole_weights(work)
    assert all(work.update.slots.values())


def test_only_the_weight_whose_update_needs_it_is_put_together():
    constrained = layers.Dense(5, kernel_constraint="unit_norm", name="constrained")
    (weight,) = whole_weights(engine_work("adam", constrained, layers.Dense(1), targets=[1]))
    assert "constrained/kernel" in weight


@pytest.mark.parametrize(
    ("activation", "options", "metric", "sharded"),
    [
        ("softmax", {}, "accuracy", True),
        (None, {"from_logits": True, "ignore_class": -1}, "accuracy", True),
        (None, {"from_logits": True}, keras.metrics.SparseTopKCategoricalAccuracy(), False),
        ("sigmoid", {}, "accuracy", False),
    ],
)
def test_a_large_projection_is_sharded_unless_something_needs_its_logits(
    activation, options, metric, sharded
):
    loss = keras.losses.SparseCategoricalCrossentropy(**options)
    work = engine_work("sgd", layers.Dense(1000, activation), loss=loss, metrics=[metric])
    assert isinstance(work.chain.links[0], Lookup)
    assert any(isinstance(link, Loss) for link in work.chain.links) == sharded
    assert EXTERNAL.encode() not in b"".join(
        x.graph.definition for x in work.chain.links if hasattr(x, "graph")
    )


class Attending(keras.Layer):
    def __init__(self, attend):
        super().__init__()
        self.attend, self.dense = attend, layers.Dense(4)

    def call(self, x, training=None):
        x = self.dense(ops.reshape(x, (-1, LENGTH, 4)))
        return x + self.attend(x, x)


LENGTH = 3
ATTENTIONS = {
    "multi-head": lambda: layers.MultiHeadAttention(2, 5, dropout=0.2),
    "causal": lambda: functools.partial(layers.MultiHeadAttention(2, 5), use_causal_mask=True),
    "grouped": lambda: layers.GroupQueryAttention(5, 4, 2),
    "by hand": lambda: (
        lambda q, v: tf.nn.dropout(tf.nn.softmax(tf.matmul(q, v, adjoint_b=True) / 2), 0.1) @ v
    ),
}


@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_need_not_keep_its_scores(name):
    chain = engine_work("sgd", Attending(ATTENTIONS[name]()), layers.Dense(1), targets=[1]).chain
    graphs = [trace(chain, link, "none", fuse=False) for link in chain.links if hasattr(link, "graph")]

    def stored_scores(way):
        stored = [x for graph in graphs for x in graph.parts(way)[0].fetches]
        return [x for x in stored if x.shape.rank and list(x.shape).count(LENGTH) > 1]

    assert stored_scores("none")
    assert not stored_scores("attention")


class Tied(keras.Model):
    def __init__(self, lookup_policy):
        super().__init__()
        self.table = layers.Embedding(1000, 4, dtype=lookup_policy)

    def call(self, ids):
        hidden, table = ops.tanh(self.table(ids)), tf.convert_to_tensor(self.table.embeddings.value)
        return tf.matmul(tf.cast(hidden, tf.bfloat16), tf.cast(table, tf.bfloat16), transpose_b=True)


@pytest.mark.parametrize(("policy", "stored"), [("mixed_bfloat16", tf.bfloat16), ("float32", tf.float32)])
def test_a_tied_table_is_stored_in_the_narrowest_type_that_all_its_users_round_it_to(policy, stored):
    model, spec = Tied(policy), tf.TensorSpec([None, 3], tf.int32)
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model(np.zeros((1, 3), np.int32))
    _, step, with_rows = lowered(lambda x, y: model.train_step((x, y)), spec, spec)
    links = on_the_engine(step, with_rows, set(), lambda variable: variable.name, RANKS).work.chain.links
    lookup, loss = (next(link for link in links if isinstance(link, kind)) for kind in (Lookup, Loss))
    assert lookup.table == loss.layer.table and lookup.table.rows.dtype == stored


def test_a_step_with_two_gradients_is_split_by_rows_only():
    weight = tf.Variable(MATRIX)

    def step(x):
        for _ in range(2):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(tf.tanh(x @ weight))
            weight.assign_sub(tape.gradient(loss, weight))

    _, lowered_step, with_rows = lowered(step, tf.TensorSpec([None, SIZE]))
    with pytest.raises(RowsOnly, match="several gradients"):
        on_the_engine(lowered_step, with_rows, set(), lambda variable: variable.name, RANKS)
