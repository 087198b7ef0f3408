"""Checkpoints and run folders that are damaged, in use, or someone else's. No rank is started."""

import json
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

from helpers import TESTS, mgpu, tensors
from mgpu.errors import InputError, MgpuError
from mgpu.run.checkpoints import Checkpoints, Progress, tensor_path
from mgpu.run.folder import RunFolder, Saved, require_asked
from mgpu.run.tensor_files import fill

SHAPES = {"weights": {"w": (3, 5), "b": (2,)}, "adam_m": {"w": (3, 5), "b": (2,)}}


def written(checkpoints, step):
    partial = checkpoints.begin(SHAPES)
    ranges = [(name, 0, np.full(count, step, np.float32)) for name, count in (("w", 15), ("b", 2))]
    return partial, {kind: fill(tensor_path(partial, kind), SHAPES[kind], ranges) for kind in SHAPES}


def save(checkpoints, step, keep=2, **facts):
    partial, sums = written(checkpoints, step)
    checkpoints.commit(partial, Progress(precision="float32", step=step, **facts), sums, keep)


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def flip(path, chance):
    """A bit that means something: white space and the spelling of a number do not."""
    data = bytearray(path.read_bytes())
    places = [i for i, byte in enumerate(data) if path.suffix != ".json" or chr(byte).isalpha()]
    data[chance.choice(places)] ^= 1 << chance.integers(8)
    path.write_bytes(data)


def cut(path, chance):
    os.truncate(path, chance.integers(path.stat().st_size))


@pytest.mark.parametrize("harm", [flip, cut, lambda path, _: path.unlink()])
@pytest.mark.parametrize(
    "name", ["weights.safetensors", "adam_m.safetensors", "progress.json", "checksums.json"]
)
def test_a_damaged_checkpoint_is_skipped_with_a_warning_and_kept(tmp_path, name, harm):
    checkpoints, chance = Checkpoints(tmp_path), np.random.default_rng(0)
    save(checkpoints, 1, best_step=1)
    for number in range(1, 6):
        save(checkpoints, 2, best_step=2)
        assert checkpoints.set_aside_damaged() == []
        harm(checkpoints.path(2) / name, chance)
        before = contents(checkpoints.path(2))
        (warning,) = checkpoints.set_aside_damaged()
        assert name in warning and contents(tmp_path / f"damaged-step-2-{number}") == before
        assert checkpoints.latest().step == 1 and (tmp_path / "best").resolve() == checkpoints.path(1)


def test_a_changed_number_in_the_progress_is_damage_and_with_no_sound_checkpoint_nothing_moves(tmp_path):
    checkpoints = Checkpoints(tmp_path)
    save(checkpoints, 1, updates=1)
    path = checkpoints.path(1) / "progress.json"
    path.write_text(path.read_text().replace('"updates": 1', '"updates": 3'))
    before = contents(tmp_path)
    with pytest.raises(InputError, match=r"does not match its checksum\.\nNo checkpoint"):
        checkpoints.set_aside_damaged()
    assert contents(tmp_path) == before


def test_a_damaged_best_checkpoint_gives_way_to_the_latest(tmp_path, caplog):
    checkpoints = Checkpoints(tmp_path)
    for step in (1, 2, 3):
        save(checkpoints, step, keep=1, best_step=1)
    assert checkpoints.steps() == [1, 3] and checkpoints.preferred() == checkpoints.path(1)
    flip(tensor_path(checkpoints.path(1), "weights"), np.random.default_rng(0))
    assert checkpoints.preferred() == checkpoints.path(3) and "step 3 instead" in caplog.text
    assert tensors(checkpoints.path(3))["b"].tolist() == [3, 3]


def test_only_a_checkpoint_that_reads_back_displaces_an_older_one(tmp_path):
    checkpoints = Checkpoints(tmp_path)
    save(checkpoints, 1, keep=1)
    partial, sums = written(checkpoints, 2)
    assert checkpoints.latest().step == 1
    with tensor_path(partial, "adam_m").open("r+b") as file:  # As if another host's write had been lost.
        file.seek(-8, os.SEEK_END)
        file.write(bytes(8))
    with pytest.raises(MgpuError, match="did not keep"):
        checkpoints.commit(partial, Progress(precision="float32", step=2), sums, 1)
    assert [path.name for path in tmp_path.iterdir()] == ["step-1"]


def test_a_newer_format_is_refused_and_not_taken_for_damage(tmp_path):
    checkpoints = Checkpoints(tmp_path)
    for step in (1, 2):
        save(checkpoints, step)
    (checkpoints.path(2) / "progress.json").write_text('{"format": 99}')
    with pytest.raises(InputError, match="newer mgpu"):
        checkpoints.set_aside_damaged()


@pytest.fixture
def theirs(tmp_path):
    return shutil.copytree(TESTS / "fixtures" / "format-1", tmp_path / "theirs", symlinks=True) / "run"


class Trap:
    def __init__(self, mark):
        self.mark = mark

    def __reduce__(self):
        return Path.touch, (self.mark,)


def header(text):
    return len(text).to_bytes(8, "little") + text


@pytest.mark.parametrize(
    "content",
    [
        lambda mark: pickle.dumps(Trap(mark)),
        lambda _: (1 << 62).to_bytes(8, "little") + b"{}",
        lambda _: header(b"[" * 100_000),
        lambda _: header(b'{"w": {"dtype": "F32", "shape": [1000000000000], "data_offsets": [0, 4]}}'),
        lambda _: header(b'{"w": {"dtype": "F32", "shape": [1], "data_offsets": [-8, 4]}}'),
    ],
)
def test_weights_that_are_not_tensors_are_refused(theirs, tmp_path, content):
    (theirs / "checkpoints" / "step-3" / "weights.safetensors").write_bytes(content(tmp_path / "mark"))
    for path in (theirs, theirs / "checkpoints" / "step-3"):
        with pytest.raises(InputError, match=r"weights\.safetensors"):
            Saved.open(path, trust=False)
    assert not (tmp_path / "mark").exists()


@pytest.mark.parametrize(
    "name", ["recipe.yaml", "checkpoints/step-3/progress.json", "checkpoints/step-3/weights.safetensors"]
)
def test_a_pipe_in_place_of_a_file_does_not_hang(theirs, name):
    (theirs / name).unlink()
    os.mkfifo(theirs / name)
    with pytest.raises(InputError, match=Path(name).name):
        Saved.open(theirs, trust=False)


@pytest.mark.parametrize("key", ["model.name", "train.valid_script"])
def test_a_runs_recipe_runs_only_the_code_that_the_user_names(theirs, tmp_path, key):
    recipe, mine = theirs / "recipe.yaml", tmp_path / "mine.yaml"
    require_asked(recipe, [])
    edits = {
        "model.name": ("lstm_lm", "theirs:build"),
        "train.valid_script": ("samples: 0", "valid_script: x.sh"),
    }
    recipe.write_text(recipe.read_text().replace(*edits[key]))
    mine.write_text(f"extends: {recipe}\n")
    for path in (recipe, mine):
        with pytest.raises(InputError, match=f"give {key} again"):
            require_asked(path, ["train.seed=2"])
        require_asked(path, [f"{key}=mine"])


def test_a_tag_in_a_runs_recipe_builds_no_object(theirs, tmp_path):
    (theirs / "recipe.yaml").write_text(f"model: !!python/object/apply:os.mkdir [{tmp_path / 'mark'}]")
    with pytest.raises(InputError, match="not valid YAML"):
        Saved.open(theirs, trust=False)
    assert not (tmp_path / "mark").exists()


@pytest.mark.parametrize("name", [".lock", "run.json", "logs/rank-0.log", "data/words.json"])
def test_a_link_in_a_run_does_not_carry_writes_to_another_file(theirs, tmp_path, name):
    (precious := tmp_path / "precious").write_bytes((theirs / "run.json").read_bytes())
    (theirs / "logs").mkdir()
    (theirs / name).unlink(missing_ok=True)
    (theirs / name).symlink_to(precious)
    with pytest.raises(InputError, match="is a link"):
        RunFolder(theirs)


def test_an_export_does_not_follow_a_link_to_a_private_file(theirs, tmp_path):
    (tmp_path / "secret").touch()
    (theirs / "data" / "extra.json").symlink_to(tmp_path / "secret")
    assert "extra.json is a link" in mgpu("export", theirs, status=2).stderr


def test_launching_a_runs_recipe_does_not_import_its_code(theirs, tmp_path):
    (theirs / "trap.py").write_text(f"open({str(tmp_path / 'mark')!r}, 'w')")
    (theirs / "recipe.yaml").write_text("model: {name: 'trap:build'}")
    assert "belongs to a run" in mgpu("launch", theirs / "recipe.yaml", status=2, cwd=tmp_path).stderr
    assert not (tmp_path / "mark").exists()


@pytest.mark.parametrize(
    "files", [{"notes.txt": "mine"}, {"run.json": '{"status": "done"}'}, {"run.json": "", "x": ""}]
)
def test_a_folder_with_other_files_is_refused(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match="not an mgpu run"):
        RunFolder(tmp_path)


def test_a_folder_that_cannot_be_written_is_refused_before_planning(tmp_path):
    (tmp_path / "file").touch()
    result = mgpu("launch", "demo", "--out", tmp_path / "file" / "run", status=2)
    assert f"Cannot write to {tmp_path / 'file'}" in result.stderr and "Plan" not in result.stderr


def test_a_second_launch_is_kept_out_until_the_first_has_ended(theirs, monkeypatch):
    monkeypatch.setattr("mgpu.run.folder._LOCK_SECONDS", 0)
    with (
        RunFolder(theirs).claimed(),
        pytest.raises(InputError, match="Another launch"),
        RunFolder(theirs).claimed(),
    ):
        pass
    with RunFolder(theirs).claimed():
        assert json.loads((theirs / "run.json").read_text())["format"] == 1


def test_a_new_run_may_start_with_a_link_for_its_checkpoints(tmp_path):
    for name in ("disk", "run"):
        (tmp_path / name).mkdir()
    (tmp_path / "run" / "checkpoints").symlink_to(tmp_path / "disk")
    assert RunFolder(tmp_path / "run").earlier() is None
    save(Checkpoints(tmp_path / "disk"), 1)
    with pytest.raises(InputError, match="not an mgpu run"):
        RunFolder(tmp_path / "run")


@pytest.mark.parametrize("name", ["translations.txt", "averaged.safetensors"])
def test_a_users_file_in_a_checkpoint_is_neither_damage_nor_pruned(tmp_path, name):
    checkpoints = Checkpoints(tmp_path)
    save(checkpoints, 1, keep=1)
    (checkpoints.path(1) / name).write_text("mine")
    assert checkpoints.set_aside_damaged() == []
    (tmp_path / "partial").mkdir()
    for step in (2, 3):
        save(checkpoints, step, keep=1)
    assert checkpoints.steps() == [1, 3] and (tmp_path / "partial").exists()


def test_a_run_that_was_copied_without_its_links_saves_again(tmp_path):
    save(Checkpoints(tmp_path / "original"), 1, best_step=1)
    checkpoints = Checkpoints(shutil.copytree(tmp_path / "original", tmp_path / "copy"))
    save(checkpoints, 2, best_step=2)
    assert (checkpoints.folder / "best").resolve() == checkpoints.path(2)
    assert contents(checkpoints.folder / "best-1") == contents(checkpoints.path(1))


def test_a_copy_of_a_run_may_not_prune_through_the_originals_link_but_a_moved_run_may(theirs, tmp_path):
    (theirs / "checkpoints").rename(tmp_path / "disk")
    (theirs / "checkpoints").symlink_to(tmp_path / "disk")
    RunFolder(theirs).checkpoints.note_owner()
    copy = shutil.copytree(theirs, tmp_path / "copy", symlinks=True)
    with pytest.raises(InputError, match=f"checkpoints of the run {theirs}"):
        RunFolder(copy)
    assert RunFolder(theirs).checkpoints.steps() == [3]
    assert RunFolder(theirs.rename(tmp_path / "moved")).checkpoints.steps() == [3]
