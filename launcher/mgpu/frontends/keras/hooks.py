"""The places where mgpu steps into Keras and TensorFlow while a script runs."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from mgpu.compat import trainer
from mgpu.compat.tapes import initialize_despite_failed_traces
from mgpu.compat.variables import watch_variables
from mgpu.frontends.keras.loops import take_over_loops
from mgpu.frontends.keras.model_steps import StepFunction, predict_function
from mgpu.frontends.keras.request import Halt
from mgpu.frontends.keras.resumption import resumable
from mgpu.frontends.keras.session import Session
from mgpu.frontends.keras.strategies import take_over_strategies

_DEVICE_SETTINGS = [
    (tf.config, "set_visible_devices set_logical_device_configuration"),
    (tf.config.experimental, "set_visible_devices set_memory_growth set_virtual_device_configuration"),
    (tf.config.threading, "set_intra_op_parallelism_threads set_inter_op_parallelism_threads"),
]
"""mgpu has chosen the devices, so it ignores these."""


def _take_over_predict(session: Session) -> None:
    make = keras.Model.make_predict_function

    @functools.wraps(make)
    def make_predict_function(model: keras.Model, force: bool = False) -> Any:
        if model.predict_function is None or force:
            make(model, force)
            model.predict_function = predict_function(session, model) or model.predict_function
        return model.predict_function

    keras.Model.make_predict_function = make_predict_function


def _show_only_the_launchs_gpus(count: int) -> None:
    """A script may scale its batch by their number. Those of other hosts, or of a plan, get stand-ins."""
    listed = tf.config.list_physical_devices
    real = listed("GPU")
    gpus = [
        *real,
        *(tf.config.PhysicalDevice(f"/physical_device:GPU:{i}", "GPU") for i in range(len(real), count)),
    ]

    def list_physical_devices(device_type: str | None = None) -> list[tf.config.PhysicalDevice]:
        others = [device for device in listed() if device.device_type != "GPU"]
        return [device for device in (*others, *gpus[:count]) if device_type in (None, device.device_type)]

    for module in (tf.config, tf.config.experimental):
        module.list_physical_devices = list_physical_devices


def _take_over_fit(session: Session) -> None:
    fit, state = keras.Model.fit, session.director.variables

    def refresh_weights(*_: Any) -> None:
        """A `tf.data` pipeline would read them unseen."""
        with session.signals.held():
            state.refresh(state.trained())

    @functools.wraps(fit)
    def fit_on_all(model: keras.Model, *args: Any, **kwargs: Any) -> Any:
        if session.signals.terminated:  # The script has taken it for Ctrl-C, and gone on.
            session.request.leave(Halt())
        call = inspect.signature(fit).bind(model, *args, **kwargs)
        given = call.arguments.get("callbacks")
        refresh = keras.callbacks.LambdaCallback(on_epoch_end=refresh_weights)
        if session.request.dry_run:
            call.arguments.update(callbacks=None, verbose=0)
        elif isinstance(given, keras.callbacks.CallbackList):
            given.callbacks.insert(0, refresh)
        else:
            call.arguments["callbacks"] = [refresh, *keras.tree.flatten(given or [])]
        session.originals.keeping = True  # Callbacks empty their files before the model can be refused.
        try:
            with resumable(session, model, call.arguments.get("steps_per_epoch") is not None):
                return fit(*call.args, **call.kwargs)
        finally:
            if not session.request.dry_run:
                session.originals.discard()

    keras.Model.fit = fit_on_all


def _with_all_values(session: Session, save: Callable[..., Any]) -> Callable[..., Any]:
    """A save must neither be interrupted, nor find half way that the ranks are gone."""

    @functools.wraps(save)
    def undisturbed(*args: Any, **kwargs: Any) -> Any:
        with session.signals.held():
            session.director.snapshot()
            with session.director.variables.unwatched():
                return save(*args, **kwargs)

    return undisturbed


def install(session: Session) -> None:
    trainer.replace_step_functions(functools.partial(StepFunction, session))
    _take_over_fit(session)
    _take_over_predict(session)
    take_over_loops(session)
    initialize_despite_failed_traces()
    take_over_strategies(session)
    if (hardware := session.director.restarts.hardware).gpu:
        _show_only_the_launchs_gpus(hardware.count)
    for name in ("save", "save_weights"):
        setattr(keras.Model, name, _with_all_values(session, getattr(keras.Model, name)))
    for module, names in _DEVICE_SETTINGS:
        for name in names.split():
            setattr(module, name, lambda *_, **__: None)
    watch_variables(session.director.variables.notice)
