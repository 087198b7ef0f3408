"""Timing this machine's processor on each kind of work."""

import functools
import time
import timeit
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from mgpu.engine.fast_call import FastCall
from mgpu.layers.tracing import kernel, times_transposed
from mgpu.plan.profile import Rates

_SMALL_OPERATIONS = 30
_TRANSFER_SECONDS = 4e-4
"""Handing a transfer to its thread, meeting the other ranks, and waking again."""


def _seconds(function: Callable[..., Any], *arguments: tf.Tensor) -> float:
    """The processor's clock leaves out the time that other programs took, and wins on a busy machine."""
    call = functools.partial(FastCall(function, [*map(tf.TensorSpec.from_tensor, arguments)]), *arguments)
    call()
    return min(
        timeit.timeit(call, timer=clock, number=1) for clock in (time.perf_counter, time.process_time) * 5
    )


def _typical(x: tf.Tensor) -> tf.Tensor:
    y = tf.cast(x, tf.float32)
    y -= tf.reduce_mean(y, -1, keepdims=True)
    return tf.cast(tf.tanh(y * tf.math.rsqrt(tf.reduce_mean(y * y, -1, keepdims=True) + 1)), x.dtype)


def _small_operations(x: tf.Tensor) -> tf.Tensor:
    for _ in range(_SMALL_OPERATIONS // 3):
        x = tf.stack([x, -x])[1]
    return x


def _looped(function: Callable[[tf.Tensor], tf.Tensor], x: tf.Tensor, count: int) -> float:
    def loop(x: tf.Tensor) -> tf.Tensor:
        return tf.while_loop(lambda _: True, lambda x: [function(x)], [x], maximum_iterations=count)

    return _seconds(loop, x) / count


def measure(dtype: tf.DType) -> Rates:
    tiny, rows, large = (tf.ones([count, 1024], dtype) for count in (1, 32, 1024))
    matrices = [tf.ones([1024, 1024], dtype) for _ in range(48 // dtype.size)]  # More than a cache holds.

    def recurrent(x: tf.Tensor, *matrices: tf.Tensor) -> list[tf.Tensor]:
        return [times_transposed(x, matrix) for matrix in matrices]

    call = _seconds(tf.negative, tiny)
    flop = (_seconds(lambda x: x @ x @ x, large) - call) / (4 * 1024**3)
    product = (_seconds(recurrent, rows, *matrices) - call) / (len(matrices) * 1024**2)
    words = [tf.bitcast(tf.reshape(matrix, [-1, 4 // dtype.size]), tf.float32) for matrix in matrices]
    byte = (_seconds(lambda *parts: tf.add_n(parts), *words) - call) / (48 << 20)
    launch = _looped(kernel(_typical), tiny, 100)
    return Rates(
        calls=call,
        operations=_looped(_small_operations, tf.ones([4]), 100) / _SMALL_OPERATIONS,
        kernels=launch,
        flops=flop,
        matrix_elements=max(product - 2 * 32 * flop, 0),
        kernel_elements=_looped(kernel(_typical), tf.ones([128, 1024], dtype), 20) / (2 * 128 * 1024),
        bytes=byte,
        transfers=_TRANSFER_SECONDS,
        transfer_bytes=2.5 * byte,
    )
