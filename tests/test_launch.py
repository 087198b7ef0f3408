"""`mgpu launch` from outside: its run folder, resuming, and stopping."""

import json
import math
import os
import pty
import shutil
import subprocess
import sys

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from helpers import COMMAND, TESTS, TINY_LM, assert_same_tensors, losses, mgpu, records, sets, tensors
from mgpu.run.checkpoints import Checkpoints

TINY = [
    "lstm_lm",
    *sets(*TINY_LM, "train.validate_every=4", "train.checkpoint_every=3", "train.learning_rate=0.01"),
]


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    run = tmp_path_factory.mktemp("launch") / "a run [x] $(y)"
    return run, mgpu("launch", *TINY, "--steps", 14, "--out", run)


def test_the_run_folder(whole):
    run, result = whole
    steps = records(run)
    assert [step["step"] for step in steps] == list(range(1, 15))
    assert all(
        step["tokens"] == 96 and step["seconds"] > 0 and len(step["peak_bytes"]) == 1 for step in steps
    )
    assert [record["step"] for record in records(run, "valid_loss")] == [4, 8, 12]
    plan = json.loads((run / "plan.json").read_text())
    assert plan["fits"] and plan["step_seconds"] > 0 and plan["peak_bytes"][0] >= steps[-1]["peak_bytes"][0]
    assert set(plan["layout"]) == {"data", "stages", "vocab", "microbatches"}
    assert {path.name for path in (run / "checkpoints").iterdir()} == {"best", "step-12", "step-14"}
    assert (run / "checkpoints" / "best").resolve().name == "step-12"
    plotted = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("loss")
    np.testing.assert_allclose([event.value for event in plotted], losses(run), rtol=1e-6)
    assert result.stdout == ""
    assert (
        "sample" in result.stderr.splitlines()[0]
        and "no GPU found" in result.stderr
        and str(run) in result.stderr
    )
    assert "tensorflow" not in result.stderr.lower() and "\x1b" not in result.stderr
    assert (run / "logs" / "rank-0.log").read_text()


def test_stopping_on_2_devices_and_resuming_on_3_continues_the_curve(whole, tmp_path):
    mgpu("launch", *TINY, "--cpus", 2, "--layout", "data=2", "--steps", 7, "--out", tmp_path)
    with (tmp_path / "metrics.jsonl").open("a") as file:  # As a crash after the checkpoint would leave it.
        file.write('{"step": 8, "loss": 0}\n{"step": 9, "lo')
    result = mgpu("launch", *TINY, "--cpus", 3, "--steps", 14, "--out", tmp_path)
    assert "resuming after step 7" in result.stderr
    assert (tmp_path / "logs" / "undone-metrics.jsonl").read_text().startswith('{"step": 8, "loss": 0}\n')
    np.testing.assert_allclose(losses(tmp_path), losses(whole[0]), rtol=1e-5)
    assert [len(step["peak_bytes"]) for step in records(tmp_path)] == [2] * 7 + [3] * 7
    assert_same_tensors(*(tensors(run / "checkpoints" / "step-14") for run in (tmp_path, whole[0])))


def test_a_resume_that_would_change_the_training_is_refused(whole, tmp_path):
    run = whole[0]
    before = (run / "recipe.yaml").read_bytes()
    result = mgpu("launch", *TINY, *sets("model.state_size=8", "train.seed=2"), "--out", run, status=2)
    assert "model.state_size (16 to 8), train.seed (1 to 2)" in result.stderr
    (tmp_path / "text").write_text("other words " * 50)
    assert (
        f"contents of data.train ({tmp_path}/text)"
        in mgpu("launch", *TINY, *sets(f"data.train={tmp_path}/text"), "--out", run, status=2).stderr
    )
    assert (run / "recipe.yaml").read_bytes() == before


def test_init_from_and_early_stopping_on_a_terminal(whole, tmp_path):
    """At a rate too small to change a weight, no validation improves on the first."""
    frozen = sets(
        f"train.init_from={json.dumps(str(whole[0]))}", "train.learning_rate=1e-30", "train.patience=2"
    )
    screen, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    with subprocess.Popen(
        [*COMMAND, "launch", *TINY, *frozen, "--out", tmp_path], stderr=terminal, env=environment
    ) as process:
        os.close(terminal)
        shown = subprocess.run(["cat"], stdin=screen, capture_output=True).stdout.decode()
    assert process.returncode == 0
    assert all(word in shown for word in ("tokens/s", "left", "memory", "busy", "stopped improving"))
    best = records(whole[0], "valid_loss")[-1]["valid_loss"]
    assert [record["valid_loss"] for record in records(tmp_path, "valid_loss")] == pytest.approx([best] * 4)
    assert Checkpoints(tmp_path / "checkpoints").steps() == [4, 15, 16]


@pytest.mark.parametrize("version", [1, 2])
def test_a_run_stored_in_a_released_format_resumes(tmp_path, version):
    """The fixture stopped at step 3. `expected.json` has the losses with which its release went on."""
    fixture = TESTS / "fixtures" / f"format-{version}"
    shutil.copytree(fixture / "run", tmp_path / "run", symlinks=True)
    mgpu("launch", fixture / "recipe.yaml", "--steps", 6, "--out", tmp_path / "run")
    np.testing.assert_allclose(
        losses(tmp_path / "run"), json.loads((fixture / "expected.json").read_text()), rtol=1e-5
    )


def test_the_demo_learns_when_installed_from_a_wheel(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    ignored = shutil.ignore_patterns(".*", "*.egg-info", "__pycache__", "build", "runs")
    shutil.copytree(TESTS.parent, source, symlinks=True, ignore=ignored)
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", source], check=True, capture_output=True)
    shutil.unpack_archive(next(source.glob("dist/*.whl")), site, "zip")
    shutil.rmtree(source)
    environment = os.environ | {"PYTHONPATH": str(site)}
    where = subprocess.check_output(
        [sys.executable, "-c", "import mgpu; print(mgpu.__file__)"], env=environment, text=True
    )
    assert where.startswith(str(site))
    result = mgpu("launch", "demo", cwd=tmp_path, env=environment)
    curve = losses(tmp_path / "runs" / "demo")
    assert curve[0] == pytest.approx(math.log(47), rel=0.05) and curve[-1] < 0.1
    assert (
        "forty seven thousand two hundred fourteen -> sieben und vierzig tausend zwei hundert vierzehn"
        in result.stdout
    )
