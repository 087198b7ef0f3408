"""Initial weights, as a function of the seed and each weight's name, whatever the layout."""

import functools
import math
import zlib

import numpy as np

from mgpu.engine.store import Slot

_ROWS = 1024
"""Tables are drawn in bands of this many rows, so that no rank makes a whole one."""


class Initial:
    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._slots: dict[str, Slot] = {}
        self._band = functools.lru_cache(1)(self._draw)

    def read(self, slot: Slot, start: int, into: np.ndarray) -> None:
        self._slots[slot.weight.path] = slot
        size = math.prod(self._shape(slot))
        for band in range(start // size, (start + len(into) - 1) // size + 1):
            low, high = max(start, band * size), min(start + len(into), (band + 1) * size)
            into[low - start : high - start] = self._band(slot.weight.path, band)[low - band * size : high - band * size]

    @staticmethod
    def _shape(slot: Slot) -> tuple[int, ...]:
        return (_ROWS, *slot.weight.shape[1:]) if slot.by_rows else tuple(slot.weight.shape)

    def _draw(self, path: str, band: int) -> np.ndarray:
        slot = self._slots[path]
        initializer = slot.weight._initializer  # Keras keeps it here while a variable has no storage.
        config = initializer.get_config()
        if "seed" in config:
            seed = zlib.crc32(f"{self._seed} {path} {band}".encode()) >> 1
            initializer = initializer.from_config(config | {"seed": seed})
        return np.ravel(initializer(self._shape(slot), dtype="float32"))
