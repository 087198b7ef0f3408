"""A long short-term memory layer on the recurrence driver."""

import keras
import tensorflow as tf

from mgpu.layers.dropout import drop, keep_mask
from mgpu.layers.recurrence import Cell, Context, Tensors, recur
from mgpu.layers.taps import Taps
from mgpu.layers.tracing import times, wide


def _gates(from_input: tf.Tensor, from_state: tf.Tensor, bias: tf.Tensor, memory: tf.Tensor) -> Tensors:
    i, g, f, o = tf.split(wide(from_input) + wide(from_state) + bias, 4, axis=-1)
    memory = tf.sigmoid(f + 1) * memory + tf.sigmoid(i) * tf.tanh(g)
    return [tf.cast(tf.sigmoid(o) * tf.tanh(memory), from_state.dtype), memory]


class Lstm(Cell):
    """A one-way LSTM over [time, rows, inputs]. `dropout` masks the inputs, once for each example."""

    def __init__(self, name: str, inputs: int, units: int, dropout: float = 0.0) -> None:
        super().__init__(name=name, autocast=False)
        self.units, self.dropout = units, dropout
        limit = (6 / (inputs + 5 * units)) ** 0.5  # Glorot's, for the two kernels as one matrix.
        start = keras.initializers.RandomUniform(-limit, limit)
        self.kernel = self.add_weight((inputs, 4 * units), start, name="kernel")
        self.recurrent_kernel = self.add_weight((units, 4 * units), start, name="recurrent_kernel")
        self.bias = self.add_weight((4 * units,), "zeros", name="bias", autocast=False)

    def initial_state(self, rows: int) -> Tensors:
        return [tf.zeros([rows, self.units], dtype) for dtype in (self.compute_dtype, self.variable_dtype)]

    def project(self, sequences: Tensors, context: Context) -> Tensors:
        return [times(sequences[0], self.kernel.value)]

    def step(self, taps: Taps, inputs: Tensors, state: Tensors, context: Context) -> tuple[Tensors, Tensors]:
        from_state = taps.product(state[0], self.recurrent_kernel)
        state = taps.pointwise(_gates, inputs[0], from_state, self.bias.value, state[1])
        return state[:1], state

    def call(
        self, x: tf.Tensor, noise: tf.Tensor, h: tf.Tensor, c: tf.Tensor, training: bool = False
    ) -> Tensors:
        if training and self.dropout:
            x = drop(x, keep_mask(noise, self.name, x.shape[-1], self.dropout), self.dropout)
        outputs, state = recur(self, [x], [h, c], {})
        return [*outputs, *state]
