"""The recurrence driver: runs any cell over time, with the large products outside the loop.

Differentiating a loop naively makes one weight gradient per step. Here the forward loop stores only the
results of the cell's taps, the backward loop replays them to carry the gradient through time, and each
matrix then gets its gradient from a single product over all steps.
"""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from mgpu.compat.tensorflow import discarded_graph, optimization_barrier
from mgpu.layers.cell_ops import ReplayedTaps, Taps
from mgpu.layers.loops import (
    Tensors,
    new_arrays,
    read_all,
    repeat,
    shaped_like,
    specs_of,
    stack_all,
    write_all,
)
from mgpu.layers.packing import Packing
from mgpu.layers.tracing import ancestors, bound, options, tracing, wide

Context = dict[str, tf.Tensor]

_DEEP_STEP = 6
"""Under XLA, a step with this many results stores them packed, and apart from its arithmetic. That saves a
deep cell most of its copies and much compiling, but would only add kernels to an LSTM."""


class Cell(keras.Layer):
    """One step of a recurrence. Masks should be boolean, so that no gradient is carried for them."""

    def project(self, sequences: Tensors, context: Context) -> Tensors:
        """The work that does not depend on the state, done once for all of [time, rows, ...]."""
        return sequences

    def step(self, taps: Taps, inputs: Tensors, state: Tensors, context: Context) -> tuple[Tensors, Tensors]:
        """The outputs and the next state. Reads nothing but its arguments and the cell's weights."""
        raise NotImplementedError


def recur(
    cell: Cell, sequences: Tensors, state: Tensors, context: Context, reverse: bool = False
) -> tuple[Tensors, Tensors]:
    """Runs `cell` along the first axis, inside a traced function. Returns all outputs and the last state."""
    length, whole_spans = keras.ops.shape(sequences[0])[0], options().whole and options().span > 0
    if whole_spans:  # A GPU's host would wait at every step of a loop whose count XLA does not know.
        spare = -length % options().span
        sequences = [tf.pad(x, [[0, spare]] + [[0, 0]] * (x.shape.rank - 1)) for x in sequences]
    inputs = cell.project(sequences, context)
    if whole_spans:
        inputs = [*inputs, tf.range(length + spare) < length]
    loop = _Loop(cell, inputs, state, context, reverse, whole_spans)

    @tf.custom_gradient
    def run(*_: tf.Tensor) -> tuple[Tensors, Callable[..., Any]]:
        return loop.forward(), loop.backward

    results = run(*inputs, *state, *loop.constants) if options().training else loop.forward()
    return [x[:length] if whole_spans else x for x in results[: -len(state)]], list(results[-len(state) :])


class _Loop:
    """One use of a cell. Steps are counted in the order that they run; `_time` gives their position."""

    def __init__(
        self, cell: Cell, inputs: Tensors, state: Tensors, context: Context, reverse: bool, whole_spans: bool
    ) -> None:
        """With `whole_spans`, the inputs are padded to them, and the last input says which steps are real."""
        self.cell, self.inputs, self.state, self.names = cell, inputs, list(state), list(context)
        self.constants = [*context.values(), *(weight.value for weight in cell.weights)]
        self.options, self.reverse, self.whole_spans = options(), reverse, whole_spans
        self.length = keras.ops.shape(inputs[0])[0]
        self.transposed: dict[int, tf.Tensor] = {}
        self.join = self._joined if self.options.whole else None
        self._graph, self._matrices = tf.compat.v1.get_default_graph(), dict[tuple[int, ...], tf.Tensor]()
        self.span = self.options.span or self.length
        self.spans = (self.length + self.span - 1) // self.span
        with discarded_graph():
            self._discover()

    def _joined(self, weights: Sequence[keras.Variable]) -> tf.Tensor:
        key = tuple(map(id, weights))
        if key not in self._matrices:
            values = dict(zip(map(id, self.cell.weights), self.constants[len(self.names) :], strict=True))
            with self._graph.as_default():
                self._matrices[key] = tf.concat([values[one] for one in key], 1)
        return self._matrices[key]

    def _apart(self, stored: Tensors) -> Tensors:
        """Keeps XLA from fusing a step's kernels with the reads and writes of all steps' buffers.

        The kernels then do not depend on the sequence's length, and those of one shape serve the others.
        """
        return optimization_barrier(*stored) if self.deep and stored else stored

    def _read(self, sequences: Tensors, index: tf.Tensor) -> Tensors:
        return self._apart(read_all(sequences, index))

    def _store(self, arrays: list[tf.TensorArray], index: tf.Tensor, values: Tensors) -> list[tf.TensorArray]:
        return write_all(arrays, index, self._apart(values))

    def _discover(self) -> None:
        """Traces a step and its gradient, without running them, to learn what the loops must carry."""
        taps, inputs = Taps(join=self.join), read_all(self.inputs, 0)
        outputs, following = self._step(taps, inputs, self.state, self.constants)
        self.output_specs = specs_of(outputs)
        self.deep = self.options.whole and len(taps.results) >= _DEEP_STEP
        if self.options.training:
            values = [tf.identity(x) for x in (*self.state, *taps.results)]
            *gradients, d_constants, products = self._step_back(inputs, values, outputs, self.state)
            results = tf.nest.flatten([gradients, d_constants, [factors for _, *factors in products]])
            read = ancestors(x for x in results if x is not None)
            # A result that only becomes the next state is not stored. Replays get the old state in its place.
            states = {id(x): i for i, x in enumerate(following)}
            self.places = list(range(len(self.state)))
            for i, x in enumerate(taps.results, len(self.state)):
                self.places.append(i if values[i].op in read else states.get(id(x), i))
            rank = 2 if self.deep else None
            self.kept_packing = Packing([values[i] for i in self.places], rank)
            self.summed = [i for i, gradient in enumerate(d_constants) if gradient is not None]
            self.multiplied = [index for index, _, _ in products]
            self.factor_packing = Packing([factor for _, *factors in products for factor in factors], rank)
            sums = [wide(tf.identity(self.constants[i])) for i in self.summed]
            self.sum_packing = Packing(sums, 1 if self.deep else None)

    def _time(self, step: tf.Tensor) -> tf.Tensor:
        return self.length - 1 - step if self.reverse else step

    def _step(
        self, taps: Taps, inputs: Tensors, state: Tensors, constants: Tensors
    ) -> tuple[Tensors, Tensors]:
        context = dict(zip(self.names, constants, strict=False))
        with bound(self.cell.weights, constants[len(self.names) :]):
            if not self.whole_spans:
                return self.cell.step(taps, inputs, state, context)
            outputs, following = self.cell.step(taps, inputs[:-1], state, context)
        return outputs, [tf.where(inputs[-1], new, old) for new, old in zip(following, state, strict=True)]

    def _step_back(self, inputs: Tensors, kept: Tensors, d_outputs: Tensors, d_state: Tensors) -> Any:
        state, taps = kept[: len(self.state)], ReplayedTaps(kept[len(self.state) :], self.join)
        sources = tf.nest.map_structure(tf.identity, [inputs, state, self.constants])
        results = self._step(taps, *sources)
        gradients = tf.gradients(tf.nest.flatten(results), tf.nest.flatten(sources), [*d_outputs, *d_state])
        d_inputs, d_state, d_constants = tf.nest.pack_sequence_as(sources, gradients)

        def filled(gradients: Tensors, like: Tensors) -> Tensors:
            pairs = zip(gradients, like, strict=True)
            return [tf.zeros_like(x) if d is None else d for d, x in pairs if x.dtype.is_floating]

        matrices = [id(x) for x in (*sources[2][: len(self.names)], *self.cell.weights)]
        products = [(matrices.index(id(matrix)), x, dy) for matrix, x, dy in taps.factors]
        return filled(d_inputs, inputs), filled(d_state, state), d_constants, products

    def _run(self, first: Any, count: Any, state: Tensors, outputs: list[Any], keep: bool) -> Any:
        """`count` steps from `first`. Fills `outputs` unless it is empty, and may keep what replays need."""

        def body(i: tf.Tensor, carry: Any) -> Any:
            state, outputs, kept = carry
            taps, time = Taps(self.transposed, self.join), self._time(first + i)
            values, following = self._step(taps, self._read(self.inputs, time), state, self.constants)
            outputs = self._store(outputs, time, values) if outputs else []
            if keep:
                values = [*state, *taps.results]
                kept = self._store(kept, i, self.kept_packing.pack([values[j] for j in self.places]))
            return list(following), outputs, kept

        kept = new_arrays(self.kept_packing.specs if keep else [], self.span)
        state, outputs, kept = repeat(count, body, (state, outputs, kept), self.span)
        return state, outputs, stack_all(kept)

    def _bounds(self, span: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        first = span * self.span
        return first, self.span if self.whole_spans else tf.minimum(self.span, self.length - first)

    def forward(self) -> Tensors:
        outputs = new_arrays(self.output_specs, self.length)
        if not self.options.span:
            for index, weight in enumerate(self.cell.weights, len(self.names)):
                if self.options.transpose and index in self.multiplied:
                    self.transposed[id(weight)] = tf.transpose(self.constants[index])
            state, outputs, self.kept = self._run(0, self.length, self.state, outputs, self.options.training)
            return [*stack_all(outputs), *state]

        def body(span: tf.Tensor, carry: Any) -> Any:
            state, outputs, starts = carry
            following, outputs, _ = self._run(*self._bounds(span), state, outputs, keep=False)
            return following, outputs, write_all(starts, span, state)

        starts = new_arrays(self.state, self.spans)
        state, outputs, starts = repeat(self.spans, body, (self.state, outputs, starts))
        self.starts = stack_all(starts)
        return [*stack_all(outputs), *state]

    def _run_back(self, first: Any, count: Any, kept: Tensors, d_outputs: Tensors, carry: Any) -> Any:
        """Carries the gradient back through `count` steps. Returns the matrices' gradients beside it."""

        def body(i: tf.Tensor, carry: Any) -> Any:
            (d_state, d_inputs, sums), factors = carry
            step = count - 1 - i
            time = self._time(first + step)
            values = self.kept_packing.unpack(self._read(kept, step))
            d_input, d_state, d_constants, products = self._step_back(
                self._read(self.inputs, time), values, self._read(d_outputs, time), d_state
            )
            parts = self.sum_packing.pack([wide(d_constants[index]) for index in self.summed])
            sums = [total + part for total, part in zip(sums, parts, strict=True)]
            packed = self.factor_packing.pack([factor for _, *pair in products for factor in pair])
            factors = self._store(factors, step, packed)
            return (d_state, self._store(d_inputs, time, d_input), sums), factors

        factors = new_arrays(self.factor_packing.specs, self.span)
        carry, factors = repeat(count, body, (carry, factors), self.span)
        factors = self.factor_packing.unpack(stack_all(factors))
        pairs = zip(self.multiplied, factors[::2], factors[1::2], strict=True)
        return carry, [_matrix_gradient(self.constants[index], x, dy) for index, x, dy in pairs]

    def _zeros(self, indices: list[int]) -> Tensors:
        like = [self.constants[index] for index in indices]
        # TensorFlow would fold tf.zeros into a constant, which takes its memory for good.
        return [tf.raw_ops.Empty(shape=keras.ops.shape(x), dtype=wide(x).dtype, init=True) for x in like]

    def backward(self, *upstream: tf.Tensor) -> list[tf.Tensor | None]:
        upstream = tuple(map(tf.convert_to_tensor, upstream))
        d_outputs, d_state = list(upstream[: -len(self.state)]), list(upstream[-len(self.state) :])
        steps = [tf.TensorSpec(x.shape[1:], x.dtype) for x in self.inputs if x.dtype.is_floating]
        sums = self.sum_packing.pack(self._zeros(self.summed))
        carry = (shaped_like(d_state, self.state), new_arrays(steps, self.length), sums)

        def body(i: tf.Tensor, both: Any) -> Any:
            span = self.spans - 1 - i
            _, _, kept = self._run(*self._bounds(span), read_all(self.starts, span), [], keep=True)
            carry, parts = self._run_back(*self._bounds(span), kept, d_outputs, both[0])
            return carry, [total + wide(part) for total, part in zip(both[1], parts, strict=True)]

        with tracing(self.options):
            if self.options.span:
                carry, matrices = repeat(self.spans, body, (carry, self._zeros(self.multiplied)))
            else:
                carry, matrices = self._run_back(0, self.length, self.kept, d_outputs, carry)

        d_state, d_inputs, sums = carry
        d_constants: list[Tensors] = [[] for _ in self.constants]
        totals = self.sum_packing.unpack(sums) + matrices
        for index, part in zip(self.summed + self.multiplied, totals, strict=True):
            d_constants[index].append(tf.cast(part, self.constants[index].dtype))
        stacked = iter(stack_all(d_inputs))
        return [
            *(next(stacked) if x.dtype.is_floating else None for x in self.inputs),
            *d_state,
            *(tf.add_n(parts) if parts else None for parts in d_constants),
        ]


def _matrix_gradient(matrix: tf.Tensor, x: tf.Tensor, dy: tf.Tensor) -> tf.Tensor:
    if matrix.shape.rank == 3:
        return tf.matmul(tf.transpose(x, [1, 2, 0]), tf.transpose(dy, [1, 0, 2]))
    rows, columns = matrix.shape
    return tf.matmul(tf.reshape(x, [-1, rows]), tf.reshape(dy, [-1, columns]), transpose_a=True)
