"""A job that is killed whole goes on with `--resume`, and ends as if nothing had happened."""

import json
import signal

import numpy as np
import pytest

from helpers import losses, records
from mgpu.compat.versions import is_installed
from mgpu.errors import InputError
from mgpu.frontends.keras.callback_state import decode, encode
from mgpu.run.fit_checkpoints import FitCheckpoints, Position
from scripting import differences, launch, plain_results, results, script

TWO_PHASES = """
import json, os, signal, sys
import keras, numpy as np, tensorflow as tf
from keras import layers
keras.utils.set_random_seed(3)
if "mgpu.frontends.keras.resumption" in sys.modules:  # A checkpoint is then due after every step.
    sys.modules["mgpu.frontends.keras.resumption"].ResumableFit._is_due = lambda _: "often" in sys.argv
ids = np.random.randint(50, size=(30, 3))
ordered = tf.data.Dataset.from_tensor_slices((ids, ids[:, :1] / 50))
data, options = {
    "arrays": (ids, {"y": ids[:, :1] / 50, "batch_size": 8}),
    "unknown": (ordered.shuffle(30, seed=1).filter(lambda *_: True).batch(8), {}),
    "endless": (ordered.shuffle(30, seed=1).repeat().batch(7), {"steps_per_epoch": 4}),
}[sys.argv[1]]
stack = [layers.Embedding(int(sys.argv[2]), 4), layers.BatchNormalization(), layers.Dropout(0.3)]
model = keras.Sequential([keras.Input((3,)), *stack, layers.Flatten(), layers.Dense(1)])
class Disturber(keras.callbacks.Callback):
    steps = 0
    def on_train_batch_end(self, batch, logs):
        self.steps += 1
        if os.environ.get("KILL_AT") == str(self.steps):
            os.kill(os.getpid(), signal.SIGKILL)
disturber, figures = Disturber(), {}
def loss_that_signals(y_true, y_pred):
    def send():
        if os.environ.get("TERMINATE_AT") == str(disturber.steps):
            os.kill(os.getpid(), signal.SIGTERM)
    tf.numpy_function(send, [], [])
    return keras.losses.mean_squared_error(y_true, y_pred)
for phase in range(2):
    model.compile(keras.optimizers.Adam(0.3 if phase else 0.02), loss_that_signals, metrics=["mae"])
    callbacks = [
        disturber,
        keras.callbacks.LearningRateScheduler(lambda epoch, rate: 0.9 * rate),
        keras.callbacks.EarlyStopping(patience=9, restore_best_weights=True),
        keras.callbacks.ModelCheckpoint(f"{phase}.weights.h5", save_best_only=True, save_weights_only=True),
        keras.callbacks.CSVLogger(f"log-{phase}.csv"),
    ]
    validation = ordered.take(9).batch(9).map(lambda x, y: (x, y + 0.3))
    history = model.fit(data, epochs=3, validation_data=validation, callbacks=callbacks, verbose=0, **options)
    figures |= {f"{phase} {key}": values for key, values in history.history.items()}
    figures[f"{phase} weights"] = np.concatenate([w.ravel()[:200] for w in model.get_weights()]).tolist()
    figures[f"{phase} rows"] = [len(open(f"log-{phase}.csv").readlines())]
for phase in range(2):
    model.load_weights(f"{phase}.weights.h5")
    figures[f"{phase} best"] = model.get_weights()[-2].ravel().tolist()
print("RESULT", json.dumps({"figures": figures}))
"""


def undisturbed(folder, name, *words):
    (folder / "plain").mkdir()
    if "unknown" in words and is_installed("keras", "<3.16"):  # Its read past the end advances the seeds.
        return results(launch(folder / "plain", "--cpus", 1, folder / name, *words).stdout)["figures"]
    return plain_results(folder / name, *words, cwd=folder / "plain")["figures"]


@pytest.mark.parametrize(
    ("data", "rows", "kills"),
    [
        pytest.param("arrays", 1000, [18], marks=pytest.mark.versions),
        ("unknown", 50, [8, 18]),
        ("endless", 50, [6]),
    ],
)
def test_a_killed_job_resumes_on_other_devices_with_its_callbacks_and_its_order(
    tmp_path, monkeypatch, data, rows, kills
):
    words = [name := script(tmp_path, TWO_PHASES), "--", data, rows, "often"]
    for step in kills:
        monkeypatch.setenv("KILL_AT", str(step))
        launch(tmp_path, "--cpus", 2 if rows > 50 else 1, "--resume", *words, status=-signal.SIGKILL)
    monkeypatch.delenv("KILL_AT")
    result = launch(tmp_path, "--cpus", 1, "--resume", *words)
    assert f"resumes after step {kills[-1]}," in result.stderr
    assert not differences(results(result.stdout)["figures"], undisturbed(tmp_path, name, data, rows))
    assert [record["step"] for record in records(tmp_path / "runs/train")] == [*range(1, 25)]
    assert len(records(tmp_path / "runs/train", "valid_loss")) == 6


def test_a_signal_leaves_a_checkpoint_which_a_forgotten_option_does_not_destroy(tmp_path, monkeypatch):
    run, words = tmp_path / "runs/train", [script(tmp_path, TWO_PHASES), "--", "arrays"]
    monkeypatch.setenv("TERMINATE_AT", "5")
    stopped = launch(tmp_path, "--cpus", 1, *words, 50, status=128 + signal.SIGTERM)
    assert "with a checkpoint of step 6" in stopped.stderr
    monkeypatch.delenv("TERMINATE_AT")
    before, log = losses(run), (tmp_path / "log-0.csv").read_text()
    other = launch(tmp_path, "--cpus", 1, "--resume", *words, 60, status=2)
    assert "is of another model" in other.stderr
    assert (losses(run), (tmp_path / "log-0.csv").read_text()) == (before, log)
    afresh = launch(tmp_path, "--cpus", 1, *words, 50)
    assert "resumes" not in afresh.stderr
    assert losses(run)[:6] == before
    assert (run / "unfinished-fits/fit-1.npz").exists()


def test_plain_data_comes_back_as_it_was():
    state = {"best": -np.inf, 3: (np.float32(0.1), None, "é"), "weights": [np.arange(6).reshape(2, 3)]}
    arrays = []
    text = json.dumps(encode(state, arrays))
    assert repr(decode(json.loads(text), [np.ravel(x).view(np.uint8) for x in arrays])) == repr(state)
    with pytest.raises(TypeError):
        encode([print], arrays)


POSITION = Position(
    step=3,
    epoch=0,
    epoch_has_ended=False,
    calls={0: 3},
    steps_an_epoch=None,
    stop_training=False,
    variables=[],
    logs={},
    callbacks=[],
)


@pytest.mark.parametrize("damage", [lambda x: x[:-99], lambda x: x[:2000] + b"?" + x[2001:], lambda x: b""])
def test_a_damaged_checkpoint_is_refused_by_name(tmp_path, damage):
    checkpoints = FitCheckpoints(tmp_path)
    checkpoints.write(1, POSITION, [np.zeros(1000)])
    assert checkpoints.read(1)[0] == POSITION
    checkpoints.path(1).write_bytes(damage(checkpoints.path(1).read_bytes()))
    with pytest.raises(InputError, match=r"fit-1\.npz is damaged"):
        checkpoints.read(1)


def test_starting_afresh_removes_only_the_checkpoints_of_a_finished_launch(tmp_path):
    checkpoints = FitCheckpoints(tmp_path)
    checkpoints.write(1, POSITION, [])
    aside = checkpoints.start_afresh()
    checkpoints.write(2, POSITION, [])
    checkpoints.note_finished()
    assert checkpoints.start_afresh() is None
    assert [*tmp_path.glob("*/*")] == [aside / "fit-1.npz"]
