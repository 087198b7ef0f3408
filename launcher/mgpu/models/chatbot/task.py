"""The chatbot as a task: rows that each read their own stretch of one long text."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mgpu.data.sources import Skipped
from mgpu.data.text import write_ids
from mgpu.model import Examples, Generator, Network, Split, Task
from mgpu.models.chatbot.characters import Characters, files, text
from mgpu.models.chatbot.settings import Data, Generation, Model
from mgpu.models.language import sample
from mgpu.models.language.windows import Windows, check_length


class Streams(Windows):
    order = "streams"


class Chatbot(Task):
    generation = Generation

    def __init__(self, model: Model, data: Data) -> None:
        self.model, self.data = model, data

    def preparation(self) -> Sequence[Any]:
        train = files(self.data.train) if self.data.train else [sample.SOURCE]
        return [*train, self.data.seq_length, *(files(self.data.valid) if self.data.valid else [])]

    def sample(self, folder: Path) -> dict[Split, Any]:
        paragraphs = sample.paragraphs(sample.pages())
        return sample.write(folder, [f"> {' '.join(one.split())}" for one in paragraphs if one[:1].isalpha()])

    def learn(self, folder: Path, files: Path) -> None:
        Characters.build(text(files)).write(folder)

    def store(self, folder: Path, split: Split, files: Path) -> str:
        encode, skipped = Characters.read(folder).encode, Skipped()
        count = write_ids(folder / f"{split}.ids", map(encode, text(files, skipped))).sum()
        check_length(files, count, self.data.seq_length)
        return f"{count:,} characters{skipped}"

    def examples(self, folder: Path, split: Split) -> Examples | None:
        path = folder / f"{split}.ids"
        return Streams(path, self.data.seq_length) if path.exists() else None

    def shorter(self, length: int) -> str | None:
        return f"data.seq_length={length}"

    def network(self, folder: Path) -> Network:
        from mgpu.layers.cells import Gru, Lstm
        from mgpu.layers.dense import glorot
        from mgpu.layers.vocabulary import Softmax, Table
        from mgpu.models.language.network import stack

        kind, width, size = self.model.model, self.model.rnn_size, len(Characters.read(folder).known)
        embedding, output = (
            Table(name, size, width, glorot(size, width)) for name in ("embedding", "output_projection")
        )
        cell = Gru if kind == "gru" else Lstm
        layers = [cell(f"{kind}{number + 1}", width, width) for number in range(self.model.num_layers)]
        return stack(embedding, layers, Softmax("softmax", output))

    def generator(self, folder: Path, trained: Any) -> Generator:
        from mgpu.models.chatbot.chat import Chat

        return Chat(Characters.read(folder), trained)
