"""Checkpoints of a call of `fit`, and going on from one when the script runs again.

A resumed call runs Keras's own loop from its start, but takes no step, validates nothing and tells no
callback, until it stands where the checkpoint was written. That leaves the data in the same order.
"""

import functools
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from typing import Any, Protocol

import keras
import numpy as np
import tensorflow as tf

from mgpu.compat import trainer
from mgpu.compat.patching import patched
from mgpu.compat.strategies import components
from mgpu.errors import InputError
from mgpu.frontends.keras import variables
from mgpu.frontends.keras.callback_state import CallbackState, decode, encode
from mgpu.frontends.keras.request import Halt
from mgpu.frontends.keras.session import Session
from mgpu.frontends.keras.variables import key_of
from mgpu.run.fit_checkpoints import Position

_SAVING_SHARE = 0.02
"""Of the time, at most."""
_LEAST_SECONDS, _BYTES_A_SECOND = 0.1, 2e8
"""What the first checkpoint is expected to take."""


class TrainingFunction(Protocol):
    """What Keras's loop calls for each step."""

    def run(self, iterator: Any) -> Any:
        """Trains on the iterator's next batches, and returns the logs."""

    def pass_over(self, iterator: Any) -> None:
        """Takes the same batches, without training."""

    def variables(self) -> list[tf.Variable]:
        """Those that its step uses, once it has seen a batch."""


class ResumableFit:
    """One call of `fit`."""

    def __init__(self, session: Session, model: keras.Model, continues_its_data: bool) -> None:
        """With `continues_its_data`, an epoch starts where the one before it has stopped reading."""
        session.fits += 1
        self._session, self.model, self._number = session, model, session.fits
        self._continues_its_data = continues_its_data
        self._checkpoints = session.request.checkpoints
        try:
            position, self._arrays = self._checkpoints.read(self._number) or (None, list[np.ndarray]())
        except InputError as error:
            session.halt(Halt(error))
        self._target: Position | None = position
        """The checkpoint that the loop has yet to reach."""
        self._has_checkpoint = self._target is not None
        self._epoch, self._calls, self._step_is_next = 0, dict[int, int](), False
        self._saved_at, self._saving_seconds = time.monotonic(), 0.0

    @contextmanager
    def following(self) -> Iterator[None]:
        """Surrounds the call, and steps between Keras's loop and its callbacks."""
        begin = keras.callbacks.CallbackList.on_train_begin
        hooks: dict[str, Callable[..., None]] = {
            "on_epoch_begin": self._begin_epoch,
            "on_epoch_end": self._end_epoch,
            "on_train_batch_begin": self._begin_batch,
            "on_train_batch_end": self._unless_catching_up,
        }

        def on_train_begin(callbacks: keras.callbacks.CallbackList, logs: Any = None) -> None:
            if not hasattr(self, "_state"):
                self._state, self._settings = CallbackState(callbacks.callbacks), callbacks.params or {}
                for name, hook in hooks.items():
                    stack.enter_context(
                        patched(callbacks, name, functools.partial(hook, getattr(callbacks, name)))
                    )
                for callback in callbacks.callbacks:
                    if self._target and isinstance(callback, keras.callbacks.CSVLogger):
                        callback.append = True
            begin(callbacks, logs)

        with ExitStack() as stack:
            stack.enter_context(patched(keras.callbacks.CallbackList, "on_train_begin", on_train_begin))
            stack.enter_context(trainer.validating_unless(self.model, lambda: self._target is not None))
            yield

    def _unless_catching_up(self, tell: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if self._target is None:
            tell(*args, **kwargs)

    def _begin_batch(self, tell: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self._unless_catching_up(tell, *args, **kwargs)
        self._step_is_next = True

    def _begin_epoch(self, tell: Callable[..., None], epoch: int, logs: Any = None) -> None:
        self._epoch, self._calls[epoch] = epoch, 0
        if self._target and epoch > self._target.epoch:  # The script has resumed by itself, from further on.
            self._target, self._arrays = None, []
        if target := self._target:
            if target.epoch >= self._settings.get("epochs", np.inf):
                self._refuse(f"has reached epoch {target.epoch + 1}, which this call does not")
            if target.steps_an_epoch != self._settings.get("steps"):
                self._refuse("has epochs of another length")
        if target is None or (epoch == target.epoch and not target.epoch_has_ended):
            tell(epoch, logs)

    def _end_epoch(self, tell: Callable[..., None], epoch: int, logs: Any = None) -> None:
        if self._target is None:
            tell(epoch, logs)
            if "val_loss" in (logs or {}):
                self._session.log.add_validation(float(logs["val_loss"]))
            is_last = self.model.stop_training or epoch + 1 == self._settings.get("epochs")
            if self._calls[epoch] and (self._is_due() or (is_last and self._has_checkpoint)):
                self._save(logs or {}, epoch_has_ended=True)
        elif epoch == self._target.epoch:
            if not self._target.epoch_has_ended:
                self._refuse("has epochs of another length")
            logs.update(self._restore(self._target))

    def expects_a_step_of(self, model: keras.Model) -> bool:
        """A callback may take steps too, which are not the loop's."""
        return self._step_is_next and model is self.model

    def call(self, function: TrainingFunction, iterator: Any) -> Any:
        """Takes the place of the loop's call of its training function."""
        self._function, self._step_is_next, signals = function, False, self._session.signals
        if self._target:
            return self._catch_up(self._target, iterator)
        with signals.postponed():
            logs = function.run(iterator)
            self._calls[self._epoch] += 1
            if signals.stopping or self._is_due():
                self._save(logs, epoch_has_ended=False)
        return logs

    def _catch_up(self, target: Position, iterator: Any) -> Any:
        calls, wanted = self._calls[self._epoch], target.calls.get(self._epoch, 0)
        if calls == wanted:  # This is how Keras learns the length of an epoch.
            raise StopIteration
        ends_inside = self._epoch == target.epoch and not target.epoch_has_ended
        # An epoch's first batch is always read, since that is when its data is shuffled.
        if ends_inside or self._continues_its_data or not calls:
            self._function.pass_over(iterator)
        self._calls[self._epoch] += 1
        return self._restore(target) if ends_inside and calls + 1 == wanted else {}

    def _refuse(self, difference: str) -> None:
        path = self._checkpoints.path(self._number)
        text = f"The checkpoint {path} {difference}. Launch the script as it was, or leave out --resume."
        self._session.halt(Halt(InputError(text)))

    @functools.cached_property
    def _variables(self) -> list[tf.Variable]:
        """In an order that depends only on the script."""
        model = self.model
        found = [*self._function.variables(), *model.variables, *model.metrics_variables]
        found += [*getattr(model.optimizer, "variables", []), *self._state.variables()]
        parts = (part for variable in found for part in components(variable))
        return list({key_of(part): part for part in parts if part.dtype != tf.string}.values())

    def _described_variables(self) -> list[tuple[str, list[int]]]:
        return [(x.dtype.name, list(variables.read(x).shape)) for x in self._variables]

    def _is_due(self) -> bool:
        waited = time.monotonic() - self._saved_at
        if waited < _LEAST_SECONDS / _SAVING_SHARE:
            return False
        if not self._saving_seconds:
            count = sum((x.shape.num_elements() or 0) * x.dtype.size for x in self._variables)
            self._saving_seconds = count / _BYTES_A_SECOND
        return waited > self._saving_seconds / _SAVING_SHARE

    def _save(self, logs: Any, epoch_has_ended: bool) -> None:
        """A checkpoint that cannot be written is no reason to stop training."""
        session, start = self._session, time.monotonic()
        try:
            if self._checkpoints.has_room_for(self._number):
                with session.signals.held():
                    self._write(logs, epoch_has_ended)
            else:
                session.note("Further calls of fit get no checkpoint, so --resume would repeat them.")
        except OSError as error:
            session.note(f"Cannot write a checkpoint to {self._checkpoints.folder}: {error.strerror}.")
        self._saved_at = time.monotonic()
        self._saving_seconds = self._saved_at - start

    def _write(self, logs: Any, epoch_has_ended: bool) -> None:
        session = self._session
        session.director.snapshot()
        arrays = [np.asarray(variables.read(variable)) for variable in self._variables]
        position = Position(
            step=session.log.step,
            epoch=self._epoch,
            epoch_has_ended=epoch_has_ended,
            calls=self._calls,
            steps_an_epoch=self._settings.get("steps"),
            stop_training=self.model.stop_training,
            variables=self._described_variables(),
            logs=_plain_logs(logs, arrays),
            callbacks=self._state.changes(arrays),
        )
        session.log.sync()
        self._checkpoints.write(self._number, position, arrays)
        self._has_checkpoint = True

    def _restore(self, position: Position) -> dict[str, Any]:
        """Returns the logs."""
        session, arrays = self._session, self._arrays
        if position.variables != self._described_variables():
            self._refuse("is of another model or optimizer")
        with session.signals.held():
            session.director.variables.discard({*map(key_of, self._variables)})
            for variable, (_, shape), data in zip(self._variables, position.variables, arrays, strict=False):
                variables.write(variable, data.view(variable.dtype.as_numpy_dtype).reshape(shape))
        self._state.restore(position.callbacks, arrays)
        self.model.stop_training = position.stop_training
        self._target, self._arrays, self._saved_at = None, [], time.monotonic()
        session.log.go_on_from(position.step, validated=position.epoch_has_ended)
        session.note_step()
        session.note(f"{self.model.name} resumes after step {position.step}, in epoch {position.epoch + 1}.")
        return {name: decode(value, arrays) for name, value in position.logs.items()}


current_fit = ContextVar[ResumableFit | None]("current fit", default=None)


@contextmanager
def resumable(session: Session, model: keras.Model, continues_its_data: bool) -> Iterator[None]:
    """Surrounds a call of `fit`. One inside another, or on another thread, gets no checkpoints."""
    if (
        session.request.dry_run
        or current_fit.get()
        or threading.current_thread() is not threading.main_thread()
    ):
        yield
        return
    fit = ResumableFit(session, model, continues_its_data)
    token = current_fit.set(fit)
    try:
        with fit.following():
            yield
    finally:
        current_fit.reset(token)


def _plain_logs(logs: Any, arrays: list[np.ndarray]) -> dict[str, Any]:
    found = {}
    for name, value in logs.items() if isinstance(logs, dict) else ():
        with suppress(TypeError):
            found[name] = encode(value, arrays)
    return found
