"""Mending Horovod's Keras interface, which was written for Keras 2, for a script that uses it.

Unmended, `DistributedOptimizer` hooks methods that Keras 3 never calls, so each rank trains alone.
"""

from collections.abc import Callable
from typing import Any

import horovod._keras
import horovod._keras.callbacks as callbacks
import horovod.keras.callbacks
import horovod.tensorflow as hvd
import horovod.tensorflow.keras
import keras
import tensorflow as tf

from mgpu.compat.keras import leave_out_xla_by_default
from mgpu.errors import InputError


def _plain(variables: Any) -> list[tf.Variable]:
    return [v.value if isinstance(v, keras.Variable) else v for v in variables]


def _reduce_in(optimizer: keras.Optimizer, reduce: Callable[..., Any]) -> None:
    """On the object and not a subclass, so that the model is saved with a stock optimizer."""

    def apply(grads: Any, trainable_variables: Any = None) -> None:
        variables = trainable_variables or optimizer._trainable_variables
        type(optimizer).apply(optimizer, reduce(list(grads), _plain(variables)), trainable_variables)

    vars(optimizer).update(apply=apply, _reduce=reduce)


def _distributed(
    keras: Any,
    optimizer: keras.Optimizer,
    name: str | None,
    backward_passes_per_step: int = 1,
    groups: Any = None,
    process_set: Any = hvd.global_process_set,
    average_aggregated_gradients: bool = False,
    scale_local_gradients: bool = True,
    **options: Any,
) -> Any:
    if backward_passes_per_step > 1:
        raise InputError(
            "Horovod's backward_passes_per_step does not work with Keras 3. "
            "Give the Keras optimizer gradient_accumulation_steps instead."
        )
    groups = [*map(_plain, groups)] if isinstance(groups, list) else groups
    reduce = hvd._make_allreduce_grads_fn(
        name or "Distributed", **options, groups=groups, process_set=process_set
    )
    _reduce_in(optimizer, reduce)
    return optimizer


def _broadcast(callback: Any, *_: Any, **__: Any) -> None:
    """Before the first step for what exists by then, and after it for the rest."""
    if not callback.broadcast_done:
        model = callback.model
        optimizers = [x for x in vars(model).values() if isinstance(x, keras.Optimizer)]
        variables = _plain([*model.weights, *(v for optimizer in optimizers for v in optimizer.variables)])
        shared = [v for v in variables if v.ref() not in callback._local_vars]
        hvd.broadcast_variables(shared, callback.root_rank)


def _after_batch(callback: Any, *_: Any, **__: Any) -> None:
    _broadcast(callback)
    callback.broadcast_done = True


def _adjust_rate(callback: Any, epoch: float) -> None:
    """The momentum is a constant of the traced step, so the correction scales the velocity instead."""
    optimizer = callback.model.optimizer
    old, new = float(optimizer.learning_rate), callback.initial_lr * callback.multiplier(epoch)
    optimizer.learning_rate = new
    for velocity in getattr(optimizer, "momentums", []) if callback.momentum_correction and old else []:
        if velocity is not None:
            velocity.assign(velocity * (new / old))


def mend() -> None:
    broadcast, scaling = hvd.broadcast_variables, keras.optimizers.LossScaleOptimizer.__init__

    def broadcast_variables(variables: Any, *args: Any, **kwargs: Any) -> Any:
        return broadcast(_plain(variables), *args, **kwargs)

    def wrap(outer: keras.Optimizer, inner_optimizer: keras.Optimizer, *args: Any, **kwargs: Any) -> None:
        """Ranks must agree on whether a gradient overflowed, so it is summed before that check."""
        scaling(outer, inner_optimizer, *args, **kwargs)
        if "_reduce" in vars(inner_optimizer):
            del vars(inner_optimizer)["apply"]
            _reduce_in(outer, vars(inner_optimizer).pop("_reduce"))

    horovod._keras.create_distributed_optimizer = _distributed
    hvd.broadcast_variables = horovod.tensorflow.keras.broadcast_variables = broadcast_variables
    callbacks.BroadcastGlobalVariablesCallbackImpl.on_train_begin = _broadcast
    callbacks.BroadcastGlobalVariablesCallbackImpl.on_batch_end = _after_batch
    callbacks.LearningRateScheduleCallbackImpl._adjust_learning_rate = _adjust_rate
    horovod.keras.callbacks.K = horovod.tensorflow.keras.callbacks.K = tf.keras.backend
    keras.optimizers.LossScaleOptimizer.__init__ = wrap
    keras.Optimizer.lr = keras.Optimizer.learning_rate
    keras.optimizers.LossScaleOptimizer.lr = keras.optimizers.LossScaleOptimizer.learning_rate
    keras.Variable.ref = lambda variable: variable.value.ref()
    leave_out_xla_by_default()  # It cannot compile Horovod's operations.
