"""Users' own scripts, launched unchanged, against plain Python. `--matrix` runs all, on more layouts."""

import json
import re
import signal
import subprocess
from importlib.util import find_spec

import numpy as np
import pytest

from helpers import COMMAND, eventually, mgpu
from scripting import SCRIPTS, launch, plain_results, python, results, script

ON_THE_ENGINE = [
    "text_classifier",
    "language_model",
    "seq2seq",
    "transformer",
    "several_outputs",
    "subclassed",
    "masked",
    "half_precision",
]
MIRRORED = ["cnn", "autoencoder", "fine_tuning", "custom_step", "pairs", "variational"]
SAMPLE = {
    "2": ["language_model", "several_outputs", "custom_step", "pairs", "variational"],
    "3": ["cnn"],
    "3 --layout data=3,vocab=3,microbatches=2 --set parallel.xla=none": ["seq2seq", "masked"],
}
MATRIX = {
    "1": ON_THE_ENGINE,
    "2 --layout stages=2,microbatches=2 --set parallel.recompute=block": ["transformer", "text_classifier"],
    "2": ON_THE_ENGINE + MIRRORED,
    "3": ON_THE_ENGINE + MIRRORED,
    "3 --layout data=3,vocab=1 --set parallel.xla=none": ON_THE_ENGINE,
    "2 --layout microbatches=3 --set parallel.xla=blocks --set parallel.recompute=time": ON_THE_ENGINE[:4],
}


@pytest.fixture(scope="module")
def cases(request):
    return SAMPLE | MATRIX if request.config.getoption("matrix") else SAMPLE


@pytest.fixture(scope="module")
def plain(cases):
    return plain_results(
        SCRIPTS / "several.py", *sorted({name for names in cases.values() for name in names})
    )


@pytest.mark.parametrize("flags", SAMPLE | MATRIX)
def test_scripts_give_the_history_of_plain_python(plain, cases, tmp_path, flags):
    if not (names := cases.get(flags)):
        pytest.skip("runs with --matrix")
    result = launch(tmp_path, "--cpus", *flags.split(), SCRIPTS / "several.py", "--", *names)
    found = results(result.stdout)
    for name in names:
        assert found[name].keys() == plain[name].keys()
        for key, expected in plain[name].items():
            np.testing.assert_allclose(
                found[name][key],
                expected,
                rtol=0,
                atol=0.02 if name == "half_precision" else 1e-4,
                err_msg=f"{name}: {key}",
            )
        worst = max(np.abs(np.subtract(found[name][key], x)).max() for key, x in plain[name].items())
        print(f"--cpus {flags}: {name} within {worst:.0e}")
        way = "with data=" if name in ON_THE_ENGINE else r"on \d whole copies"
        assert re.search(rf"{name}\d* trains {way}", result.stderr)
    assert "evaluated on one device" not in result.stderr


def test_a_model_that_runs_out_of_memory_in_keras_trains_under_the_same_cap(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TF_CPU_ALLOCATOR_USE_BFC", "true")
        patch.setenv("TF_CPU_BFC_MEM_LIMIT_IN_MB", "256")
        alone = python(SCRIPTS / "large_model.py")
    assert alone.returncode == 1
    assert "OOM when allocating tensor" in alone.stderr
    result = launch(tmp_path, "--cpus", 1, "--memory", "256MiB", SCRIPTS / "large_model.py")
    assert result.stdout.endswith("trained\n")
    assert "draw other random numbers" in result.stderr
    assert "out of memory" not in result.stderr


ONE_AFTER_ANOTHER = """
import keras, numpy as np
ids = np.random.randint(60_000, size=(16, 9))
for _ in range(4):
    layers = [keras.layers.Embedding(60_000, 32), keras.layers.Dense(60_000, activation="softmax")]
    model = keras.Sequential(layers)
    model.compile("adam", "sparse_categorical_crossentropy")
    model.fit(ids[:, :-1], ids[:, 1:], verbose=0)
"""


def test_a_model_gives_its_memory_back_for_the_next(tmp_path):
    result = launch(tmp_path, "--cpus", 1, "--memory", "200MiB", script(tmp_path, ONE_AFTER_ANOTHER))
    assert result.stderr.count("trains with data=1") == 4


def test_a_script_without_fit_runs_once_with_its_arguments_and_is_no_success(tmp_path):
    text = "import sys\nprint(sys.argv[1:], __name__)\nlog = open('log', 'a')\nlog.write('once')\n"
    words = ["--gpus", "a b", "$(x)", "é"]
    result = launch(tmp_path, "--cpus", 2, script(tmp_path, text), "--", *words, status=2)
    assert result.stdout == f"{words} __main__\n"
    assert (tmp_path / "log").read_text() == "once"
    assert "never called keras.Model.fit" in result.stderr


REFUSED = """
import keras, numpy as np, tensorflow as tf
from mgpu.script.request import Halt

class Centre(keras.Layer):
    def call(self, x):
        return x - keras.ops.mean(x, axis=0)

class Spread(keras.Layer):
    def call(self, x):
        self.add_loss(keras.ops.std(x))
        return x

class Keeper(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense = keras.layers.Dense(1)

    def call(self, x):
        self.size = keras.ops.mean(y := self.dense(x))
        return y

    def compute_loss(self, *arguments, **options):
        return self.size

def stack(*layers):
    return keras.Sequential([keras.layers.Dense(3), *layers, keras.layers.Dense(1)])

def in_numpy(y, p):
    return tf.reshape(tf.numpy_function(lambda p: p.mean(), [p], tf.float32), [])

x = np.random.rand(8, 4, 2)
cases = [(stack(Centre()), {}), (stack(Spread()), {}), (Keeper(), {}), (stack(), {"run_eagerly": True})]
for model, options in [*cases, (stack(), {"metrics": [in_numpy]})]:
    model.compile("sgd", "mse", **options)
    try:
        model.fit(x, x[..., :1], verbose=0)
    except Halt as halt:
        print(halt.args[0])
model = keras.Sequential([keras.Input(batch_shape=x.shape), keras.layers.SimpleRNN(1, stateful=True)])
model.compile("sgd", "mse")
try:
    model.fit(x, x[:, 0, 0], batch_size=8)
except Exception:
    print("swallowed")
"""


def test_what_cannot_be_split_exactly_is_refused_before_training(tmp_path):
    result = launch(tmp_path, "--cpus", 2, script(tmp_path, REFUSED), status=2)
    causes = ["depends on the others", "not a sum or mean", "in an attribute", "eagerly", "back into Python"]
    for cause, line in zip(causes, result.stdout.splitlines(), strict=False):
        assert cause in line
    assert "swallowed" not in result.stdout
    assert "back into Python" in result.stdout
    assert "carries state from batch to batch" in result.stderr
    assert "launch it on one device" in result.stderr


INTERRUPTED = """
import keras, numpy as np
x = np.random.default_rng().integers(1000, size=(64, 2))
model = keras.Sequential([keras.Input((2,)), keras.layers.Embedding(1000, 4), keras.layers.Dense(1)])
model.compile("adam", "mse")
before = model.evaluate(x, x / 1000, verbose=0)
try:
    touch = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: open("started", "w").close())
    model.fit(x, x / 1000, epochs=10**6, verbose=0, callbacks=[touch])
except KeyboardInterrupt:
    model.save("model.keras")
assert keras.models.load_model("model.keras").evaluate(x, x / 1000, verbose=0) < before
print("saved")
"""


def test_ctrl_c_reaches_the_script_which_can_save_what_it_has_trained(tmp_path):
    command = [*COMMAND, "launch", "--cpus", "2", script(tmp_path, INTERRUPTED)]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as process:
        eventually(lambda: (tmp_path / "started").exists() or process.poll() is not None)
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=120)[0] == "saved\n"
    assert process.returncode == 128 + signal.SIGINT


def test_a_scripts_error_is_shown_once_as_python_would(tmp_path):
    result = launch(tmp_path, "--cpus", 1, script(tmp_path, "x = 1\nraise KeyError('lost')\n"), status=1)
    assert result.stderr.count("KeyError: 'lost'") == 1
    assert re.findall(r'File "(.*)", line (\d+)', result.stderr) == [("train.py", "2")]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["missing.py"], "no script missing.py"),
        (["--steps", 3, "train.py"], "--steps does not apply"),
        (["--set", "train.batch_size=3", "train.py"], "only parallel.* keys"),
        (["demo", "--", "--epochs"], "Only a .py script takes arguments"),
    ],
)
def test_options_that_do_not_suit_are_refused(tmp_path, words, message):
    script(tmp_path, "")
    assert message in mgpu("launch", *words, status=2, cwd=tmp_path).stderr


@pytest.mark.skipif(not find_spec("horovod"), reason="needs `mgpu doctor --install-horovod`")
def test_a_horovod_script_trains_like_one_device_under_keras_3(tmp_path):
    result = launch(tmp_path, "-np", 2, "-H", "localhost:2", "python", SCRIPTS / "with_horovod.py")
    ranks = [json.loads(line) for line in result.stdout.splitlines()]
    assert len(ranks) == 2
    for weights in ranks:
        np.testing.assert_allclose(weights["fitted"], weights["alone"], atol=1e-5)
        np.testing.assert_allclose(weights["looped"], weights["alone"], atol=1e-5)
