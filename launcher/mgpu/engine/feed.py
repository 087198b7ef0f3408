"""Turning a step's examples into the micro-batches that one rank needs, ahead of time."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from mgpu.data.order import scramble
from mgpu.engine.split import Splitter, bucket, ceil_div
from mgpu.model import NOISE, STEP, Examples, Fields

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
    largest: bool = False
    """Padding is to take as much memory as real tokens would."""
    continues: bool = False
    """Each row goes on from where it was in the batch before."""


def collate(
    examples: Examples, indices: np.ndarray, keys: np.ndarray, step: int, rows: int, lengths: Iterable[int]
) -> Fields:
    fields = examples.collate(indices, rows, [int(length) for length in lengths])
    return fields | _added(keys, step, rows)


def noise_keys(indices: np.ndarray, seed: int, step: int) -> np.ndarray:
    return (scramble(indices, seed, step, 1) >> np.uint64(32)).astype(np.int64)


def _added(keys: np.ndarray, step: int, rows: int) -> Fields:
    return {NOISE: np.pad(keys, (0, rows - len(keys))), STEP: np.full(rows, step, np.int64)}


class Feed:
    def __init__(self, splitter: Splitter, rank: int, seed: int) -> None:
        self._splitter, self._seed = splitter, seed
        layout = splitter.layout
        self._copies = [layout.place(member)[1] for member in layout.vocab_group(rank)]

    def batch(self, examples: Examples, indices: np.ndarray, step: int) -> Batch:
        """Step 1 is padded to the largest batch that the data can produce, validation included. A plan
        that does not fit thus fails before any weight has changed, and trying it costs no extra pass."""
        splitter, lengths, largest = self._splitter, examples.lengths[indices], step == 1
        keys, streams = noise_keys(indices, self._seed, step), examples.order == "streams"

        def fields(part: np.ndarray) -> Fields:
            chosen = (examples, indices[part], keys[part], step)
            if largest or streams:
                return collate(*chosen, splitter.worst_rows, splitter.longest)
            widest = splitter.padded((lengths[part] if len(part) else lengths).max(axis=0))
            return collate(*chosen, bucket(len(part)), widest)

        if streams:  # A row stays where its state is, also in a short batch.
            places = splitter.evenly(splitter.batch_size)
            split = [[part[part < len(indices)] for part in parts] for parts in places]
        else:
            split = splitter.evenly(len(indices)) if largest else splitter.split(lengths)
        micros = [[fields(parts[copy]) for copy in self._copies] for parts in split]
        if splitter.along_time:
            count = splitter.layout.microbatches
            micros = [[_window(fields, index, count) for fields in micros[0]] for index in range(count)]
        return Batch(micros, len(indices), int(lengths[:, -1].sum()), largest, streams and indices[0] > 0)

    def given(self, fields: Fields, rows: int) -> Batch:
        """The same fields for every copy, whole."""
        return Batch([[fields | _added(np.zeros(0, np.int64), 0, rows)] * len(self._copies)], rows, rows)


def _window(fields: Fields, index: int, count: int) -> Fields:
    def window(x: np.ndarray) -> np.ndarray:
        return x[ceil_div(len(x) * index, count) : ceil_div(len(x) * (index + 1), count)]

    return {name: x if name in (NOISE, STEP) else window(x) for name, x in fields.items()}


def ahead(items: Iterable[T]) -> Iterator[T]:
    """Makes each item on another thread while the one before it is in use."""
    source = iter(items)
    with ThreadPoolExecutor(1, "feed") as thread:
        coming = thread.submit(next, source, None)
        while (item := coming.result()) is not None:
            coming = thread.submit(next, source, None)
            yield item
