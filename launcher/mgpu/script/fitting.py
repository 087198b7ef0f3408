"""Taking over `fit`: Keras keeps its loop and callbacks, and each step goes to all ranks."""

import itertools
import random
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from mgpu.errors import InputError
from mgpu.script.choice import Chooser, Session, overridden
from mgpu.script.crew import Crew
from mgpu.script.driver import Driver
from mgpu.script.graphs import Unsplittable, leaves, outline_of
from mgpu.script.request import Halt, Request


class Fitting:
    """One model at a time is on the ranks. It stays there until another, or other batches, need them."""

    def __init__(
        self, crew: Crew, request: Request, run: Path, report: Callable[..., None], stop: threading.Event
    ) -> None:
        self._crew, self._request, self._report, self._stop = crew, request, report, stop
        self._chooser = Chooser(crew, request, run, report)
        self._session: Session | None = None
        self._compiled: Any = None
        """What `compile` made for the model that the session is for."""
        self._batches: Any = None
        self.opened, self.inside, self._stepped = False, False, False

    def release(self) -> None:
        """The script is about to go on with code of its own."""
        if self._session and not self._crew.broken:
            self._session.release()

    def close(self) -> None:
        session, self._session, self._compiled = self._session, None, None
        if session and not self._crew.broken:
            session.close()

    def note_update(self) -> None:
        if not self.inside and self._crew.world.size > 1:
            self._chooser.say("The script trains outside `fit`. That uses one device, and the others wait.")

    @contextmanager
    def steering(self, model: keras.Model, training: bool) -> Iterator[None]:
        """Puts a function of ours where Keras's loop looks for its step."""
        name = "train_function" if training else "test_function"
        if not model.compiled or not (training or self._compiled is model._loss_tracker):
            self.release()
            yield
            return
        if training:
            self.release()
        getattr(model, f"make_{name}")()
        own, fresh, before = getattr(model, name), training, self.inside

        def function(iterator: Any) -> Any:
            nonlocal fresh
            logs = None
            for given in itertools.islice(iterator, model.steps_per_execution):
                data = tf.nest.map_structure(_unless_optional, given)
                if self._stop.is_set():
                    self._stop.clear()
                    raise KeyboardInterrupt
                # A callback may have fitted another model meanwhile.
                if fresh or (training and self._compiled is not model._loss_tracker):
                    self._open(model, data, _specs(iterator, data))
                    fresh = False
                logs = self._step(model, data, iterator, training)
                logs = own(iter([data])) if logs is None else logs
                if training and not self._stepped:
                    self._stepped = True
                    self._report("stepped")
            if logs is None:
                raise StopIteration
            return logs

        setattr(model, name, function)
        self.inside = True
        try:
            yield
        finally:
            self.inside = before
            if getattr(model, name) is function:
                setattr(model, name, own)
            if training:
                self.release()

    def _step(self, model: keras.Model, data: Any, iterator: Any, training: bool) -> Any:
        """Returns None if the step is left to Keras."""
        if not self._session:
            return None
        try:
            if not training and isinstance(self._session, Driver) and overridden(model, "test_step"):
                raise Unsplittable("it has its own test_step")
            return self._session.step(data, _specs(iterator, data), training)
        except Unsplittable as obstacle:
            if training:
                raise _refusal(model, obstacle) from None
            self._chooser.say(f"{model.name} is evaluated on one device, because {obstacle}.")
            return self.release()

    def _open(self, model: keras.Model, data: Any, specs: list[tf.TensorSpec]) -> None:
        batches = (outline_of(data), specs, leaves(data)[0].shape[0], model.optimizer)
        if self._compiled is model._loss_tracker and self._batches == batches:
            return
        self.close()
        self._report("fit")
        self._chooser.build(model, data)
        chance = random.getstate()  # Keras draws its seeds from it, so the script must find it unchanged.
        try:
            self._session = self._chooser.choose(model, data, specs)
        except Unsplittable as obstacle:
            raise _refusal(model, obstacle) from None
        random.setstate(chance)
        if self._request.dry_run:
            raise Halt("done")
        self._compiled, self._batches, self.opened = model._loss_tracker, batches, True


def _unless_optional(x: Any) -> Any:
    return None if isinstance(x, tf.experimental.Optional) else x


def _specs(iterator: Any, data: Any) -> list[tf.TensorSpec]:
    """Of all batches that the iterator gives, unless they are sparse or ragged."""
    specs = [x for x in tf.nest.flatten(iterator.element_spec) if isinstance(x, tf.TensorSpec)]
    return [
        tf.TensorSpec([None, *(spec.shape[1:] if spec.shape.rank else [None] * (len(x.shape) - 1))], x.dtype)
        for spec, x in zip(specs, leaves(data), strict=False)
    ]


def _refusal(model: keras.Model, obstacle: Unsplittable) -> Halt:
    advice = "Change that, or launch it on one device."
    return Halt(InputError(f"{model.name} cannot be split and train the same: {obstacle}. {advice}"))
