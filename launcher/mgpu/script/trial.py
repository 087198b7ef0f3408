"""Finding out, by trying, whether a model treats each row of its batch alone."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

import keras
import numpy as np
import tensorflow as tf

from mgpu.script import calls
from mgpu.script.graphs import Program, Unsplittable, leaves, like, nodes, traced

_COPIES = 4


@dataclass
class Findings:
    """Of the models that one step calls."""

    means: dict[keras.Model, list[list[bool]]] = field(default_factory=dict)
    """For each call of one that can be split: whether each figure is a mean over its rows, or else a sum."""
    unsplittable: dict[keras.Model, str] = field(default_factory=dict)
    normalises: bool = False
    random: bool = False


def alike(one: Any, other: Any, tolerance: float = 1e-5) -> bool:
    one, other = np.asarray(one, np.float64), np.asarray(other, np.float64)
    error = np.abs(one - other).max(initial=0) if one.shape == other.shape else np.inf
    return not error > tolerance * np.abs(other).max(initial=0) + 1e-12


def _stored_moments(layer: Any, *_: Any) -> tuple[tf.Tensor, tf.Tensor]:
    return layer.moving_mean + 0, layer.moving_variance + 0


class _Trial:
    """A call on any mixture of the first and last rows. `choice` has a 0 or a 1 for each row."""

    def __init__(self, model: keras.Model, arguments: Any, choice: tf.Tensor) -> None:
        self.model, graph = model, tf.compat.v1.get_default_graph()
        before, graph.seed = set(graph.get_operations()), 1
        indices = choice * (calls.count_rows(arguments) - 1)
        # `mgpu.script.rows` makes these two exact by other means.
        with patch.object(calls.Normalization, "_moments", _stored_moments), calls.padded_text(lambda _: 16):
            mixture = calls.pick_rows(arguments, lambda x: tf.gather(x, indices))
            call = calls.Isolated(model, mixture, calls.weight_values(model))
        self._normalises = bool(call.statistics)
        self._results = [[x for x in leaves(call.outputs) if tf.is_tensor(x)], call.figures]
        if any(x.dtype.size > 4 or x.dtype in (tf.int32, tf.string) for x in self._results[0]):
            raise Unsplittable("it returns numbers that float32 cannot hold")
        self._operations = set(graph.get_operations()) - before

    def judge(self, graph: tf.Graph, inputs: list[tf.Tensor], data: Any, found: Findings) -> None:
        users = {user for op in self._operations for x in op.outputs for user in x.consumers()}
        if users - self._operations:
            raise Unsplittable("it keeps a tensor in an attribute for later")
        program = Program(graph, inputs, leaves(self._results))
        noisy, function = any("Random" in node.op for node in nodes(program.definition)), program.function()

        def run(*choice: int) -> Any:
            """A new function draws the same random numbers again, so any difference is the rows'."""
            results = (program.function() if noisy else function)(tf.constant(choice), *leaves(data))
            return like(self._results, (x.numpy() for x in results))

        mixed, first, second = run(0, 1), run(0, 0), run(1, 1)
        for both, *alone in zip(mixed[0], first[0], second[0], strict=True):
            tolerance = 1e-5 if both.dtype.itemsize == 4 else 1e-2
            if both.shape[:1] != (2,) or not all(alike(both[i], alone[i][i], tolerance) for i in (0, 1)):
                raise Unsplittable("one example's output depends on the others in its batch")
        more = [run(1, 0), run(*(0, 1) * _COPIES)] if mixed[1] else []
        figures = zip(*(figures for _, figures in (mixed, first, second, *more)), strict=True)
        means = [_is_mean(noisy, *each) for each in figures]
        found.means.setdefault(self.model, []).append(means)
        found.normalises, found.random = found.normalises or self._normalises, found.random or noisy


def _is_mean(noisy: bool, mixed: Any, first: Any, second: Any, swapped: Any, tiled: Any) -> bool:
    mean = bool(np.abs(tiled).sum() <= _COPIES**0.5 * np.abs(mixed).sum())
    scales = noisy or alike(tiled, mixed * (1 if mean else _COPIES), 1e-4)
    if tiled.shape != mixed.shape or not (scales and alike(mixed + swapped, first + second)):
        raise Unsplittable("it adds a loss or keeps a state that is not a sum or mean over examples")
    return mean


def examine(step: Callable[[Any], Any], data: Any, unused: keras.Model | None = None) -> Findings:
    """Tries each model that `step` calls. Inside one that cannot be split, tries those that it calls.

    The step does nothing with the results of `unused`, which saves a trace.
    """
    found, trials = Findings(), list[_Trial]()

    def refuse(model: keras.Model, error: Exception) -> None:
        other = f"it fails on a batch of another size, with {type(error).__name__}"
        found.unsplittable[model] = str(error) if isinstance(error, Unsplittable) else other

    def run(choice: tf.Tensor, *flat: tf.Tensor) -> None:
        def attempt(model: keras.Model, arguments: Any) -> Any:
            outputs = None if model is unused else keras.Layer.__call__(model, *arguments[0], **arguments[1])
            try:
                trials.append(_Trial(model, arguments, choice))
            except Exception as error:  # The same call works on the whole batch.
                refuse(model, error)
            return outputs

        with calls.intercepted(attempt, lambda model: model not in found.unsplittable):
            step(like(data, flat))

    known, specs = -1, [tf.TensorSpec([None], tf.int32), *map(tf.TensorSpec.from_tensor, leaves(data))]
    while known < len(found.unsplittable):
        known, found.means = len(found.unsplittable), {}
        trials.clear()
        graph, inputs, _ = traced(run, specs)
        for trial in trials:
            try:
                trial.judge(graph, inputs, data, found)
            except (Unsplittable, tf.errors.InvalidArgumentError) as error:
                refuse(trial.model, error)
    return found
