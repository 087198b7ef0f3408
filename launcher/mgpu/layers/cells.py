"""The LSTM and GRU of TensorFlow 1, on the recurrence driver. Sequences are [time, rows, width]."""

from typing import Any

import keras
import tensorflow as tf

from mgpu.layers.cell_ops import Taps
from mgpu.layers.dense import glorot
from mgpu.layers.dropout import drop, keep_mask
from mgpu.layers.recurrence import Cell, Context, Tensors, recur
from mgpu.layers.tracing import times, wide


class Recurrent(Cell):
    """A one-way layer that serves as a block. `dropout` masks its inputs, once for each example."""

    def __init__(self, name: str, units: int, dropout: float) -> None:
        super().__init__(name=name, autocast=False)
        self.units, self.dropout, self.built = units, dropout, True

    def call(self, x: tf.Tensor, noise: tf.Tensor, *state: tf.Tensor, training: bool = False) -> Tensors:
        if training and self.dropout:
            x = drop(x, keep_mask(noise, self.name, x.shape[-1], self.dropout), self.dropout)
        outputs, final = recur(self, [x], list(state), {})
        return [*outputs, *final]


def _gates(from_input: tf.Tensor, from_state: tf.Tensor, bias: tf.Tensor, memory: tf.Tensor) -> Tensors:
    i, g, f, o = tf.split(wide(from_input) + wide(from_state) + bias, 4, axis=-1)
    memory = tf.sigmoid(f + 1) * memory + tf.sigmoid(i) * tf.tanh(g)
    return [tf.cast(tf.sigmoid(o) * tf.tanh(memory), from_state.dtype), memory]


class Lstm(Recurrent):
    """An LSTM whose state is its output and memory. `steady` more inputs stay the same throughout `run`."""

    def __init__(self, name: str, inputs: int, units: int, dropout: float = 0.0, steady: int = 0) -> None:
        super().__init__(name, units, dropout)
        start = glorot(inputs + steady + units, 4 * units)
        self.kernel = self.add_weight((inputs, 4 * units), start, name="kernel")
        self.recurrent_kernel = self.add_weight((units, 4 * units), start, name="recurrent_kernel")
        self.bias = self.add_weight((4 * units,), "zeros", name="bias", autocast=False)
        if steady:
            self.steady_kernel = self.add_weight((steady, 4 * units), start, name="steady_kernel")

    def initial_state(self, rows: Any) -> Tensors:
        return [tf.zeros([rows, self.units], dtype) for dtype in (self.compute_dtype, self.variable_dtype)]

    def project(self, sequences: Tensors, context: Context) -> Tensors:
        return [times(sequences[0], self.kernel.value)]

    def step(self, taps: Taps, inputs: Tensors, state: Tensors, context: Context) -> tuple[Tensors, Tensors]:
        from_state = taps.product(state[0], self.recurrent_kernel)
        state = taps.pointwise(_gates, inputs[0], from_state, context.get("bias", self.bias.value), state[1])
        return state[:1], state

    def run(
        self,
        x: tf.Tensor,
        state: Tensors | None = None,
        steady: tf.Tensor | None = None,
        reverse: bool = False,
    ) -> tuple[tf.Tensor, Tensors]:
        """Runs the layer inside another block. Returns all outputs and the last state."""
        context = {}
        if steady is not None:
            context["bias"] = wide(times(steady, self.steady_kernel.value)) + self.bias.value
        state = state or self.initial_state(keras.ops.shape(x)[1])
        outputs, state = recur(self, [x], state, context, reverse)
        return outputs[0], state


def _reset(from_input: tf.Tensor, from_state: tf.Tensor, bias: tf.Tensor, h: tf.Tensor) -> Tensors:
    reset, update = tf.split(tf.sigmoid(wide(from_input) + wide(from_state) + bias), 2, axis=-1)
    return [tf.cast(reset * wide(h), h.dtype), update]


def _blend(
    from_input: tf.Tensor, from_state: tf.Tensor, bias: tf.Tensor, h: tf.Tensor, update: tf.Tensor
) -> tf.Tensor:
    proposal = tf.tanh(wide(from_input) + wide(from_state) + bias)
    return tf.cast(update * wide(h) + (1 - update) * proposal, h.dtype)


class Gru(Recurrent):
    """A GRU whose reset gate acts before the product, unlike cuDNN's and Keras's."""

    def __init__(self, name: str, inputs: int, units: int, dropout: float = 0.0) -> None:
        super().__init__(name, units, dropout)

        def weights(part: str, width: int, bias: str) -> list[keras.Variable]:
            start = glorot(inputs + units, width)
            return [
                self.add_weight((inputs, width), start, name=f"{part}_kernel"),
                self.add_weight((units, width), start, name=f"{part}_recurrent_kernel"),
                self.add_weight((width,), bias, name=f"{part}_bias", autocast=False),
            ]

        self.gates, self.proposal = weights("gates", 2 * units, "ones"), weights("proposal", units, "zeros")

    def initial_state(self, rows: Any) -> Tensors:
        return [tf.zeros([rows, self.units], self.compute_dtype)]

    def project(self, sequences: Tensors, context: Context) -> Tensors:
        return [times(sequences[0], part[0].value) for part in (self.gates, self.proposal)]

    def step(self, taps: Taps, inputs: Tensors, state: Tensors, context: Context) -> tuple[Tensors, Tensors]:
        (_, gates, gates_bias), (_, proposal, proposal_bias), h = self.gates, self.proposal, state[0]
        reset, update = taps.pointwise(_reset, inputs[0], taps.product(h, gates), gates_bias.value, h)
        h = taps.pointwise(_blend, inputs[1], taps.product(reset, proposal), proposal_bias.value, h, update)
        return [h], [h]
