"""Which examples make up each step, and their random keys: pure functions of the seed and the step."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from mgpu.model import Examples

_PILE = 1 << 16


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
    for epoch in itertools.count(first):
        if examples.order == "shuffled":
            past, skip = divmod(skip, examples.sort_window)
            order = _shuffled(len(examples.lengths), seed, epoch)
            windows = itertools.islice(_regrouped(order, batch_size * examples.sort_window), past, None)
            batches = (batch for window in windows for batch in _sorted_batches(examples, window, batch_size))
            yield from itertools.islice(batches, skip, None)
        else:
            yield from itertools.islice(_unshuffled(examples, batch_size), skip, None)
        skip = 0


def fixed_batches(examples: Examples, batch_size: int) -> list[np.ndarray]:
    """Every example once, without shuffling."""
    if examples.order == "shuffled":
        return _sorted_batches(examples, np.arange(len(examples.lengths)), batch_size)
    return list(_unshuffled(examples, batch_size))


def _shuffled(count: int, *keys: int) -> Iterator[np.ndarray]:
    """The numbers below `count` in the order of their hashes, a pile at a time.

    Each rank does this every epoch. Sorting them all at once would take some 30 bytes an example, not 2.
    """
    piles, pile_of = min(count // _PILE + 1, 256), np.empty(count, np.uint8)
    for start in range(0, count, _PILE):
        top = scramble(np.arange(start, min(start + _PILE, count)), *keys) >> np.uint64(56)
        pile_of[start : start + _PILE] = top * piles // 256
    for pile in range(piles):
        members = np.flatnonzero(pile_of == pile)
        yield members[np.argsort(scramble(members, *keys))]


def _regrouped(parts: Iterable[np.ndarray], size: int) -> Iterator[np.ndarray]:
    """The same numbers in groups of `size`. The last may be short."""
    rest = np.zeros(0, np.intp)
    for part in parts:
        rest = np.concatenate([rest, part])
        while len(rest) >= size:
            yield rest[:size]
            rest = rest[size:]
    if len(rest):
        yield rest


def _unshuffled(examples: Examples, batch_size: int) -> Iterator[np.ndarray]:
    count = len(examples.lengths)
    if examples.order == "shortest first":
        return _regrouped([np.argsort(examples.lengths[:, 0], kind="stable")], batch_size)
    rows, (each, longer) = np.arange(batch_size), divmod(count, batch_size)
    starts = rows * each + np.minimum(rows, longer)  # The first rows are longer, so the last batch is theirs.
    return (starts[: count - done] + step for step, done in enumerate(range(0, count, batch_size)))


def _sorted_batches(examples: Examples, indices: np.ndarray, batch_size: int) -> list[np.ndarray]:
    """`indices` in batches of similar length, longest first."""
    indices = indices[np.argsort(-examples.lengths[indices].max(axis=1), kind="stable")]
    return np.split(indices, range(batch_size, len(indices), batch_size))
