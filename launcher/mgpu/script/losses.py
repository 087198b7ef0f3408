"""How a compiled model's losses and metrics add up over the parts of a batch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import keras
import numpy as np
import tensorflow as tf
from keras.src.backend.common.masking import get_keras_mask
from keras.src.losses.loss import reduce_weighted_values
from keras.src.losses.losses import LossFunctionWrapper

from mgpu.layers.tracing import bound
from mgpu.model import PADDING
from mgpu.script.calls import pick_rows
from mgpu.script.graphs import Unsplittable
from mgpu.script.trial import alike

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
        outside = count if ignored is None else tf.where(classes == ignored, PADDING, count)
        classes = tf.where((classes < 0) | (classes >= count), outside, classes)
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
    """Compares a few rows with their two parts. A loss over pairs, or a metric of the batch, differs."""
    x, y, weights = pick_rows(keras.utils.unpack_x_y_sample_weight(data), lambda x: x[:4])
    with bound([], []):
        whole = y, weights, model(x)
    parts = [whole, pick_rows(whole, lambda x: x[:1]), pick_rows(whole, lambda x: x[1:])]
    for group in zip(*(terms(model, *part) for part in parts), strict=True):
        loss = group[0].loss
        values = [loss.call(*(tf.cast(x, loss.dtype) for x in (t.truth, t.prediction))) for t in group]
        masks = get_keras_mask(values[0]) is not None and group[0].sparse is None
        if (
            masks
            or not values[0].shape.rank
            or not np.any(values[0])
            or not alike(tf.concat(values[1:], 0), values[0])
        ):
            raise Unsplittable(f"the loss {loss.name} is not one value for each example")
    changes = (metric_changes(model, *part) for part in parts)
    for variable, total, one, other in zip(metric_variables(model), *changes, strict=True):
        if not alike(one + other, total):
            raise Unsplittable(f"the metric {variable.path.partition('/')[0]} is not a sum over examples")
