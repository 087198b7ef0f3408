"""Tracing a script's own step once, and noting what its gradient tapes do meanwhile."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from mgpu.compat.patching import patched
from mgpu.compat.shortcuts import shortcuts
from mgpu.compat.strategies import components, current_replica
from mgpu.compat.tapes import gradient_calls, inlined_functions, operation_count
from mgpu.compat.trainer import eager_optimizer_variables
from mgpu.compat.variables import handle_of
from mgpu.frontends.keras.substitutions import lean_layers, tracing_lean_layer
from mgpu.layers.tracing import Options, tracing

_differentiating = ContextVar("differentiating", default=False)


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
    """The traced step, which takes the flat tensors of a batch.

    It returns the step's own results, and the loss of each replica that has differentiated one.
    """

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
        self._targets: dict[tf.Graph, dict[Any, Any]] = defaultdict(dict)
        self._unscaled: dict[Any, Any] = {}
        self._gradient, self._apply = tf.GradientTape.gradient, keras.Optimizer.apply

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

    def noting_scale(self, kind: type[keras.Optimizer]) -> AbstractContextManager[None]:
        scale_loss = kind.scale_loss

        def scale_and_note(optimizer: keras.Optimizer, loss: Any) -> Any:
            if tf.is_symbolic_tensor(scaled := scale_loss(optimizer, loss)):
                self._unscaled[scaled.ref()] = loss
            return scaled

        return patched(kind, "scale_loss", scale_and_note)

    def losses(self) -> list[tf.Tensor]:
        """What each replica has first differentiated with respect to variables, before any loss scaling."""
        targets = self._targets[tf.compat.v1.get_default_graph()].values()
        found = [self._unscaled.get(x.ref(), x) for x in targets if tf.is_symbolic_tensor(x)]
        return [x if x.shape.rank == 0 else tf.reduce_sum(x) for x in found]

    def gradient(self, tape: tf.GradientTape, target: Any, sources: Any, *more: Any, **options: Any) -> Any:
        if tf.executing_eagerly() or _differentiating.get():
            return self._gradient(tape, target, sources, *more, **options)
        graph = tf.compat.v1.get_default_graph()
        if all(isinstance(x, keras.Variable | tf.Variable) for x in tf.nest.flatten(sources)):
            self._targets[graph].setdefault(current_replica(), target)
        start, token = operation_count(graph), _differentiating.set(True)
        try:
            results = self._gradient(tape, target, sources, *more, **options)
        finally:
            _differentiating.reset(token)
        pairs = [*zip(tf.nest.flatten(sources), tf.nest.flatten(results), strict=True)]
        for source, result in pairs:
            if isinstance(result, tf.Tensor):
                result.set_shape(source.shape)  # TensorFlow often loses it.
        found = [(_in_graph(graph, source), result) for source, result in pairs if result is not None]
        self.tapes[graph].append(TapeCall(found, range(start, operation_count(graph))))
        return results


def _in_graph(graph: tf.Graph, source: Any) -> tf.Tensor:
    if isinstance(source, keras.Variable | tf.Variable):
        parts = components(source)
        source = handle_of(parts[current_replica() % len(parts)])
    return graph.capture(source)


def capture(step: Callable[..., Any], specs: Sequence[tf.TensorSpec], options: Options) -> Capture:
    """`options` are for the lean recurrence, which takes the place of Keras's."""
    recorder = _Recorder()

    def traced(*flat: tf.Tensor) -> Any:
        with (
            tracing(options),
            lean_layers(),
            shortcuts(),
            eager_optimizer_variables(),
            inlined_functions(),
            gradient_calls(recorder.differentiate, tracing_lean_layer),
            patched(tf.GradientTape, "gradient", lambda *args, **kwargs: recorder.gradient(*args, **kwargs)),
            patched(keras.Optimizer, "apply", lambda *args, **kwargs: recorder.apply(*args, **kwargs)),
            recorder.noting_scale(keras.Optimizer),
            recorder.noting_scale(keras.optimizers.LossScaleOptimizer),
        ):
            return step(*flat), recorder.losses()

    function = tf.function(traced, autograph=False).get_concrete_function(*specs)
    graph = function.graph
    return Capture(function, recorder.calls[graph], recorder.tapes[graph], recorder.optimizers)
