"""WaveNet as a task: overlapping fragments of quantised audio."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mgpu.data import audio
from mgpu.data.sources import files_in, stamp
from mgpu.data.text import map_ids
from mgpu.errors import InputError
from mgpu.model import PADDING, Examples, Fields, Generator, Network, Split, Task
from mgpu.models.wavenet import sample, waves
from mgpu.models.wavenet.settings import Data, Generation, Model


class Fragments(Examples):
    """Fragments of audio as [length, rows] `samples`. `target` has those that follow the last `scored`."""

    def __init__(self, folder: Path, split: str, length: int, stride: int, scored: int) -> None:
        self._ids, self._length, self._scored = map_ids(folder / f"{split}.ids"), length, scored
        samples, self._stride = np.load(folder / f"{split}.lengths.npy"), stride
        fragments = -((length - samples) // stride)
        self._first_sample, self._first_fragment = (x.cumsum() - x for x in (samples, fragments))
        self.lengths = np.broadcast_to(np.int32(scored), (fragments.sum(), 1))

    def collate(self, indices: np.ndarray, rows: int, lengths: Sequence[int]) -> Fields:
        files = np.searchsorted(self._first_fragment, indices, "right") - 1
        starts = self._first_sample[files] + (indices - self._first_fragment[files]) * self._stride
        window = np.full((self._length + 1, rows), PADDING, np.int32)
        window[:, : len(indices)] = self._ids[starts + np.arange(len(window))[:, None]]
        return {"samples": window[:-1], "target": window[-self._scored :]}


class WaveNet(Task):
    """Dilated causal convolutions that predict the next audio sample."""

    generation = Generation
    inexact = (".ids",)
    fixed_by_base = ("data.use_ulaw", "data.desired_sample_rate", "model.dilation_depth")

    def __init__(self, model: Model, data: Data) -> None:
        self.model, self.data = model, data
        self.length = data.fragment_length or model.receptive_field + 128
        self.scored = self.length - (model.receptive_field - 1 if model.train_only_in_receptive_field else 0)
        self._coding = (data.desired_sample_rate, model.nb_output_bins, data.use_ulaw)
        if self.scored < 1:
            raise InputError(
                f"data.fragment_length is shorter than the receptive field. Make it {model.receptive_field} "
                "or more, or lower model.dilation_depth."
            )

    def preparation(self) -> Sequence[Any]:
        sources = (self.data.train, self.data.valid)
        stamps = [stamp(files_in(source, audio.SUFFIXES)) if source else None for source in sources]
        return [*stamps, self._coding, self.length]

    def sample(self, folder: Path) -> dict[Split, Any]:
        return sample.write(folder)

    def store(self, folder: Path, split: Split, files: Path) -> str:
        return waves.store(folder, split, files, *self._coding, self.length)

    def examples(self, folder: Path, split: Split) -> Examples | None:
        if not (folder / f"{split}.ids").exists():
            return None
        return Fragments(folder, split, self.length, self.data.fragment_stride, self.scored)

    def sound_in_float16(self) -> bool:
        return True

    def network(self, folder: Path) -> Network:
        from mgpu.models.wavenet.network import build

        return build(self.model, self.length, self.scored)

    def generator(self, folder: Path, trained: Any) -> Generator:
        from mgpu.models.wavenet.generator import Synthesiser

        return Synthesiser(self.model, self.data, trained)
