"""Where the optimizer's state for one piece lies between updates: on the device, or in the host's memory."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import tensorflow as tf

from mgpu.engine.recording import on_host


def new_variable(count: int, dtype: tf.DType) -> tf.Variable:
    """Its shape is left open, so that pieces of all sizes share their traced functions."""
    return tf.Variable(tf.zeros([count], dtype), trainable=False, shape=[None])


class DeviceState:
    """A variable for each kind of state."""

    def __init__(self, variables: dict[str, tf.Variable]) -> None:
        self.variables = variables

    def read(self, kind: str) -> tf.Tensor:
        """A GPU's tensor keeps the host copy that it first made, so each reading makes a new tensor."""
        return tf.raw_ops.Identity(input=self.variables[kind])

    def to_host(self, kind: str) -> np.ndarray:
        return self.read(kind).numpy()

    def assign(self, kind: str, values: Any) -> None:
        self.variables[kind].assign(values)

    @contextmanager
    def on_device(self, reads: Collection[str], writes: Collection[str]) -> Iterator[None]:
        """Inside, the `variables` have this piece's values of the kinds that a function `reads`."""
        yield


class HostState(DeviceState):
    """An array for each kind of state. All pieces share the `variables`, and take turns in them.

    The update still runs on the device, so its arithmetic is the same as without offload.
    """

    def __init__(self, variables: dict[str, tf.Variable], count: int) -> None:
        super().__init__(variables)
        self._arrays = {kind: np.zeros(count, x.dtype.as_numpy_dtype) for kind, x in variables.items()}

    def read(self, kind: str) -> tf.Tensor:
        return tf.identity(self._arrays[kind])

    def to_host(self, kind: str) -> np.ndarray:
        return self._arrays[kind].copy()

    def assign(self, kind: str, values: Any) -> None:
        self._arrays[kind][:] = np.asarray(values)

    @contextmanager
    def on_device(self, reads: Collection[str], writes: Collection[str]) -> Iterator[None]:
        def upload() -> None:
            for kind in self._arrays.keys() & reads:
                self.variables[kind].assign(self._arrays[kind], read_value=False)

        def download() -> None:
            for kind in self._arrays.keys() & writes:
                self.assign(kind, DeviceState.read(self, kind))

        on_host(upload)
        yield
        on_host(download)
