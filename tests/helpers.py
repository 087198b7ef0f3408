"""Running the command, and reading what it leaves."""

import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from mgpu.data.prepared import prepare
from mgpu.frontends.recipe.workload import RecipeWorkload
from mgpu.plan.hardware import Hardware
from mgpu.plan.planner import Planner
from mgpu.recipe.load import find, load

COMMAND = [sys.executable, "-m", "mgpu"]
TESTS = Path(__file__).parent
HANG = 1800
"""Seconds. Only a guard against a hang, and never a claim about speed."""

TINY_LM = [
    "model.vocab_size=211",
    "model.embedding_size=16",
    "model.state_size=16",
    "model.dropout=0.2",
    "data.seq_length=8",
    "train.batch_size=12",
    "train.precision=float32",
]

_SMALL = {
    "chatbot_rnn": "model.rnn_size=16 model.num_layers=2 data.seq_length=8",
    "deepspeech": "model.n_hidden=16 model.dropout_rate=0.2",
    "wavenet": "model.nb_filters=8 model.nb_output_bins=32 model.dilation_depth=2 model.nb_stacks=2 "
    "model.use_bias=true data.fragment_length=24 data.fragment_stride=900",
    "musicvae_trio": "model.z_size=4 model.enc_rnn_size=[6] model.dec_rnn_size=[8,8] model.free_bits=0 "
    "model.beta_rate=0.5 data.max_tensors_per_notesequence=1",
}
SMALL = {
    name: [*keys.split(), "train.batch_size=12", "train.precision=float32", "train.learning_rate=0.002"]
    for name, keys in _SMALL.items()
}


def sets(*overrides):
    return [word for override in overrides for word in ("--set", override)]


def mgpu(*arguments, status=0, **options):
    result = subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=HANG, **options
    )
    assert result.returncode == status, result.stderr
    assert "Traceback" not in result.stderr
    return result


def planner(name, overrides, ranks=1, memory=1 << 30):
    recipe = load(find(name), overrides)
    return Planner(
        RecipeWorkload(recipe, prepare(recipe.task())), Hardware(ranks, memory, bfloat16=False, cores=(0,))
    )


def records(run, key="loss"):
    path = run / "metrics.jsonl"
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [record for line in lines if line.endswith("\n") and key in (record := json.loads(line))]


def losses(run):
    return [record["loss"] for record in records(run)]


def tensors(checkpoint, kind="weights"):
    return load_file(checkpoint / f"{kind}.safetensors")


def assert_same_tensors(found, expected, tolerance=1e-4):
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        assert found[name].shape == value.shape
        assert np.linalg.norm(found[name] - value) <= tolerance * np.linalg.norm(value) + 1e-12, name


def eventually(condition, seconds=HANG):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return result


def write_corpus(folder, lengths, words=40, seed=0):
    """Random pairs of about these lengths. Returns the recipe's value for them."""
    chance = np.random.default_rng(seed)
    folder.mkdir(exist_ok=True)
    for side in ("source", "target"):
        lines = (chance.integers(words, size=max(n - chance.integers(2), 1)) for n in lengths)
        (folder / side).write_text("".join(" ".join(f"w{i}" for i in line) + "\n" for line in lines))
    return json.dumps([str(folder / "source"), str(folder / "target")])
