"""Recognising the stock layers that the engine can shard by rows: a large Embedding, a large final Dense."""

from dataclasses import dataclass
from typing import Any

import tensorflow as tf
from keras.activations import linear, softmax
from keras.layers import Activation, Dense, Embedding, Softmax, TimeDistributed
from keras.src.backend.common.masking import get_keras_mask

from mgpu.script.losses import only_accuracy
from mgpu.script.outline import Outline, Step

LARGE_TABLE = 1000
"""Rows or classes from which a table is sharded."""


def _is_plain(outline: Outline, step: Step, layer: Any) -> bool:
    others = {id(v) for other in outline.steps if other.layer is not step.layer for v in other.weights}
    alone = all(id(v) not in others and v.trainable and not v.regularizer for v in layer.weights)
    stock = not layer.lora_enabled and not layer.quantization_mode
    return alone and stock and layer.compute_dtype == outline.model.compute_dtype


def is_lookup(outline: Outline, step: Step, fields: set[str]) -> bool:
    layer = step.layer
    if type(layer) is not Embedding or layer.input_dim < LARGE_TABLE or not _is_plain(outline, step, layer):
        return False
    return all(fields.issuperset(use.reads.values()) for use in outline.steps if use.layer is layer)


@dataclass(frozen=True)
class Projection:
    """A final Dense under sparse cross-entropy."""

    dense: Dense
    steps: list[Step]
    """Its own, and perhaps that of a softmax."""
    hidden: str
    mask: tf.Tensor | None
    smoothing: float


def _is_softmax(outline: Outline, step: Step) -> bool:
    if type(step.layer) is Softmax:  # This layer would apply a mask.
        return step.layer.axis == -1 and not any(outline.masks[step].values())
    return type(step.layer) is Activation and step.layer.activation is softmax


def projection(outline: Outline, fields: set[str]) -> Projection | None:
    options = outline.terms[0].sparse if len(outline.terms) == len(outline.outputs) == 1 else None
    if options is None or not outline.steps or not only_accuracy(outline.model):
        return None
    first, *after = steps = outline.steps[-1 - _is_softmax(outline, outline.steps[-1]) :]
    dense = first.layer.layer if type(first.layer) is TimeDistributed else first.layer
    if type(dense) is not Dense or dense.units < LARGE_TABLE or not _is_plain(outline, first, dense):
        return None
    (hidden,), mask = first.reads.values(), get_keras_mask(outline.terms[0].prediction)
    activations = [f for f in (dense.activation, *(softmax for _ in after)) if f is not linear]
    if activations != ([] if options.get("from_logits") else [softmax]):
        return None
    once = sum(step.layer is first.layer for step in outline.steps) == 1
    if not once or hidden in fields or not (mask is None or outline.given(mask)):
        return None
    output = outline.terms[0].prediction
    if activations and (output.op.type != "Softmax" or output.dtype != tf.float32):
        return None  # Keras loses sight of the logits and clips the probabilities, unlike the sharded loss.
    return Projection(dense, steps, hidden, mask, options.get("label_smoothing", 0.0))
