"""Calling a Keras model on some of its rows, and apart from its state."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import keras
import tensorflow as tf
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask
from keras.src.random.seed_generator import global_seed_generator

from mgpu.script.graphs import Unsplittable

Normalization = keras.layers.BatchNormalization


def seeds(*layers: keras.Layer) -> list[keras.Variable]:
    generators = [g for layer in layers for part in layer._flatten_layers() for g in part._seed_generators]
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


def forward(model: keras.Model, data: Any, training: bool = True) -> Any:
    """The call that Keras's own step makes."""
    x = keras.utils.unpack_x_y_sample_weight(data)[0]
    return model(x, training=training) if model._call_has_training_arg else model(x)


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
            raise Unsplittable("it carries state from batch to batch, or assigns to a trainable weight")

    @property
    def figures(self) -> list[tf.Tensor]:
        """What the call made of all its rows together: added losses, and changes to its state."""
        return [*(x for _, x in self.losses), *(_increase(v, x) for v, x in self.others)]


def _increase(variable: keras.Variable, new: tf.Tensor) -> tf.Tensor:
    """What was added to the variable. The terms are taken from the graph, where it shows them."""
    handle, terms = new.graph.capture(variable._value.handle), []
    rest = new
    while rest.op.type == "AddV2":
        rest, term = rest.op.inputs
        terms.append(term)
    if terms and rest.op.type == "ReadVariableOp" and rest.op.inputs[0] is handle:
        return sum(terms, tf.zeros(new.shape, new.dtype))
    return new - variable.value


def weight_values(model: keras.Model) -> list[tuple[keras.Variable, tf.Tensor]]:
    return [(v, tf.convert_to_tensor(v._value)) for v in model.weights if v._value.trainable]


def padded_text(length: Callable[[tf.Tensor], Any]) -> Any:
    """TextVectorization pads to the longest text that it is given. This sets that length from its own."""
    stock = keras.layers.TextVectorization.call

    def call(layer: Any, inputs: tf.Tensor) -> tf.Tensor:
        ids = stock(layer, inputs)
        if (
            layer._output_mode != "int"
            or layer._output_sequence_length
            or layer._ragged
            or ids.shape.rank != 2
        ):
            return ids
        wanted = length(tf.shape(ids)[1])
        return tf.pad(ids, [[0, 0], [0, wanted]])[:, :wanted]

    return patch.object(keras.layers.TextVectorization, "call", call)
