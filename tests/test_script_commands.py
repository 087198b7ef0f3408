"""The ways to name a script, and what the commands besides `launch` do with one."""

import json
import shlex
from pathlib import Path

import pytest

from helpers import mgpu, records
from scripting import launch, script

MODEL = """
import os, sys
import keras, numpy as np, tensorflow as tf
keras.utils.set_random_seed(0)
ids = np.random.randint(50, size=(24, 3))
def build(rows, optimizer="sgd"):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Embedding(rows, 4), keras.layers.Dense(1)])
    model.compile(optimizer, "mse")
    return model
"""

IN_A_PACKAGE = """
from . import NAME
model = build(50, keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.1)))
print(NAME, __name__, sys.argv[1:], os.path.basename(sys.argv[0]), sys.stdout.write_through)
print(model.evaluate(ids[:8], ids[:8] / 50, verbose=0))
model.fit(ids, ids / 50, batch_size=8, shuffle=False, validation_data=(ids, ids / 50), verbose=0)
print(sys.stdin.read())
"""


def test_a_module_runs_as_in_python_and_leaves_a_run_with_a_profile_and_a_report(tmp_path):
    (tmp_path / "tools").mkdir()
    (tmp_path / "tools/__init__.py").write_text("NAME = 'relative'")
    (tmp_path / "tools/train.py").write_text(MODEL + IN_A_PACKAGE)
    words = ["--cpus", 2, "--profile", "python", "-u", "-m", "tools.train", "--gpus", "-m", "x"]
    heading, first_loss, typed = launch(tmp_path, *words, input="typed").stdout.splitlines()
    assert heading == "relative __main__ ['--gpus', '-m', 'x'] train.py True"
    assert typed == "typed"
    steps = records(run := tmp_path / "runs/tools.train")
    assert [(x["step"], x["rows"], len(x["peak_bytes"])) for x in steps] == [(n, 8, 2) for n in (1, 2, 3)]
    assert steps[0]["loss"] == pytest.approx(float(first_loss), rel=1e-5)
    assert [x["step"] for x in records(run, "valid_loss")] == [3]
    events = json.loads((run / "trace.json").read_text())["traceEvents"]
    assert [x["pid"] for x in events if x["name"] == "step"] == [0, 0, 0, 1, 1, 1]
    page = Path(mgpu("report", run).stdout.strip()).read_text()
    assert "on 2 whole copies" in page
    assert all(heading in page for heading in ("Rows a second", "Where the time goes", "Peak memory"))


UNTIDY = """
import shutil
print("noise", len(tf.config.list_physical_devices("GPU")))
os.makedirs("made/inside")
open("made/inside/new.txt", "w").close()
tf.io.gfile.rmtree("logs")
with tf.io.gfile.GFile("notes.txt", "w") as file:
    file.write("changed")
build(int(sys.argv[1])).fit(ids, ids / 50)
"""


def test_a_script_is_planned_for_another_machine_and_its_folder_stays_as_it_was(tmp_path):
    def contents():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    (tmp_path / "logs").mkdir()
    for name in ("logs/events", "notes.txt"):
        (tmp_path / name).write_text(name)
    name, before = script(tmp_path, MODEL + UNTIDY), contents()
    result = mgpu("plan", "--instance", "p3.8xlarge", "--json", name, "--", 2_000_000, cwd=tmp_path)
    plan = json.loads(result.stdout)
    assert (plan["parameters"], len(plan["peak_bytes"]), plan["extrapolated"]) == (8_000_005, 4, True)
    assert "noise 4" in result.stderr
    assert contents() == before
    small = mgpu("plan", "--cpus", 2, "-m", "train", 50, cwd=tmp_path).stdout
    assert small.startswith("205 parameters on 2 CPU ranks")
    assert "on 2 whole copies" in small


KERAS_2 = """
from types import SimpleNamespace
class Model:
    def fit(self):
        print("trained")
class Optimizer:
    def apply_gradients(self): ...
optimizers = SimpleNamespace(Optimizer=Optimizer, legacy=SimpleNamespace(Optimizer=Optimizer))
"""


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("import tf_keras\nprint('imported')\ntf_keras.Model().fit()", "Keras 2 (tf_keras)"),
        ("os.environ['TF_USE_LEGACY_KERAS'] = '1'\nfrom tensorflow.keras import layers", "with Keras 2"),
        ("tf.distribute.MirroredStrategy(['GPU:0', 'GPU:1', 'GPU:2'])", "Launch it on 3"),
        ("tf.distribute.MultiWorkerMirroredStrategy()", "gRPC server, which mgpu never starts"),
    ],
)
def test_what_mgpu_cannot_train_is_named_before_any_training(tmp_path, text, message):
    (tmp_path / "tf_keras.py").write_text(KERAS_2)
    result = launch(tmp_path, "--cpus", 2, script(tmp_path, MODEL + text), status=2)
    assert message in result.stderr
    assert result.stdout == ("imported\n" if "imported" in text else "")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("missing.py", "no script missing.py"),
        ("-m missing.train", "no module missing.train"),
        ("python -O train.py", "names no program"),
        ("python -m", "names no program"),
        ("--steps 3 train.py", "--steps does not apply"),
        ("--set train.batch_size=3 train.py", "only parallel.* keys"),
        ("demo -- --epochs", "Only a .py script takes arguments"),
    ],
)
def test_options_that_do_not_suit_are_refused(tmp_path, words, message):
    script(tmp_path, "")
    assert message in mgpu("launch", *words.split(), status=2, cwd=tmp_path).stderr


@pytest.mark.parametrize(
    ("given", "launched"),
    [
        ("train.py -- --cpus 9", "train.py --cpus 9"),
        ("python3 -u train.py -- -m x", "-u train.py -m x"),
        ("--out python -m train --out y", "-m train --out y"),
    ],
)
def test_a_submitted_script_keeps_its_words_and_resumes_when_it_is_requeued(tmp_path, given, launched):
    script(tmp_path, "")
    text = mgpu("submit", "--dry-run", "--cpus", 1, *given.split(), cwd=tmp_path).stdout
    assert "#SBATCH --requeue" in text
    assert "  ${SLURM_RESTART_COUNT:+--resume} \\\n" in text
    assert shlex.split(text.splitlines()[-1]) == ["--", "python", *launched.split()]
