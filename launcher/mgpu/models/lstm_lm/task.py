"""The language model as a task: one stream of words, cut into windows."""

import pydoc_data.topics
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, model_validator

from mgpu.data.text import Dictionary, map_ids, sentences, write_ids
from mgpu.errors import InputError
from mgpu.model import NOISE, PADDING, Block, Examples, Fields, Link, Lookup, Loss, Network, Split, Task
from mgpu.recipe.settings import Count, DataSettings, Fraction, InputFile, ModelSettings


class Model(ModelSettings):
    vocab_size: Annotated[Count, Field(ge=4)] = 32_000
    """Rows of each table. Rarer words become unknown."""
    embedding_size: Count = 512
    """Width of the embedding."""
    state_size: Count = 1024
    """Width of each LSTM."""
    num_layers: Count = 2
    """LSTMs in the stack."""
    tie_embeddings: bool = False
    """The output projection is the embedding. Needs equal widths."""
    dropout: Fraction = 0.0
    """The rate on each LSTM's input, with one mask for each example."""
    label_smoothing: Fraction = 0.0
    """Probability spread evenly over all words."""

    @model_validator(mode="after")
    def _one_width(self) -> Self:
        if self.tie_embeddings and self.embedding_size != self.state_size:
            raise ValueError("tie_embeddings needs embedding_size equal to state_size")
        return self


class Data(DataSettings):
    train: InputFile | None = None
    """Tokenised UTF-8 text. Without it, Python's own help pages serve as a sample."""
    valid: InputFile | None = None
    """The same, for validation."""
    seq_length: Count = 32
    """Words in an example. Each starts from a zero state."""


class Windows(Examples):
    """Fields are [time, rows]. Text after the last whole window is not used."""

    def __init__(self, ids: np.ndarray, length: int) -> None:
        self._ids, self._length = ids, length
        self.lengths = np.broadcast_to(np.int32(length), ((len(ids) - 1) // length, 1))

    def collate(self, indices: np.ndarray, rows: int, lengths: Sequence[int]) -> Fields:
        window = self._ids[indices * self._length + np.arange(self._length + 1)[:, None]]
        padding = ((0, lengths[0] - self._length), (0, rows - len(indices)))
        previous, target = (
            np.pad(ids, padding, constant_values=PADDING) for ids in (window[:-1], window[1:])
        )
        return {"previous": previous, "target": target}


def _write_sample(folder: Path) -> dict[str, Path]:
    paragraphs = "\n\n".join(pydoc_data.topics.topics.values()).lower().split("\n\n")
    lines = [" ".join(re.findall(r"\w+|[.,:()]", paragraph)) for paragraph in dict.fromkeys(paragraphs)]
    held_out = len(lines) // 20
    for split, part in (("train", lines[held_out:]), ("valid", lines[:held_out])):
        (folder / split).write_text("\n".join(part), encoding="utf-8")
    return {split: folder / split for split in ("train", "valid")}


class LstmLm(Task):
    def __init__(self, model: Model, data: Data) -> None:
        self.model, self.data = model, data

    def preparation(self) -> Sequence[Any]:
        train = self.data.train or Path(pydoc_data.topics.__file__)
        return [train, self.data.valid, self.model.vocab_size, self.data.seq_length]

    def prepare(self, folder: Path) -> list[str]:
        with tempfile.TemporaryDirectory() as scratch:
            splits = {"train": self.data.train} if self.data.train else _write_sample(Path(scratch))
            if self.data.valid:
                splits["valid"] = self.data.valid
            dictionary = Dictionary.build(splits["train"]).capped(self.model.vocab_size)
            dictionary.write(folder / "words.json")
            notes = []
            for split, path in splits.items():
                words = write_ids(
                    folder / f"{split}.ids", map(dictionary.encode, filter(None, sentences(path)))
                )
                if words.sum() <= self.data.seq_length:
                    raise InputError(
                        f"{path} is shorter than one example. Add text, or lower data.seq_length."
                    )
                notes.append(f"{split}: {words.sum():,} words")
            return notes

    def examples(self, folder: Path, split: Split) -> Examples | None:
        path = folder / f"{split}.ids"
        return Windows(map_ids(path), self.data.seq_length) if path.exists() else None

    def shorter(self, length: int) -> str | None:
        return f"data.seq_length={length}"

    def economies(self) -> list[str]:
        return [] if self.model.tie_embeddings else ["model.tie_embeddings=true"]

    def network(self, folder: Path) -> Network:
        from mgpu.layers.lstm import Lstm
        from mgpu.layers.vocabulary import Softmax, Table

        model = self.model
        embedding = Table("embedding", model.vocab_size, model.embedding_size, deviation=0.05)
        chain: list[Link] = [Lookup("words", embedding, ids="previous")]
        for number in range(1, model.num_layers + 1):
            inputs = model.embedding_size if number == 1 else model.state_size
            layer = Lstm(f"lstm{number}", inputs, model.state_size, model.dropout)
            chain.append(Block(layer, (chain[-1].name, NOISE), (layer.name,), carries_state=True))
        output = embedding
        if not model.tie_embeddings:
            output = Table("output_projection", model.vocab_size, model.state_size, deviation=0.01)
        softmax = Softmax("softmax", output, model.label_smoothing)
        return Network([*chain, Loss(softmax, chain[-1].name, "target", mean_over="tokens")], causal=True)
