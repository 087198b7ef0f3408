"""Noticing every use of a variable.

Each goes through the variable's handle: either Python asks for that, or it calls a function that has
captured it.
"""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.eager.polymorphic_function.concrete_function import ConcreteFunction
from tensorflow.python.ops.resource_variable_ops import BaseResourceVariable

_INITIALIZER = "initialize_variables"
"""The function in which TensorFlow gives their first values to the variables that a trace has created."""


def handle_of(variable: tf.Variable) -> tf.Tensor:
    """Asking for it this way is no use of the variable."""
    return vars(variable)["_handle"]


def watch_assignments(notice: Callable[[tf.Variable], None]) -> None:
    """From now on, `notice` gets any variable that Python is about to assign to, or to trace that for."""

    def noticing(assign: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(assign)
        def notice_and_assign(variable: tf.Variable, *args: Any, **kwargs: Any) -> Any:
            if getattr(tf.compat.v1.get_default_graph(), "name", "") != _INITIALIZER:
                notice(variable)
            return assign(variable, *args, **kwargs)

        return notice_and_assign

    for name in ("assign", "assign_add", "assign_sub"):
        setattr(BaseResourceVariable, name, noticing(getattr(BaseResourceVariable, name)))


def watch_variables(notice: Callable[[tf.Tensor], None]) -> None:
    """From now on, `notice` gets the handle of any variable that is about to be used."""
    call = ConcreteFunction._call_flat

    def get(variable: tf.Variable) -> Any:
        if "_handle" not in vars(variable):
            raise AttributeError("_handle")
        notice(handle := handle_of(variable))
        return handle

    def put(variable: tf.Variable, handle: Any) -> None:
        vars(variable)["_handle"] = handle

    def call_flat(function: ConcreteFunction, tensor_inputs: list[Any], captured_inputs: list[Any]) -> Any:
        for handle in captured_inputs:
            notice(handle)
        return call(function, tensor_inputs, captured_inputs)

    BaseResourceVariable._handle, ConcreteFunction._call_flat = property(get, put), call_flat
