"""The replicas of a `tf.distribute` strategy: their variables, their values and their threads."""

import contextvars
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.tensorflow.trainer import reduce_per_replica
from tensorflow.python.distribute import mirrored_run, values, values_util

from mgpu.compat.variables import handle_of

PerReplica = values.PerReplica
"""A value for each replica, in its attribute `values`."""


def components(variable: keras.Variable | tf.Variable) -> list[tf.Variable]:
    """A mirrored variable has one for each replica, and any other is its own."""
    inner = variable._value if isinstance(variable, keras.Variable) else variable
    return list(inner.values) if isinstance(inner, values.DistributedVariable) else [inner]


def replica_of(variable: tf.Variable) -> int | None:
    """None unless it is a component of a mirrored variable."""
    handle = handle_of(variable)
    if not any(hasattr(x, "_distributed_container") for x in (variable, handle)):
        return None
    return tf.DeviceSpec.from_string(handle.device).device_index


def current_replica() -> int:
    """0 outside `strategy.run`."""
    return values_util.get_current_replica_id_as_int() or 0


def run_step(model: keras.Model, step: Callable[[Any], Any], data: Any, reduction: str) -> Any:
    """Runs a step as Keras's loops do: on each replica, if the model has a strategy."""
    strategy = model._distribute_strategy
    if strategy is None:
        return step(data)
    return reduce_per_replica(strategy.run(step, args=(data,)), strategy, reduction)


def intercept_replicas(before: Callable[[], None]) -> None:
    """From now on, `before()` precedes each `strategy.run`, whose threads get their caller's context."""
    call = mirrored_run._call_for_each_replica

    def call_in_context(strategy: Any, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        before()
        context = contextvars.copy_context()
        return call(strategy, lambda *a, **k: context.copy().run(function, *a, **k), args, kwargs)

    mirrored_run._call_for_each_replica = call_in_context
