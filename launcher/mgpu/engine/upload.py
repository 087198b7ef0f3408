"""Taking many of the host's arrays to a device in one copy, which costs no more than a copy of one."""

import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from mgpu.comm import ALIGNMENT
from mgpu.engine.split import padded


class Upload:
    """The place of each array in a buffer of 32-bit words. Narrower types travel as float32, exactly."""

    def __init__(self, like: Sequence[np.ndarray]) -> None:
        self._specs = [(x.shape, x.dtype) for x in like]
        self._carriers = [x.dtype if x.itemsize >= 4 else np.dtype(np.float32) for x in like]
        self._places, self.size = [], 0
        for x, carrier in zip(like, self._carriers, strict=True):
            words = x.size * carrier.itemsize // 4
            self._places.append(slice(self.size, self.size + words))
            self.size += padded(words)
        self.size = max(self.size, ALIGNMENT)

    def pack(self, arrays: Sequence[np.ndarray]) -> tf.Tensor:
        buffer = np.zeros(self.size, np.float32)
        for x, place, carrier in zip(arrays, self._places, self._carriers, strict=True):
            buffer[place].view(carrier)[:] = x.ravel()
        return tf.constant(buffer)

    def unpack(self, buffer: tf.Tensor, index: int) -> tf.Tensor:
        """For use inside a traced function. The cast comes last, since int32 would be shaped on the host."""
        (shape, dtype), carrier = self._specs[index], self._carriers[index]
        words = carrier.itemsize // 4
        flat = tf.slice(buffer, [self._places[index].start], [words * math.prod(shape)])
        shaped = tf.reshape(flat, [*shape, words] if words > 1 else shape)
        return tf.cast(tf.bitcast(shaped, tf.as_dtype(carrier)), tf.as_dtype(dtype))
