"""Ranks that fail are replaced, and the script goes on without running again."""

import pytest

from scripting import differences, launch, plain_results, results, script

TRAINING = """
import json, os, signal, sys
import keras, numpy as np, psutil
os.mkdir(sys.argv[1])  # This fails if the script runs twice.
keras.utils.set_random_seed(1)
def fit(model, x, y, size, after_batch=lambda step: None):
    steps = iter(range(10**6))
    callback = keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_, **__: after_batch(next(steps)))
    history = model.fit(x, y, size, epochs=2, shuffle=False, callbacks=[callback], verbose=0).history
    weights = np.concatenate([w.ravel()[:500] for w in model.get_weights()]).tolist()
    print("RESULT", json.dumps({"figures": history | {"weights": weights}}))
"""

LOSES_RANKS = """
table = keras.layers.Embedding(int(sys.argv[2]), 4)
model = keras.Sequential([keras.Input((3,)), table, keras.layers.Dropout(0.2), keras.layers.Dense(1)])
model.compile(keras.optimizers.Adam(0.02), "mse")
def disturb(step):
    family = psutil.Process().children(recursive=True)
    ranks = [p for p in family if p.cmdline()[-1:] == ["mgpu.worker.main"] and "-n" not in p.cmdline()]
    if step == 1:
        model.weights[1].assign(0.5 * model.weights[1])
    if ranks and step in (2, 6):
        ranks[step // 6].send_signal(signal.SIGKILL)
x = np.random.randint(50, size=(20, 3))
fit(model, x, x / 50, 4, disturb)
"""


@pytest.mark.parametrize("rows", [50, 1000])
def test_a_killed_rank_is_replaced_and_the_losses_are_the_undisturbed_ones(tmp_path, rows):
    name = script(tmp_path, TRAINING + LOSES_RANKS)
    result = launch(tmp_path, "--cpus", 2, name, "--", "made", rows)
    assert result.stderr.count("was killed by SIGKILL") == 2
    assert ("whole copies" in result.stderr) == (rows == 50)
    expected = plain_results(tmp_path / name, tmp_path / "made by Python", rows)
    assert not differences(results(result.stdout)["figures"], expected["figures"])


OUTGROWS_ITS_PLAN = """
class Spread(keras.Layer):
    def call(self, x):  # The size of this range shows in no shape.
        import tensorflow as tf
        count = tf.cast(3e5 + 0 * tf.reduce_sum(self.scale), "int32")
        return self.scale * tf.reduce_mean(tf.tanh(x[..., None] + tf.linspace(0.0, 1.0, count)), -1)
    def build(self, shape):
        self.scale = self.add_weight((1,), "ones")
    def compute_output_shape(self, shape):
        return shape
model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(4), Spread(), keras.layers.Dense(1)])
model.compile("sgd", "mse")
x = np.random.rand(64, 2)
fit(model, x, x[:, 0], 64)
"""


def test_a_first_step_that_runs_out_of_memory_gets_a_leaner_plan(tmp_path):
    name = script(tmp_path, TRAINING + OUTGROWS_ITS_PLAN)
    result = launch(tmp_path, "--cpus", 2, "--memory", "100MiB", name, "--", "made")
    assert "ran out of memory" in result.stderr
    expected = plain_results(tmp_path / name, tmp_path / "made by Python")
    assert not differences(results(result.stdout)["figures"], expected["figures"])
