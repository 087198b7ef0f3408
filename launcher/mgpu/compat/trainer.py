"""Where Keras's loops get their steps from."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from mgpu.compat.patching import patched
from mgpu.compat.strategies import current_replica
from mgpu.compat.versions import is_installed

StepFunction = Callable[[Any], Any]


def replace_step_functions(make: Callable[[keras.Model, StepFunction, StepFunction], StepFunction]) -> None:
    """`make(model, step, own)` gives the function that `fit`, `evaluate` and the `_on_batch` forms call with
    an iterator, in place of Keras's `own`."""
    stock = keras.Model._make_function
    keras.Model._make_function = lambda model, step: make(model, step, stock(model, step))


def validating_unless(model: keras.Model, condition: Callable[[], bool]) -> AbstractContextManager[None]:
    """Makes the model's `fit` leave out its validation while the condition holds."""
    stock = keras.Model._should_eval

    def should_validate(asking: keras.Model, *arguments: Any) -> bool:
        return not (asking is model and condition()) and stock(asking, *arguments)

    return patched(keras.Model, "_should_eval", should_validate)


def eager_optimizer_variables() -> AbstractContextManager[None]:
    """Older releases of Keras create them in the trace, where those of a replica cannot be initialized."""
    add = keras.Optimizer.add_variable

    def add_eagerly(*args: Any, **kwargs: Any) -> keras.Variable:
        with tf.init_scope():
            return add(*args, **kwargs)

    return patched(keras.Optimizer, "add_variable", add_eagerly)


def layers_of(model: keras.Model) -> list[keras.Layer]:
    """The model and all layers inside it, at any depth."""
    return model._flatten_layers()


def weighing_output_losses(model: keras.Model, weights: tf.Tensor) -> AbstractContextManager[None]:
    """While a step is traced, each output's loss goes into its logged mean with its replica's weight."""
    stock = keras.metrics.Mean.update_state

    @functools.wraps(stock)
    def update_state(metric: keras.Metric, values: Any, sample_weight: Any = None) -> Any:
        own = model._compile_loss and any(metric is other for other in model._compile_loss.metrics)
        return stock(metric, values, weights[current_replica()] if own else sample_weight)

    return patched(keras.metrics.Mean, "update_state", update_state)


class OutputLossWeights:
    """The weight that Keras gives each replica's batch in the mean of an output's loss.

    That is the batch's size if Keras's trace knows it, and otherwise 1. This class follows which trace Keras
    would use.
    """

    def __init__(self, model: keras.Model) -> None:
        self._in_the_graph = model.steps_per_execution > 1 or is_installed("keras", "<3.16")
        self._replicas = model.distribute_strategy.num_replicas_in_sync
        self._like_the_step = tf.function(lambda *tensors: None, reduce_retracing=True, autograph=False)
        self._weights: dict[Any, tf.Tensor] = {}

    def of(self, tensors: list[tf.Tensor], shapes: Any, specs: list[tf.TensorSpec]) -> tf.Tensor:
        """`specs` are those of the `tf.data` iterator that the batch comes from, if it comes from one."""
        if (key := (shapes, bool(specs))) not in self._weights:
            if not (specs and self._in_the_graph):
                specs = self._like_the_step.get_concrete_function(*tensors).inputs
            # The first tensors of a distributed batch are the replicas' shares of its first field.
            rows = [spec.shape[0] for spec in specs if spec.shape.rank] or [None]
            sizes = [
                1 if size is None else size for size in np.resize(np.array(rows, object), self._replicas)
            ]
            self._weights[key] = tf.cast(sizes, tf.float32)
        return self._weights[key]
