"""Taking over `fit`: Keras keeps its loop and callbacks, and each step goes to all ranks."""

import itertools
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import keras
import tensorflow as tf

from mgpu.errors import InputError
from mgpu.script.choice import Chooser, Session, overridden
from mgpu.script.crew import Crew
from mgpu.script.driver import Driver
from mgpu.script.graphs import Unsplittable, leaves, outline_of
from mgpu.script.losses import averaged_as_in_keras
from mgpu.script.originals import Originals
from mgpu.script.request import Halt, Request


class Fitting:
    """One model at a time is on the ranks. It stays there until another, or other batches, need them."""

    def __init__(
        self,
        crew: Crew,
        request: Request,
        run: Path,
        report: Callable[..., None],
        leave: Callable[[Halt], NoReturn],
    ) -> None:
        """`leave` ends the process at once."""
        self._crew, self._request, self._report, self._leave = crew, request, report, leave
        self.signals, self.dry_run = crew.signals, request.dry_run
        self.originals = Originals(request.originals)
        self.originals.watch()
        self.originals.keeping = request.dry_run
        self._chooser = Chooser(crew, request, run, report)
        self._session: Session | None = None
        self._compiled: Any = None
        """What `compile` made for the model that the session is for."""
        self._batches: Any = None
        self._evaluates = True
        """The session can run the model's evaluation too."""
        self.opened, self.inside, self._stepped = False, False, False

    def release(self) -> None:
        """The script is about to go on with code of its own."""
        if self._session:
            self._session.release()

    def close(self) -> None:
        with self._crew.undisturbed():
            session, self._session, self._compiled = self._session, None, None
            if session:
                session.close()

    def halt(self, halt: Halt) -> NoReturn:
        """A script that has trained nothing has nothing to save, and its `finally` could only do harm."""
        if not self._stepped:
            self._leave(halt)
        self.originals.restore()
        raise halt

    def note_update(self) -> None:
        if self.inside:
            return
        if self.dry_run:
            self._chooser.say("The script trains outside `fit`, on one device. The dry run stops there.")
            self._leave(Halt("done"))
        self._stepped = True
        if self._crew.world.size > 1:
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
            if self.signals.terminated:  # The script has taken it for Ctrl-C, and gone on.
                self._leave(Halt("done"))
            self.release()
            self.originals.keeping = True  # Callbacks empty their files before the model can be refused.
        getattr(model, f"make_{name}")()
        own, fresh, before = getattr(model, name), training, self.inside

        def function(iterator: Any) -> Any:
            nonlocal fresh
            if not hasattr(iterator, "element_spec"):  # A callback has called `train_on_batch`.
                return own(iterator)
            logs = None
            for given in itertools.islice(iterator, model.steps_per_execution):
                data = tf.nest.map_structure(_unless_optional, given)
                with self.signals.held(), self._halting(), averaged_as_in_keras(model, iterator):
                    with self._crew.undisturbed():
                        # A callback may have fitted another model meanwhile.
                        if fresh or (training and self._compiled is not model._loss_tracker):
                            self._open(model, data, _specs(iterator, data), own)
                        logs = self._step(model, data, iterator, training)
                    logs = own(iter([data])) if logs is None else logs
                    if fresh:
                        self._note_first_step()
                    fresh = False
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
            if training and not self.dry_run:
                self.originals.discard()
        if training:
            self.release()

    def _note_first_step(self) -> None:
        self.originals.discard()
        self._chooser.doubtful, self._stepped = False, True
        self._report("stepped")

    @contextmanager
    def _halting(self) -> Iterator[None]:
        try:
            yield
        except Halt as halt:
            self.halt(halt)
        except Exception as error:
            self._compiled = None  # Half a step is left on the ranks, so a later one needs a new session.
            if self._chooser.doubtful and isinstance(error, tf.errors.ResourceExhaustedError):
                self.halt(Halt("plan"))
            raise

    def _step(self, model: keras.Model, data: Any, iterator: Any, training: bool) -> Any:
        """Returns None if the step is left to Keras."""
        if not self._session or self._compiled is not model._loss_tracker:
            return None
        if not (training or self._evaluates):
            return None
        try:
            if not training and isinstance(self._session, Driver) and overridden(model, "test_step"):
                raise Unsplittable("it has its own test_step")
            return self._session.step(data, _specs(iterator, data), training)
        except Unsplittable as obstacle:
            if training:
                raise _refusal(model, obstacle) from None
            self._chooser.say(f"{model.name} is evaluated on one device, because {obstacle}.")
            self._evaluates = False
            return None

    def _open(self, model: keras.Model, data: Any, specs: list[tf.TensorSpec], own: Any) -> None:
        """`own` is Keras's step, which the script replaces when it wants a new trace."""
        batches = (outline_of(data), specs, leaves(data)[0].shape[0], model.optimizer, own)
        if self._compiled is model._loss_tracker and self._batches == batches:
            return
        self.close()
        self._report("fit")
        self._evaluates = True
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
