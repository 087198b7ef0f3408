"""Training on TensorFlow's GPU path, on null GPUs: what a step asks of the host, and what it compiles.

No value is computed here. test_equality.py checks those of the same steps on CPU, under `xla=blocks`.
`--matrix` launches every recipe under every layout on every kind of GPU.
"""

import itertools
import json
import os
from pathlib import Path

import pytest

import null_gpu
import scripting
from gpu_probe import per_step, readings
from helpers import SMALL, TINY_LM, mgpu, records, sets, write_corpus

NARROW = ["model.embedding_size=32", "model.state_size=32"]
NARROW += ["model.source_vocab_size=2000", "model.target_vocab_size=2000"]
SHALLOW = ["model.rnn_enc_transition_depth=1", "model.rnn_dec_base_transition_depth=2"]
RECIPES = SMALL | {"lstm_lm": TINY_LM, "nematus_wmt17": NARROW + SHALLOW}
MIB = 8192
"""Of each GPU. TensorFlow's allocator takes a thirty-second of that from the host, for each rank."""
LAYOUTS = {
    "one GPU": (1, "microbatches=1"),
    "recomputing": (1, "microbatches=2 recompute=time"),
    "data": (2, "data=2 vocab=1"),
    "vocabulary": (2, "data=2 vocab=2"),
    "sharded": (2, "data=2 shard=weights microbatches=2"),
    "stages": (2, "stages=2 microbatches=2 split=rows recompute=block"),
    "time": (2, "stages=2 microbatches=2 split=time"),
}
ONLY = {
    "vocabulary": ["lstm_lm", "chatbot_rnn", "wavenet", "nematus_wmt17"],
    "time": ["lstm_lm", "chatbot_rnn"],
}
MATRIX = [
    case
    for case in itertools.product(RECIPES, LAYOUTS, null_gpu.KINDS)
    if case[0] in ONLY.get(case[1], RECIPES)
]
SAMPLE = [
    ("chatbot_rnn", "one GPU", "H100"),
    ("deepspeech", "one GPU", "A100"),
    ("musicvae_trio", "recomputing", "V100"),
    ("lstm_lm", "vocabulary", "A100"),
    ("wavenet", "stages", "H100"),
    ("chatbot_rnn", "time", "A100"),
    ("lstm_lm", "sharded", "V100"),
]


def pytest_generate_tests(metafunc):
    if "layout" in metafunc.fixturenames:
        metafunc.parametrize(
            ("recipe", "layout", "kind"), MATRIX if metafunc.config.getoption("--matrix") else SAMPLE
        )


def launch(folder, recipe, keys, steps, gpus=1, kind="A100", supplies=(), name="gpus"):
    """Returns the machine, and what the command said. The precision is that of the GPU."""
    machine = null_gpu.Machine(folder / name, gpus, kind, mib=MIB, supplies=["gpu_probe", *supplies])
    options = [
        *sets(*keys, "train.precision=auto"),
        "--gpus",
        gpus,
        "--steps",
        steps,
        "--out",
        folder / "run",
    ]
    return machine, mgpu("launch", recipe, *options, env=machine.environment()).stderr


def programs():
    return set(Path(os.environ["MGPU_CACHE"], "programs").glob("*/*.pb"))


def test_a_step_only_queues_work(recipe, layout, kind, tmp_path):
    gpus, pins = LAYOUTS[layout]
    keys = [*RECIPES[recipe], *(f"parallel.{pin}" for pin in pins.split()), "train.validate_every=8"]
    machine, _ = launch(tmp_path, recipe, keys, 10, gpus, kind)
    assert len(records(tmp_path / "run")) == 10 and len(records(tmp_path / "run", "valid_loss")) == 1
    for rank in range(gpus):
        found = readings(machine, rank)
        step = per_step(found, 1, 8)
        assert step["kernels"] + step["graphs"] > 0
        assert (step["to_host"], step["to_device"], step["waits_holding_gil"]) == (1, 1, 0)
        assert step["waits"] <= 2
        assert (step["transfers"] > 0) == (gpus > 1)
        # Neither another shape nor validation compiles or loads anything after the first step.
        assert found[10]["modules"] == found[1]["modules"]


def test_a_resumed_run_compiles_nothing_and_saves_what_the_gpu_holds(tmp_path):
    keys = [*TINY_LM, "model.state_size=24", "train.checkpoint_every=1"]
    before = programs()
    _, said = launch(tmp_path, "lstm_lm", keys, 2, kind="V100")
    compiled = programs() - before
    assert compiled and "Compiling" in said and "float16" in said

    machine, said = launch(tmp_path, "lstm_lm", keys, 6, kind="V100", name="again")
    assert "resuming after step 2" in said and programs() - before == compiled
    # A tensor that is written in place keeps its first copy on the host, unless it is read anew.
    found = readings(machine)
    copies = [found[step + 1]["to_host"] - found[step]["to_host"] for step in (3, 4, 5)]
    assert copies[0] > 1 and len(set(copies)) == 1


def test_a_gpu_that_runs_out_of_memory_goes_on_with_a_leaner_plan(tmp_path):
    keys = ["model.vocab_size=8000", "model.embedding_size=32", "model.state_size=32", "model.num_layers=1"]
    _, said = launch(tmp_path, "lstm_lm", keys, 5, supplies=["gpu_crowding"])
    assert "ran out of memory" in said and "a leaner plan" in said
    assert [record["step"] for record in records(tmp_path / "run")] == [1, 2, 3, 4, 5]


def test_a_long_batch_of_wmt17_takes_few_launches(tmp_path):
    """At its own depths. The width hardly changes the count."""
    keys = [*NARROW, f"data.train={write_corpus(tmp_path / 'text', [50] * 160)}"]
    machine, _ = launch(tmp_path, "nematus_wmt17", keys, 4)
    step = per_step(readings(machine), 1, 4)
    assert step["kernels"] + step["graphs"] + step["within_device"] < 3500
    assert (step["to_host"], step["to_device"]) == (1, 1)


@pytest.mark.matrix
def test_wmt17_trains_on_eight_gpus_which_share_their_programs(real_data, tmp_path):
    text = json.dumps([str(real_data / "nematus_test" / f"corpus.{side}") for side in ("en", "de")])
    machine, said = launch(
        tmp_path, "nematus_wmt17", [*NARROW, *SHALLOW, f"data.train={text}", "parallel.data=8"], 50, 8, "H100"
    )
    assert len(records(tmp_path / "run")) == 50 and "one device" in said
    found = [readings(machine, rank) for rank in range(8)]
    assert all(own[20]["modules"] == own[1]["modules"] for own in found)
    tokens, positions = (sum(per_step(own, 1, 12)[name] for own in found) for name in ("tokens", "positions"))
    assert 1 - tokens / positions < 0.2


SCRIPT = """
import sys, keras, numpy as np
from keras import layers
ids, size = keras.Input((12,), dtype="int32"), 2000 if sys.argv[1] == "recurrent" else 50
x = layers.Dropout(0.1)(layers.Embedding(size, 16)(ids))
if sys.argv[1] == "recurrent":
    x = layers.LSTM(16, return_sequences=True)(x)
else:
    x = layers.BatchNormalization()(x + layers.MultiHeadAttention(2, 8)(x, x, use_causal_mask=True))
model, data = keras.Model(ids, layers.Dense(size)(x)), np.random.randint(size, size=(32, 12))
model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
model.fit(data, data, batch_size=8, validation_data=(data, data), verbose=0)
model.save("trained.keras")
print(model.predict(data[:8], verbose=0).shape)
"""
MIRRORED = """
import keras, numpy as np, tensorflow as tf
with tf.distribute.MirroredStrategy(["GPU:0", "GPU:1"]).scope():
    stack = [keras.layers.Dense(16, "relu"), keras.layers.Dense(24), keras.layers.Reshape((12, 2))]
    model = keras.Sequential([keras.Input((5,)), *stack])
    model.compile("adam", "mse")
model.fit(np.ones((32, 5)), np.ones((32, 12, 2)), batch_size=8, verbose=0)
print(model.predict(np.ones((8, 5)), verbose=0).shape)
"""


@pytest.mark.parametrize(
    ("model", "flags", "way"),
    [
        ("attending", [], "on 2 whole copies"),
        ("mirrored", ["--set", "parallel.xla=blocks"], "on 2 whole copies"),
        ("attending", ["--layout", "stages=2"], "stages=2"),
        (
            "recurrent",
            ["--layout", "data=2,vocab=2", *sets("parallel.shard=weights", "parallel.offload=optimizer")],
            "vocab=2",
        ),
    ],
)
def test_a_script_trains_on_the_gpus_and_its_own_process_leaves_them_alone(tmp_path, model, flags, way):
    machine = null_gpu.Machine(tmp_path / "gpus", 2, "A100", mib=MIB)
    words = [
        "--gpus",
        2,
        *flags,
        scripting.script(tmp_path, MIRRORED if model == "mirrored" else SCRIPT),
        "--",
        model,
    ]
    result = scripting.launch(tmp_path, *words, env=machine.environment())
    assert way in result.stderr and result.stdout.startswith("(8, 12, ")
    assert all(rank["kernels"] and rank["transfers"] for rank in machine.ranks().values())
    assert sorted(process.rank for process in machine.processes() if process.counts["kernels"]) == [0, 1]
