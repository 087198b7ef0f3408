"""Dealing a batch's fields out to the ranks, and joining their results."""

from typing import Any

import numpy as np
import tensorflow as tf

from mgpu.engine.collectives import Combination, row_ranges
from mgpu.engine.feed import Micro
from mgpu.engine.graph_chain import FIRST_ROW, ROW_COUNTS, SHARE, GraphChain
from mgpu.engine.layout import Layout
from mgpu.frontends.keras.partition.split_step import Field
from mgpu.model import Fields, Lookup, Loss


def check_ids(chain: GraphChain, values: Fields) -> None:
    """A shard would take an id outside its table for another shard's."""
    for link in chain.links:
        if isinstance(link, Lookup):
            _check_range(values[link.ids], link.table.size, link.name)
        elif isinstance(link, Loss):
            _check_range(values[link.targets], link.layer.table.size, link.name)


def _check_range(ids: np.ndarray, size: int, layer: str) -> None:
    outside = ids[(ids < 0) | (ids >= size)]
    if outside.size:
        text = f"A batch has the id {outside[0]}, which is not in [0, {size}) for the layer {layer}."
        raise tf.errors.InvalidArgumentError(None, None, text)


class Deal:
    """The parts of one batch: one for each copy of the model in each micro-batch."""

    def __init__(self, fields: list[Field], values: Fields, rows: int, layout: Layout, micros: int) -> None:
        self._layout, self._micros = layout, micros
        self._ranges = row_ranges(rows, micros * layout.data)
        self._parts = [_part(fields, values, own, rows) for own in self._ranges]

    def micros(self, rank: int, wanted: set[str], shared: set[str]) -> list[Micro]:
        """The `wanted` fields of the rank's own rows, and the `shared` ones of its whole vocabulary group."""
        layout = self._layout
        copies = {
            layout.place(member)[1]: wanted if member == rank else shared
            for member in layout.vocab_group(rank)
        }
        return [
            [
                {name: self._parts[micro * layout.data + copy][name] for name in names}
                for copy, names in copies.items()
            ]
            for micro in range(self._micros)
        ]

    def join(self, results: dict[str, Combination], ranks: list[list[dict[str, Any]]]) -> list[np.ndarray]:
        stages = self._layout.stages
        parts = [
            x for index, x in enumerate(self._layout.in_batch_order(ranks)) if self._ranges[index // stages]
        ]
        return [how.join([part[name] for part in parts if name in part]) for name, how in results.items()]


def _part(fields: list[Field], values: Fields, own: range, rows: int) -> Fields:
    """A part without rows works on the first all the same, and counts it for nothing."""
    start, stop = (own.start, own.stop) if own else (0, 1)
    part: Fields = {
        FIRST_ROW: np.array(start, np.int64),
        ROW_COUNTS: np.array([stop - start, rows], np.int32),
        SHARE: np.array(len(own) / rows, np.float32),
    }
    for field in fields:
        x = values[field.name]
        part[field.name] = x[start * len(x) // rows : stop * len(x) // rows] if field.by_rows else x
        if field.gradient and not own:
            part[field.name] = np.zeros_like(part[field.name])
    return part
