"""`mgpu evaluate` and `generate` on TensorFlow's GPU path. Their values are tested on the CPU."""

import json
from pathlib import Path

import pytest

import null_gpu
from helpers import SMALL, TESTS, TINY_LM, mgpu, records, sets
from mgpu.data.prepared import splits
from mgpu.run.folder import Saved

FIXTURE = TESTS / "fixtures" / "format-2"
KEYS = SMALL | {
    "lstm_lm": TINY_LM,
    "demo": ["train.samples=0", "model.rnn_enc_transition_depth=2", "model.rnn_dec_base_transition_depth=3"],
}
MODELS = {  # The kind of GPU, the options of `generate`, and a score besides the loss.
    "demo": ("H100", [], "bleu"),
    "wavenet": ("V100", ["--seconds", 0.02, "--num-outputs", 2], "accuracy"),
    "lstm_lm": ("A100", ["--length", 5], "loss"),
    "chatbot_rnn": ("V100", ["--n", 5, "--relevance", 0.3], "bits_per_character"),
    "deepspeech": ("A100", [], "wer"),
    "musicvae_trio": ("H100", ["--num-outputs", 2], "kl_bits"),
}
SAMPLE = ["demo", "wavenet"]


def pytest_generate_tests(metafunc):
    if "name" in metafunc.fixturenames:
        metafunc.parametrize("name", MODELS if metafunc.config.getoption("--matrix") else SAMPLE)


def on_gpu(folder, *arguments, kind="A100", mib=None, **options):
    """The command's result, and what it asked of the GPU."""
    machine = null_gpu.Machine(folder, kind=kind, mib=mib, supplies=["null_decoding"])
    result = mgpu(*arguments, env=machine.environment(), cwd=folder, **options)
    busiest = max(machine.processes(), key=lambda process: process.counts["kernels"])
    return result, null_gpu.totals(busiest.counts)


def test_a_model_is_evaluated_and_generates(name, tmp_path):
    (kind, options, score), run = MODELS[name], tmp_path / "run"
    mgpu("launch", name, *sets(*KEYS[name], "parallel.xla=none"), "--cpus", 1, "--steps", 1, "--out", run)
    result, calls = on_gpu(tmp_path / "evaluate", "evaluate", run, "--json", kind=kind)
    assert {"loss", score} <= json.loads(result.stdout).keys() and calls["kernels"] > 100

    with splits(Saved.open(run, trust=False).recipe.task()) as files:
        given, lines = [], 2
        if name == "deepspeech":
            given, lines = files["valid"], 16
        elif name == "musicvae_trio":  # Interpolating needs both of its functions.
            given = sorted(files["valid"].iterdir())[:2]
        result, calls = on_gpu(
            tmp_path / "generate", "generate", run, *given, *options, kind=kind, input="six hundred\nten\n"
        )
    assert result.stdout.count("\n") == lines and calls["kernels"] > 100
    if "--num-outputs" in options:
        assert all(Path(tmp_path, "generate", path).stat().st_size for path in result.stdout.splitlines())


def test_a_recurrence_does_not_wait_for_the_gpu_at_each_time_step(tmp_path):
    _, calls = on_gpu(tmp_path, "generate", FIXTURE / "run", "--length", 1, input="word " * 200)
    assert calls["kernels"] > 1000 and calls["to_host"] < 20


def test_the_cpu_serves_while_training_fills_the_gpu(tmp_path):
    result, calls = on_gpu(tmp_path, "evaluate", FIXTURE / "run", FIXTURE / "text.txt", "--json", mib=300)
    assert "runs on the CPU" in result.stderr and calls["kernels"] == 0
    (validation,) = records(FIXTURE / "run", "valid_loss")
    assert json.loads(result.stdout)["loss"] == pytest.approx(validation["valid_loss"], rel=1e-5)
