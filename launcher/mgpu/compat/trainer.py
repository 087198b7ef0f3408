"""Where Keras's loops get their steps from."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import keras
import tensorflow as tf

from mgpu.compat.patching import patched

StepFunction = Callable[[Any], Any]


def replace_step_functions(make: Callable[[keras.Model, StepFunction, StepFunction], StepFunction]) -> None:
    """`make(model, step, own)` gives the function that `fit`, `evaluate` and the `_on_batch` forms call with
    an iterator, in place of Keras's `own`."""
    stock = keras.Model._make_function
    keras.Model._make_function = lambda model, step: make(model, step, stock(model, step))


def has_strategy(model: keras.Model) -> bool:
    return model._distribute_strategy is not None


def layers_of(model: keras.Model) -> list[keras.Layer]:
    """The model and all layers inside it, at any depth."""
    return model._flatten_layers()


def weighing_output_losses(model: keras.Model, weight: tf.Tensor) -> AbstractContextManager[None]:
    """While a step is traced, each output's loss goes into its logged mean with this weight."""
    stock = keras.metrics.Mean.update_state

    @functools.wraps(stock)
    def update_state(metric: keras.Metric, values: Any, sample_weight: Any = None) -> Any:
        own = model._compile_loss and any(metric is other for other in model._compile_loss.metrics)
        return stock(metric, values, weight if own else sample_weight)

    return patched(keras.metrics.Mean, "update_state", update_state)


class OutputLossWeights:
    """The weight that Keras gives a batch in the mean of an output's loss.

    That is the batch's size if Keras's trace knows it, and otherwise 1. This class follows which trace Keras
    would use.
    """

    def __init__(self, model: keras.Model) -> None:
        self._in_the_graph = model.steps_per_execution > 1 or keras.__version__.startswith("3.15.")
        self._like_the_step = tf.function(lambda *tensors: None, reduce_retracing=True, autograph=False)
        self._weights: dict[Any, tf.Tensor] = {}

    def of(self, tensors: list[tf.Tensor], shapes: Any, specs: list[tf.TensorSpec]) -> tf.Tensor:
        """`specs` are those of the `tf.data` iterator that the batch comes from, if it comes from one."""
        if (key := (shapes, bool(specs))) not in self._weights:
            if not (specs and self._in_the_graph):
                specs = self._like_the_step.get_concrete_function(*tensors).inputs
            rows = next((spec.shape[0] or 1 for spec in specs if spec.shape.rank), 1)
            self._weights[key] = tf.cast(rows, tf.float32)
        return self._weights[key]
