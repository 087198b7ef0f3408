"""Tracing a script's own step once, and noting what its gradient tapes do meanwhile."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from mgpu.compat.patching import patched
from mgpu.compat.shortcuts import shortcuts
from mgpu.compat.tapes import gradient_calls, inlined_functions, operation_count
from mgpu.compat.variables import handle_of
from mgpu.frontends.keras.substitutions import lean_layers, tracing_lean_layer
from mgpu.layers.tracing import Options, tracing


@dataclass(frozen=True)
class GradientCall:
    """A call of one forward operation's gradient function."""

    forward: tf.Operation
    upstream: Sequence[Any]
    results: Sequence[Any]
    operations: range
    """The places in the graph of those that it has made."""
    linear: bool


@dataclass(frozen=True)
class TapeCall:
    """A call of a tape's `gradient`."""

    results: list[tuple[tf.Tensor, Any]]
    """Each source with its gradient. A variable is given by its handle in the graph."""
    operations: range


@dataclass(frozen=True)
class Capture:
    """The traced step, which takes the flat tensors of a batch."""

    function: Any
    gradient_calls: list[GradientCall]
    tapes: list[TapeCall]
    optimizers: list[keras.Optimizer]
    """Those that it applies."""


class _Recorder:
    """Keeps its notes by graph, since a step that creates variables is traced twice."""

    def __init__(self) -> None:
        self.calls: dict[tf.Graph, list[GradientCall]] = defaultdict(list)
        self.tapes: dict[tf.Graph, list[TapeCall]] = defaultdict(list)
        self.optimizers: list[keras.Optimizer] = []
        self._gradient, self._apply, self._depth = tf.GradientTape.gradient, keras.Optimizer.apply, 0

    def differentiate(
        self, forward: tf.Operation, upstream: Any, run: Callable[[], Any], linear: bool
    ) -> Any:
        graph = tf.compat.v1.get_default_graph()
        start = operation_count(graph)
        results = tf.nest.flatten(run())
        for index, (x, result) in enumerate(zip(forward.inputs, results, strict=False)):
            # Only an optimizer can tell a sparse gradient from a dense one, and a weight's shape is known.
            if isinstance(result, tf.IndexedSlices) and not x.shape.is_fully_defined():
                results[index] = tf.convert_to_tensor(result)
        if forward.graph is graph:
            made = range(start, operation_count(graph))
            self.calls[graph].append(GradientCall(forward, list(upstream), results, made, linear))
        return results

    def apply(self, optimizer: keras.Optimizer, *args: Any, **kwargs: Any) -> Any:
        self.optimizers.append(optimizer)
        return self._apply(optimizer, *args, **kwargs)

    def gradient(self, tape: tf.GradientTape, target: Any, sources: Any, *more: Any, **options: Any) -> Any:
        if tf.executing_eagerly() or self._depth:
            return self._gradient(tape, target, sources, *more, **options)
        graph = tf.compat.v1.get_default_graph()
        start, self._depth = operation_count(graph), 1
        try:
            results = self._gradient(tape, target, sources, *more, **options)
        finally:
            self._depth = 0
        pairs = [*zip(tf.nest.flatten(sources), tf.nest.flatten(results), strict=True)]
        for source, result in pairs:
            if isinstance(result, tf.Tensor):
                result.set_shape(source.shape)  # TensorFlow often loses it.
        found = [(_in_graph(graph, source), result) for source, result in pairs if result is not None]
        self.tapes[graph].append(TapeCall(found, range(start, operation_count(graph))))
        return results


def _in_graph(graph: tf.Graph, source: Any) -> tf.Tensor:
    if isinstance(source, keras.Variable):
        source = source.value
    return graph.capture(handle_of(source) if isinstance(source, tf.Variable) else source)


def capture(step: Callable[..., Any], specs: Sequence[tf.TensorSpec], options: Options) -> Capture:
    """`options` are for the lean recurrence, which takes the place of Keras's."""
    recorder = _Recorder()

    def traced(*flat: tf.Tensor) -> Any:
        with (
            tracing(options),
            lean_layers(),
            shortcuts(),
            inlined_functions(),
            gradient_calls(recorder.differentiate, tracing_lean_layer),
            patched(tf.GradientTape, "gradient", lambda *args, **kwargs: recorder.gradient(*args, **kwargs)),
            patched(keras.Optimizer, "apply", lambda *args, **kwargs: recorder.apply(*args, **kwargs)),
        ):
            return step(*flat)

    function = tf.function(traced, autograph=False).get_concrete_function(*specs)
    graph = function.graph
    return Capture(function, recorder.calls[graph], recorder.tapes[graph], recorder.optimizers)
