"""Tensors as memory: views into them, and writing in place.

TensorFlow treats tensors as immutable, so write only into those from `empty` or `zeros`, and their views.
"""

import tensorflow as tf

from mgpu.comm.addresses import address

_ALLOCATED = {tf.float16, tf.bfloat16, tf.float32, tf.float64, tf.uint8, tf.int32, tf.int64}
"""The types for which `Empty` has a kernel on GPUs. It would put others in the host's memory."""


def empty(shape: list[int], dtype: tf.DType) -> tf.Tensor:
    return tf.raw_ops.Empty(shape=shape, dtype=dtype) if dtype in _ALLOCATED else zeros(shape, dtype)


def zeros(shape: list[int], dtype: tf.DType) -> tf.Tensor:
    if dtype not in _ALLOCATED:
        return tf.cast(zeros(shape, tf.uint8), dtype)
    return tf.raw_ops.Empty(shape=shape, dtype=dtype, init=True)


def view(flat: tf.Tensor, start: int, count: int) -> tf.Tensor:
    """A range of a one-dimensional tensor, sharing its memory."""
    part = tf.slice(flat, [start], [count])
    if address(part) != address(flat) + start * flat.dtype.size:
        raise RuntimeError(f"TensorFlow copied the slice at {start} of a buffer instead of sharing it")
    return part


def _first_row() -> tf.Tensor:
    """An index that is made on the device. A constant would be copied there at every call, after a wait."""
    return zeros([1], tf.int32)


def write(target: tf.Tensor, value: tf.Tensor) -> tf.Tensor:
    """Overwrites `target`. In a traced function, something must depend on the result."""
    return tf.raw_ops.InplaceUpdate(
        x=tf.reshape(target, [1, -1]), i=_first_row(), v=tf.reshape(value, [1, -1])
    )


def add(target: tf.Tensor, value: tf.Tensor) -> tf.Tensor:
    """Adds `value` to the start of the flat `target`. See `write`."""
    value = tf.reshape(tf.cast(value, target.dtype), [1, -1])
    if spare := target.shape[0] - value.shape[1]:
        value = tf.pad(value, [[0, 0], [0, spare]])
    return tf.raw_ops.InplaceAdd(x=tf.reshape(target, [1, -1]), i=_first_row(), v=value)


def after(writes: list[tf.Tensor]) -> tf.Tensor:
    """A token for a traced function to return, so that its writes in place are not pruned."""
    with tf.control_dependencies(writes):
        return tf.identity(True)


class HostMemory:
    """Shows a tensor's memory on the host to NumPy, and keeps it alive."""

    def __init__(self, tensor: tf.Tensor, typestr: str = "|u1") -> None:
        self._tensor = tensor
        count = tensor.shape.num_elements() * tensor.dtype.size // int(typestr[2:])
        data = (address(tensor) or 1, False)  # An empty tensor has none, and older NumPy takes 0 for None.
        self.__array_interface__ = {"version": 3, "shape": (count,), "typestr": typestr, "data": data}
