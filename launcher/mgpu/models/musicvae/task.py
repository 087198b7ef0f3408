"""MusicVAE as a task: windows of 16 bars for melody, bass and drums."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mgpu.data.sources import stamp
from mgpu.model import PADDING, Examples, Fields, Generator, Network, Split, Task
from mgpu.models.musicvae import corpus, sample, trios
from mgpu.models.musicvae.settings import Data, Generation, Model

_SHAPE = (trios.BARS * trios.STEPS, len(trios.SIZES))


class Trios(Examples):
    """Stored windows of trios, as the [time, rows, instrument] field `tokens`."""

    def __init__(self, path: Path) -> None:
        self._windows = np.memmap(path, np.int16, "r").reshape(-1, *_SHAPE)
        self.lengths = np.broadcast_to(np.int32(self._windows[0].size), (len(self._windows), 1))

    def collate(self, indices: np.ndarray, rows: int, lengths: Sequence[int]) -> Fields:
        tokens = np.full((_SHAPE[0], rows, _SHAPE[1]), PADDING, np.int32)
        tokens[:, : len(indices)] = self._windows[indices].swapaxes(0, 1)
        return {"tokens": tokens}


class MusicVae(Task):
    """A hierarchical variational autoencoder of trios."""

    generation = Generation

    def __init__(self, model: Model, data: Data) -> None:
        self.model, self.data = model, data

    def preparation(self) -> Sequence[Any]:
        sources = (self.data.train, self.data.valid)
        stamps = [stamp(corpus.files(source)) if source else None for source in sources]
        return [*stamps, self.data.max_tensors_per_notesequence]

    def sample(self, folder: Path) -> dict[Split, Any]:
        return sample.write(folder)

    def store(self, folder: Path, split: Split, files: Path) -> str:
        most = self.data.max_tensors_per_notesequence
        return corpus.store(files, folder / f"{split}.windows", most, spread=split == "train")

    def examples(self, folder: Path, split: Split) -> Examples | None:
        path = folder / f"{split}.windows"
        return Trios(path) if path.exists() else None

    def sound_in_float16(self) -> bool:
        return True

    def network(self, folder: Path) -> Network:
        from mgpu.models.musicvae.network import build

        return build(self.model)

    def generator(self, folder: Path, trained: Any) -> Generator:
        from mgpu.models.musicvae.composer import Composer

        return Composer(self.model, trained)
