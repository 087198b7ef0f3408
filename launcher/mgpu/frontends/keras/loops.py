"""Hand-written loops: a `tf.function` that applies gradients or calls `strategy.run` runs on the ranks."""

import functools
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from mgpu.compat.strategies import intercept_replicas
from mgpu.compat.tapes import intercept_functions, is_compiled, python_body
from mgpu.compat.variables import watch_assignments
from mgpu.frontends.keras.batches import Batch
from mgpu.frontends.keras.request import Halt
from mgpu.frontends.keras.session import Session
from mgpu.frontends.keras.steps import DistributedFunction

_ITERABLES = (
    tf.data.Dataset,
    tf.data.Iterator,
    tf.distribute.DistributedDataset,
    tf.distribute.DistributedIterator,
)


@dataclass
class _Call:
    """The script's call of a `tf.function`, which TensorFlow may be tracing in the ordinary way."""

    takes_a_batch: bool
    has_gradients: bool = False


_call = ContextVar[_Call | None]("call", default=None)


class _ForTheRanks(BaseException):
    """Breaks off the ordinary trace of a function, which turns out to apply gradients or run replicas."""


def _distributed(session: Session, function: Any) -> DistributedFunction:
    """The step's batch is the function's positional arguments, paired with its keyword arguments."""
    body, jit = python_body(function), is_compiled(function)
    name = getattr(function, "__name__", "the step")
    return DistributedFunction(session, name, lambda pair: body(*pair[0], **pair[1]), lambda: jit, True)


def take_over_loops(session: Session) -> None:
    distributed = weakref.WeakKeyDictionary[Any, DistributedFunction]()
    apply, gradient = keras.Optimizer.apply, tf.GradientTape.gradient

    def call(function: Any, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if function not in distributed:
            takes_a_batch = not any(isinstance(x, _ITERABLES) for x in tf.nest.flatten([args, kwargs]))
            token = _call.set(_Call(takes_a_batch and bool(args or kwargs)))
            try:
                return stock(*args, **kwargs)
            except _ForTheRanks:
                distributed[function] = _distributed(session, function)
            finally:
                _call.reset(token)
        return distributed[function](Batch.of((args, kwargs)))

    def leave_an_ordinary_trace() -> None:
        ordinary = not (session.director.variables.capturing or tf.executing_eagerly())
        if ordinary and (current := _call.get()) and current.takes_a_batch:
            raise _ForTheRanks

    @functools.wraps(gradient)
    def noted_gradient(*args: Any, **kwargs: Any) -> Any:
        if current := _call.get():
            current.has_gradients = True
        return gradient(*args, **kwargs)

    def notice_assignment(variable: tf.Variable) -> None:
        """A script may apply its gradients without an optimizer."""
        if (current := _call.get()) and current.has_gradients and variable.trainable:
            leave_an_ordinary_trace()

    @functools.wraps(apply)
    def apply_anywhere(optimizer: keras.Optimizer, *args: Any, **kwargs: Any) -> Any:
        leave_an_ordinary_trace()
        if not session.director.variables.capturing:
            _note_update_here(session)
        return apply(optimizer, *args, **kwargs)

    keras.Optimizer.apply, tf.GradientTape.gradient = apply_anywhere, noted_gradient
    watch_assignments(notice_assignment)
    intercept_functions(call)
    intercept_replicas(leave_an_ordinary_trace)


def _note_update_here(session: Session) -> None:
    if not (session.is_the_device or session.distributed) or session.request.dry_run:
        session.note(
            "The script updates weights on the host's processor, while the devices wait. "
            "Put the step into a function under @tf.function that takes the batch."
        )
    if session.request.dry_run:
        session.request.leave(Halt())
    session.stepped = True
