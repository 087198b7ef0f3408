"""A Transformer that predicts the next byte of a text. See docs/own-model.md."""

import argparse
from pathlib import Path

import keras
import numpy as np
from keras import layers

from mgpu.layers.vocabulary import Softmax, Table
from mgpu.model import PADDING, Block, Examples, Link, Lookup, Loss, Network, Task
from mgpu.recipe.settings import Count, DataSettings, InputFile, ModelSettings


class Model(ModelSettings):
    width: Count = 128
    depth: Count = 4


class Data(DataSettings):
    train: InputFile = Path(argparse.__file__)
    valid: InputFile | None = None
    length: Count = 64


class Windows(Examples):
    def __init__(self, path: Path, length: int) -> None:
        self.text = np.memmap(path, np.uint8, "r")
        self.lengths = np.full(((len(self.text) - 1) // length, 1), length)

    def collate(self, indices, rows, lengths):
        ids, places = np.full((rows, lengths[0] + 1), PADDING, np.int32), np.arange(lengths[0] + 1)
        ids[: len(indices)] = self.text[indices[:, None] * lengths[0] + places]
        return {"ids": ids[:, :-1], "places": np.tile(places[:-1], (rows, 1)), "next": ids[:, 1:]}


class Decoder(keras.Layer):
    def __init__(self, name: str, width: int) -> None:
        super().__init__(name=name)
        self.norms = [layers.LayerNormalization(name=f"norm{i}") for i in (1, 2)]
        self.attention = layers.MultiHeadAttention(4, width // 4, use_bias=False, name="attention")
        self.up, self.down = layers.Dense(4 * width, "gelu", name="up"), layers.Dense(width, name="down")

    def call(self, *inputs):
        x = sum(inputs)
        x += self.attention(normed := self.norms[0](x), normed, use_causal_mask=True)
        return x + self.down(self.up(self.norms[1](x)))


class Transformer(Task):
    def __init__(self, model: Model, data: Data) -> None:
        self.model, self.data = model, data

    def store(self, folder, split, files):
        return f"{(folder / split).write_bytes(files.read_bytes()):,} bytes"

    def examples(self, folder, split):
        return Windows(folder / split, self.data.length) if (folder / split).exists() else None

    def network(self, folder):
        width, start = self.model.width, keras.initializers.RandomNormal(0, 0.02)
        table, places = Table("bytes", 256, width, start), Table("places", self.data.length, width, start)
        chain: list[Link] = [Lookup("what", table, "ids"), Lookup("where", places, "places")]
        reads = ("what", "where")
        for name in (f"decoder{i}" for i in range(self.model.depth)):
            chain.append(Block(Decoder(name, width), reads, reads := (name,)))
        return Network([*chain, Loss(Softmax("softmax", table), reads[0], "next", mean_over="tokens")])
