"""Which examples make up each step, and their random keys: pure functions of the seed and the step."""

import itertools
from collections.abc import Iterator

import numpy as np

from mgpu.model import Examples


def scramble(values: np.ndarray, *keys: int) -> np.ndarray:
    """A 64-bit hash of each value under `keys`, by SplitMix64's finaliser.

    NumPy's generators may change between versions, which would reorder a resumed run. This cannot.
    """
    x = values.astype(np.uint64)
    for key in keys:
        x = (x ^ np.uint64(key)) + np.uint64(0x9E3779B97F4A7C15)
        x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        x ^= x >> np.uint64(31)
    return x


def longest(*splits: Examples | None) -> tuple[int, ...]:
    """The greatest length on each axis."""
    return tuple(np.max([split.lengths.max(axis=0) for split in splits if split], axis=0).tolist())


def steps_per_epoch(examples: Examples, batch_size: int) -> int:
    return -(-len(examples.lengths) // batch_size)


def training_batches(examples: Examples, batch_size: int, seed: int, done: int) -> Iterator[np.ndarray]:
    """The batches that follow the first `done` steps, without end."""
    first, skip = divmod(done, steps_per_epoch(examples, batch_size))
    if examples.order != "shuffled":
        yield from itertools.islice(itertools.cycle(fixed_batches(examples, batch_size)), skip, None)
    window = batch_size * examples.sort_window
    for epoch in itertools.count(first):
        order = np.argsort(scramble(np.arange(len(examples.lengths)), seed, epoch))
        windows, batches = divmod(skip, examples.sort_window)
        for start in range(windows * window, len(order), window):
            yield from _sorted_batches(examples, order[start : start + window], batch_size)[batches:]
            batches = 0
        skip = 0


def fixed_batches(examples: Examples, batch_size: int) -> list[np.ndarray]:
    """Every example once, without shuffling."""
    count = len(examples.lengths)
    if examples.order == "shuffled":
        return _sorted_batches(examples, np.arange(count), batch_size)
    if examples.order == "streams":  # The first rows are the longer ones, so the last batch is theirs.
        starts = np.array([row[0] for row in np.array_split(np.arange(count), min(batch_size, count))])
        return [starts[: count - done] + step for step, done in enumerate(range(0, count, batch_size))]
    return np.split(np.argsort(examples.lengths[:, 0], kind="stable"), range(batch_size, count, batch_size))


def _sorted_batches(examples: Examples, indices: np.ndarray, batch_size: int) -> list[np.ndarray]:
    """`indices` in batches of similar length, longest first."""
    indices = indices[np.argsort(-examples.lengths[indices].max(axis=1), kind="stable")]
    return np.split(indices, range(batch_size, len(indices), batch_size))
