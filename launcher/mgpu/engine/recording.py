"""Noting what a step asks of the device and of the host, in order, without doing any of it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import tensorflow as tf


@dataclass(frozen=True, eq=False)
class Symbol:
    """Stands for a tensor. It has no value, so code that would compute with it outside a call fails."""

    shape: tf.TensorShape
    dtype: tf.DType


@dataclass(frozen=True)
class Call:
    """A function that can be traced. Inputs that are not symbols stay the same, as weights do."""

    function: Callable[..., Any]
    inputs: Sequence[Any]
    outputs: list[Symbol]


@dataclass(frozen=True)
class HostAction:
    """Python that must run at every step, such as the start of a transfer."""

    function: Callable[..., Any]
    inputs: Sequence[Symbol]
    outputs: list[Symbol]


class Recording:
    """The calls and host actions of one step, in order."""

    def __init__(self) -> None:
        self.entries: list[Call | HostAction] = []

    def call(self, function: Callable[..., Any], inputs: Sequence[Any], like: Sequence[Any]) -> list[Any]:
        if not all(isinstance(x, Symbol | tf.Tensor | tf.Variable) for x in inputs):
            raise TypeError("A recording would freeze an array of the host's. Make it an input of the step.")
        self.entries.append(Call(function, inputs, symbols(like)))
        return list(self.entries[-1].outputs)


_current: ContextVar[Recording | None] = ContextVar("recording", default=None)


def current() -> Recording | None:
    return _current.get()


@contextmanager
def record() -> Iterator[Recording]:
    token = _current.set(recording := Recording())
    try:
        yield recording
    finally:
        _current.reset(token)


def symbols(like: Sequence[Any]) -> list[Symbol]:
    return [Symbol(tf.TensorShape(x.shape), tf.as_dtype(x.dtype)) for x in like]


def on_host(function: Callable[..., Any], *inputs: Any, results: Sequence[Any] = ()) -> Any:
    """Runs `function` now, or at this point of every replay. It returns a list of tensors like `results`."""
    recording = current()
    if recording is None:
        return function(*inputs)
    recording.entries.append(HostAction(function, inputs, symbols(results)))
    return list(recording.entries[-1].outputs)
