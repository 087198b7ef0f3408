"""Nematus as a task: its data preparation, its network and its sample translations."""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mgpu.data.text import END, Dictionary
from mgpu.errors import InputError
from mgpu.model import Examples, Fields, Network, Split, Task
from mgpu.models.nematus import corpus, sample
from mgpu.models.nematus.corpus import SIDES, Pairs
from mgpu.models.nematus.settings import Data, Model


class Nematus(Task):
    def __init__(self, model: Model, data: Data) -> None:
        self.model, self.data = model, data
        self.sizes = (model.source_vocab_size, model.target_vocab_size)

    def preparation(self) -> Sequence[Any]:
        data = self.data
        files = [path for pair in (data.train, data.valid, data.dictionaries) for path in pair or [None]]
        return [
            *files,
            self.sizes,
            data.maxlen,
            self.model.tie_encoder_decoder_embeddings,
            Path(sample.__file__),
        ]

    def prepare(self, folder: Path) -> list[str]:
        with tempfile.TemporaryDirectory() as scratch:
            splits = (
                {"train": self.data.train}
                if self.data.train
                else sample.write(Path(scratch), self.data.maxlen)
            )
            if self.data.valid:
                splits["valid"] = self.data.valid
            for files in splits.values():
                corpus.check_aligned(files)
            whole = self._dictionaries(splits["train"])
            capped = [dictionary.capped(size) for dictionary, size in zip(whole, self.sizes, strict=True)]
            for side, dictionary in zip(SIDES, capped, strict=True):
                dictionary.write(folder / f"{side}.json")
            return [
                corpus.store(folder, name, splits[name], capped, self.data.maxlen) for name in sorted(splits)
            ]

    def _dictionaries(self, training: Sequence[Path]) -> list[Dictionary]:
        shared = self.model.tie_encoder_decoder_embeddings
        if not self.data.dictionaries:
            return [Dictionary.build(*training)] * 2 if shared else [*map(Dictionary.build, training)]
        source, target = map(Dictionary.read, self.data.dictionaries)
        if shared and source != target:
            raise InputError(
                "model.tie_encoder_decoder_embeddings needs the same file twice in data.dictionaries."
            )
        return [source, target]

    def examples(self, folder: Path, split: Split) -> Examples | None:
        stored = (folder / f"{split}.lengths.npy").exists()
        return Pairs(folder, split, self.data.maxibatch_size) if stored else None

    def network(self, folder: Path) -> Network:
        from mgpu.models.nematus.network import build

        sides = zip(SIDES, self.sizes, strict=True)
        return build(
            self.model, *(size or Dictionary.read(folder / f"{side}.json").size for side, size in sides)
        )

    def shorter(self, length: int) -> str | None:
        return f"data.maxlen={length - 1}"

    def economies(self) -> list[str]:
        ties = ("tie_decoder_embeddings", "tie_encoder_decoder_embeddings")
        return [f"model.{tie}=true" for tie in ties if not getattr(self.model, tie)]

    def samples(self, folder: Path, count: int, predict: Callable[[Fields], np.ndarray]) -> list[str]:
        """Greedy translations of the first validation sentences."""
        pairs = self.examples(folder, "valid") or self.examples(folder, "train")
        assert pairs is not None
        indices = np.arange(min(count, len(pairs.lengths)))
        given = pairs.collate(indices, len(indices), pairs.lengths.max(axis=0))
        guess = np.full_like(given["target"], END)
        for time in range(len(guess)):
            guess[time] = predict(corpus.fields(given["source"], guess))[time]
            if (guess[: time + 1] == END).any(axis=0).all():
                break
        source, target = (Dictionary.read(folder / f"{side}.json") for side in SIDES)
        return [f"{source.decode(given['source'][:, i])} -> {target.decode(guess[:, i])}" for i in indices]
