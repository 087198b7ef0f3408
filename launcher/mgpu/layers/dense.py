"""The plain parts that blocks are built from."""

from typing import Any

import keras
import tensorflow as tf

from mgpu.layers.tracing import times, wide


class Part(keras.Layer):
    """A layer that makes its weights in its constructor, and takes its inputs in the types they come in."""

    def __init__(self, name: str) -> None:
        super().__init__(name=name, autocast=False)
        self.built = True


def glorot(inputs: int, outputs: int) -> keras.Initializer:
    """Glorot's uniform start, for a weight that may be only a part of the inputs x outputs matrix."""
    limit = (6 / (inputs + outputs)) ** 0.5
    return keras.initializers.RandomUniform(-limit, limit)


class Dense(Part):
    """A product over the last axis, and a float32 bias. A fused activation takes the two apart."""

    def __init__(self, name: str, inputs: int, units: int, bias: bool = True, start: Any = None) -> None:
        super().__init__(name)
        self.kernel = self.add_weight((inputs, units), start or glorot(inputs, units), name="kernel")
        self.bias = self.add_weight((units,), "zeros", name="bias", autocast=False) if bias else None

    def apart(self, x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor | None]:
        product = times(tf.cast(x, self.compute_dtype), self.kernel.value)
        return product, None if self.bias is None else self.bias.value

    def whole(self, x: tf.Tensor) -> tf.Tensor:
        """The product plus the bias, in float32."""
        return biased(*self.apart(x))


def biased(product: tf.Tensor, bias: tf.Tensor | None) -> tf.Tensor:
    return wide(product) if bias is None else wide(product) + bias
