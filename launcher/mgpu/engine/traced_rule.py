"""The update that a script's own optimizer has traced, carried out on each rank's pieces of the weights."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from mgpu.comm.buffers import after, write
from mgpu.comm.world import World
from mgpu.engine.collectives import Collectives, Combination
from mgpu.engine.compiled import compiled_if
from mgpu.engine.fast_call import FastCall
from mgpu.engine.flat_params import FlatParams
from mgpu.engine.layout import Plan
from mgpu.engine.optimizer import Optimizer, Piece
from mgpu.engine.program import Program, Task
from mgpu.engine.subgraphs import Part, SerializedGraph, Subgraphs, Tensors
from mgpu.layers.tracing import wide
from mgpu.run.checkpoints import WEIGHTS

GRADIENT = "gradient"
OF_WEIGHT = "weight"
"""The kind of task that evaluates one of the `reductions`."""


@dataclass(frozen=True)
class WeightFunction:
    """Something that the update computes from one weight's tensors, which it takes flat."""

    weight: str
    graph: SerializedGraph
    """Its inputs are the `state`, then the `scattered` gradients in dense form, then all other arguments."""
    state: list[str]
    scattered: int
    """How many sparse tensors the arguments begin with, each as its rows and their indices."""
    writes: list[str]
    """The kinds of state that its outputs replace."""
    combination: Combination
    """How the outputs of all pieces give its result, if it writes nothing."""
    whole: bool = False
    """It does not treat each element alone, so it runs on whole tensors."""
    picks_rows: bool = False
    """Its result is the rows of its output that its last argument lists."""


@dataclass(frozen=True)
class TracedUpdate:
    """An update, as the partitioner has divided it."""

    graph: SerializedGraph
    """Its groups are its inputs, its outputs, and the arguments of each assignment."""
    reductions: list[WeightFunction]
    assignments: list[WeightFunction]
    slots: dict[str, list[str]]


def _elements(piece: Piece) -> range:
    ((_, start, place),) = piece.ranges
    return range(start, start + place.stop)


def _rows(piece: Piece, width: int) -> tuple[int, int, int]:
    """The first row that a piece reaches into, how many those are, and its offset in the first."""
    elements = _elements(piece)
    first = elements.start // width
    return first, -(-elements.stop // width) - first, elements.start - first * width


def _densified(values: tf.Tensor, indices: tf.Tensor, place: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    first, rows, offset = tf.unstack(place, 3)
    own = tf.cast(indices, tf.int32) - first
    dense = tf.math.unsorted_segment_sum(values, tf.where(own < rows, own, -1), rows)
    return tf.slice(tf.reshape(dense, [-1]), [offset], [count])


def _inlined(graph: SerializedGraph) -> Callable[..., Tensors]:
    opened, (inputs, outputs) = graph.open()
    subgraphs, part = Subgraphs(opened, []), Part(inputs, outputs)
    return functools.partial(subgraphs.run, part, subgraphs.operations(part))


def _on_piece(function: WeightFunction, kinds: tuple[str, ...], dtype: tf.DType, fused: bool) -> FastCall:
    """Takes a count of elements, a piece's weights, gradients and state, and the function's arguments."""
    inline = _inlined(function.graph)

    def compute(count: tf.Tensor, weights: tf.Tensor, gradients: tf.Tensor, *rest: Any) -> Tensors:
        state = dict(zip(kinds, rest, strict=False))
        stored = {WEIGHTS: weights, GRADIENT: gradients} | state
        outputs = inline(
            *(tf.cast(stored[kind][:count], dtype) for kind in function.state), *rest[len(kinds) :]
        )
        if not function.writes:
            return outputs
        padded = [tf.pad(tf.broadcast_to(x, [count]), [[0, tf.size(weights) - count]]) for x in outputs]
        new = dict(zip(function.writes, padded, strict=True))
        with tf.control_dependencies([state[kind].assign(x) for kind, x in new.items() if kind in state]):
            return [tf.cast(new[WEIGHTS], weights.dtype) if WEIGHTS in new else tf.identity(weights)]

    program = compiled_if(fused, compute)
    if not function.writes:
        return FastCall(program)
    return FastCall(lambda count, weights, *rest: after([write(weights, *program(count, weights, *rest))]))


class TracedRule:
    """A rank's share of a script's optimizer."""

    def __init__(
        self, update: TracedUpdate, store: FlatParams, world: World, plan: Plan, collectives: Collectives
    ) -> None:
        self._update, self._world, self._collectives, self._shapes = update, world, collectives, store.shapes
        self.optimizer = Optimizer(store, world, plan, update.slots)
        self.pieces: dict[str, list[Piece]] = defaultdict(list)
        for piece in self.optimizer.pieces:
            self.pieces[piece.ranges[0][0]].append(piece)
        graph, (inputs, *self._groups) = update.graph.open()
        part = Part(inputs, [x for group in self._groups for x in group])
        self._program = Program(Subgraphs(graph, []), part, list, self._perform)
        self._calls: dict[Any, FastCall] = {}
        self._densify = functools.cache(lambda *types: FastCall(_densified))

    def _call(self, function: WeightFunction, piece: Piece, arguments: Tensors) -> Tensors:
        variables = piece.state.variables
        form = tuple(variables), piece.dtype, piece.fused
        key = (
            function.graph.definition,
            tuple(function.state),
            tuple(function.writes),
            piece.weights.dtype,
            form,
        )
        if (call := self._calls.get(key)) is None:
            call = self._calls[key] = _on_piece(function, *form)
        count, dense = np.array(len(_elements(piece)), np.int32), []
        for values, indices in zip(*[iter(arguments[: 2 * function.scattered])] * 2, strict=True):
            place = np.array(_rows(piece, math.prod(self._shapes[function.weight][1:])), np.int32)
            densify = self._densify(values.shape.rank, values.dtype, indices.shape.rank, indices.dtype)
            dense += densify(values, indices, place, count)
        others = arguments[2 * function.scattered :]
        with piece.state.on_device(function.state, function.writes):
            return call(count, piece.weights, piece.gradients, *variables.values(), *dense, *others)

    def _gathered(self, weight: str, kind: str) -> tf.Tensor:
        """All ranks call this together."""
        pieces, size = self.pieces[weight], math.prod(self._shapes[weight])
        padded: list[tf.Tensor] = [p.gradients if kind == GRADIENT else p.value(kind) for p in pieces]
        parts = [wide(x[: len(_elements(piece))]) for x, piece in zip(padded, pieces, strict=True)]
        if not pieces:
            return self._world.all_reduce(self.optimizer.everyone, tf.zeros([size]))
        around = [[_elements(pieces[0]).start, size - _elements(pieces[-1]).stop]]
        return self._world.all_reduce(self.optimizer.everyone, tf.pad(tf.concat(parts, 0), around))

    def _on_whole(self, function: WeightFunction, arguments: Tensors) -> Tensors:
        """Returns nothing on a rank that has no use for the result."""
        state = [self._gathered(function.weight, kind) for kind in function.state]
        pieces = self.pieces[function.weight]
        if not pieces or (not function.writes and _elements(pieces[0]).start):
            return []
        if (call := self._calls.get(function.graph.definition)) is None:
            call = self._calls[function.graph.definition] = FastCall(_inlined(function.graph))
        return call(*(tf.cast(x, pieces[0].dtype) for x in state), *arguments)

    def _parts(self, function: WeightFunction, arguments: Tensors) -> list[np.ndarray]:
        """What this rank adds to a reduction."""
        pieces = self.pieces[function.weight]
        if function.whole:
            return [x.numpy() for x in self._on_whole(function, arguments)]
        if not function.picks_rows:
            return [self._call(function, piece, arguments)[0].numpy() for piece in pieces]
        indices, shape = np.asarray(arguments[-1]), self._shapes[function.weight]
        if not pieces:
            return []
        width = math.prod(shape[1:])
        picked = np.zeros((*indices.shape, *shape[1:]), pieces[0].dtype.as_numpy_dtype)
        for piece in pieces:
            (flat,) = self._call(function, piece, arguments[:-1])
            first, rows, offset = _rows(piece, width)
            whole_rows = tf.pad(flat, [[offset, rows * width - offset - len(flat)]])
            table = tf.reshape(whole_rows, [rows, *shape[1:]])
            own = (indices >= first) & (indices < first + rows)
            picked[own] += tf.gather(table, indices[own] - first).numpy()
        return [picked]

    def _perform(self, tasks: list[Task]) -> list[list[Any]]:
        functions = {i: self._update.reductions[t.number] for i, t in enumerate(tasks) if t.kind == OF_WEIGHT}
        ranks = self._world.share(
            {i: self._parts(function, tasks[i].inputs) for i, function in functions.items()}
        )
        return [
            [functions[i].combination.join([part for parts in ranks for part in parts[i]])]
            if i in functions
            else self._collectives.perform(task)
            for i, task in enumerate(tasks)
        ]

    def apply(self, inputs: list[np.ndarray]) -> Tensors:
        """Takes the dense gradients from the store. Returns the update's outputs."""
        values = iter(self._program(*inputs))
        outputs, *arguments = ([next(values) for _ in group] for group in self._groups)
        assignments = {f.weight: (f, own) for f, own in zip(self._update.assignments, arguments, strict=True)}
        for function, own in assignments.values():
            results = self._on_whole(function, own) if function.whole else []
            for kind, flat in zip(function.writes, results, strict=False):
                self.assign(function.weight, kind, 0, flat)

        def step(piece: Piece) -> None:
            function, own = assignments.get(piece.ranges[0][0], (None, []))
            if function and not function.whole:
                self._call(function, piece, own)

        self.optimizer.update(step)
        return outputs

    def assign(self, weight: str, kind: str, start: int, flat: Any) -> None:
        """Gives this rank's pieces their elements of `flat`, which begins at the weight's element `start`."""
        for piece in self.pieces[weight]:
            elements = _elements(piece)
            own = flat[elements.start - start : elements.stop - start]
            piece.assign(kind, tf.pad(own, [[0, len(piece.weights) - len(elements)]]))

    def dump(self, weight: str, kind: str) -> list[tuple[int, np.ndarray]]:
        """This rank's ranges of a weight's state, by their first element."""
        return [(_elements(p).start, p.to_host(kind)[: len(_elements(p))]) for p in self.pieces[weight]]
