"""The whole engine against the models written plainly from their equations, in float64 under autodiff.

One step of plain SGD at rate 1 changes each weight by exactly its gradient.
"""

import numpy as np
import pytest
import tensorflow as tf

import worlds
from helpers import TINY_LM, assert_same_tensors, tensors, write_corpus
from mgpu.data.order import training_batches
from mgpu.data.prepared import prepare
from mgpu.recipe.load import find, load

SMOOTHING = 0.1
COMMON = [
    f"model.label_smoothing={SMOOTHING}",
    "train.optimizer=sgd",
    "train.learning_rate=1",
    "train.warmup_steps=0",
    "train.clip_norm=0",
    "train.precision=float32",
    "train.batch_size=5",
    "parallel.loss_chunk=16",
]


def cross_entropy(logits, target):
    wanted = (1 - SMOOTHING) * np.eye(logits.shape[-1])[target] + SMOOTHING / logits.shape[-1]
    return -tf.reduce_sum(wanted * tf.nn.log_softmax(logits))


def nematus(w, source, target):
    """One sentence pair's summed loss, at transition depths 2 and 3."""

    def product(name, x):
        y = x @ w[f"{name}/kernel"] + w.get(f"{name}/bias", 0)
        mean, variance = tf.nn.moments(y, -1, keepdims=True)
        return (y - mean) / tf.sqrt(variance + 1e-5) * w[f"{name}/gain"] + w[f"{name}/offset"]

    def gru(name, h, x=None):
        gates, proposal = (
            0 if x is None else product(f"{name}.input_{part}", x) for part in ("gates", "proposal")
        )
        r, u = tf.split(tf.sigmoid(gates + product(f"{name}.state_gates", h)), 2, -1)
        return u * h + (1 - u) * tf.tanh(proposal + r * product(f"{name}.state_proposal", h))

    def encode(name, words):
        h = tf.zeros([1, 8], tf.float64)
        for word in words:
            h = gru(f"{name}.gru2", gru(f"{name}.gru1", h, w["source_embedding/rows"][word][None]))
            yield h

    forward, backward = (
        list(encode("encoder_forward", source)),
        list(encode("encoder_backward", source[::-1])),
    )
    context = tf.concat([tf.concat(forward, 0), tf.concat(backward[::-1], 0)], 1)
    s = tf.tanh(product("bridge.start", tf.reduce_mean(context, 0, keepdims=True)))
    table, y, total = w["target_embedding/rows"], tf.zeros([1, 6], tf.float64), 0
    for word in target:
        s = gru("decoder.gru1", s, y)
        hidden = tf.tanh(product("bridge.keys", context) + product("decoder.attention.query", s))
        c = tf.nn.softmax(tf.linalg.matvec(hidden, w["decoder/attention.v"]))[None] @ context
        s = gru("decoder.gru3", gru("decoder.gru2", s, c))
        o = tf.tanh(product("readout.word", y) + product("readout.state", s) + product("readout.context", c))
        total += cross_entropy(o @ tf.transpose(table) + w["softmax/bias"], word)
        y = table[word][None]
    return total


def lstm_lm(w, previous, target):
    x = tf.unstack(tf.gather(w["embedding/rows"], previous)[:, None])
    for name in ("lstm1", "lstm2"):
        h = c = tf.zeros([1, 16], tf.float64)
        for time, word in enumerate(x):
            i, g, f, o = tf.split(
                word @ w[f"{name}/kernel"] + h @ w[f"{name}/recurrent_kernel"] + w[f"{name}/bias"], 4, -1
            )
            c = tf.sigmoid(f + 1) * c + tf.sigmoid(i) * tf.tanh(g)
            x[time] = h = tf.sigmoid(o) * tf.tanh(c)
    return cross_entropy(
        tf.concat(x, 0) @ tf.transpose(w["output_projection/rows"]) + w["softmax/bias"], target
    )


@pytest.fixture(scope="module")
def stepped(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reference")
    translation = [
        f"data.train={write_corpus(folder / 'text', [2, 9, 4, 6, 3])}",
        "model.target_vocab_size=600",
        "model.embedding_size=6",
        "model.state_size=8",
        "model.rnn_enc_transition_depth=2",
        "model.rnn_dec_base_transition_depth=3",
    ]
    language = [*TINY_LM, "model.dropout=0", "model.vocab_size=600"]
    cases = [
        {
            "recipe": name,
            "overrides": overrides + COMMON,
            "steps": 1,
            "validate": 2,
            "plan": {"loss_tile": 256},
        }
        for name, overrides in (("demo", translation), ("lstm_lm", language))
    ]
    return list(zip(cases, worlds.train(folder, 1, cases), strict=True))


@pytest.mark.parametrize(("index", "model", "first"), [(0, nematus, "source"), (1, lstm_lm, "previous")])
def test_loss_and_every_gradient_match_plain_autodiff(stepped, index, model, first):
    case, result = stepped[index]
    task = load(find(case["recipe"]), case["overrides"]).task()
    examples = task.examples(prepare(task).folder, "train")
    batch = next(training_batches(examples, 5, seed=1, done=0))
    before, after = (tensors(result["out"] / f"step-{step}") for step in (0, 1))
    weights = {name: tf.constant(value, tf.float64) for name, value in before.items()}
    with tf.GradientTape() as tape:
        tape.watch(weights)
        alone = (examples.collate(np.array([i]), 1, examples.lengths[i]) for i in batch)
        total = sum(model(weights, fields[first][:, 0], fields["target"][:, 0]) for fields in alone)
    tokens = examples.lengths[batch, -1].sum()
    count = len(batch) if model is nematus else tokens
    expected = {
        name: np.array(tf.convert_to_tensor(d)) / count for name, d in tape.gradient(total, weights).items()
    }

    assert result["steps"][0]["loss"] == pytest.approx(float(total) / tokens, rel=1e-5)
    assert result["steps"][0]["norm"] == pytest.approx(
        np.sqrt(sum((d**2).sum() for d in expected.values())), rel=1e-3
    )
    stepped_by_reference = {
        name: (before[name] - d).astype(np.float32) - before[name] for name, d in expected.items()
    }
    assert_same_tensors({name: after[name] - before[name] for name in before}, stepped_by_reference, 5e-3)
