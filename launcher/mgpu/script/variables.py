"""Keeping the script's Keras variables true while the ranks hold copies, or the only fresh value.

A variable that is out of date fetches its value when the script looks at it. One that the script has
looked at may have been changed, so it is sent out again before the next step.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np
import tensorflow as tf
from keras.src.backend import Variable

Source = Callable[[], np.ndarray]


def watch() -> None:
    value, assign, numpy = Variable.value.fget, Variable._direct_assign, Variable.numpy

    def watched(original: Callable[..., Any]) -> Callable[..., Any]:
        def method(variable: Variable, *arguments: Any) -> Any:
            refresh(variable)
            return original(variable, *arguments)

        return method

    def as_array(variable: Variable) -> np.ndarray:
        """Saving reads an optimizer's state this way, which then takes no room on the device."""
        return variable._source() if variable._source and variable._value is None else numpy(variable)

    Variable._source, Variable._touched = None, False
    Variable.value, Variable._direct_assign = property(watched(value)), watched(assign)
    Variable.numpy = as_array


def refresh(variable: Variable) -> None:
    source, variable._source, variable._touched = variable._source, None, True
    if source:
        with tf.init_scope():
            (variable._initialize if variable._value is None else variable._value.assign)(source())


def outdate(variable: Variable, source: Source) -> None:
    variable._source = source


def park(variable: Variable) -> None:
    """Takes its value from the ranks, but leaves it on the host until it is needed."""
    if variable._source:
        value = variable._source()
        outdate(variable, lambda: value)


def touched(variables: Iterable[Variable]) -> Iterator[Variable]:
    """Those that the script has looked at since they were last listed."""
    for variable in variables:
        if variable._touched:
            yield variable
            variable._touched = False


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
