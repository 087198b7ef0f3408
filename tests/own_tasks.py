"""Users' models that predict the next byte, each with something that the bundled ones lack."""

from pathlib import Path
from typing import ClassVar, Literal

import numpy as np

from mgpu.model import PADDING, Block, Examples, Generator, Lookup, Loss, Network, Scored, Task, Total
from mgpu.recipe.settings import DataSettings, InputFile, ModelSettings

LENGTH, WIDTH = 6, 8


class Model(ModelSettings):
    trait: Literal["scales", "keras", "total"]


class Data(DataSettings):
    train: InputFile
    valid: InputFile


class Windows(Examples):
    def __init__(self, path):
        self._text = np.fromfile(path, np.uint8)
        self.lengths = np.full(((len(self._text) - 1) // LENGTH, 1), LENGTH)

    def collate(self, indices, rows, lengths):
        ids = np.full((rows, LENGTH + 1), PADDING, np.int32)
        ids[: len(indices)] = self._text[indices[:, None] * LENGTH + np.arange(LENGTH + 1)]
        previous = np.where(ids[:, :-1] == ord(" "), PADDING, ids[:, :-1])
        return {"ids": previous, "next": ids[:, 1:], "importance": (ids[:, 1:] % 4).astype(np.float32)}


class Talkative(Generator):
    functions: ClassVar = {}

    def generate(self, inputs, options):
        yield from ()

    def score(self, files, examples, options):
        print("Scoring", files)
        return Scored({"windows": len(examples.lengths)})


class Bytes(Task):
    metrics: ClassVar = {"windows": "highest"}

    def __init__(self, model: Model, data: Data) -> None:
        self.model, self.data = model, data

    def store(self, folder, split, files):
        return f"{(folder / split).write_bytes(Path(files).read_bytes())} bytes"

    def examples(self, folder, split):
        return Windows(folder / split) if (folder / split).exists() else None

    def generator(self, folder, trained):
        return None if self.model.trait == "total" else Talkative()

    def network(self, folder):
        import keras

        from mgpu.layers.vocabulary import Softmax, Table

        table = Table("bytes", 128, WIDTH, keras.initializers.RandomNormal(0, 1))
        chain, softmax = [Lookup("vectors", table, "ids")], Softmax("softmax", table)
        if self.model.trait == "scales":
            return Network([*chain, Loss(softmax, "vectors", "next", "tokens", scales="importance")])
        if self.model.trait == "total":
            squares = keras.layers.Lambda(lambda x: keras.ops.sum(x * x, -1), name="squares")
            return Network([*chain, Block(squares, ("vectors",), ("loss",)), Total("loss", "tokens")])

        class Attend(keras.Layer):
            def __init__(self):
                super().__init__(name="attend")
                self.attention = keras.layers.MultiHeadAttention(2, WIDTH, name="attention")

            def call(self, x):
                return self.attention(x, x)

        # The first layer's output has a Keras mask, and the second has no weights until it is called.
        chain.append(Block(keras.layers.Masking(name="masking"), ("vectors",), ("masked",)))
        chain.append(Block(Attend(), ("masked",), ("hidden",)))
        return Network([*chain, Loss(softmax, "hidden", "next", "tokens")])
