"""The whole engine against the models written plainly from their equations, in float64 under autodiff.

One step of plain SGD at rate 1 changes each weight by exactly its gradient.
"""

import numpy as np
import pytest
import tensorflow as tf

import plain
import worlds
from helpers import SMALL, TINY_LM, assert_same_tensors, tensors, write_corpus
from mgpu.data.order import training_batches
from mgpu.data.prepared import prepare
from mgpu.engine.feed import collate, noise_keys
from mgpu.recipe.load import find, load

COMMON = [
    "train.optimizer=sgd",
    "train.learning_rate=1",
    "train.schedule=constant",
    "train.warmup_steps=0",
    "train.clip_norm=0",
    "train.grad_norm_clip_to_zero=0",
    "train.precision=float32",
    "train.batch_size=5",
    "parallel.loss_chunk=16",
]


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
    smoothing = f"model.label_smoothing={plain.SMOOTHING}"
    models = SMALL | {
        "demo": [*translation, smoothing],
        "lstm_lm": [*TINY_LM, "model.dropout=0", "model.vocab_size=600", smoothing],
        "deepspeech": [*SMALL["deepspeech"], "model.dropout_rate=0"],
    }
    cases = [
        {
            "recipe": name,
            "overrides": overrides + COMMON + ["train.learning_rate=0.001"] * (name == "musicvae_trio"),
            "steps": 2 if name == "musicvae_trio" else 1,  # Its divergence counts from the second.
            "saves": [1],
            "validate": 3,
            "plan": {"loss_tile": 256},
        }
        for name, overrides in models.items()
    ]
    return dict(zip(models, zip(cases, worlds.train(folder, 1, cases), strict=True), strict=True))


@pytest.mark.parametrize("recipe", ["demo", "lstm_lm", *SMALL])
def test_loss_and_every_gradient_match_plain_autodiff(stepped, recipe):
    case, result = stepped[recipe]
    model = getattr(plain, recipe, plain.nematus)
    step = case["steps"]
    loaded = load(find(recipe), case["overrides"])
    task = loaded.task()
    examples = task.examples(prepare(task).folder, "train")
    batch = next(training_batches(examples, 5, seed=1, done=step - 1))
    before, after = (tensors(result["out"] / f"step-{n}") for n in (step - 1, step))
    weights = {name: tf.constant(value, tf.float64) for name, value in before.items()}
    with tf.GradientTape() as tape:
        tape.watch(weights)
        total = 0
        for part in [batch] if recipe == "musicvae_trio" else batch[:, None]:
            keys = noise_keys(part, 1, step)
            total += model(weights, collate(examples, part, keys, step, len(part), examples.lengths[part[0]]))
    tokens = examples.lengths[batch, -1].sum()
    count = len(batch) if recipe in ("demo", "deepspeech", "musicvae_trio") else tokens
    expected = {
        name: np.array(tf.convert_to_tensor(d)) / count for name, d in tape.gradient(total, weights).items()
    }

    assert result["steps"][-1]["loss"] == pytest.approx(float(total) / tokens, rel=1e-5)
    assert result["steps"][-1]["norm"] == pytest.approx(
        np.sqrt(sum((d**2).sum() for d in expected.values())), rel=1e-3
    )
    stepped_by_reference = {
        name: (before[name] - loaded.train.learning_rate * d).astype(np.float32) - before[name]
        for name, d in expected.items()
    }
    assert_same_tensors({name: after[name] - before[name] for name in before}, stepped_by_reference, 5e-3)
