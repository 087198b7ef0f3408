"""Hand-written training loops: a `tf.function` that applies gradients runs on the ranks."""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from mgpu.compat.tapes import intercept_functions, is_compiled, python_body
from mgpu.frontends.keras.batches import Batch
from mgpu.frontends.keras.request import Halt
from mgpu.frontends.keras.session import Session
from mgpu.frontends.keras.steps import DistributedFunction

_ITERABLES = (tf.data.Dataset, tf.data.Iterator, tf.distribute.DistributedValues)


class _Trains(BaseException):
    """Breaks off the ordinary trace of a function, which has turned out to apply gradients."""


def _distributed(session: Session, function: Any) -> DistributedFunction:
    """The step's batch is the function's positional arguments, paired with its keyword arguments."""
    body, jit = python_body(function), is_compiled(function)
    name = getattr(function, "__name__", "the step")
    return DistributedFunction(session, name, lambda pair: body(*pair[0], **pair[1]), lambda: jit, True)


def take_over_loops(session: Session) -> None:
    distributed = weakref.WeakKeyDictionary[Any, DistributedFunction]()
    thread, apply = threading.local(), keras.Optimizer.apply

    def call(function: Any, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if function not in distributed:
            takes_a_batch = not any(isinstance(x, _ITERABLES) for x in tf.nest.flatten([args, kwargs]))
            before = getattr(thread, "may_split", False)
            thread.may_split = takes_a_batch and bool(args or kwargs)
            try:
                return stock(*args, **kwargs)
            except _Trains:
                distributed[function] = _distributed(session, function)
            finally:
                thread.may_split = before
        return distributed[function](Batch.of((args, kwargs)))

    @functools.wraps(apply)
    def apply_anywhere(optimizer: keras.Optimizer, *args: Any, **kwargs: Any) -> Any:
        if not session.director.variables.capturing:
            if getattr(thread, "may_split", False) and not (
                tf.executing_eagerly() or tf.distribute.has_strategy()
            ):
                raise _Trains
            _note_update_here(session)
        return apply(optimizer, *args, **kwargs)

    keras.Optimizer.apply = apply_anywhere
    intercept_functions(call)


def _note_update_here(session: Session) -> None:
    if not (session.is_the_device or session.distributed) or session.request.dry_run:
        session.note(
            "The script updates weights on the host's processor, while the devices wait. "
            "Put the step into a function under @tf.function that takes the batch."
        )
    if session.request.dry_run:
        session.request.leave(Halt())
    session.stepped = True
