"""Calling a Keras model on some of its rows, apart from its state, and finding out whether that is sound."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

import keras
import numpy as np
import tensorflow as tf
from keras.src.backend.common import get_keras_mask, set_keras_mask
from keras.src.random.seed_generator import global_seed_generator

from mgpu.script.graphs import Program, Unsplittable, leaves, like, nodes, traced

Normalization = keras.layers.BatchNormalization
_COPIES = 4


def seeds(layer: keras.Layer) -> list[keras.Variable]:
    generators = [generator for part in layer._flatten_layers() for generator in part._seed_generators]
    return [generator.state for generator in dict.fromkeys([*generators, global_seed_generator()])]


def pick_rows(structure: Any, pick: Callable[[tf.Tensor], tf.Tensor]) -> Any:
    """Applies `pick` to every tensor that has rows, and to its mask."""

    def picked(x: Any) -> Any:
        if not tf.is_tensor(x) or x.shape.rank == 0:
            return x
        part = pick(x)
        set_keras_mask(part, tf.nest.map_structure(picked, get_keras_mask(x)))
        return part

    return tf.nest.map_structure(picked, structure)


def count_rows(structure: Any) -> tf.Tensor:
    return tf.shape(next(x for x in tf.nest.flatten(structure) if tf.is_tensor(x) and x.shape.rank))[0]


@contextmanager
def intercepted(handle: Callable[[keras.Model, Any], Any], wanted: Callable[[Any], bool]) -> Iterator[None]:
    """Hands the outermost calls of `wanted` models to `handle(model, (args, kwargs))`."""

    def call(model: keras.Model, *args: Any, **kwargs: Any) -> Any:
        if not wanted(model):
            return keras.Layer.__call__(model, *args, **kwargs)
        with patch.object(keras.Model, "__call__", keras.Layer.__call__):
            return handle(model, (args, kwargs))

    with patch.object(keras.Model, "__call__", call):
        yield


class Isolated:
    """A call that changes no variable. `values` stand in for some of them."""

    def __init__(self, model: keras.Model, arguments: Any, values: list[tuple[Any, tf.Tensor]]) -> None:
        with keras.StatelessScope(collect_losses=True, initialize_variables=False) as scope:
            for pair in values:
                scope.add_update(pair)
            given = dict(scope.state_mapping)
            with tf.GradientTape() as tape:
                self.outputs = keras.Layer.__call__(model, *arguments[0], **arguments[1])
        if tape.watched_variables():
            raise Unsplittable(f"it trains {tape.watched_variables()[0].name}, which is not a Keras weight")
        changed = {key: x for key, x in scope.state_mapping.items() if x is not given.get(key)}
        layers = model._flatten_layers()
        self.losses = [(next(p for p in layers if id(x) in p._loss_ids), x) for x in scope.losses]

        def changes(variables: list[keras.Variable]) -> list[tuple[keras.Variable, tf.Tensor]]:
            return [(v, changed.pop(id(v))) for v in variables if id(v) in changed]

        self.seeds = changes(seeds(model))
        self.statistics = changes([v for p in layers if isinstance(p, Normalization) for v in p.weights])
        tallies = [v for p in layers for metric in p._metrics for v in metric.variables]
        self.others = changes([*model.non_trainable_weights, *tallies])
        if changed:
            raise Unsplittable("it assigns to a trainable weight, or to a variable of another layer")

    @property
    def figures(self) -> list[tf.Tensor]:
        """What the call made of all its rows together: added losses, and changes to its state."""
        return [*(x for _, x in self.losses), *(x - v.value for v, x in self.others)]


def weight_values(model: keras.Model) -> list[tuple[keras.Variable, tf.Tensor]]:
    return [(v, tf.convert_to_tensor(v._value)) for v in model.weights if v._value.trainable]


@dataclass
class Findings:
    """Of the models that one step calls."""

    means: dict[keras.Model, list[list[bool]]] = field(default_factory=dict)
    """For each call of one that can be split: whether each figure is a mean over its rows, or else a sum."""
    unsplittable: dict[keras.Model, str] = field(default_factory=dict)
    normalises: bool = False
    random: bool = False


class _Trial:
    """Calls on mixtures of two rows. Each has the same random numbers, so any difference is the rows'."""

    def __init__(self, model: keras.Model, arguments: Any) -> None:
        self.model, graph = model, tf.compat.v1.get_default_graph()
        before, last = set(graph.get_operations()), count_rows(arguments) - 1

        def call(*rows: int) -> Isolated:
            indices = tf.compat.v1.placeholder_with_default(tf.constant(rows) * last, [None])
            graph.seed, graph._auto_random_seed = 1, 0
            return Isolated(
                model, pick_rows(arguments, lambda x: tf.gather(x, indices)), weight_values(model)
            )

        calls = [call(0, 1), call(0, 0)]
        if calls[0].figures:
            calls += [call(1, 0), call(1, 1), call(*(0, 1) * _COPIES)]
        self.normalises = bool(calls[0].statistics)
        self.results = [[[x for x in leaves(c.outputs) if tf.is_tensor(x)], c.figures] for c in calls]
        if any(x.dtype.size > 4 or x.dtype in (tf.int32, tf.string) for x in self.results[0][0]):
            raise Unsplittable("it returns numbers that float32 cannot hold")
        self._operations = set(graph.get_operations()) - before

    def judge(self, results: list[Any], noisy: bool) -> list[bool]:
        if any(
            user not in self._operations
            for op in self._operations
            for x in op.outputs
            for user in x.consumers()
        ):
            raise Unsplittable("it keeps a tensor in an attribute for later")
        for mixed, same in zip(results[0][0], results[1][0], strict=True):
            if mixed.shape[:1] != (2,) or not alike(mixed[0], same[0], mixed.dtype.itemsize < 4):
                raise Unsplittable("one example's output depends on the others in its batch")
        means = []
        for mixed, first, swapped, second, tiled in zip(*(figures for _, figures in results), strict=True):
            mean = np.abs(tiled).sum() <= _COPIES**0.5 * np.abs(mixed).sum()
            scales = noisy or alike(tiled, mixed * (1 if mean else _COPIES))
            if tiled.shape != mixed.shape or not (scales and alike(mixed + swapped, first + second)):
                raise Unsplittable("it adds a loss or keeps a state that is not a sum or mean over examples")
            means.append(bool(mean))
        return means


def alike(one: Any, other: Any, coarse: bool = False) -> bool:
    one, other = np.asarray(one, np.float64), np.asarray(other, np.float64)
    error = np.abs(one - other).max(initial=0) if one.shape == other.shape else np.inf
    return not error > (1e-2 if coarse else 1e-5) * np.abs(other).max(initial=0) + 1e-12


def examine(step: Callable[[Any], Any], data: Any) -> Findings:
    """Tries each model that `step` calls. Inside one that cannot be split, tries those that it calls."""
    found, trials = Findings(), list[_Trial]()

    def attempt(model: keras.Model, arguments: Any) -> Any:
        outputs = keras.Layer.__call__(model, *arguments[0], **arguments[1])
        try:
            with patch.object(
                Normalization, "_moments", lambda p, *_: (p.moving_mean + 0, p.moving_variance + 0)
            ):
                trials.append(_Trial(model, arguments))
        except Exception as error:  # The same call has just worked on the whole batch.
            found.unsplittable[model] = _reason(error)
        return outputs

    def run(*flat: tf.Tensor) -> None:
        with intercepted(attempt, lambda model: model not in found.unsplittable):
            step(like(data, flat))

    known = -1
    while known < len(found.unsplittable):
        known, found.means = len(found.unsplittable), {}
        trials.clear()
        graph, inputs, _ = traced(run, [tf.TensorSpec.from_tensor(x) for x in leaves(data)])
        for trial in trials:
            program = Program(graph, inputs, leaves(trial.results))
            noisy = any("Random" in node.op for node in nodes(program.definition))
            try:
                results = like(trial.results, (x.numpy() for x in program.function()(*leaves(data))))
                found.means.setdefault(trial.model, []).append(trial.judge(results, noisy))
                found.normalises, found.random = found.normalises or trial.normalises, found.random or noisy
            except (Unsplittable, tf.errors.InvalidArgumentError) as error:
                found.unsplittable[trial.model] = _reason(error)
    return found


def _reason(error: Exception) -> str:
    if isinstance(error, Unsplittable):
        return str(error)
    return f"it fails on a batch of another size, with {type(error).__name__}"
