"""The arguments of a step as flat tensors, and the shapes that it is traced for."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import tensorflow as tf

from mgpu.compat.strategies import PerReplica


def like(structure: Any, values: Iterable[Any]) -> Any:
    """The structure with these values in the places of its tensors."""
    given = iter(values)
    flat = tf.nest.flatten(structure, expand_composites=True)
    filled = [next(given) if isinstance(x, tf.Tensor | tf.TensorSpec) else x for x in flat]
    return tf.nest.pack_sequence_as(structure, filled, expand_composites=True)


def _as_argument(x: Any) -> Any:
    if isinstance(x, tf.experimental.Optional):  # Keras's iterators have this in the place of None.
        return None
    return tf.convert_to_tensor(x) if isinstance(x, np.ndarray | np.generic) else x


@dataclass(frozen=True)
class Batch:
    """What one call of a step is given."""

    structure: Any
    tensors: list[tf.Tensor]
    kind: str
    """Equal for two batches that differ only in their tensors' sizes and values."""
    rows: int
    """Under a strategy, those of the first replica."""
    with_rows: tuple[bool, ...]
    """For each tensor, whether its first axis has that length. Sparse and ragged ones do not count."""

    @classmethod
    def of(cls, arguments: Any) -> Self:
        structure = tf.nest.map_structure(_as_argument, arguments)
        items = tf.nest.flatten(structure)
        own = [x for item in items if isinstance(item, PerReplica) for x in item.values]
        shares = {id(x): len(x) for x in own if isinstance(x, tf.Tensor) and x.ndim}
        tensors = [x for x in tf.nest.flatten(structure, expand_composites=True) if isinstance(x, tf.Tensor)]
        dense = {id(x): len(x) for x in items if isinstance(x, tf.Tensor) and x.ndim}
        composite = (x.shape[0] for x in items if isinstance(x, tf.SparseTensor | tf.RaggedTensor))
        rows = next(iter((shares or dense).values()), None) or next(composite, None) or 1
        with_rows = tuple(id(x) in shares or dense.get(id(x)) == rows for x in tensors)
        kind = repr(tf.nest.map_structure(_kind, structure))
        return cls(structure, tensors, kind, rows, with_rows)

    @property
    def all_rows(self) -> int:
        """Those of all replicas."""
        first = next((x for x in tf.nest.flatten(self.structure) if isinstance(x, PerReplica)), None)
        return sum(x.shape[0] for x in first.values if x.shape) if first else self.rows

    @property
    def shapes(self) -> tuple[Any, ...]:
        return tuple(tuple(x.shape) for x in self.tensors)

    @property
    def specs(self) -> Any:
        """Its structure with specs for its tensors. Those of sparse and ragged ones leave the rows open."""
        return tf.nest.map_structure(_spec, self.structure)

    def first_rows(self, count: int) -> "Batch":
        """The batch itself, unless all of its tensors that are not scalars have rows."""
        if any(x.ndim and not rows for x, rows in zip(self.tensors, self.with_rows, strict=True)):
            return self
        return self.of(like(self.structure, (x[:count] if x.ndim else x for x in self.tensors)))

    def signatures(self, others: Sequence[Sequence[tf.TensorSpec]]) -> list[list[tf.TensorSpec]]:
        """The specs to try, loosest first. The first also covers the `others`. The last is this batch's."""
        flat = tf.nest.flatten(self.specs, expand_composites=True)
        exact = [x for x in flat if isinstance(x, tf.TensorSpec)]
        any_rows = [
            tf.TensorSpec([None, *x.shape[1:]], x.dtype) if rows else x
            for x, rows in zip(exact, self.with_rows, strict=True)
        ]
        loosest = any_rows
        for specs in (specs for specs in others if len(specs) == len(exact)):
            loosest = [_covering(*pair) for pair in zip(loosest, specs, strict=True)]
        found = [loosest, any_rows, exact]
        return [specs for index, specs in enumerate(found) if specs not in found[:index]]


def _spec(x: Any) -> Any:
    if isinstance(x, PerReplica):
        return tf.type_spec_from_value(x)
    if isinstance(x, tf.SparseTensor):
        return tf.SparseTensorSpec([None, *x.shape[1:]], x.dtype)
    if isinstance(x, tf.RaggedTensor):
        return tf.RaggedTensorSpec([None, *x.shape[1:]], x.dtype, x.ragged_rank, x.row_splits.dtype)
    return tf.TensorSpec(x.shape, x.dtype) if isinstance(x, tf.Tensor) else x


def _kind(x: Any) -> Any:
    if isinstance(x, PerReplica):
        return repr(tf.nest.map_structure(_kind, x.values))
    if isinstance(x, tf.Tensor):
        return f"{x.dtype.name} {x.ndim}"
    if isinstance(x, tf.SparseTensor | tf.RaggedTensor):
        return repr(_spec(x))
    return x if isinstance(x, bool | int | float | str | None) else id(x)


def _covering(one: tf.TensorSpec, other: tf.TensorSpec) -> tf.TensorSpec:
    if one.shape.rank != other.shape.rank:
        return one
    return tf.TensorSpec(one.shape.most_specific_compatible_shape(other.shape), one.dtype)
