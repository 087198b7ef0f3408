"""The places where mgpu steps into Keras and TensorFlow while a script runs."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from mgpu.script import variables
from mgpu.script.crew import optimise_graphs
from mgpu.script.fitting import Fitting

_ON_ONE_DEVICE = ("predict", "predict_on_batch", "train_on_batch", "test_on_batch")
_DEVICE_SETTINGS = [
    (tf.config, "set_visible_devices set_logical_device_configuration"),
    (tf.config.experimental, "set_visible_devices set_memory_growth set_virtual_device_configuration"),
    (tf.config.threading, "set_intra_op_parallelism_threads set_inter_op_parallelism_threads"),
]
"""The rank has its device already, so TensorFlow would refuse these."""


def _preceded(owner: type, name: str, first: Callable[[], None]) -> None:
    method = getattr(owner, name)

    @functools.wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        first()
        return method(*args, **kwargs)

    setattr(owner, name, wrapper)


def _uninterrupted(owner: type, name: str, fitting: Fitting) -> None:
    setattr(owner, name, fitting.signals.held()(getattr(owner, name)))


def install(fitting: Fitting) -> None:
    fit, evaluate = keras.Model.fit, keras.Model.evaluate

    @functools.wraps(fit)
    def fit_on_all(model: keras.Model, *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(fit).bind(model, *args, **kwargs)
        given = call.arguments.get("callbacks")
        release = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: fitting.release())
        if fitting.dry_run:
            call.arguments.update(callbacks=None, verbose=0)
        elif isinstance(given, keras.callbacks.CallbackList):
            given.callbacks.insert(0, release)
        else:
            call.arguments["callbacks"] = [release, *keras.tree.flatten(given or [])]
        with fitting.steering(model, training=True):
            return fit(*call.args, **call.kwargs)

    @functools.wraps(evaluate)
    def evaluate_on_all(model: keras.Model, *args: Any, **kwargs: Any) -> Any:
        with fitting.steering(model, training=False):
            return evaluate(model, *args, **kwargs)

    keras.Model.fit, keras.Model.evaluate = fit_on_all, evaluate_on_all
    for name in _ON_ONE_DEVICE:
        _preceded(keras.Model, name, fitting.release)
    for name in ("save", "save_weights"):
        _uninterrupted(keras.Model, name, fitting)
    _preceded(keras.Optimizer, "apply", fitting.note_update)
    for module, names in _DEVICE_SETTINGS:
        for name in names.split():
            setattr(module, name, lambda *_, **__: None)
    # TensorFlow takes the engine's many functions for one that is traced too often.
    tf.get_logger().addFilter(lambda record: not (fitting.inside and "retracing" in record.getMessage()))
    variables.watch()
    optimise_graphs(True)
