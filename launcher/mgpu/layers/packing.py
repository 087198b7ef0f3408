"""Storing many of a time step's tensors as few.

A loop on a GPU pays for one copy of every tensor that it stores or reads back at each step, and those copies
outnumber its arithmetic. Side by side, tensors of one type need only one.
"""

from collections.abc import Sequence

import tensorflow as tf

from mgpu.layers.loops import Tensors


class Packing:
    """Joins tensors along their last axis, if they have one type and `rank` axes, the last of a known size.

    Without a `rank`, every tensor stays alone. A tensor that is given twice is stored once.
    """

    def __init__(self, like: Sequence[tf.Tensor], rank: int | None) -> None:
        firsts: dict[int, int] = {}
        self._sources = [firsts.setdefault(id(x), index) for index, x in enumerate(like)]
        groups: dict[object, list[int]] = {}
        for index in firsts.values():
            x = like[index]
            joins = x.shape.rank == rank and x.shape[-1] is not None
            groups.setdefault((x.dtype, *x.shape[:-1]) if joins else index, []).append(index)
        self._groups = list(groups.values())
        self._widths = [
            [like[index].shape[-1] for index in group if len(group) > 1] for group in self._groups
        ]
        self.specs = [tf.TensorSpec(x.shape, x.dtype) for x in self.pack(like)]
        """The shapes and types of the packed tensors."""

    def pack(self, tensors: Sequence[tf.Tensor]) -> Tensors:
        return [
            tf.concat([tensors[i] for i in group], -1) if len(group) > 1 else tensors[group[0]]
            for group in self._groups
        ]

    def unpack(self, packed: Sequence[tf.Tensor]) -> Tensors:
        """The packed tensors may have gained leading axes."""
        found: dict[int, tf.Tensor] = {}
        for x, group, widths in zip(packed, self._groups, self._widths, strict=True):
            found.update(zip(group, tf.split(x, widths, -1) if widths else [x], strict=True))
        return [found[source] for source in self._sources]
