"""Users' own scripts, launched unchanged, against plain Python. `--matrix` runs all, on more layouts."""

import json
import re
from importlib.util import find_spec

import numpy as np
import pytest

from helpers import mgpu
from scripting import SCRIPTS, assert_as_in_python, launch, plain_results, python, results, script

ON_THE_ENGINE = [
    "text_classifier",
    "language_model",
    "seq2seq",
    "transformer",
    "several_outputs",
    "subclassed",
    "masked",
    "half_precision",
    "modes",
    "clipped_probabilities",
    "unused_output",
]
MIRRORED = ["cnn", "autoencoder", "fine_tuning", "custom_step", "pairs", "variational"]
SAMPLE = {
    "2": [
        "language_model",
        "modes",
        "clipped_probabilities",
        "unused_output",
        "several_outputs",
        "custom_step",
        "pairs",
        "variational",
    ],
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


FITS_ONLY_WHOLE = """
import sys, keras, numpy as np
class Wide(keras.Model):
    def __init__(self):
        super().__init__()
        self.stack = [keras.layers.Dense(1024) for _ in range(20)]
    def call(self, x):
        for layer in self.stack:
            x = layer(x)
        return x
model, x = Wide(), np.ones((int(sys.argv[1]), 1024), "float32")
model.compile("sgd", "mse")
print("started")
try:
    model.fit(x, x, batch_size=len(x), epochs=2, verbose=0)
finally:
    print("finally")
"""


def test_a_model_is_refused_for_memory_only_once_keras_has_failed_too(tmp_path):
    words = ["--cpus", 1, "--memory", "220MiB", script(tmp_path, FITS_ONLY_WHOLE), "--"]
    assert "Keras's own step" in launch(tmp_path, *words, 4).stderr
    refused = launch(tmp_path, *words, 4096, status=2)
    assert refused.stdout == "started\n"
    assert "of memory on each device" in refused.stderr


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


def test_masks_callbacks_and_layers_that_mix_rows_train_as_in_python(tmp_path):
    names = ["attention_masks", "changed_outside", "mixing_rows"]
    notes = assert_as_in_python(tmp_path, "--cpus 2 --layout data=2", *names)
    for name in ("attended", "residual", "clipped", "followed", "on_batch", "raw_variable"):
        assert f"{name} trains with data=" in notes
    for name in ("class_weights", "momentum", "rare_labels", "silent_sum"):
        assert f"{name} trains on 2 whole copies" in notes
    for name in ("zero_head", "spread", "keeper", "stateful", "clipped_gradient"):
        assert f"{name} trains with Keras's own step on one device" in notes
    assert "centred_later is evaluated on one device" in notes


def test_a_scripts_error_is_shown_once_as_python_would(tmp_path):
    result = launch(tmp_path, "--cpus", 1, script(tmp_path, "x = 1\nraise KeyError('lost')\n"), status=1)
    assert result.stderr.count("KeyError: 'lost'") == 1
    assert re.findall(r'File "(.*)", line (\d+)', result.stderr) == [(str(tmp_path / "train.py"), "2")]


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
