"""How layers are traced: which parts XLA compiles, and whether recurrences recompute."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf


@dataclass(frozen=True)
class Options:
    """The choices that layers consult while they are traced."""

    training: bool = True
    """Whether a gradient will be taken."""
    fuse: bool = True
    """Compile point-wise kernels with XLA."""
    span: int = 0
    """If not 0, a recurrence stores its state only every `span` steps, and recomputes the rest."""
    transpose: bool = False
    """A recurrence in training transposes its matrices before its loop. On CPU that makes each forward
    product a quarter faster, which repays the copy after about eight steps."""
    whole: bool = False
    """XLA compiles each recurrence whole, so the number of kernels in a time step is what counts."""


_options: ContextVar[Options] = ContextVar("options")


def options() -> Options:
    return _options.get(Options())


@contextmanager
def tracing(chosen: Options) -> Iterator[None]:
    token = _options.set(chosen)
    try:
        yield
    finally:
        _options.reset(token)


@functools.cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return tf.function(function, jit_compile=True, autograph=False)


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """A pure function of tensors as one fused kernel, compiled once per shape for all of its callers."""
    return _compiled(function) if options().fuse else function


@contextmanager
def bound(variables: list[keras.Variable], values: list[tf.Tensor]) -> Iterator[None]:
    """Makes Keras variables read as these tensors. Variables created inside get no storage."""
    with keras.StatelessScope(initialize_variables=False) as scope:
        # The scope's constructor would cast bfloat16 values back to the variables' float32.
        for pair in zip(variables, values, strict=True):
            scope.add_update(pair)
        yield


def ancestors(tensors: Iterable[tf.Tensor], stop: Iterable[tf.Operation] = ()) -> set[tf.Operation]:
    """The operations that `tensors` need, up to but without `stop`."""
    stop, seen, stack = set(stop), set(), [x.op for x in tensors]
    while stack:
        op = stack.pop()
        if op not in seen and op not in stop:
            seen.add(op)
            stack += [*(x.op for x in op.inputs), *op.control_inputs]
    return seen


def wide(x: tf.Tensor) -> tf.Tensor:
    """`x` in at least float32, for sums and point-wise arithmetic."""
    return tf.cast(x, tf.float32) if x.dtype.size < 4 else x


def times_transposed(x: tf.Tensor, matrix: tf.Tensor) -> tf.Tensor:
    """`x @ matrix.T`. On CPU, the batched op does this for few rows up to 2.5x faster than MatMul."""
    if x.dtype == tf.float32:
        return tf.raw_ops.BatchMatMulV2(x=x, y=matrix, adj_y=True)
    return tf.matmul(x, matrix, transpose_b=True)


def times(x: tf.Tensor, matrix: tf.Tensor, transposed: bool = False) -> tf.Tensor:
    """`x @ matrix` over the last axis, as one plain product."""
    if x.shape.rank == 2:
        return tf.matmul(x, matrix, transpose_b=transposed)
    flat = times(tf.reshape(x, [-1, x.shape[-1]]), matrix, transposed)
    return tf.reshape(flat, [*keras.ops.shape(x)[:-1], flat.shape[-1]])
