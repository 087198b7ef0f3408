"""Users' own scripts, launched unchanged, against plain Python. `--matrix` adds layouts."""

import json
import re
from importlib.util import find_spec

import numpy as np
import pytest

from helpers import records
from scripting import (
    SCRIPTS,
    assert_as_in_python,
    differences,
    launch,
    plain_results,
    python,
    results,
    script,
)

EXAMPLES = [
    ["translation", "captcha", "vae", "structured", "own_loop"],
    ["small_gpt", "vision_transformer", "dcgan", "time_series", "own_loop_gan"],
]
"""These are in the manner of Keras's public examples and guides, as are two of the `strategy` scripts."""
APART = {"several", "drawn", "deep_models", "hub_models", "large_model", "with_horovod", "on_logical_devices"}
APART |= {
    "tied_tables",
    "stored_in_bfloat16",
    "strategy_fit",
    "strategy_loop",
    "strategy_unusual",
    *EXAMPLES[0],
    *EXAMPLES[1],
}
"""These have tests of their own."""
ROWS_ONLY = {"custom_step", "dcgan", "own_loop_gan", "teacher"}
GATHERING = {"pairs", "mixing_rows", "captcha", "unusual_steps", "dcgan", "own_loop_gan", "habits"}
"""These have an operation that needs the whole batch."""
NAMES = sorted({path.stem for path in SCRIPTS.glob("*.py")} - APART)
GROUPS = 3
SHARDED = (
    "--cpus 3 --layout data=3,microbatches=2 --set parallel.shard=weights --set parallel.offload=optimizer"
)
SHARDED += " --set parallel.recompute=attention"
PINNED = [
    "--cpus 3 --layout data=3,microbatches=2",
    "--cpus 2 --layout stages=2,microbatches=2 --set parallel.recompute=block",
    SHARDED,
]
MATRIX = [
    "--cpus 1",
    "--cpus 3",
    "--cpus 4 --layout data=2,stages=2,microbatches=2 --set parallel.shard=weights",
    "--cpus 4 --layout data=2,stages=2 --set parallel.xla=none",
    "--cpus 2 --layout microbatches=3 --set parallel.recompute=time",
]


def compare(folder, config, names, sample):
    """Launches on two ranks, and with the `sample` of flags. Returns all that mgpu has said."""
    launches = ["--cpus 2", *(PINNED + MATRIX if config.getoption("matrix") else [sample])]
    launches = launches[-1:] if config.getoption("brief") else launches
    expected, notes = plain_results(SCRIPTS / "several.py", *names), ""
    for flags in launches:
        chosen = [name for name in names if name not in ROWS_ONLY or "--layout" not in flags]
        notes += assert_as_in_python(folder, flags, *chosen, expected=expected)
    assert {part.split()[0] for part in notes.split("\nSCRIPT ") if "whole batch" in part} <= GATHERING
    assert "host's processor" not in notes
    assert all(" trains " in part for part in notes.split("\nSCRIPT ")[1:])
    return notes


@pytest.mark.versions
@pytest.mark.parametrize("group", range(GROUPS))
def test_scripts_give_the_figures_of_plain_python(tmp_path, request, group):
    compare(tmp_path, request.config, NAMES[group::GROUPS], PINNED[group % len(PINNED)])


@pytest.mark.versions
@pytest.mark.parametrize("group", range(len(EXAMPLES)))
def test_examples_give_the_figures_of_plain_python_and_each_rank_has_its_share(tmp_path, request, group):
    notes = compare(tmp_path, request.config, EXAMPLES[group], "--cpus 3")
    assert "each on the whole batch" not in notes
    for repeated, products in re.findall(r"with (\d+) of the step's (\d+)", notes):
        assert int(repeated) < int(products) / 5


@pytest.mark.parametrize(
    ("replicas", "more"), [(2, ["strategy_unusual"]), pytest.param(3, [], marks=pytest.mark.versions)]
)
def test_a_strategy_trains_as_on_so_many_logical_devices(tmp_path, replicas, more):
    names = ["strategy_fit", "strategy_loop", *more]
    expected = plain_results(SCRIPTS / "on_logical_devices.py", replicas, *names)
    assert expected["strategy_fit"]["replicas"] == [replicas]
    notes = assert_as_in_python(tmp_path, f"--cpus {replicas}", *names, expected=expected)
    assert notes.count("trains on") == notes.count("each on a share of the batch") >= len(names)
    assert "every device computes" not in notes
    assert "host's processor" not in notes


def test_large_tables_are_sharded_and_parts_without_rows_count_for_nothing(tmp_path):
    flags = "--cpus 3 --layout data=3,vocab=3,microbatches=2"
    notes = assert_as_in_python(tmp_path, flags, "two_layers", "small_gpt", "seq2seq")
    assert notes.count("vocab=3,microbatches=2, float32, loss in chunks") == 3
    assert "whole batch" not in notes


def test_tied_tables_and_bfloat16_variables_are_sharded_too(tmp_path):
    flags = SHARDED.replace("data=3", "data=3,vocab=3")
    notes = assert_as_in_python(tmp_path, flags, "tied_tables", "stored_in_bfloat16")
    assert notes.count("sharded weights") == notes.count("loss in chunks") == 5
    assert notes.count("attention's scores") == 3
    assert "whole batch" not in notes and "host's processor" not in notes


def test_deep_models_are_cut_into_even_stages(tmp_path):
    record = "import json, shutil\nfit = keras.Model.fit\n" + RECORDING_FIT
    (tmp_path / "recorded.py").write_text(
        f"import keras, runpy\n{record}\nrunpy.run_path({str(SCRIPTS / 'several.py')!r})"
    )
    found = launch(tmp_path, "--cpus", 2, "--layout", "stages=2", "recorded.py", "--", "deep_models")
    expected = plain_results(SCRIPTS / "several.py", "deep_models")
    assert not differences(results(found.stdout)["deep_models"], expected["deep_models"])
    for name in ("nested", "resnet50", "efficientnetb0"):
        work = np.sum(json.loads((tmp_path / f"{name}.json").read_text())["costs"], axis=1)
        assert len(work) == 2
        assert work.max() <= 0.65 * work.sum()


RECORDING_FIT = """
def recording(model, *args, **kwargs):
    history = fit(model, *args, **kwargs)
    shutil.copy("runs/recorded/plan.json", f"{model.name}.json")
    return history
keras.Model.fit = recording
"""

NOISY = """
import json, keras, numpy as np, tensorflow as tf
keras.utils.set_random_seed(1)
class Raw(keras.Layer):
    def call(self, x):
        return tf.nn.dropout(x, 0.3) + 0.1 * tf.random.normal(tf.shape(x))
stack = [keras.layers.Dense(7), keras.layers.Dropout(0.5), keras.layers.GRU(5, dropout=0.3), Raw()]
stack += [keras.layers.GaussianNoise(0.2), keras.layers.Dense(1)]
model = keras.Sequential([keras.Input((3, 2)), *stack])
model.compile("sgd", "mse")
x = np.random.rand(19, 3, 2)
print("RESULT", json.dumps({"noisy": model.fit(x, x[:, 0, 0], batch_size=9, epochs=2, verbose=0).history}))
"""


@pytest.mark.versions
def test_noise_depends_neither_on_the_layout_nor_on_xla(tmp_path):
    layouts = ["--cpus 2", "--cpus 2 --layout stages=2,microbatches=3", "--cpus 3 --set parallel.xla=blocks"]
    name = script(tmp_path, NOISY)
    first, *others = (results(launch(tmp_path, *flags.split(), name).stdout)["noisy"] for flags in layouts)
    assert [differences(other, first) for other in others] == [{}, {}]


def test_a_model_that_runs_out_of_memory_in_keras_trains_under_the_same_cap(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TF_CPU_ALLOCATOR_USE_BFC", "true")
        patch.setenv("TF_CPU_BFC_MEM_LIMIT_IN_MB", "256")
        alone = python(SCRIPTS / "large_model.py")
    assert alone.returncode == 1
    assert "OOM when allocating tensor" in alone.stderr
    result = launch(tmp_path, "--cpus", 1, "--memory", "256MiB", SCRIPTS / "large_model.py")
    assert result.stdout.endswith("trained\n")
    assert "out of memory" not in result.stderr


VALIDATING = """
import keras, numpy as np
from mgpu.frontends.keras.director import Director
ids, clear = np.random.randint(1000, size=(8, 3)), Director.clear
stack = [keras.layers.Embedding(1000, 4), *(keras.layers.Dense(n, use_bias=False) for n in (4, 4, 1000))]
model = keras.Sequential(stack)
model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
model.evaluate(ids, ids, verbose=0)
Director.clear = lambda director: (print("emptied"), clear(director))
marks = keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_, **__: print("step"))
model.fit(ids, ids, validation_data=(ids, ids), epochs=2, callbacks=[marks], verbose=0)
"""


def test_validation_reads_the_weights_where_training_keeps_them(tmp_path):
    flags = ["--cpus", 2, "--layout", "data=2", "--set", "parallel.shard=weights"]
    assert launch(tmp_path, *flags, script(tmp_path, VALIDATING)).stdout.endswith("emptied\nstep\nstep\n")


WIDE = """
import sys, keras, numpy as np
class Wide(keras.Model):
    def __init__(self):
        super().__init__()
        self.stack = [keras.layers.Dense(1024, trainable=sys.argv[1] == "all") for _ in range(20)]
        if "normalised" in sys.argv:
            self.stack.append(keras.layers.BatchNormalization())
        self.stack.append(keras.layers.Dense(1))
    def call(self, x):
        for layer in self.stack:
            x = layer(x)
        return x
model, x = Wide(), np.ones((int(sys.argv[3]), 1024), "float32")
model.compile(sys.argv[2], "mse")
print("started")
try:
    model.fit(x, x[:, 0], batch_size=len(x), epochs=2, verbose=0)
finally:
    print("finally")
"""


def test_a_subclassed_model_with_batch_normalisation_trains_on_devices_that_cannot_hold_it(tmp_path):
    flags = ["--cpus", 2, "--memory", "240MiB", "--layout", "stages=2"]
    result = launch(tmp_path, *flags, script(tmp_path, WIDE), "--", "all", "adam", 4, "normalised")
    assert "trains with data=1,stages=2" in result.stderr
    assert "out of memory" not in result.stderr


USING = """
found = [model.evaluate(x, x[:, 0], verbose=0), *model.predict(x, verbose=0)[:, 0]]
model.save_weights("wide.weights.h5")
model.set_weights([0 * w for w in model.get_weights()])
model.load_weights("wide.weights.h5")
np.testing.assert_allclose(found[1:], model(x)[:, 0], rtol=1e-4)
np.testing.assert_allclose(found[0], model.evaluate(x, x[:, 0], verbose=0), rtol=1e-6)
"""


def test_no_device_holds_a_whole_model_to_train_evaluate_predict_or_save(tmp_path):
    """The weights take 80 MiB."""
    flags = ["--cpus", 3, "--memory", "64MiB", "--layout", "data=3"]
    result = launch(tmp_path, *flags, script(tmp_path, WIDE + USING), "--", "last", "adam", 5)
    assert "sharded weights" in result.stderr
    assert "out of memory" not in result.stderr and "host's processor" not in result.stderr
    plan, steps = (
        json.loads((tmp_path / "runs/train/plan.json").read_text()),
        records(tmp_path / "runs/train"),
    )
    assert max(steps[-1]["peak_bytes"]) <= max(plan["peak_bytes"])


def test_frozen_weights_cost_no_gradient_and_no_state(tmp_path):
    """The 80 MiB of weights would need 320 with Adam."""
    result = launch(
        tmp_path, "--cpus", 1, "--memory", "110MiB", script(tmp_path, WIDE), "--", "last", "adam", 4
    )
    (memory,) = json.loads((tmp_path / "runs/train/plan.json").read_text())["stage_memory"]
    assert memory["gradients"] + memory["optimizer"] < 100_000
    assert "out of memory" not in result.stderr


def test_a_model_is_refused_for_memory_only_once_its_own_step_has_failed_too(tmp_path):
    words = [
        "--cpus",
        1,
        "--memory",
        "150MiB",
        script(tmp_path, WIDE),
        "--",
        "all",
        "sgd",
        4096,
        "normalised",
    ]
    refused = launch(tmp_path, *words, status=2)
    assert refused.stdout == "started\n"
    assert "will tell if it fits whole" in refused.stderr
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
    assert "out of memory" not in result.stderr


def test_a_script_without_fit_runs_once_with_its_arguments_and_is_no_success(tmp_path):
    text = "import sys\nprint(sys.argv[1:], __name__)\nlog = open('log', 'a')\nlog.write('once')\n"
    words = ["--gpus", "a b", "$(x)", "é"]
    result = launch(tmp_path, "--cpus", 2, script(tmp_path, text), "--", *words, status=2)
    assert result.stdout == f"{words} __main__\n"
    assert (tmp_path / "log").read_text() == "once"
    assert "never called keras.Model.fit" in result.stderr


SABOTAGED = """
import runpy, sys
from mgpu.frontends.keras.partition import rows
rows._flat = lambda x: 2 * rows.tf.reshape(x, [-1])
sys.argv[1:] = ["teacher"]
runpy.run_path({!r})
"""


def test_a_split_step_that_differs_from_the_scripts_own_is_not_used(tmp_path):
    result = launch(tmp_path, "--cpus", 2, script(tmp_path, SABOTAGED.format(str(SCRIPTS / "several.py"))))
    assert "differs from its own" in result.stderr
    expected = plain_results(SCRIPTS / "several.py", "teacher")
    assert not differences(results(result.stdout)["teacher"], expected["teacher"])


def test_a_scripts_error_is_shown_once_as_python_would(tmp_path):
    result = launch(tmp_path, "--cpus", 1, script(tmp_path, "x = 1\nraise KeyError('lost')\n"), status=1)
    assert result.stderr.count("KeyError: 'lost'") == 1
    assert re.findall(r'File "(.*)", line (\d+)', result.stderr) == [(str(tmp_path / "train.py"), "2")]


@pytest.mark.skipif(not find_spec("horovod"), reason="needs `mgpu doctor --install-horovod`")
def test_a_horovod_script_trains_like_one_device_under_keras_3(tmp_path):
    result = launch(tmp_path, "-np", 2, "-H", "localhost:2", "python", SCRIPTS / "with_horovod.py")
    ranks = [json.loads(line) for line in result.stdout.splitlines()]
    assert len(ranks) == 2
    for weights in ranks:
        np.testing.assert_allclose(weights["fitted"], weights["alone"], atol=1e-5)
        np.testing.assert_allclose(weights["looped"], weights["alone"], atol=1e-5)
