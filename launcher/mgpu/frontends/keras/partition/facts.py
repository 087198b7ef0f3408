"""What can be known of how a tensor depends on the rows of the batch."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from mgpu.frontends.keras.partition.graph import Node


@dataclass(frozen=True)
class Whole:
    """Every rank has all of it. It may depend on the batch, but then on all of the batch."""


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

    @property
    def grows(self) -> tuple[bool, ...]:
        """For each number, whether it depends on the rows."""
        return tuple((self.power.ravel() > 0).tolist())


@dataclass(frozen=True)
class Partial:
    """Each rank has a part, and the parts give the value under this reduction."""

    reduction: str = "Sum"


@dataclass(frozen=True)
class Opaque:
    """Each rank has a value of its own, which only a gradient function knows how to use."""


Fact = Whole | PerRow | Sizes | Partial | Opaque


class NoRule(Exception):
    """The operation mixes rows, or may do so."""


def require(condition: Any) -> None:
    if not condition:
        raise NoRule


def is_whole(fact: Fact) -> bool:
    return isinstance(fact, Whole) or (isinstance(fact, Sizes) and not fact.power.any())


@dataclass(frozen=True)
class Operands:
    """An operation, with the facts of its inputs. Each method raises `NoRule` if it has no answer."""

    node: Node
    facts: list[Fact]

    def attribute(self, name: str) -> Any:
        return self.node.attribute(name)

    def rank(self, index: int) -> int:
        require((rank := self.node.inputs[index].shape.rank) is not None)
        return rank

    @property
    def output_rank(self) -> int:
        require((rank := self.node.outputs[0].shape.rank) is not None)
        return rank

    def rows(self, index: int) -> PerRow:
        if not isinstance(fact := self.facts[index], PerRow):
            raise NoRule
        return fact

    def only_rows(self, index: int) -> PerRow:
        """The rows of the one input that is not whole."""
        require(all(is_whole(fact) for i, fact in enumerate(self.facts) if i != index))
        return self.rows(index)

    def sizes(self, index: int) -> Sizes:
        fact, x = self.facts[index], self.node.inputs[index]
        if isinstance(fact, Sizes):
            return fact
        require(
            isinstance(fact, Whole)
            and x.shape.is_fully_defined()
            and x.shape.rank <= 1
            and x.dtype != tf.string
        )
        value = x.constant()
        factor = np.full(x.shape, np.nan) if value is None else np.asarray(value, float)
        return Sizes(factor, np.zeros(factor.shape, int))

    def known(self, index: int) -> np.ndarray:
        """The whole numbers in an input, such as axes."""
        sizes = self.sizes(index)
        require(is_whole(sizes) and np.isfinite(sizes.factor).all())
        return sizes.factor.astype(int)

    def axes(self, index: int, rank: int) -> list[int]:
        return [axis % rank for axis in self.known(index).ravel().tolist()]

    def shape(self, index: int) -> Sizes:
        fact, rank = self.facts[index], self.rank(index)
        factor = np.array([np.nan if n is None else n for n in self.node.inputs[index].shape], float)
        power = np.zeros(rank, int)
        if isinstance(fact, PerRow):
            factor[fact.axis], power[fact.axis] = fact.each, 1
        return Sizes(factor, power)

    def slices(self) -> list[Any]:
        """The index of a StridedSlice. A number stands for the entry of its bounds that applies there."""

        def flagged(mask: str, entry: int) -> bool:
            return bool(self.attribute(f"{mask}_mask") >> entry & 1)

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
