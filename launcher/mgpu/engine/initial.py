"""Initial weights, as a function of the seed and each weight's name, whatever the layout."""

import functools
import math
import zlib

import keras
import numpy as np
import tensorflow as tf

from mgpu.compat.keras import pending_initializer
from mgpu.engine.flat_params import Bucket

_BAND = 1 << 18
_INDEPENDENT = (keras.initializers.RandomNormal, keras.initializers.RandomUniform, keras.initializers.Zeros)


def draw_shape(weight: keras.Variable) -> tuple[int, ...]:
    """What is drawn at once. Independent elements come in bands, so that no rank makes a whole table."""
    banded = isinstance(pending_initializer(weight), _INDEPENDENT) and math.prod(weight.shape) > _BAND
    return (_BAND,) if banded else tuple(weight.shape)


class Initial:
    """Draws any range of a weight's initial values, as if it read them from a checkpoint."""

    def __init__(self, seed: int, buckets: list[Bucket]) -> None:
        self._seed = seed
        self._weights = {slot.weight.path: slot.weight for bucket in buckets for slot in bucket.slots}
        self._band = functools.lru_cache(1)(self._draw)

    def read(self, name: str, start: int, into: np.ndarray) -> None:
        size = math.prod(draw_shape(self._weights[name]))
        for band in range(start // size, (start + len(into) - 1) // size + 1):
            low, high = max(start, band * size), min(start + len(into), (band + 1) * size)
            into[low - start : high - start] = self._band(name, band)[low - band * size : high - band * size]

    def _draw(self, name: str, band: int) -> np.ndarray:
        weight = self._weights[name]
        initializer = pending_initializer(weight)
        config = initializer.get_config()
        if "seed" in config:
            seed = zlib.crc32(f"{self._seed} {name} {band}".encode()) >> 1
            initializer = initializer.from_config(config | {"seed": seed})
        with tf.device("CPU:0"):
            return np.ravel(initializer(draw_shape(weight), dtype="float32"))
