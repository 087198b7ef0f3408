"""Trains a small model of each kind on real data, and scores it on data that it never saw.

Arguments choose among translation, speech, chat, sound and music. The default is all. Each uses one core.
"""

import bz2
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from mgpu.data import audio
from mgpu.models.deepspeech.manifest import clips
from mgpu.models.musicvae import corpus
from mgpu.models.musicvae.trios import SIZES
from mgpu.models.wavenet.waves import quantise
from runner import CORES, DATA, mgpu, setting


def evaluate(name: str, run: Path, *words: object) -> None:
    found = subprocess.check_output(mgpu("evaluate", str(run), [], "--json", *words))
    print(f"{name}:", *(f"{key} {x:.3f}" for key, x in json.loads(found).items()), flush=True)


def scores(folder: Path, recipe: str, sets: list[str], *test: Path) -> None:
    """Of the checkpoint that validation found best."""
    run, start = folder / "run", time.perf_counter()
    subprocess.run(mgpu("launch", recipe, sets, "--out", run, cores=CORES[:1]), check=True)
    print(f"{recipe} trained for {(time.perf_counter() - start) / 60:.1f} minutes")
    evaluate("validation", run)
    evaluate("test", run, *test)


def linked(folder: Path, paths: Iterable[Path]) -> Path:
    folder.mkdir()
    for path in paths:
        (folder / path.name).symlink_to(path)
    return folder


def translation(folder: Path) -> None:
    train, valid, test = (
        [DATA / "multi30k" / f"{split}.tok.{side}" for side in ("en", "de")]
        for split in ("train", "val", "test2016")
    )
    scores(folder, "nematus_multi30k", [setting("data.train", train), setting("data.valid", valid)], *test)


def speech(folder: Path) -> None:
    train, valid, test = (DATA / "fsdd" / f"{split}.csv" for split in ("train", "dev", "test"))
    sets = "model.n_hidden=384 model.dropout_rate=0.3 data.order=shuffled train.batch_size=16"
    sets += " train.learning_rate=0.0003 train.clip_norm=5 train.schedule=cosine train.decay_steps=4000"
    sets += " train.max_steps=4000 train.max_epochs=80 train.validate_every=1000 train.validate_by=wer"
    scores(
        folder,
        "deepspeech",
        [setting("data.train", train), setting("data.valid", valid), *sets.split()],
        test,
    )
    (folder / "words").write_text("\n".join(clip.transcript for clip in clips([train])))
    evaluate("test, with the training set's words", folder / "run", test, "--words", folder / "words")


def chat(folder: Path) -> None:
    """The last two fiftieths of the lines are for validation and the test."""
    lines = bz2.decompress((DATA / "scotus" / "scotus.bz2").read_bytes()).splitlines(keepends=True)
    held = len(lines) // 50
    for name, part in (
        ("train", lines[: -2 * held]),
        ("valid", lines[-2 * held : -held]),
        ("test", lines[-held:]),
    ):
        (folder / name).write_bytes(b"".join(part))
    sets = "model.rnn_size=384 model.num_layers=1 train.batch_size=64 train.learning_rate=0.004"
    sets += " train.schedule=cosine train.decay_steps=2500 train.max_steps=2500 train.validate_every=500"
    splits = [setting(f"data.{name}", folder / name) for name in ("train", "valid")]
    scores(folder, "chatbot_rnn", [*splits, *sets.split()], folder / "test")


def sound(folder: Path) -> None:
    train, valid, test = (
        linked(folder / split, (clip.audio for clip in clips([DATA / "ljspeech" / f"{split}.csv"])))
        for split in ("train", "dev", "test")
    )
    sets = "model.nb_filters=48 model.dilation_depth=5 data.fragment_length=319 data.fragment_stride=256"
    sets += " train.optimizer=adam train.learning_rate=0.003 train.schedule=cosine train.decay_steps=1200"
    sets += " train.max_steps=1200"
    scores(
        folder, "wavenet", [setting("data.train", train), setting("data.valid", valid), *sets.split()], test
    )

    def pairs(source: Path) -> np.ndarray:
        """Each sample that the model is scored on, after the one before it."""
        found = [quantise(audio.read(path, 4410), 256, True) for path in source.iterdir()]
        cut = [x[63 : 64 + len(range(0, len(x) - 319, 256)) * 256] for x in found]
        return np.concatenate([np.stack([x[:-1], x[1:]]) for x in cut], 1)

    counts = np.zeros((256, 256))
    np.add.at(counts, tuple(pairs(train)), 1)

    def loss(added: float, source: Path) -> float:
        return -np.log(((counts + added) / (counts + added).sum(1, keepdims=True))[*pairs(source)]).mean()

    added = min((0.01, 0.03, 0.1, 0.3, 1, 3), key=lambda added: loss(added, valid))
    print(f"a table of counts plus {added}: test loss {loss(added, test):.3f}")


def music(folder: Path) -> None:
    """Every eighth training piece is for validation."""
    pieces, test = corpus.files(DATA / "midi_trios" / "train"), DATA / "midi_trios" / "eval"
    valid = linked(folder / "valid", pieces[::8])
    train = linked(folder / "train", set(pieces) - set(pieces[::8]))
    sets = "model.z_size=32 model.enc_rnn_size=[32] model.dec_rnn_size=[128] model.free_bits=64"
    sets += " data.max_tensors_per_notesequence=null train.batch_size=16 train.learning_rate=0.004"
    sets += " train.max_steps=1200 train.validate_every=150"
    scores(
        folder,
        "musicvae_trio",
        [setting("data.train", train), setting("data.valid", valid), *sets.split()],
        test,
    )
    corpus.store(test, folder / "windows", None, spread=False)
    tokens = np.fromfile(folder / "windows", np.int16).reshape(-1, len(SIZES))
    shares = [np.bincount(column).max() / len(column) for column in tokens.T]
    print("the commonest token:", *(f"{share:.3f}" for share in shares), f"mean {np.mean(shares):.3f}")


if __name__ == "__main__":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    parts = {part.__name__: part for part in (translation, speech, chat, sound, music)}
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](Path(scratch))
