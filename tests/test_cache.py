"""Prepared data is never stale or damaged."""

import errno
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from helpers import write_corpus
from mgpu.data import audio, prepared
from mgpu.data.prepared import prepare
from mgpu.errors import MgpuError
from mgpu.files import digest
from mgpu.recipe.load import find, load


@pytest.fixture
def task(tmp_path, monkeypatch):
    monkeypatch.setenv("MGPU_CACHE", str(tmp_path / "cache"))
    corpus = write_corpus(tmp_path / "text", [5] * 20)
    return load(find("demo"), [f"data.train={corpus}", f"data.valid={corpus}"]).task()


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != "prepared.txt"}


def replace_unseen(path, content):
    """As `cp -p` or `rsync -t` of a file with the same size and time would."""
    before = path.stat()
    assert len(content) == before.st_size
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # The kernel's clock moves in ticks.
        path.write_bytes(content)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


DAMAGE = {
    "cut short": lambda folder: os.truncate(folder / "train.source.ids", 40),
    "removed": lambda folder: (folder / "valid.lengths.npy").unlink(),
    "zeroed": lambda folder: replace_unseen(path := folder / "train.target.ids", bytes(path.stat().st_size)),
    "no summary": lambda folder: (folder / "prepared.txt").unlink(),
    "half a summary": lambda folder: os.truncate(folder / "prepared.txt", 30),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_cache_is_prepared_again(task, damage):
    first = prepare(task)
    whole = contents(first.folder)
    DAMAGE[damage](first.folder)
    again = prepare(task)
    assert (again, contents(again.folder)) == (first, whole)
    assert list(first.folder.parent.iterdir()) == [first.folder]


def test_a_rank_refuses_data_that_was_damaged_after_the_launch(task):
    folder = prepare(task).folder
    prepared.require_whole(folder)
    DAMAGE["removed"](folder)
    with pytest.raises(MgpuError, match="Launch again"):
        prepared.require_whole(folder)


def test_a_copied_cache_is_used_as_it_is(task, tmp_path, monkeypatch):
    first = prepare(task)
    monkeypatch.setenv("MGPU_CACHE", str(shutil.copytree(tmp_path / "cache", tmp_path / "copy")))
    monkeypatch.setattr(task, "store", None)
    assert contents(prepare(task).folder) == contents(first.folder)


def test_the_digest_is_the_one_that_earlier_runs_hold(task):
    data = prepare(task)
    assert data.digest == digest(*sorted(path for path in data.folder.iterdir() if path.suffix != ".txt"))


@pytest.mark.parametrize(("recipe", "source"), [("wavenet", "."), ("deepspeech", "a.csv")])
def test_a_recording_replaced_by_one_of_equal_size_and_time_is_noticed(tmp_path, recipe, source):
    for name, period in (("a.wav", 9), (".other.wav", 5)):
        audio.write(tmp_path / name, np.sin(np.arange(16000) / period) / 2, 16000)
    (tmp_path / "a.csv").write_text("wav_filename,transcript\na.wav,la\n")
    task = load(find(recipe), [f"data.train={tmp_path / source}"]).task()
    first = prepare(task)
    replace_unseen(tmp_path / "a.wav", (tmp_path / ".other.wav").read_bytes())
    assert prepare(task).digest != first.digest


def test_a_file_that_changes_while_it_is_read_does_not_poison_the_cache(task, monkeypatch):
    source, learn = task.data.train[0], task.learn
    original = source.read_text()

    def learn_after_an_edit(folder, files):
        source.write_text(original.replace("w", "edited"))
        learn(folder, files)

    with monkeypatch.context() as patch:
        patch.setattr(task, "learn", learn_after_an_edit)
        prepare(task)
    source.write_text(original)
    assert "edited" not in (prepare(task).folder / "source.json").read_text()


def test_a_full_disk_is_named_and_leaves_nothing(task, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(task, "store", full)
    with pytest.raises(MgpuError, match=f"Cannot write to {tmp_path}/cache/data: No space.*MGPU_CACHE"):
        prepare(task)
    assert not list((tmp_path / "cache" / "data").iterdir())


OWN = """
from pathlib import Path
from mgpu.model import Task
from mgpu.recipe.settings import DataSettings, InputFile, InputPath, ModelSettings

class Data(DataSettings):
    extras: dict[str, InputFile]
    folder: InputPath

class Own(Task):
    examples = network = None

    def __init__(self, model: ModelSettings, data: Data):
        self.model, self.data = model, data

    def store(self, folder, split, files):
        from cleaning import clean

        paths = [Path(files), self.data.extras["stop"], self.data.folder / "linked" / "part"]
        return clean(" ".join(path.read_text() for path in paths))
"""
READER = """
import pathlib
from mgpu.data.prepared import prepare
from mgpu.recipe.load import load

print(prepare(load(pathlib.Path("recipe.yaml")).task()).notes[0])
"""


@pytest.mark.parametrize("changed", ["text", "stop", "far/part", "rules.py"])
def test_a_users_task_is_prepared_again_when_anything_it_reads_changes(tmp_path, changed):
    files = {
        "recipe.yaml": "model: {name: 'own:Own'}\ndata: {train: text, extras: {stop: stop}, folder: near}",
        "own.py": OWN,
        "cleaning.py": "import rules\nclean = lambda text: f'{text} {rules.WORD}'",
        "rules.py": "WORD = 'old'",
        **dict.fromkeys(["text", "stop", "far/part"], "old"),
    }
    for folder in ("near", "far"):
        (tmp_path / folder).mkdir()
    (tmp_path / "near" / "linked").symlink_to(tmp_path / "far")
    for name, text in files.items():
        (tmp_path / name).write_text(text)

    def note():
        return subprocess.check_output([sys.executable, "-BP", "-c", READER], cwd=tmp_path, text=True)

    assert note() == "train: old old old old\n"
    (tmp_path / changed).write_text(files[changed].replace("old", "newer"))
    assert "newer" in note()
