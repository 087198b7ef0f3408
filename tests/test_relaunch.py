"""Launching into a run again: what stays, what starts again, and what is refused with nothing touched."""

import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from helpers import COMMAND, TESTS, eventually, mgpu, records, sets, write_corpus
from mgpu.run.checkpoints import Checkpoints
from mgpu.run.folder import RunFolder

RECIPE = """
model: {name: lstm_lm, vocab_size: 16, embedding_size: 4, state_size: 4, num_layers: 1, dropout: 0.2}
data: {train: text.txt, valid: text.txt, seq_length: 4}
train: {batch_size: 3, learning_rate: 0.001, precision: float32, validate_every: 3}
parallel: {xla: none}
"""
LAUNCH = ["launch", "mine.yaml", "--out", "run"]


def write_project(folder):
    (folder / "mine.yaml").write_text(RECIPE)
    shutil.copy(TESTS / "fixtures" / "format-2" / "text.txt", folder)


def snapshot(folder):
    """Every file and link below it."""
    paths = [Path(root, name) for root, folders, files in os.walk(folder) for name in folders + files]
    return {
        path: path.readlink() if path.is_symlink() else path.read_bytes()
        for path in paths
        if path.is_symlink() or path.is_file()
    }


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def steps():
    return Checkpoints(Path("run/checkpoints")).steps()


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    write_project(folder := tmp_path_factory.mktemp("trained"))
    overrides = sets("train.learning_rate=1e-5", "train.keep_checkpoints=9", "train.checkpoint_every=1")
    mgpu(*LAUNCH, *overrides, "--layout", "data=1", "--steps", 6, cwd=folder)
    return folder


@pytest.fixture
def run(trained, tmp_path, monkeypatch):
    """In the working directory, after 6 steps with a checkpoint of each."""
    monkeypatch.chdir(shutil.copytree(trained, tmp_path / "project", symlinks=True))
    return Path("run")


def test_overrides_stay_until_they_are_set_again_or_edited(run):
    before = snapshot(run)
    said = mgpu(*LAUNCH, "--steps", 6, *sets("train.keep_checkpoints=1")).stderr
    assert "nothing to train" in said and "Finished at step 6" in said and snapshot(run) == before

    edit(Path("mine.yaml"), "validate_every: 3", "validate_every: 3, checkpoint_every: 2")
    said = mgpu(*LAUNCH, "--steps", 9, *sets("train.clip_norm=2")).stderr
    assert [record["learning_rate"] for record in records(run)] == [1e-5] * 9
    assert steps() == [1, 2, 3, 4, 5, 6, 8, 9]
    assert "Kept from an earlier --set: train.learning_rate=1e-05, train.keep_checkpoints=9\n" in said
    assert "train.clip_norm (1.0 to 2.0), train.checkpoint_every (1 to 2), parallel.data (1 to null)" in said

    edit(Path("mine.yaml"), "0.001", "0.002")
    said = mgpu(*LAUNCH, "--dry-run", *sets("train.keep_checkpoints=5")).stderr
    assert "Kept from an earlier --set: train.clip_norm=2.0\n" in said
    assert "Changed: train.learning_rate (1e-05 to 0.002), train.keep_checkpoints (9 to 5)\n" in said


def test_a_launch_that_is_stopped_before_its_first_step_changes_no_setting(run):
    names = ("recipe.yaml", "run.json", "plan.json", "metrics.jsonl")
    before = [(run / name).read_bytes() for name in names]
    # The ranks stop at this hook, which Python runs as it starts, until they are killed.
    Path("sitecustomize.py").write_text(
        "import os, threading\n"
        "if 'OMPI_COMM_WORLD_RANK' in os.environ:\n"
        f"    open({str(Path('started').absolute())!r}, 'w').close()\n"
        "    threading.Event().wait()\n"
    )
    command = [*COMMAND, *LAUNCH, *sets("train.keep_checkpoints=1")]
    with subprocess.Popen(command, env=os.environ | {"PYTHONPATH": os.getcwd()}) as launcher:
        eventually(lambda: Path("started").exists() or launcher.poll() is not None)
        launcher.terminate()
    assert launcher.returncode == 128 + signal.SIGTERM
    assert [(run / name).read_bytes() for name in names] == before


@pytest.mark.parametrize(
    ("key", "old", "new"),
    [
        ("train.valid_script", "valid_script:", "valid_script: {}/trap.py"),
        ("model.import_from", "import_from:", "import_from: {}"),
        ("model.name", "name: lstm_lm", "name: trap:build"),
    ],
)
def test_an_override_that_names_code_must_be_given_again(run, key, old, new):
    Path("trap.py").write_text("open('mark', 'w')")
    edit(run / "recipe.yaml", old, new.format(os.getcwd()))
    marker = json.loads((run / "run.json").read_text())
    (run / "run.json").write_text(json.dumps(marker | {"overrides": {key: None}}))
    said = mgpu(*LAUNCH, status=2, env=os.environ | {"PYTHONPATH": os.getcwd()}).stderr
    assert f"give {key} again with --set" in said and not Path("mark").exists()


def forget_overrides(run):
    """As run.json was before it held more than these keys."""
    marker = json.loads((run / "run.json").read_text())
    (run / "run.json").write_text(json.dumps({key: marker[key] for key in ("format", "data")}))


def test_a_run_that_recorded_no_overrides_keeps_them_or_asks(run):
    forget_overrides(run)
    said = mgpu(*LAUNCH, "--dry-run").stderr
    assert "--set: train.learning_rate=1e-05, train.checkpoint_every=1, train.keep_checkpoints=9\n" in said
    edit(Path("mine.yaml"), "validate_every: 3", "validate_every: 3, max_steps: 50")
    os.utime(run / "recipe.yaml", (0, 0))
    said = mgpu(*LAUNCH, status=2).stderr
    assert "for train.learning_rate (1e-05 in the run, 0.001 in the recipe)." in said
    said = mgpu(*LAUNCH, "--dry-run", *sets("train.learning_rate=1e-5")).stderr
    assert "train.keep_checkpoints=9" in said and "train.max_steps (10000000 to 50)" in said


def test_another_base_is_refused_since_a_resume_would_not_load_it(run, trained):
    said = mgpu(*LAUNCH, *sets(f"train.init_from={trained / 'run'}"), "--dry-run", status=2).stderr
    assert "cannot resume with a change to train.init_from" in said


def test_other_validation_data_starts_the_best_and_the_patience_again(run):
    best = max(record["step"] for record in records(run, "best") if record["best"])
    Path("other.txt").write_text("never seen before " * 20)
    other = sets("data.valid=other.txt", "train.keep_checkpoints=1", "train.patience=0")
    assert "other.txt" in mgpu(*LAUNCH, *other, "--steps", 10).stderr
    *old, new = records(run, "best")
    assert new["valid_loss"] > min(record["valid_loss"] for record in old)
    assert (new["step"], new["best"]) == (9, True) and steps() == [best, 9, 10]
    assert (run / "checkpoints" / "best").resolve().name == "step-9"

    Path("other.txt").rename("moved.txt")
    assert "start again" not in mgpu(*LAUNCH, "--dry-run", *sets("data.valid=moved.txt")).stderr


def test_a_run_with_one_digest_for_both_splits_takes_other_validation_data_only(run):
    forget_overrides(run)
    Path("other.txt").write_text("never seen before " * 20)
    assert "start again" not in mgpu(*LAUNCH, "--dry-run").stderr
    assert "start again" in mgpu(*LAUNCH, "--dry-run", *sets("data.valid=other.txt")).stderr
    assert "other.txt" in mgpu(*LAUNCH, *sets("data.train=other.txt"), status=2).stderr


@pytest.mark.parametrize("loss", ["missing target", "empty target", "removed"])
def test_a_run_whose_checkpoints_are_out_of_sight_is_refused_with_nothing_touched(run, loss):
    (run / "checkpoints").rename("elsewhere")
    if loss != "removed":
        (run / "checkpoints").symlink_to(Path("mount").absolute())
    if loss == "empty target":
        Path("mount").mkdir()
    before = snapshot(".")
    said = mgpu(*LAUNCH, "--steps", 1, status=2).stderr
    assert str(Path("run/checkpoints" if loss == "removed" else "mount").absolute()) in said
    assert snapshot(".") == before


@pytest.fixture(scope="module")
def scored(tmp_path_factory):
    """A translator whose checkpoints lie behind a link, after a step that a script has scored at 100."""
    folder = tmp_path_factory.mktemp("scored")
    for score in (100, 1):
        (folder / f"{score}.sh").write_text(f"#!/bin/sh\necho {score}\n")
        (folder / f"{score}.sh").chmod(0o755)
    pairs = write_corpus(folder, [3] * 4, words=5)
    keys = f"data.train={pairs}", f"data.valid={pairs}", "model.embedding_size=4", "model.state_size=4"
    keys += "train.samples=0", "train.precision=float32", "train.keep_checkpoints=1", "parallel.xla=none"
    launch = ["launch", "demo", *sets(*keys, "train.patience=0"), "--out", "run"]
    (folder / "disk").mkdir()
    with RunFolder(folder / "run").claimed():
        pass
    (folder / "run" / "checkpoints").symlink_to(folder / "disk")
    mgpu(*launch, *sets("train.valid_script=100.sh", "train.validate_every=2"), "--steps", 2, cwd=folder)
    return folder, launch


def test_scoring_and_generating_work_through_a_link(scored):
    folder, _ = scored
    assert {"valid_bleu", "valid_script"} <= set(records(folder / "run", "best")[0])
    assert mgpu("generate", "run/checkpoints/step-2", "source", cwd=folder).stdout.count("\n") == 4


def test_another_script_starts_the_best_and_the_patience_again(scored):
    folder, launch = scored
    assert "give train.valid_script again" in mgpu(*launch, cwd=folder, status=2).stderr
    mgpu(*launch, *sets("train.valid_script=1.sh", "train.validate_every=4"), "--steps", 5, cwd=folder)
    scores = [(record["valid_script"], record["best"]) for record in records(folder / "run", "best")]
    assert scores == [(100, True), (1, True)] and Checkpoints(folder / "disk").steps() == [2, 4, 5]

    again = [*launch, *sets("train.valid_script=1.sh"), "--dry-run"]
    assert "start again" not in mgpu(*again, cwd=folder).stderr
    edit(folder / "1.sh", "echo 1", "echo 2")
    assert "The former best, step 4, is kept" in mgpu(*again, cwd=folder).stderr


def test_ctrl_c_saves_though_the_output_has_closed(run):
    """As in `mgpu launch ... 2>&1 | tee log`. Each validation prints a line."""
    command = [*COMMAND, *LAUNCH, *sets("train.checkpoint_every=1000000", "train.patience=1000000")]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as launcher:
        assert any(b"validation" in line for line in launcher.stdout)
        launcher.stdout.close()
        seen = len(records(run))
        eventually(lambda: len(records(run)) > seen + 6 or launcher.poll() is not None)
        launcher.send_signal(signal.SIGINT)
    assert launcher.returncode == 128 + signal.SIGINT
    assert steps()[-1] == len(records(run)) > seen + 6


def test_a_report_replaces_only_a_report(run):
    Path("index.html").write_text("<!doctype html><title>My page</title>")
    assert "is not a report" in mgpu("report", run, "--out", "index.html", status=2).stderr
    assert "My page" in Path("index.html").read_text()
    for _ in range(2):
        mgpu("report", run)
