"""Turning a step's examples into the micro-batches that one rank needs, ahead of time."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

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
    """The part of one step's batch that a rank needs, as padded micro-batches."""

    micros: list[Micro]
    examples: int
    tokens: int
    """Both are counted over all devices."""
    keep_padding: bool = False
    """Padding is computed like real tokens, so that shapes and memory do not depend on the examples."""
    continues: bool = False
    """Each row goes on from where it was in the batch before."""
    indices: list[dict[str, Any]] | None = None
    """For each micro-batch, what the links derive from it, once `Executor.prepared` has added that."""


def collate(
    examples: Examples, indices: np.ndarray, keys: np.ndarray, step: int, rows: int, lengths: Iterable[int]
) -> Fields:
    fields = examples.collate(indices, rows, [int(length) for length in lengths])
    return fields | _added(keys, step, rows)


def noise_keys(indices: np.ndarray, seed: int, step: int) -> np.ndarray:
    return (scramble(indices, seed, step, 1) >> np.uint64(32)).astype(np.int64)


def _added(keys: np.ndarray, step: int, rows: int) -> Fields:
    return {NOISE: np.pad(keys, (0, rows - len(keys))), STEP: np.full(rows, step, np.int64)}


@dataclass(frozen=True)
class Feed:
    """Makes one rank's `Batch` from the indices of a step's examples."""

    splitter: Splitter
    rank: int
    seed: int

    @functools.cached_property
    def _copies(self) -> list[int]:
        layout = self.splitter.layout
        return [layout.place(member)[1] for member in layout.vocab_group(self.rank)]

    def batch(self, examples: Examples, indices: np.ndarray, step: int) -> Batch:
        """Step 1 is padded to the largest batch that the data can produce. A plan that does not fit thus
        fails before any weight has changed, and trying it costs no extra pass."""
        splitter = self.splitter
        if step == 1:
            return self._batch(examples, indices, step, splitter.longest)
        static = splitter.padded(examples.lengths[indices]) if splitter.shapes else None
        return self._batch(examples, indices, step, static)

    def padded(self, examples: Examples, lengths: Sequence[int]) -> Batch:
        """A batch of these lengths that is all padding, to rehearse with."""
        return self._batch(examples, np.zeros(0, np.intp), 0, lengths)

    def _batch(
        self, examples: Examples, indices: np.ndarray, step: int, static: Sequence[int] | None
    ) -> Batch:
        """With `static` lengths, all micro-batches have them, and the most rows."""
        splitter, lengths = self.splitter, examples.lengths[indices]
        keys, streams = noise_keys(indices, self.seed, step), examples.order == "streams"

        def fields(part: np.ndarray) -> Fields:
            chosen = (examples, indices[part], keys[part], step)
            if static or streams:
                return collate(*chosen, splitter.worst_rows, static or splitter.longest)
            return collate(*chosen, bucket(len(part)), (lengths[part] if len(part) else lengths).max(axis=0))

        if streams:  # A row stays where its state is, also in a short batch.
            places = splitter.evenly(splitter.batch_size)
            split = [[part[part < len(indices)] for part in parts] for parts in places]
        else:
            split = splitter.evenly(len(indices)) if static else splitter.split(lengths)
        micros = [[fields(parts[copy]) for copy in self._copies] for parts in split]
        if splitter.along_time:
            count = splitter.layout.microbatches
            micros = [[_window(fields, index, count) for fields in micros[0]] for index in range(count)]
        continues = streams and bool(indices[:1].any())
        return Batch(micros, len(indices), int(lengths[:, -1].sum()), static is not None, continues)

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
