"""TensorFlow's loops and arrays, for lists of tensors."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

Tensors = list[tf.Tensor]


def repeat(count: Any, body: Callable[[tf.Tensor, Any], Any], carry: Any, most: Any = None) -> Any:
    """Folds `body` over range(count), for a `count` of at most `most`."""
    most = count if most is None else most
    return tf.while_loop(
        # XLA finds a loop's trip count only in a single comparison, and `maximum_iterations` is one. Without
        # that count, the host waits for the GPU at every step to learn whether to go on.
        lambda i, _: most is count or i < count,
        lambda i, carry: (i + 1, shaped_like(body(i, carry), carry)),
        (0, carry),
        parallel_iterations=1,
        maximum_iterations=most,
    )[1]


def shaped_like(values: Any, like: Any) -> Any:
    for value, model in zip(tf.nest.flatten(values), tf.nest.flatten(like), strict=True):
        if isinstance(value, tf.Tensor):
            value.set_shape(model.shape)
    return values


def new_arrays(like: list[Any], size: Any) -> list[tf.TensorArray]:
    return [tf.TensorArray(x.dtype, size, element_shape=x.shape) for x in like]


def write_all(arrays: list[tf.TensorArray], index: tf.Tensor, values: Tensors) -> list[tf.TensorArray]:
    return [array.write(index, value) for array, value in zip(arrays, values, strict=True)]


def stack_all(arrays: list[tf.TensorArray]) -> Tensors:
    return [array.stack() for array in arrays]


def read_all(sequences: Tensors, index: tf.Tensor) -> Tensors:
    return [x[index] for x in sequences]


def specs_of(tensors: Tensors) -> list[tf.TensorSpec]:
    return [tf.TensorSpec(x.shape, x.dtype) for x in tensors]
