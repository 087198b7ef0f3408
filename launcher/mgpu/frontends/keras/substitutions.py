"""Stock layers that are traced in a leaner form, with their own weights and results."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import keras
import tensorflow as tf
from keras.layers import GRU, LSTM, Dense, TimeDistributed

from mgpu.compat.patching import patched
from mgpu.layers.cell_ops import Taps
from mgpu.layers.recurrence import Context, Tensors, recur
from mgpu.layers.tracing import bound, wide

_inside = ContextVar("inside", default=False)


def tracing_lean_layer() -> bool:
    return _inside.get()


def is_lean(layer: Any) -> bool:
    if type(layer) not in (LSTM, GRU):
        return False
    cell = layer.cell
    plain = all(f.__module__.startswith("keras.") for f in (cell.activation, cell.recurrent_activation))
    return (
        plain
        and getattr(cell, "reset_after", True)
        and cell.implementation == 2
        and not cell.recurrent_dropout
    )


def _masked(real: tf.Tensor | None, new: Tensors, old: Tensors) -> Tensors:
    new = [tf.cast(x, before.dtype) for x, before in zip(new, old, strict=True)]
    return new if real is None else [tf.where(real[:, None], *pair) for pair in zip(new, old, strict=True)]


@functools.cache
def _lstm(activation: Callable[..., Any], gate: Callable[..., Any]) -> Callable[..., Tensors]:
    def lstm(from_input: Any, from_state: Any, bias: Any, state: Tensors, real: Any) -> Tensors:
        i, f, g, o = tf.split(wide(from_input) + wide(from_state) + bias, 4, axis=-1)
        memory = gate(f) * state[1] + gate(i) * activation(g)
        return _masked(real, [gate(o) * activation(memory), memory], state)

    return lstm


@functools.cache
def _gru(activation: Callable[..., Any], gate: Callable[..., Any]) -> Callable[..., Tensors]:
    def gru(from_input: Any, from_state: Any, bias: Any, state: Tensors, real: Any) -> Tensors:
        x, h = (tf.split(wide(part) + bias[i], 3, axis=-1) for i, part in enumerate((from_input, from_state)))
        keep, proposal = gate(x[0] + h[0]), activation(x[2] + gate(x[1] + h[1]) * h[2])
        return _masked(real, [keep * wide(state[0]) + (1 - keep) * proposal], state)

    return gru


class _Cell:
    """A stock cell in the terms of `mgpu.layers.recurrence.Cell`."""

    def __init__(self, layer: LSTM | GRU) -> None:
        cell = layer.cell
        self.weights = [cell.recurrent_kernel]
        self._kernel = cell.kernel
        self._gates = (_lstm if isinstance(layer, LSTM) else _gru)(cell.activation, cell.recurrent_activation)

    def project(self, sequences: Tensors, context: Context) -> Tensors:
        x, *mask = sequences
        return [tf.einsum("tbi,io->tbo", x, tf.cast(self._kernel, x.dtype)), *mask]

    def step(self, taps: Taps, inputs: Tensors, state: Tensors, context: Context) -> tuple[Tensors, Tensors]:
        from_state, real = taps.product(state[0], self.weights[0]), inputs[1] if inputs[1:] else None
        state = taps.pointwise(self._gates, inputs[0], from_state, context["bias"], list(state), real)
        return state[:1], state


def _inner_loop(layer: LSTM | GRU, sequences: Any, initial_state: Any, mask: Any, training: bool) -> Any:
    cell = layer.cell
    first, *memory = map(tf.convert_to_tensor, tf.nest.flatten(initial_state))  # Those may be variables.
    if training and cell.dropout:
        sequences *= cell.get_dropout_mask(sequences[:, 0])[:, None]
    inputs = [tf.transpose(sequences, [1, 0, 2])]
    if (mask := tf.nest.flatten(mask)[0]) is not None:
        inputs.append(tf.transpose(tf.cast(mask if mask.shape.rank == 2 else mask[..., 0], tf.bool)))
    if layer.go_backwards:
        inputs = [tf.reverse(x, [0]) for x in inputs]
    bias = tf.zeros([2 if isinstance(layer, GRU) else 1, 1]) if cell.bias is None else cell.bias.value
    context = {"bias": wide(tf.convert_to_tensor(bias))}
    token = _inside.set(True)
    try:
        with bound([cell.recurrent_kernel], [tf.convert_to_tensor(cell.recurrent_kernel)]):
            (outputs,), state = recur(_Cell(layer), inputs, [first, *map(wide, memory)], context)  # type: ignore[arg-type]
    finally:
        _inside.reset(token)
    if mask is not None:  # A masked step repeats the output before it, which is zero at the start.
        real = inputs[1] if layer.zero_output_for_mask else tf.cumsum(tf.cast(inputs[1], tf.int32)) > 0
        outputs = tf.where(real[..., None], outputs, tf.zeros([], outputs.dtype))
    return outputs[-1], tf.transpose(outputs, [1, 0, 2]), state


@contextmanager
def lean_layers() -> Iterator[None]:
    """LSTM and GRU use the lean recurrence, and a Dense inside TimeDistributed takes all steps at once."""
    each_step = TimeDistributed.call

    @functools.wraps(each_step)
    def all_steps(layer: TimeDistributed, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if type(layer.layer) is not Dense or not layer.layer.activation.__module__.startswith("keras."):
            return each_step(layer, inputs, *args, **kwargs)
        return tf.identity(layer.layer.call(inputs))  # Keras's losses do not see its logits either way.

    def replacing(kind: type[keras.Layer]) -> Any:
        stock = kind.inner_loop

        def inner_loop(
            layer: Any, sequences: Any, initial_state: Any, mask: Any, training: bool = False
        ) -> Any:
            return (_inner_loop if is_lean(layer) else stock)(layer, sequences, initial_state, mask, training)

        return patched(kind, "inner_loop", inner_loop)

    with replacing(LSTM), replacing(GRU), patched(TimeDistributed, "call", all_steps):
        yield
