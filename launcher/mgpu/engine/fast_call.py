"""Calling a traced function at the least cost.

`tf.function` binds and checks its arguments at every call, which takes several times as long as a small
graph runs, and would leave a GPU waiting for the host.
"""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from mgpu.compat.tensorflow import call_function
from mgpu.engine import recording


class FastCall:
    """A function of tensors, traced at its first call. It returns all its results as a flat list.

    Without `specs`, it takes what has the types and ranks of its first inputs. NumPy inputs are converted and
    checked. Tensors are not, since they come from other traced functions. While a step is being recorded, a
    call is only noted.
    """

    def __init__(self, function: Callable[..., Any], specs: Sequence[tf.TensorSpec] | None = None) -> None:
        self._function, self._specs = function, specs
        self._traced: Any = None

    def __call__(self, *inputs: Any) -> list[tf.Tensor]:
        if self._specs is None:
            self._specs = [x if isinstance(x, tf.Variable) else _loose(x) for x in inputs]
        if self._traced is None:
            self._traced = tf.function(self._function, autograph=False).get_concrete_function(*self._specs)
            self._captures, self._count = self._traced.captured_inputs, len(self._traced.outputs)
            self._name = self._traced.inference_fn.name
        if noted := recording.current():
            return noted.call(self._function, inputs, self._traced.outputs)
        tensors = (_tensor(x, spec) for x, spec in zip(inputs, self._specs, strict=True))
        return call_function(self._name, [*tensors, *self._captures], self._count)


def _loose(x: Any) -> tf.TensorSpec:
    return tf.TensorSpec([None] * len(x.shape), x.dtype)


def _tensor(x: Any, spec: tf.TensorSpec) -> tf.Tensor:
    if isinstance(x, tf.Tensor):
        return x
    if isinstance(x, tf.Variable):
        return x.handle
    spec.shape.assert_is_compatible_with(x.shape)
    return tf.constant(x, spec.dtype)
