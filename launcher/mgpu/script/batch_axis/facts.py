"""What can be known of how a tensor depends on the rows of the batch."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf


@dataclass(frozen=True)
class Fixed:
    """It is the same whichever rows are given."""


@dataclass(frozen=True)
class PerRow:
    """Along `axis` it has `each` entries for one row after another, which depend on that row alone."""

    axis: int = 0
    each: float = 1
    """NaN if it is not known."""


@dataclass(frozen=True, eq=False)
class Sizes:
    """Numbers such as a shape's. Each is `factor * rows ** power`. A factor that is not known is NaN."""

    factor: np.ndarray
    power: np.ndarray


@dataclass(frozen=True)
class RowSum:
    """A sum over the rows, times their count to this power. So a mean has the power -1."""

    power: int


@dataclass(frozen=True)
class Mixed:
    """None of the others could be shown, from this operation on."""

    operation: str
    name: str
    summed: bool = False
    """A sum over the rows went into it, so the rows do mix, and it is not just a rule that is lacking."""


Fact = Fixed | PerRow | Sizes | RowSum | Mixed


class NoRule(Exception):
    """The operation mixes rows, or may do so."""


def require(condition: Any) -> None:
    if not condition:
        raise NoRule


def is_fixed(fact: Fact) -> bool:
    return isinstance(fact, Fixed) or (isinstance(fact, Sizes) and not fact.power.any())


def is_zero(x: tf.Tensor) -> bool:
    value = tf.get_static_value(x)
    return value is not None and not np.any(value)


def summed_power(fact: Fact) -> int | None:
    """Its power as a `RowSum`. A constant is the mean of itself, and the count of rows is a sum of ones."""
    if isinstance(fact, RowSum):
        return fact.power
    if is_fixed(fact):
        return -1
    if isinstance(fact, Sizes) and len(powers := np.unique(fact.power)) == 1:
        return int(powers[0]) - 1
    return None


@dataclass(frozen=True)
class Node:
    """An operation, with the facts of its inputs. Each method raises `NoRule` if it has no answer."""

    op: tf.Operation
    facts: list[Fact]

    def rank(self, index: int) -> int:
        require((rank := self.op.inputs[index].shape.rank) is not None)
        return rank

    @property
    def output_rank(self) -> int:
        require((rank := self.op.outputs[0].shape.rank) is not None)
        return rank

    def rows(self, index: int) -> PerRow:
        if not isinstance(fact := self.facts[index], PerRow):
            raise NoRule
        return fact

    def only_rows(self, index: int) -> PerRow:
        """Of the one input that depends on the batch."""
        require(all(is_fixed(fact) for i, fact in enumerate(self.facts) if i != index))
        return self.rows(index)

    def sizes(self, index: int) -> Sizes:
        fact, x = self.facts[index], self.op.inputs[index]
        if isinstance(fact, Sizes):
            return fact
        require(isinstance(fact, Fixed) and x.shape.is_fully_defined() and x.shape.rank <= 1)
        value = tf.get_static_value(x)
        factor = np.full(x.shape, np.nan) if value is None else np.asarray(value, float)
        return Sizes(factor, np.zeros(factor.shape, int))

    def known(self, index: int) -> np.ndarray:
        """The whole numbers in an input, such as axes."""
        sizes = self.sizes(index)
        require(is_fixed(sizes) and np.isfinite(sizes.factor).all())
        return sizes.factor.astype(int)

    def axes(self, index: int, rank: int) -> list[int]:
        return [axis % rank for axis in self.known(index).ravel().tolist()]

    def shape(self, index: int) -> Sizes:
        fact, rank = self.facts[index], self.rank(index)
        factor = np.array([np.nan if n is None else n for n in self.op.inputs[index].shape], float)
        power = np.zeros(rank, int)
        if isinstance(fact, PerRow):
            factor[fact.axis], power[fact.axis] = fact.each, 1
        return Sizes(factor, power)

    def slices(self) -> list[Any]:
        """The index of a StridedSlice. A number stands for the entry of its bounds that applies there."""

        def flagged(mask: str, entry: int) -> bool:
            return bool(self.op.get_attr(f"{mask}_mask") >> entry & 1)

        def part(entry: int) -> Any:
            if flagged("ellipsis", entry):
                return ...
            if flagged("new_axis", entry):
                return None
            if flagged("shrink_axis", entry):
                return entry
            start, stop = (None if flagged(end, entry) else entry for end in ("begin", "end"))
            return slice(start, stop, entry)

        return [part(entry) for entry in range(self.sizes(1).factor.size)]
