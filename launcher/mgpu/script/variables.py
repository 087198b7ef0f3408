"""Keeping the script's Keras variables true while the ranks hold copies, or the only fresh value.

A variable that is out of date fetches its value when it is used. One that has been used may have been
changed, so it is sent out again before the next step. Every use goes through the variable's handle: either
Python asks for that, or it calls a function that has captured it.
"""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np
import tensorflow as tf
from keras.src.backend import Variable
from tensorflow.python.eager.polymorphic_function.concrete_function import ConcreteFunction
from tensorflow.python.ops.resource_variable_ops import ResourceVariable

Source = Callable[[], np.ndarray]
_thread = threading.local()


def _use(handle: Any) -> None:
    if isinstance(handle, tf.Tensor) and not getattr(_thread, "unwatched", False):
        handle._mgpu_used = True
        owner = getattr(handle, "_mgpu_owner", None)
        if owner and (variable := owner()) is not None:
            refresh(variable)


def _handle(variable: Variable | tf.Variable) -> Any:
    """Without counting as a use. None for a variable that has no storage yet."""
    stored = variable._value if isinstance(variable, Variable) else variable
    return None if stored is None else vars(stored)["_handle"]


def _watch_handles() -> None:
    call = ConcreteFunction._call_flat

    def get(variable: tf.Variable) -> Any:
        if "_handle" not in vars(variable):
            raise AttributeError("_handle")
        _use(handle := _handle(variable))
        return handle

    def put(variable: tf.Variable, handle: Any) -> None:
        vars(variable)["_handle"] = handle

    def call_flat(function: ConcreteFunction, tensor_inputs: list[Any], captured_inputs: list[Any]) -> Any:
        for handle in captured_inputs:
            _use(handle)
        return call(function, tensor_inputs, captured_inputs)

    ResourceVariable._handle, ConcreteFunction._call_flat = property(get, put), call_flat


def watch() -> None:
    value, assign, numpy = Variable.value.fget, Variable._direct_assign, Variable.numpy

    def watched(original: Callable[..., Any]) -> Callable[..., Any]:
        """A variable without storage has no handle to watch."""

        def method(variable: Variable, *arguments: Any) -> Any:
            refresh(variable)
            return original(variable, *arguments)

        return method

    def as_array(variable: Variable) -> np.ndarray:
        """Saving reads an optimizer's state this way, which then takes no room on the device."""
        return variable._source() if variable._source and variable._value is None else numpy(variable)

    Variable._source = None
    Variable.value, Variable._direct_assign = property(watched(value)), watched(assign)
    Variable.numpy = as_array
    _watch_handles()


def refresh(variable: Variable) -> None:
    source, variable._source = variable._source, None
    if source:
        try:
            with tf.init_scope():
                (variable._initialize if variable._value is None else variable._value.assign)(source())
        except BaseException:  # Ctrl-C, say, must not leave the old value to pass for the new.
            variable._source = source
            raise


def outdate(variable: Variable, source: Source) -> None:
    variable._source = source
    if (handle := _handle(variable)) is not None:
        handle._mgpu_owner = weakref.ref(variable)


def park(variable: Variable) -> None:
    """Takes its value from the ranks, but leaves it on the host until it is needed."""
    if variable._source:
        value = variable._source()
        outdate(variable, lambda: value)


def was_used(variable: Variable | tf.Variable) -> bool:
    """Since this was last asked."""
    handle = _handle(variable)
    if handle is None:
        return False
    used, handle._mgpu_used = getattr(handle, "_mgpu_used", True), False
    return used


@contextmanager
def unwatched() -> Iterator[None]:
    """What this thread does inside counts as no use."""
    _thread.unwatched = True
    try:
        yield
    finally:
        _thread.unwatched = False


@contextmanager
def unstored() -> Iterator[None]:
    """Variables created inside, other than scalars, take no memory until they are looked at."""
    initialise = Variable._initialize_with_initializer

    def postpone(variable: Variable, initializer: Callable[..., Any]) -> None:
        if not variable._shape:
            return initialise(variable, initializer)
        variable._value = variable._initializer = None
        outdate(variable, lambda: np.asarray(initializer(variable._shape, dtype=variable.dtype)))

    with patch.object(Variable, "_initialize_with_initializer", postpone):
        yield
