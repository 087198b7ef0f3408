"""The language model as a task: one stream of words, cut into windows."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mgpu.data.lines import prose
from mgpu.data.text import Dictionary, inherit_dictionary, unknown_note, write_ids
from mgpu.model import Examples, Generator, Network, Split, Task, Vocabulary
from mgpu.models.language import sample
from mgpu.models.language.windows import Windows, check_length
from mgpu.models.lstm_lm.settings import Data, Generation, Model


class LstmLm(Task):
    """A stack of LSTMs that predicts the next word."""

    generation = Generation

    def __init__(self, model: Model, data: Data) -> None:
        self.model, self.data = model, data

    def preparation(self) -> Sequence[Any]:
        data, train = self.data, self.data.train or sample.SOURCE
        return [train, data.valid, self.model.vocab_size, data.seq_length, data.extend_vocabulary]

    def sample(self, folder: Path) -> dict[Split, Any]:
        paragraphs = sample.paragraphs(sample.pages().lower())
        return sample.write(folder, [" ".join(re.findall(r"\w+|[.,:()]", one)) for one in paragraphs])

    def learn(self, folder: Path, files: Path) -> None:
        words = Dictionary.build(tokens for tokens, _ in prose(files))
        words.capped(self.model.vocab_size).write(folder / "words.json")

    def inherit(self, folder: Path, files: Path) -> str:
        counts = Counter(token for tokens, _ in prose(files) for token in tokens)
        extend, size = self.data.extend_vocabulary, self.model.vocab_size
        words, fix = inherit_dictionary(folder / "words.json", counts, extend, size, "model.vocab_size")
        return unknown_note(counts, words.ids, "words", fix)

    def vocabularies(self, folder: Path) -> list[Vocabulary]:
        weights = {"embedding/rows": 0, "softmax/bias": 0}
        if not self.model.tie_embeddings:
            weights["output_projection/rows"] = 0
        return [Vocabulary("words", Dictionary.read(folder / "words.json").rows, weights)]

    def store(self, folder: Path, split: Split, files: Path) -> str:
        encode = Dictionary.read(folder / "words.json").encode
        rows = (encode(tokens) if ended else encode(tokens)[:-1] for tokens, ended in prose(files))
        words = write_ids(folder / f"{split}.ids", rows).sum()
        check_length(files, words, self.data.seq_length)
        return f"{words:,} words"

    def examples(self, folder: Path, split: Split) -> Examples | None:
        path = folder / f"{split}.ids"
        return Windows(path, self.data.seq_length) if path.exists() else None

    def shorter(self, length: int) -> str | None:
        return f"data.seq_length={length}"

    def economies(self) -> list[str]:
        return [] if self.model.tie_embeddings else ["model.tie_embeddings=true"]

    def sound_in_float16(self) -> bool:
        return True

    def network(self, folder: Path) -> Network:
        from keras.initializers import RandomNormal

        from mgpu.layers.cells import Lstm
        from mgpu.layers.vocabulary import Softmax, Table
        from mgpu.models.language.network import stack

        model = self.model
        embedding = Table("embedding", model.vocab_size, model.embedding_size, RandomNormal(0.0, 0.05))
        output = embedding
        if not model.tie_embeddings:
            output = Table("output_projection", model.vocab_size, model.state_size, RandomNormal(0.0, 0.01))
        widths = [model.embedding_size, *[model.state_size] * (model.num_layers - 1)]
        layers = [
            Lstm(f"lstm{n}", width, model.state_size, model.dropout) for n, width in enumerate(widths, 1)
        ]
        return stack(embedding, layers, Softmax("softmax", output, model.label_smoothing))

    def generator(self, folder: Path, trained: Any) -> Generator:
        from mgpu.models.lstm_lm.generator import Continuer

        return Continuer(Dictionary.read(folder / "words.json"), trained)
