"""One stream of ids, cut into examples."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from mgpu.data.text import map_ids
from mgpu.errors import InputError
from mgpu.model import PADDING, Examples, Fields


def check_length(source: Path, count: int, length: int) -> None:
    if count <= length:
        raise InputError(f"{source} is shorter than one example. Add text, or lower data.seq_length.")


class Windows(Examples):
    """Consecutive windows of a text, as [time, rows] fields. What follows the last whole one is not used."""

    def __init__(self, path: Path, length: int, order: Literal["shuffled", "streams"] = "shuffled") -> None:
        self._ids, self._length, self.order = map_ids(path), length, order
        self.lengths = np.broadcast_to(np.int32(length), ((len(self._ids) - 1) // length, 1))

    def collate(self, indices: np.ndarray, rows: int, lengths: Sequence[int]) -> Fields:
        window = self._ids[indices * self._length + np.arange(self._length + 1)[:, None]]
        padding = ((0, lengths[0] - self._length), (0, rows - len(indices)))
        fields = {"previous": window[:-1], "target": window[1:]}
        return {name: np.pad(ids, padding, constant_values=PADDING) for name, ids in fields.items()}
