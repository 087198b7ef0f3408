"""Dividing a batch among copies and micro-batches by cost, in a bounded set of shapes."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mgpu.comm import ALIGNMENT
from mgpu.engine.layout import Layout

_ROW_OVERHEAD = 16
"""A recurrent step reads all of its weights however few rows it has, which costs about this many rows."""
_WORTHWHILE = 0.9


def ceil_div(count: int, parts: int) -> int:
    return -(-count // parts)


def padded(count: int, shape: Sequence[int] = ()) -> int:
    """The room for `count` elements of a weight in a buffer: aligned, and in whole rows."""
    step = math.lcm(ALIGNMENT, math.prod(shape[1:]))
    return ceil_div(count, step) * step


def bucket(count: int, least_step: int = 2) -> int:
    """Rounds up to one of eight sizes in each octave, so that XLA compiles few shapes."""
    step = max(least_step, 1 << max(count.bit_length() - 4, 0))
    return max(ceil_div(count, step), 1) * step


@functools.cache
def _buckets(most: int) -> np.ndarray:
    return np.array([bucket(count) for count in range(1, most + 1)])


def chunk_size(tokens: int, limit: int) -> int:
    """The size of the fewest equal chunks of at most `limit` tokens."""
    return min(bucket(ceil_div(tokens, max(ceil_div(tokens, limit), 1)), least_step=64), limit)


@dataclass(frozen=True)
class Splitter:
    """Cuts batches into micro-batches, none larger on any axis than the worst that the plan is sized for."""

    layout: Layout
    batch_size: int
    longest: tuple[int, ...]
    along_time: bool
    shapes: tuple[tuple[int, ...], ...] = ()
    """If shapes are static, the lengths that a batch can be padded to, shortest first. Every micro-batch then
    has the worst one's rows."""

    def padded(self, lengths: np.ndarray) -> tuple[int, ...]:
        """The first of the static shapes that holds examples of these lengths."""
        widest = lengths.max(axis=0)
        return next(shape for shape in self.shapes if (widest <= shape).all())

    @property
    def _most_micros(self) -> int:
        return 1 if self.along_time else self.layout.microbatches

    @property
    def worst_rows(self) -> int:
        return bucket(ceil_div(self.batch_size, self.layout.data * self._most_micros))

    def evenly(self, count: int) -> list[list[np.ndarray]]:
        """Does as `split`, but by count and into all micro-batches."""
        return [
            np.array_split(micro, self.layout.data)
            for micro in np.array_split(np.arange(count), self._most_micros)
        ]

    def split(self, lengths: np.ndarray) -> list[list[np.ndarray]]:
        """[micro][copy]: positions in the batch, possibly none.

        Without a pipeline to fill, a batch of short examples uses only as many micro-batches as it needs.
        """
        data, most = self.layout.data, self._most_micros
        order = np.argsort(-lengths.sum(axis=1), kind="stable")
        lengths = lengths[order]
        loosest = self._cuts(lengths, np.inf)
        micros = most if self.layout.stages > 1 else min(ceil_div(len(loosest), data), most)
        cuts = self._balanced(lengths, micros * data)
        parts = np.split(order, cuts + [len(order)] * (micros * data - len(cuts)))
        return [parts[micro * data : (micro + 1) * data] for micro in range(micros)]

    def _balanced(self, lengths: np.ndarray, parts: int) -> list[int]:
        """Equal parts, unless others are clearly faster: every new row count costs a compilation."""
        rows = ceil_div(len(lengths), parts)
        equal = [*range(rows, len(lengths), rows), len(lengths)]
        widest = np.maximum.reduceat(lengths, [0, *equal[:-1]])
        high = float((bucket(rows) + _ROW_OVERHEAD) * widest.sum(axis=1).max())
        if (bucket(rows) * widest > self.worst_rows * np.array(self.longest)).any():
            high = (2.0 * len(lengths) + _ROW_OVERHEAD) * sum(self.longest)
        elif rows == 1 or len(self._cuts(lengths, _WORTHWHILE * high)) > parts:
            return equal
        low = 0.0
        while high - low > max(0.01 * high, 1):
            middle = (low + high) / 2
            low, high = (low, middle) if len(self._cuts(lengths, middle)) <= parts else (middle, high)
        return self._cuts(lengths, high)

    def _cuts(self, lengths: np.ndarray, most_cost: float) -> list[int]:
        """The ends of the fewest runs of examples that each fit in memory and cost at most `most_cost`."""
        rows = _buckets(len(lengths))
        room = self.worst_rows * np.array(self.longest)
        ends = [0]
        while ends[-1] < len(lengths):
            widest = np.maximum.accumulate(lengths[ends[-1] :])
            counts = rows[: len(widest)]
            fits = (counts[:, None] * widest <= room).all(axis=1)
            cheap = (counts + _ROW_OVERHEAD) * widest.sum(axis=1) <= most_cost
            ends.append(ends[-1] + max(int((fits & cheap).sum()), 1))
        return ends[1:]
