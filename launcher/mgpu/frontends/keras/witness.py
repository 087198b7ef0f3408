"""A trial of a split step beside the script's own, on a few rows and with disturbed weights.

It guards against faults of the partitioner. It is never the reason to split.
"""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from mgpu.compat.strategies import components
from mgpu.frontends.keras import variables
from mgpu.frontends.keras.batches import Batch
from mgpu.frontends.keras.partition.lowering import Step
from mgpu.frontends.keras.variables import Variables, key_of

_SAMPLE = 1 << 14
"""Elements of each variable that are compared."""
_TOLERANCE = 0.25
"""Of the change that the step makes. Rounding reaches a few percent of it in a deep model."""


def _disturbed(value: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """Zeros would hide whatever comes before them."""
    spread = 0.1 * float(np.std(value.ravel()[:_SAMPLE].astype(np.float32))) or 0.01
    return (value + np.resize(spread * noise, value.shape)).astype(value.dtype)


def _sample(variable: tf.Variable) -> np.ndarray:
    flat = tf.reshape(variables.read(variable), [-1])
    return tf.cast(flat[:: max(len(flat) // _SAMPLE, 1)], tf.float64).numpy()


def _agree(found: list[np.ndarray], expected: list[np.ndarray], roughly: bool) -> bool:
    """Short mantissas turn a deep model's gradient, but leave its length."""
    if roughly:
        found, expected = ([np.atleast_1d(np.linalg.norm(x)) for x in side] for side in (found, expected))
    one, other = (np.concatenate([[0], *side]) for side in (found, expected))
    return not np.isfinite(other).all() or bool(
        np.linalg.norm(one - other) <= _TOLERANCE * np.linalg.norm(other)
    )


def agrees(
    own: Callable[[Batch], Any],
    split: Callable[[Batch], Any],
    batches: Sequence[Batch],
    traced: Step,
    optimizers: Sequence[keras.Optimizer],
    state: Variables,
    roughly: bool,
) -> bool:
    """Both steps change the variables of the `traced` one. Afterwards those are as they were.

    The trial has the first of the `batches` that the script's own step takes. Without one, the steps agree.
    """
    used = [*traced.variables.values()]
    keys, floating = {*map(key_of, used)}, [v for v in used if v.dtype.is_floating and v.shape.num_elements()]
    state.refresh(keys)
    originals = [*map(variables.read, used)]
    noise = np.random.default_rng(0).standard_normal(10_007, np.float32)

    def restore(disturb: bool) -> None:
        state.discard(keys)
        for variable, value in zip(used, originals, strict=True):
            trained = disturb and variable.trainable and variable.dtype.is_floating
            variables.write(variable, _disturbed(value.numpy(), noise) if trained else value)

    def change(step: Callable[[Batch], Any], batch: Batch) -> list[np.ndarray]:
        restore(disturb=True)
        before = [*map(_sample, floating)]
        step(batch)
        state.refresh(keys)
        return [_sample(variable) - x for variable, x in zip(floating, before, strict=True)]

    try:
        for batch in batches:
            try:
                expected = change(own, batch)
            except tf.errors.OpError:
                continue
            found = change(split, batch)
            break
        else:
            return True
    finally:
        restore(disturb=False)
    # Adam turns the rounding in a gradient of zero into a whole step, so its moments are the better witness.
    state_variables = (slot for optimizer in optimizers for slot in optimizer.variables if slot.shape)
    slots = {key_of(part) for slot in state_variables for part in components(slot)}
    moments = [i for i, v in enumerate(floating) if key_of(v) in slots and expected[i].any()]
    trained = {
        key_of(traced.variables[x]) for tape in traced.gradients for x in tape if x in traced.variables
    }
    weights = [i for i, v in enumerate(floating) if key_of(v) in trained]
    tallies = [i for i, v in enumerate(floating) if not v.trainable and not v.shape.rank]
    return all(
        _agree([found[i] for i in group], [expected[i] for i in group], roughly)
        for group in (moments or weights, tallies)
    )
