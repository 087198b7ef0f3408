"""The two operations that a recurrent cell is written in, so that the driver can store and replay them."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import keras
import tensorflow as tf

from mgpu.compat.tensorflow import optimization_barrier
from mgpu.layers.tracing import kernel, options, times_transposed

Matrix: TypeAlias = keras.Variable | tf.Tensor
Join: TypeAlias = Callable[[Sequence[keras.Variable]], tf.Tensor]
"""Gives these weights side by side, as one matrix that was made before the loop."""


class Taps:
    """Runs a step, noting the result of each operation in `results`."""

    def __init__(self, transposed: dict[int, tf.Tensor] | None = None, join: Join | None = None) -> None:
        """`transposed` has copies to use in place of some weights, by their `id`."""
        self._transposed, self._join = transposed or {}, join
        self.results: list[tf.Tensor] = []

    def product(self, x: tf.Tensor, matrix: Matrix) -> tf.Tensor:
        """`x @ matrix`, for a weight of the cell or a context tensor with one matrix a row.

        The matrix's gradient is taken after the loop, as one product over all steps.
        """
        value = tf.cast(matrix, x.dtype)
        if id(matrix) in self._transposed:
            y = times_transposed(x, self._transposed[id(matrix)])
        else:
            y = tf.matmul(x, value) if value.shape.rank == 2 else tf.matmul(x[:, None], value)[:, 0]
        self.results.append(y)
        return y

    def products(self, x: tf.Tensor, weights: Sequence[keras.Variable]) -> list[tf.Tensor]:
        """`x` times each of several weights. Where kernels count, that is one product."""
        if not self._join:
            return [self.product(x, weight) for weight in weights]
        joined = tf.matmul(x, tf.cast(self._join(weights), x.dtype))
        parts = tf.split(joined, [weight.shape[1] for weight in weights], 1)
        self.results += parts
        return parts

    def pointwise(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Runs a module-level function of tensors (nested, or None) as one fused kernel."""
        y = kernel(function)(*arguments)
        self.results += tf.nest.flatten(y)
        return y


class ReplayedTaps(Taps):
    """Runs a step again from its stored results. Only gradients cost anything."""

    def __init__(self, results: Iterable[tf.Tensor], join: Join | None) -> None:
        self._stored, self._join = iter(results), join
        self.factors: list[tuple[Matrix, tf.Tensor, tf.Tensor]] = []
        """After differentiation: each product's matrix, input and output gradient."""

    def product(self, x: tf.Tensor, matrix: Matrix) -> tf.Tensor:
        y, value = next(self._stored), tf.cast(matrix, x.dtype)

        def gradient(dy: tf.Tensor) -> tf.Tensor:
            self.factors.append((matrix, x, dy))
            if value.shape.rank == 2:
                return times_transposed(dy, value)
            return tf.matmul(dy[:, None], value, transpose_b=True)[:, 0]

        return tf.custom_gradient(lambda _: (y, gradient))(x)

    def products(self, x: tf.Tensor, weights: Sequence[keras.Variable]) -> list[tf.Tensor]:
        if not self._join:
            return super().products(x, weights)
        parts, matrix = [next(self._stored) for _ in weights], tf.cast(self._join(weights), x.dtype)

        def gradient(*d_parts: tf.Tensor) -> tf.Tensor:
            # Without the barrier, XLA would compute the parts a second time in order to store them.
            (joined,) = optimization_barrier(tf.concat(d_parts, 1))
            stored = tf.split(joined, [weight.shape[1] for weight in weights], 1)
            self.factors += [(weight, x, dy) for weight, dy in zip(weights, stored, strict=True)]
            return times_transposed(joined, matrix)

        return tf.custom_gradient(lambda _: (parts, gradient))(x)

    def pointwise(self, function: Callable[..., Any], *arguments: Any) -> Any:
        y = tf.nest.map_structure(lambda _: next(self._stored), kernel(function)(*arguments))
        return _differentiable(y, function, arguments)


def fused(function: Callable[..., Any], *arguments: Any) -> Any:
    """`Taps.pointwise` outside a recurrence. Its gradient is one more kernel, and stores only `arguments`."""
    y = kernel(function)(*arguments)
    return _differentiable(y, function, arguments) if options().training else y


def _differentiable(y: Any, function: Callable[..., Any], arguments: Any) -> Any:
    def gradient(*dy: tf.Tensor) -> list[tf.Tensor]:
        return kernel(_pullback(function))(arguments, dy)

    return tf.custom_gradient(lambda *_: (y, gradient))(*floating(arguments))


def floating(structure: Any) -> list[tf.Tensor]:
    """The tensors in `structure` that can have a gradient."""
    return [x for x in tf.nest.flatten(structure) if x is not None and x.dtype.is_floating]


@functools.cache
def _pullback(function: Callable[..., Any]) -> Callable[..., list[tf.Tensor]]:
    def pullback(arguments: Any, dy: tuple[tf.Tensor, ...]) -> list[tf.Tensor]:
        arguments = tf.nest.map_structure(lambda x: x if x is None else tf.identity(x), arguments)
        outputs = tf.nest.flatten(function(*arguments))
        return tf.gradients(outputs, floating(arguments), list(dy), unconnected_gradients="zero")

    return pullback
