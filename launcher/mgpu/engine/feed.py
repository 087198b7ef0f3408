"""Turning a step's examples into the micro-batches that one rank needs, ahead of time."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from mgpu.data.order import scramble
from mgpu.engine.split import Splitter, bucket, ceil_div
from mgpu.model import NOISE, Examples, Fields

T = TypeVar("T")

Micro = list[Fields]
"""One micro-batch's fields for each rank of a vocabulary group. Ranks read each other's ids from here,
so only vectors have to travel."""


@dataclass(frozen=True)
class Batch:
    micros: list[Micro]
    examples: int
    tokens: int
    """Both over all devices."""


def collate(
    examples: Examples, indices: np.ndarray, keys: np.ndarray, rows: int, lengths: Iterable[int]
) -> Fields:
    fields = examples.collate(indices, rows, [int(length) for length in lengths])
    return fields | {NOISE: np.pad(keys, (0, rows - len(keys)))}


class Feed:
    def __init__(self, splitter: Splitter, rank: int, seed: int) -> None:
        self._splitter, self._seed = splitter, seed
        layout = splitter.layout
        self._copies = [layout.place(member)[1] for member in layout.vocab_group(rank)]

    def batch(self, examples: Examples, indices: np.ndarray, step: int) -> Batch:
        lengths = examples.lengths[indices]
        keys = (scramble(indices, self._seed, step, 1) >> np.uint64(32)).astype(np.int64)

        def fields(part: np.ndarray) -> Fields:
            widest = self._splitter.padded((lengths[part] if len(part) else lengths).max(axis=0))
            return collate(examples, indices[part], keys[part], bucket(len(part)), widest)

        micros = [[fields(parts[copy]) for copy in self._copies] for parts in self._splitter.split(lengths)]
        return self._batch(micros, len(indices), int(lengths[:, -1].sum()))

    def worst(self, examples: Examples) -> Batch:
        """A batch that is as large as any can be: full rows of the longest target, padded on every axis."""
        splitter = self._splitter
        indices = np.full(splitter.worst_rows, examples.lengths[:, -1].argmax())
        fields = collate(examples, indices, indices.astype(np.int64), len(indices), splitter.longest)
        # Memory stops growing once a pipeline is full.
        count = (
            1 if splitter.along_time else min(splitter.layout.microbatches, 2 * splitter.layout.stages - 1)
        )
        return self._batch(
            [[fields] * len(self._copies)] * count, len(indices), len(indices) * splitter.longest[-1]
        )

    def given(self, fields: Fields, rows: int) -> Batch:
        """The same fields for every copy, whole."""
        return Batch([[fields | {NOISE: np.zeros(rows, np.int64)}] * len(self._copies)], rows, rows)

    def _batch(self, micros: list[Micro], examples: int, tokens: int) -> Batch:
        if self._splitter.along_time:
            count = self._splitter.layout.microbatches
            micros = [[_window(fields, index, count) for fields in micros[0]] for index in range(count)]
        return Batch(micros, examples, tokens)


def _window(fields: Fields, index: int, count: int) -> Fields:
    def window(x: np.ndarray) -> np.ndarray:
        return x[ceil_div(len(x) * index, count) : ceil_div(len(x) * (index + 1), count)]

    return {name: x if name == NOISE else window(x) for name, x in fields.items()}


def ahead(items: Iterable[T]) -> Iterator[T]:
    """Makes each item on another thread while the one before it is in use."""
    source = iter(items)
    with ThreadPoolExecutor(1, "feed") as thread:
        coming = thread.submit(next, source, None)
        while (item := coming.result()) is not None:
            coming = thread.submit(next, source, None)
            yield item
