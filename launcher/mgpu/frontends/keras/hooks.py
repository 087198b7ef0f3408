"""The places where mgpu steps into Keras and TensorFlow while a script runs."""

import functools
import inspect
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from mgpu.compat import trainer
from mgpu.compat.variables import watch_variables
from mgpu.errors import InputError
from mgpu.frontends.keras.batches import Batch
from mgpu.frontends.keras.loops import take_over_loops
from mgpu.frontends.keras.request import Halt
from mgpu.frontends.keras.session import Session
from mgpu.frontends.keras.steps import DistributedFunction
from mgpu.frontends.keras.substitutions import is_lean

_DEVICE_SETTINGS = [
    (tf.config, "set_visible_devices set_logical_device_configuration"),
    (tf.config.experimental, "set_visible_devices set_memory_growth set_virtual_device_configuration"),
    (tf.config.threading, "set_intra_op_parallelism_threads set_inter_op_parallelism_threads"),
]
"""mgpu has chosen the devices, so it ignores these."""


def _compiles(session: Session, model: keras.Model) -> bool:
    """Keras leaves XLA out for the sake of cuDNN's recurrences. The lean ones need it on a GPU."""
    layers = trainer.layers_of(model)
    if not (session.director.restarts.hardware.gpu and any(map(is_lean, layers))):
        return bool(model.jit_compile)
    return all(layer.supports_jit for layer in layers if not any(map(is_lean, trainer.layers_of(layer))))


def _stays_here(session: Session, model: keras.Model, training: bool) -> bool:
    """Whether Keras's own function runs, in this process."""
    if not (model.run_eagerly or trainer.has_strategy(model)):
        return session.request.dry_run and not training
    reason = "it runs eagerly" if model.run_eagerly else "it has a tf.distribute strategy"
    if training and session.director.restarts.hardware.count > 1:
        advice = "Change that, or launch it on one device."
        session.halt(Halt(InputError(f"{model.name} cannot be split and train the same: {reason}. {advice}")))
    if training:
        session.note(f"{model.name} trains with Keras's own step on the host's processor, because {reason}.")
        session.distributed = True
    return True


def _step_function(session: Session, model: keras.Model, step: Any, own: Any) -> Callable[[Any], Any]:
    training, weights = step == model.train_step, trainer.OutputLossWeights(model)

    def weighted_step(data: Any, weight: tf.Tensor) -> Any:
        with trainer.weighing_output_losses(model, weight):
            return step(data)

    distributed = DistributedFunction(
        session, model.name, weighted_step, lambda: _compiles(session, model), training
    )
    specs_of = weakref.WeakKeyDictionary[Any, list[tf.TensorSpec]]()

    def function(iterator: Any) -> Any:
        if _stays_here(session, model, training):
            return own(iterator)
        logs, specs = None, []
        if isinstance(iterator, tf.data.Iterator):
            specs = specs_of.get(iterator) or specs_of.setdefault(iterator, _tensor_specs(iterator))
        for data in itertools.islice(iterator, model.steps_per_execution):
            batch = Batch.of(data)
            logs = distributed(batch, specs, [weights.of(batch.tensors, batch.shapes, specs)])
        if logs is None:
            raise StopIteration
        return logs

    return function


def _tensor_specs(iterator: Any) -> list[tf.TensorSpec]:
    specs = [x for x in tf.nest.flatten(iterator.element_spec) if not isinstance(x, tf.OptionalSpec)]
    return [x for x in tf.nest.flatten(specs, expand_composites=True) if isinstance(x, tf.TensorSpec)]


def _take_over_predict(session: Session) -> None:
    make = keras.Model.make_predict_function

    @functools.wraps(make)
    def make_predict_function(model: keras.Model, force: bool = False) -> Any:
        if model.predict_function is not None and not force:
            return model.predict_function
        make(model, force)
        if _stays_here(session, model, training=False):
            return None
        step = DistributedFunction(
            session, model.name, model.predict_step, lambda: _compiles(session, model), False
        )

        def predict(batches: list[Any]) -> Any:
            first, *others = outputs = [step(Batch.of(data)) for data in batches]
            if not others:
                return first
            return tf.nest.map_structure(lambda *parts: keras.ops.concatenate(parts), *outputs)

        model.predict_function = predict

    keras.Model.make_predict_function = make_predict_function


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
    trainer.replace_step_functions(functools.partial(_step_function, session))
    _take_over_fit(session)
    _take_over_predict(session)
    take_over_loops(session)
    for name in ("save", "save_weights"):
        setattr(keras.Model, name, _with_all_values(session, getattr(keras.Model, name)))
    for module, names in _DEVICE_SETTINGS:
        for name in names.split():
            setattr(module, name, lambda *_, **__: None)
    watch_variables(session.director.variables.notice)
