"""The chatbot as a task: rows that each read their own stretch of one long text."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mgpu.data.sources import Skipped
from mgpu.data.text import write_ids
from mgpu.model import Examples, Generator, Network, Split, Task, Vocabulary
from mgpu.models.chatbot.characters import Characters, files, text
from mgpu.models.chatbot.settings import Data, Generation, Model
from mgpu.models.language import sample
from mgpu.models.language.windows import Windows, check_length

_NAMED = 10


class Chatbot(Task):
    """A recurrent model that predicts the next character of a conversation."""

    generation = Generation

    def __init__(self, model: Model, data: Data) -> None:
        self.model, self.data = model, data

    def preparation(self) -> Sequence[Any]:
        train = files(self.data.train) if self.data.train else [sample.SOURCE]
        valid = files(self.data.valid) if self.data.valid else []
        return [train, valid, self.data.seq_length, self.data.extend_vocabulary]

    def sample(self, folder: Path) -> dict[Split, Any]:
        paragraphs = sample.paragraphs(sample.pages())
        return sample.write(folder, [f"> {' '.join(one.split())}" for one in paragraphs if one[:1].isalpha()])

    def learn(self, folder: Path, files: Path) -> None:
        Characters.build(text(files)).write(folder)

    def inherit(self, folder: Path, files: Path) -> str:
        inherited = Characters.read(folder)
        extended = inherited.extended(Characters.build(text(files)))
        if self.data.extend_vocabulary:
            extended.write(folder)
        elif new := len(extended.known) - len(inherited.known):
            return f"the base lacks {new:,} kinds of character (data.extend_vocabulary=true adds them)"
        return ""

    def vocabularies(self, folder: Path) -> list[Vocabulary]:
        ids = {character: i for i, character in enumerate(Characters.read(folder).known)}
        weights = {"embedding/rows": 0, "output_projection/rows": 0, "softmax/bias": 0}
        return [Vocabulary("characters", ids, weights)]

    def store(self, folder: Path, split: Split, files: Path) -> str:
        characters, skipped, unknown = Characters.read(folder), Skipped(), Counter[str]()

        def rows() -> Iterator[np.ndarray]:
            for passage in text(files, skipped):
                ids = characters.encode(passage)
                if len(ids) < len(passage):
                    unknown.update(passage.translate(dict.fromkeys(map(ord, characters.known))))
                yield ids

        count = write_ids(folder / f"{split}.ids", rows()).sum()
        check_length(files, count, self.data.seq_length)
        commonest = " ".join(repr(character) for character, _ in unknown.most_common(_NAMED))
        left_out = f" (left out {unknown.total():,} unknown, most often {commonest})" if unknown else ""
        return f"{count:,} characters{left_out}{skipped}"

    def examples(self, folder: Path, split: Split) -> Examples | None:
        path = folder / f"{split}.ids"
        return Windows(path, self.data.seq_length, "streams") if path.exists() else None

    def shorter(self, length: int) -> str | None:
        return f"data.seq_length={length}"

    def sound_in_float16(self) -> bool:
        return True

    def network(self, folder: Path) -> Network:
        from mgpu.layers.cells import Gru, Lstm
        from mgpu.layers.dense import glorot
        from mgpu.layers.vocabulary import Softmax, Table
        from mgpu.models.language.network import stack

        kind, width, size = self.model.model, self.model.rnn_size, len(Characters.read(folder).known)
        embedding = Table("embedding", size, width, glorot(size, width))
        output = Table("output_projection", size, width, glorot(size, width))
        cell = Gru if kind == "gru" else Lstm
        layers = [cell(f"{kind}{number + 1}", width, width) for number in range(self.model.num_layers)]
        return stack(embedding, layers, Softmax("softmax", output))

    def generator(self, folder: Path, trained: Any) -> Generator:
        from mgpu.models.chatbot.chat import Chat

        return Chat(Characters.read(folder), trained)
