"""DeepSpeech as a task: clips' features and transcripts."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np

from mgpu.data.sources import stamp
from mgpu.data.text import map_ids, padded_rows
from mgpu.model import PADDING, Examples, Fields, Generator, Network, Split, Task, Vocabulary
from mgpu.models.deepspeech import corpus, features, sample
from mgpu.models.deepspeech.alphabet import Alphabet, CharacterCounts
from mgpu.models.deepspeech.manifest import clips, listings
from mgpu.models.deepspeech.settings import Data, Decoding, Evaluation, Model

_FRAME_MULTIPLE = 8
"""Batches are padded to this many frames, which bounds the compilations of their kernels."""


class Clips(Examples):
    """Clips as [time, rows, 26] `features`, their mask `frames`, and [characters, rows] `labels`."""

    def __init__(self, folder: Path, split: str, order: Literal["shortest first", "shuffled"]) -> None:
        self.order, self.sort_window = order, 20
        self._exact = np.load(folder / f"{split}.lengths.npy")
        self._starts = self._exact.cumsum(axis=0, dtype=np.int64) - self._exact
        self.lengths = self._exact + -self._exact % [_FRAME_MULTIPLE, 1]
        flat = np.memmap(folder / f"{split}.features", np.float32, "r")
        self._features = flat.reshape(-1, features.COEFFICIENTS)
        self._labels = map_ids(folder / f"{split}.ids")

    def collate(self, indices: np.ndarray, rows: int, lengths: Sequence[int]) -> Fields:
        starts, exact = self._starts[indices].T, self._exact[indices].T
        return {
            "features": padded_rows(self._features, starts[0], exact[0], (lengths[0], rows), 0),
            "frames": np.arange(lengths[0])[:, None] < np.pad(exact[0], (0, rows - len(indices))),
            "labels": padded_rows(self._labels, starts[1], exact[1], (lengths[1], rows), PADDING),
        }


class DeepSpeech(Task):
    """Speech recognition by dense layers and an LSTM, trained with CTC."""

    metrics: ClassVar = {"wer": "lowest", "cer": "lowest"}
    decoding, generation = Evaluation, Decoding
    inexact = (".features",)

    def __init__(self, model: Model, data: Data) -> None:
        self.model, self.data = model, data

    def preparation(self) -> Sequence[Any]:
        data = self.data
        train, valid = (
            [*listings(sources), stamp(clip.audio for clip in clips(sources))] if sources else []
            for sources in (data.train, data.valid)
        )
        spelling = data.alphabet_config_path, data.fold_case, data.fold_punctuation, data.extend_vocabulary
        return [train, valid, data.max_seconds, spelling]

    def sample(self, folder: Path) -> dict[Split, Any]:
        return sample.write(folder)

    def _folding(self, characters: str) -> Alphabet:
        return Alphabet(characters, self.data.fold_case, self.data.fold_punctuation)

    def _alphabet(self, folder: Path) -> Alphabet:
        return self._folding("".join(json.loads((folder / "alphabet.json").read_bytes())))

    def _choose_alphabet(self, folder: Path, files: Sequence[Path], default: Alphabet) -> None:
        path = self.data.alphabet_config_path
        alphabet = self._folding((Alphabet.read(path) if path else default).characters)
        if self.data.extend_vocabulary:
            alphabet = CharacterCounts(clips(files)).extended(alphabet)
        # A stray character in either split should stop the launch now, not after an hour of decoding.
        CharacterCounts(clips([*files, *(self.data.valid or ())])).require(alphabet)
        (folder / "alphabet.json").write_text(json.dumps([*alphabet.characters]))

    def learn(self, folder: Path, files: Sequence[Path]) -> None:
        self._choose_alphabet(folder, files, Alphabet.DEFAULT)

    def inherit(self, folder: Path, files: Sequence[Path]) -> str:
        self._choose_alphabet(folder, files, self._alphabet(folder))
        return ""

    def vocabularies(self, folder: Path) -> list[Vocabulary]:
        ids = {label: i for i, label in enumerate([*self._alphabet(folder).characters, "blank"])}
        weights = {"layer6.dense/kernel": 1, "layer6.dense/bias": 0}
        return [Vocabulary("characters and the blank", ids, weights)]

    def store(self, folder: Path, split: Split, files: Sequence[Path]) -> str:
        return corpus.store(folder, split, files, self._alphabet(folder), self.data.max_seconds)

    def examples(self, folder: Path, split: Split) -> Examples | None:
        return Clips(folder, split, self.data.order) if (folder / f"{split}.ids").exists() else None

    def shorter(self, length: int) -> str | None:
        return f"data.max_seconds={(length - length % _FRAME_MULTIPLE) / 50:g}" if length >= 50 else None

    def sound_in_float16(self) -> bool:
        return True

    def network(self, folder: Path) -> Network:
        from mgpu.models.deepspeech.network import build

        return build(self.model, len(self._alphabet(folder).characters) + 1)

    def generator(self, folder: Path, trained: Any) -> Generator:
        from mgpu.models.deepspeech.transcriber import Transcriber

        return Transcriber(self._alphabet(folder), trained)
