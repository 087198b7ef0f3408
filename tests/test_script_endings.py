"""However a script ends, its files are those that plain Python would leave, or those from before."""

import gzip
import signal
import subprocess
import zipfile

import pytest

from helpers import COMMAND, eventually
from scripting import launch, results, script

MODEL = """
import json, os, shutil, signal, sys, time
import keras, numpy as np, tensorflow as tf
x = np.random.default_rng(0).integers(50, size=(16, 2))
def build(*more, table=1000, **options):
    stack = [keras.layers.Embedding(table, 4), *more, keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((2,)), *stack])
    model.compile("adam", "mse", **options)
    return model
def after_batch(function):
    return [keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_, **__: function())]
"""

BAD_ID = """
row = int(sys.argv[1])
model, seen, bad = build(table=1000 if sys.argv[2] == "engine" else 50), [], x.copy()
bad[8 + row, 0] = 7777
def flat(model):
    return np.concatenate([np.ravel(v) for v in (*model.weights, *model.optimizer.variables)]).tolist()
twin = keras.models.clone_model(model)
twin.set_weights(model.get_weights())
twin.compile("adam", "mse")
twin.train_on_batch(x[:8], x[:8] / 50)
try:
    model.fit(bad, x / 50, batch_size=8, shuffle=False, verbose=0)
finally:
    model.save("model.keras")
    twin.optimizer.iterations.assign(model.optimizer.iterations)  # Keras may count a step that fails.
    saved, good = flat(keras.models.load_model("model.keras")), flat(twin)
    for each in (model, twin):
        each.fit(x, x / 50, batch_size=8, shuffle=False, verbose=0)
    print("RESULT", json.dumps({"weights": [saved + flat(model), good + flat(twin)]}))
"""


@pytest.mark.parametrize(("row", "way"), [(7, "engine"), (0, "copies"), (7, "copies")])
def test_after_a_failed_step_the_script_has_the_last_good_weights(tmp_path, row, way):
    result = launch(tmp_path, "--cpus", 2, script(tmp_path, MODEL + BAD_ID), "--", row, way, status=1)
    assert ("whole copies" in result.stderr) == (way == "copies")
    assert "7777" in result.stderr
    found, expected = results(result.stdout)["weights"]
    assert found == pytest.approx(expected, abs=1e-5)


WRITES_AROUND_FIT = """
model = build(run_eagerly=sys.argv[1] == "eager")
if sys.argv[1] == "dry":
    import tempfile
    tempfile.NamedTemporaryFile(dir=".").close()
    shutil.rmtree("old")
    print("new", file=open("log.txt", "w"))
    os.replace("log.txt", "moved.txt")
    model.save_weights("first.weights.h5")
try:
    model.fit(x, x / 50, verbose=0, callbacks=[keras.callbacks.CSVLogger("history.csv")])
except BaseException:
    print("swallowed")
finally:
    model.save("model.keras")
"""
FILES = ["history.csv", "model.keras", "log.txt", "moved.txt", "first.weights.h5", "old/inner/file"]


@pytest.mark.parametrize(
    ("flags", "case", "status", "message"),
    [
        ("--cpus 1 --dry-run", "dry", 0, "microbatches"),
        ("--cpus 2", "eager", 2, "it runs eagerly"),
        ("--cpus 2 --layout vocab=2,stages=2", "layout", 2, "cannot work"),
    ],
)
def test_a_dry_run_or_a_refusal_leaves_an_earlier_runs_files(tmp_path, flags, case, status, message):
    (tmp_path / "old/inner").mkdir(parents=True)
    for name in FILES:
        (tmp_path / name).write_text(name)
    words = [*flags.split(), script(tmp_path, MODEL + WRITES_AROUND_FIT), "--", case]
    result = launch(tmp_path, *words, status=status)
    assert [(tmp_path / name).read_bytes().decode(errors="replace") for name in FILES] == FILES
    assert message in result.stdout + result.stderr
    assert "swallowed" not in result.stdout
    assert not list(tmp_path.glob("runs/train/originals*"))


LEAVES_FILES_OPEN = """
import atexit, gzip, logging, sys, zipfile
import helper, tensorflow as tf
word = input()
plain, packed = open("plain.txt", "w"), gzip.open("packed.gz", "wt")
logging.kept = plain, packed, zipfile.ZipFile("archive.zip", "w")
for file in (plain, packed, helper.file):
    file.write(word)
logging.kept[2].writestr("entry", "whole")
records = tf.io.TFRecordWriter("records")
records.write(b"whole")
atexit.register(lambda: plain.write(" at exit"))
sys.exit(3)
"""


def test_a_script_gets_its_input_and_files_that_it_leaves_open_are_written(tmp_path):
    (tmp_path / "helper.py").write_text("file = open('helper.txt', 'w')")
    launch(tmp_path, "--cpus", 1, script(tmp_path, LEAVES_FILES_OPEN), status=3, input="whole\n")
    assert (tmp_path / "plain.txt").read_text() == "whole at exit"
    assert (tmp_path / "helper.txt").read_text() == "whole"
    assert gzip.decompress((tmp_path / "packed.gz").read_bytes()) == b"whole"
    with zipfile.ZipFile(tmp_path / "archive.zip") as archive:
        assert archive.read("entry") == b"whole"
    assert b"whole" in (tmp_path / "records").read_bytes()


def signalled(folder, text, number, ranks=2):
    """Sends the signal to the launcher once the script has made the file `started`. Returns its output."""
    command = [*COMMAND, "launch", "--cpus", str(ranks), script(folder, MODEL + text)]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as process:
        try:
            eventually(lambda: (folder / "started").exists() or process.poll() is not None, 1800)
            process.send_signal(number)
            output = process.communicate(timeout=1800)[0]
        finally:
            process.kill()
    assert process.returncode == 128 + number
    return output


INTERRUPTED = """
model = build()
before = model.evaluate(x, x / 50, verbose=0)
try:
    model.fit(x, x / 50, epochs=10**6, verbose=0, callbacks=after_batch(lambda: open("started", "w").close()))
except KeyboardInterrupt:
    model.save("model.keras")
assert keras.models.load_model("model.keras").evaluate(x, x / 50, verbose=0) < before
print("saved")
"""


def test_ctrl_c_reaches_the_script_which_can_save_what_it_has_trained(tmp_path):
    assert signalled(tmp_path, INTERRUPTED, signal.SIGINT) == "saved\n"


SLEEPS = """
try:
    open("started", "w").close()
    time.sleep(10**6)
except KeyboardInterrupt:
    print("woken")
build().fit(x, x / 50, verbose=0)
print("trained")
"""


def test_sigterm_ends_a_sleeping_script_even_if_it_catches_ctrl_c(tmp_path):
    assert signalled(tmp_path, SLEEPS, signal.SIGTERM, ranks=1) == "woken\n"


HANDLES = """
model = build()
def save(number, frame):
    model.save("model.keras")
    print(signal.Signals(number).name)
    model.stop_training = True
signal.signal(signal.SIGUSR1, lambda *_: print("the wrong handler"))
signal.signal(signal.SIGTERM, save)
model.fit(x, x / 50, epochs=10**6, verbose=0, callbacks=after_batch(lambda: open("started", "w").close()))
print(keras.models.load_model("model.keras").optimizer.iterations.numpy() > 0)
"""


def test_a_scripts_own_handler_gets_its_signal(tmp_path):
    assert signalled(tmp_path, HANDLES, signal.SIGTERM) == "SIGTERM\nTrue\n"
