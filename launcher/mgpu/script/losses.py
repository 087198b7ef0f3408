"""How a compiled model's losses and metrics add up over the parts of a batch."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import keras
import tensorflow as tf
from keras.src.backend.common.masking import get_keras_mask
from keras.src.losses.loss import reduce_weighted_values
from keras.src.losses.losses import LossFunctionWrapper

from mgpu.layers.tracing import bound
from mgpu.model import PADDING
from mgpu.script.batch_axis.facts import PerRow, is_zero, summed_power
from mgpu.script.graphs import Unsplittable, leaves, like, traced
from mgpu.script.trial import any_rows, where

_SPARSE = keras.losses.sparse_categorical_crossentropy


@dataclass(frozen=True, eq=False)
class Term:
    """One loss on one output."""

    loss: keras.Loss
    truth: Any
    prediction: Any
    sample_weight: Any

    @property
    def sparse(self) -> dict[str, Any] | None:
        """The options of Keras's sparse cross-entropy, if it is that."""
        stock = type(self.loss) in (LossFunctionWrapper, keras.losses.SparseCategoricalCrossentropy)
        return self.loss._fn_kwargs if stock and self.loss.fn is _SPARSE else None

    def _classes(self) -> tf.Tensor:
        truth = tf.cast(self.truth, tf.int32)
        return truth[..., 0] if truth.shape.rank == self.prediction.shape.rank else truth

    def _mask(self) -> tf.Tensor | None:
        mask, ignored = get_keras_mask(self.prediction), (self.sparse or {}).get("ignore_class")
        if ignored is None:
            return mask
        return (self._classes() != ignored) & (True if mask is None else mask)

    def counts(self, rows: tf.Tensor) -> tf.Tensor | None:
        """What each row adds to the divisor of the loss, up to a common factor. None for a sum."""
        if self.loss.reduction == "sum":
            return None
        if self.loss.reduction not in ("mean", "sum_over_batch_size"):
            raise Unsplittable(f"the loss {self.loss.name} has the reduction {self.loss.reduction}")
        if (mask := self._mask()) is None:
            return tf.ones([rows])
        return tf.reduce_sum(tf.reshape(tf.cast(mask, tf.float32), [rows, -1]), 1)

    def tokens(self) -> tuple[tf.Tensor, tf.Tensor]:
        """For sparse cross-entropy: each target, and what its loss is multiplied by in the batch's."""
        classes, mask = self._classes(), get_keras_mask(self.prediction)
        ones = tf.ones(tf.shape(classes))
        total = reduce_weighted_values(ones, self.sample_weight, self._mask(), self.loss.reduction, "float32")
        count, ignored = self.prediction.shape[-1], (self.sparse or {}).get("ignore_class")
        wrong = tf.where(classes == PADDING, count, classes)  # It must not pass for padding.
        classes = wrong if ignored is None else tf.where(classes == ignored, PADDING, wrong)
        return classes if mask is None else tf.where(mask, classes, PADDING), tf.gradients(total, ones)[0]


def total_loss(
    model: keras.Model, y: Any, weights: Any, predictions: Any, each: Callable[[Term], Any]
) -> Any:
    """Keras's own matching of losses to outputs, with `each` for the value of a term."""
    compiled = model._compile_loss

    def stand_in(loss: keras.Loss) -> Callable[..., Any]:
        return lambda *arguments: each(Term(loss, *arguments))

    replaced = [entry._replace(loss=stand_in(entry.loss)) for entry in compiled._flat_losses]
    with patch.dict(vars(compiled), _flat_losses=replaced), bound_zeros(compiled.variables):
        return compiled(y, predictions, weights)


def bound_zeros(variables: list[keras.Variable]) -> Any:
    return bound(variables, [tf.zeros(v.shape, v.dtype) for v in variables])


def terms(model: keras.Model, y: Any, weights: Any, predictions: Any) -> list[Term]:
    found: list[Term] = []
    total_loss(model, y, weights, predictions, lambda term: found.append(term) or 0.0)  # type: ignore[func-returns-value]
    return found


def averaged_as_in_keras(model: keras.Model, iterator: Any) -> AbstractContextManager[Any]:
    """Keras logs each output's loss as a mean over examples only if its trace knows the batch's size.

    It does not where it reads the iterator inside the graph. All batches then count alike.
    """
    in_the_graph = model.steps_per_execution > 1 or keras.__version__.startswith("3.15.")
    sizes = [spec.shape[:1] for spec in tf.nest.flatten(iterator.element_spec) if hasattr(spec, "shape")]
    if model.run_eagerly or not in_the_graph or all(size.is_fully_defined() for size in sizes):
        return nullcontext()
    stock = keras.metrics.Mean.update_state

    def update_state(metric: keras.Metric, values: Any, sample_weight: Any = None) -> Any:
        own = model._compile_loss and any(metric is other for other in model._compile_loss.metrics)
        return stock(metric, values, None if own else sample_weight)

    return patch.object(keras.metrics.Mean, "update_state", update_state)


def metric_variables(model: keras.Model) -> list[keras.Variable]:
    return model._compile_metrics.variables if model._compile_metrics else []


def metric_changes(model: keras.Model, y: Any, weights: Any, predictions: Any) -> list[tf.Tensor]:
    """What the batch adds to each of `metric_variables`."""
    variables = metric_variables(model)
    with bound_zeros(variables):
        if variables:
            model._compile_metrics.update_state(y, predictions, weights)
        return [tf.cast(v.value, tf.float32) for v in variables]


def only_accuracy(model: keras.Model) -> bool:
    def accuracy(metric: keras.Metric) -> bool:
        wrapper = type(metric) in (keras.metrics.MeanMetricWrapper, keras.metrics.SparseCategoricalAccuracy)
        return wrapper and metric._fn is keras.metrics.sparse_categorical_accuracy

    return all(map(accuracy, model._compile_metrics.metrics if model._compile_metrics else []))


def require_additive(model: keras.Model, data: Any) -> None:
    """Each loss must be a value for each example, and each metric must keep sums over examples."""

    def check(*flat: tf.Tensor) -> None:
        x, y, weights = keras.utils.unpack_x_y_sample_weight(like(data, flat))
        with bound([], []):
            whole, follower = any_rows((y, weights, model(x)))
        for term in terms(model, *whole):
            loss = term.loss
            if type(loss).__call__ is not keras.Loss.__call__:
                raise Unsplittable(f"the loss {loss.name} has its own __call__")
            pair = (term.truth, term.prediction)
            values = loss.call(*tf.nest.map_structure(lambda x, to=loss.dtype: tf.cast(x, to), pair))
            masks = get_keras_mask(values) is not None and term.sparse is None
            fact = follower.fact(values)
            if masks or not isinstance(fact, PerRow) or fact.axis:
                raise Unsplittable(f"the loss {loss.name} is not one value for each example{where(fact)}")
        for variable, change in zip(metric_variables(model), metric_changes(model, *whole), strict=True):
            name, fact = variable.path.partition("/")[0], follower.fact(change)
            if not is_zero(change) and summed_power(fact) != 0:
                raise Unsplittable(f"the metric {name} is not a sum over examples{where(fact)}")

    traced(check, [*map(tf.TensorSpec.from_tensor, leaves(data))])
