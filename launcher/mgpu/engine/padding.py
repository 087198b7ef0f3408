"""Choosing the few shapes that batches are padded to, where each shape costs a compilation."""

import itertools
from collections.abc import Iterator

import numpy as np

from mgpu.data.order import longest, steps_per_epoch, training_batches
from mgpu.engine.split import ceil_div
from mgpu.model import Examples

Lengths = tuple[int, ...]

MOST_SHAPES = 7
_SAMPLED_BATCHES = 400
_WORTHWHILE = 0.99
"""One more shape must shrink the padded batches to this share."""


def sampled_batches(examples: Examples, batch_size: int, count: int) -> Iterator[np.ndarray]:
    """At most `count` batches that stand for an epoch."""
    batch_size = min(batch_size, len(examples.lengths))
    steps = steps_per_epoch(examples, batch_size)
    stride = 1 if examples.order == "shuffled" else ceil_div(steps, count)
    batches = training_batches(examples, batch_size, 0, 0)
    return itertools.islice(batches, 0, min(steps, stride * count), stride)


def padded_lengths(examples: Examples, batch_size: int) -> tuple[Lengths, ...]:
    """The lengths that pad the data's batches least, shortest first. The last fits any batch."""
    if examples.order == "streams":
        return (longest(examples),)
    batches = sampled_batches(examples, batch_size, _SAMPLED_BATCHES)
    widest = [examples.lengths[batch].max(axis=0) for batch in batches]
    found, counts = np.unique(widest, return_counts=True, axis=0)
    order = np.argsort(found.sum(axis=1), kind="stable")
    return _least_padding(np.array([*found[order], longest(examples)]), np.append(counts[order], 0))


def _least_padding(lengths: np.ndarray, counts: np.ndarray) -> tuple[Lengths, ...]:
    """Cuts the sorted `lengths` into runs that are each padded to their longest, by dynamic programming."""
    size = len(lengths)
    positions = np.full((size + 1, size + 1), np.inf)  # The padded size of batches start to end.
    for start in range(size):
        widest = np.maximum.accumulate(lengths[start:])
        positions[start, start + 1 :] = np.cumsum(counts[start:]) * widest.sum(axis=1)
    least, starts = positions[0], [np.zeros(size + 1, int)]
    while len(starts) < MOST_SHAPES:
        options = least[:, None] + positions
        if not options[:, size].min() < _WORTHWHILE * least[size]:
            break
        least = options.min(axis=0)
        starts.append(options.argmin(axis=0))
    shapes, end = set(), size
    for start_before in reversed(starts):
        shapes.add(tuple(lengths[start_before[end] : end].max(axis=0).tolist()))
        end = start_before[end]
    return tuple(sorted(shapes, key=sum))
