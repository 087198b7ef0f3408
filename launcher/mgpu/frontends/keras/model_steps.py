"""The functions that a model's `fit`, `evaluate` and `predict` call for each batch."""

import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from mgpu.compat import trainer
from mgpu.compat.strategies import run_step
from mgpu.errors import InputError
from mgpu.frontends.keras.batches import Batch
from mgpu.frontends.keras.request import Halt
from mgpu.frontends.keras.resumption import current_fit
from mgpu.frontends.keras.session import Session
from mgpu.frontends.keras.steps import DistributedFunction
from mgpu.frontends.keras.substitutions import is_lean

_Arguments = tuple[Batch, list[tf.TensorSpec], list[tf.Tensor]]


def _compiles(session: Session, model: keras.Model) -> bool:
    """Keras leaves XLA out for the sake of cuDNN's recurrences. The lean ones need it on a GPU."""
    layers = trainer.layers_of(model)
    if not (session.director.restarts.hardware.gpu and any(map(is_lean, layers))):
        return bool(model.jit_compile)
    return all(layer.supports_jit for layer in layers if not any(map(is_lean, trainer.layers_of(layer))))


def _stays_here(session: Session, model: keras.Model, training: bool) -> bool:
    """Whether Keras's own function runs, in this process."""
    if not (model.run_eagerly and training):
        return model.run_eagerly or (session.request.dry_run and not training)
    if session.director.restarts.hardware.count > 1:
        text = f"{model.name} cannot be split and train the same: it runs eagerly."
        session.halt(Halt(InputError(f"{text} Change that, or launch it on one device.")))
    session.note(
        f"{model.name} trains with Keras's own step on the host's processor, because it runs eagerly."
    )
    if session.request.dry_run:
        session.halt(Halt())
    session.distributed = True
    return True


class StepFunction:
    """Takes the place of a model's `train_function` or `test_function`."""

    def __init__(self, session: Session, model: keras.Model, step: Any, own: Callable[[Any], Any]) -> None:
        """`own` is the function that Keras has made of the `step`."""
        self._session, self._model, self._own = session, model, own
        self._training, self._weights = step == model.train_step, trainer.OutputLossWeights(model)
        self._specs = weakref.WeakKeyDictionary[Any, list[tf.TensorSpec]]()

        def weighted_step(data: Any, weights: tf.Tensor) -> Any:
            with trainer.weighing_output_losses(model, weights):
                return run_step(model, step, data, "auto")

        self._distributed = DistributedFunction(
            session, model.name, weighted_step, lambda: _compiles(session, model), self._training
        )

    def __call__(self, iterator: Any) -> Any:
        fit = current_fit.get()
        if self._training and fit and fit.expects_a_step_of(self._model):
            return fit.call(self, iterator)
        return self.run(iterator)

    def run(self, iterator: Any) -> Any:
        if _stays_here(self._session, self._model, self._training):
            return self._own(iterator)
        logs = [self._distributed(*arguments) for arguments in self._next_batches(iterator)]
        if not logs:
            raise StopIteration
        return logs[-1]

    def pass_over(self, iterator: Any) -> None:
        for arguments in self._next_batches(iterator):
            if not self._model.run_eagerly:
                with self._session.signals.held():
                    self._distributed.traced(*arguments)

    def variables(self) -> list[tf.Variable]:
        return self._distributed.variables()

    def _next_batches(self, iterator: Any) -> Iterator[_Arguments]:
        specs: list[tf.TensorSpec] = []
        if isinstance(iterator, tf.data.Iterator | tf.distribute.DistributedIterator):
            specs = self._specs.get(iterator) or self._specs.setdefault(iterator, _tensor_specs(iterator))
        for data in itertools.islice(iterator, self._model.steps_per_execution):
            batch = Batch.of(data)
            yield batch, specs, [self._weights.of(batch.tensors, batch.shapes, specs)]


def _tensor_specs(iterator: Any) -> list[tf.TensorSpec]:
    specs = [x for x in tf.nest.flatten(iterator.element_spec) if not isinstance(x, tf.OptionalSpec)]
    return [x for x in tf.nest.flatten(specs, expand_composites=True) if isinstance(x, tf.TensorSpec)]


def predict_function(session: Session, model: keras.Model) -> Callable[[list[Any]], Any] | None:
    """None if Keras's own is to stay."""
    if _stays_here(session, model, training=False):
        return None
    step = DistributedFunction(
        session,
        model.name,
        lambda data: run_step(model, model.predict_step, data, "concat"),
        lambda: _compiles(session, model),
        training=False,
    )

    def predict(batches: list[Any]) -> Any:
        first, *others = outputs = [step(Batch.of(data)) for data in batches]
        if not others:
            return first
        return tf.nest.map_structure(lambda *parts: keras.ops.concatenate(parts), *outputs)

    return predict
