"""Choosing how a compiled model trains: on the engine, mirrored, or with Keras's own step on one device."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from mgpu.errors import InputError
from mgpu.files import write_whole
from mgpu.recipe.settings import Parallel
from mgpu.script import losses, planning
from mgpu.script.calls import forward
from mgpu.script.crew import Crew
from mgpu.script.division import Division
from mgpu.script.driver import Driver
from mgpu.script.graphs import Unsplittable, variables_behind
from mgpu.script.mirror import Mirror
from mgpu.script.outline import Outline
from mgpu.script.request import Halt, Request
from mgpu.script.rule import Rule
from mgpu.script.sending import for_training
from mgpu.script.trial import Findings, examine, examine_call

Session = Driver | Mirror


def overridden(model: keras.Model, *names: str) -> list[str]:
    return [n for n in names if getattr(getattr(model, n), "__func__", None) is not getattr(keras.Model, n)]


def _require_stock_step(model: keras.Model, data: Any) -> None:
    if hooks := overridden(model, "train_step", "compute_loss", "compute_metrics"):
        raise Unsplittable(f"it has its own {hooks[0]}")
    if not (model._compile_loss and model.trainable_weights):
        raise Unsplittable("it has no compiled loss, or nothing to train")
    if not all(isinstance(x, tf.Tensor | None) for x in tf.nest.flatten(data)):
        raise Unsplittable("its batches are sparse or ragged")


@contextmanager
def _engine_traces() -> Iterator[None]:
    """Keras has traced the model by now. If its parts fail on other shapes, it can still train whole."""
    try:
        yield
    except (Unsplittable, tf.errors.ResourceExhaustedError):
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:200]
        raise Unsplittable(f"it cannot be cut into blocks ({type(error).__name__}: {cause})") from error


class _Crowded(Exception):
    """The model has its best chance to fit with Keras's own step."""


class Chooser:
    def __init__(self, crew: Crew, request: Request, run: Path, report: Callable[..., None]) -> None:
        self._crew, self._request, self._run, self._report = crew, request, run, report
        self._said: set[str] = set()
        self._idle: set[int] = set()
        """The ids of weights that get no gradient. A gradient of zeros would let them decay."""
        self.doubtful = False
        """The latest choice was made since no plan fits, and may well run out of memory."""
        self._pinned = request.pins not in (Parallel(), Parallel(data=crew.world.size))

    def say(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._report("note", text=text)

    def build(self, model: keras.Model, data: Any) -> None:
        """Creates the variables that Keras's first step would. A stock step's optimizer is left for later."""

        def step(data: Any) -> None:
            if overridden(model, "train_step"):
                model.train_step(data)
                return
            x, y, weights = keras.utils.unpack_x_y_sample_weight(data)
            predictions = forward(model, data)
            reached = variables_behind(model._compute_loss(x, y, predictions, weights))
            self._idle = {id(v) for v in model.trainable_weights if id(v.handle) not in reached}
            model.compute_metrics(x, y, predictions, weights)

        self._idle = set()
        if not model.run_eagerly:
            tf.function(step, autograph=False).get_concrete_function(data)

    def choose(self, model: keras.Model, data: Any, specs: list[tf.TensorSpec]) -> Session | None:
        ranks, asked = self._crew.world.size, self._pinned or self._request.failures > 0
        custom = overridden(model, "train_step", "compute_loss")
        findings = functools.cache(
            lambda: examine(model.train_step, data) if custom else examine_call(model, data, training=True)
        )
        self.doubtful = False
        if self._crew.broken or self._crew.dismissed:
            return self._leave_to_keras(model, ", because the other ranks have stopped")
        if model.run_eagerly or model._distribute_strategy:
            if ranks > 1 or asked:
                raise Unsplittable(
                    "it runs eagerly" if model.run_eagerly else "it has a tf.distribute strategy"
                )
            return None
        because = ""
        try:
            if driver := self._drive(model, data, specs, findings, asked):
                return driver
        except _Crowded:
            return self._leave_to_keras(model, ", because no split of it would fit the memory")
        except Unsplittable as obstacle:
            because = f", because {obstacle}"
            if asked:
                way = (
                    "Leave out --layout and --set" if self._pinned else "Use more devices or a smaller batch"
                )
                text = f"{model.name} needs all its weights and one pass on each device, because {obstacle}."
                raise Halt(InputError(f"{text} {way}.")) from None
        if ranks == 1:
            return self._leave_to_keras(model, because)
        if not findings().means:
            return self._leave_to_keras(model, f", because {findings().obstacles}")
        mirror = Mirror(self._crew, model, findings(), data, self._idle)
        self.say(f"{model.name} trains on {ranks} whole copies, each on a share of the batch{because}.")
        for other, reason in findings().unsplittable.items():
            self.say(f"Every device runs the model {other.name} on the whole batch, because {reason}.")
        self._say_differences(model, findings())
        return mirror

    def _leave_to_keras(self, model: keras.Model, because: str) -> Session | None:
        """There is no session then."""
        where = " on one device, while the others wait" if self._crew.world.size > 1 else ""
        self.say(f"{model.name} trains with Keras's own step{where}{because}.")
        return None

    def _drive(
        self, model: keras.Model, data: Any, specs: Any, findings: Callable[[], Findings], asked: bool
    ) -> Driver | None:
        """Returns None if the engine would gain nothing."""
        request = self._request
        _require_stock_step(model, data)
        rule = Rule.of(model.optimizer, model.trainable_weights)
        if self._idle and rule.kind is keras.optimizers.Ftrl:
            raise Unsplittable("Ftrl would reset the weights that get no gradient")
        with _engine_traces():
            first = Division(Outline.static(model, data))
            if not (asked or planning.gains(first, request)):
                return None
            findings().require_rows_alone(model)
            if not first.loss:
                losses.require_additive(model, data)
            slots = sum(index is not None for index, _ in rule.owners(1))
            problem = planning.problem(first, data, slots, request)
        report = planning.plan(problem, request)
        write_whole(self._run / "plan.json", report.model_dump_json(indent=1))
        if not (report.fits or asked) and planning.may_fit_whole(first.outline, slots, request):
            self.doubtful = planning.keras_bytes(first.outline, problem.devices) > problem.memory
            if self.doubtful:
                self._report("doubtful")
                self.say(
                    f"No plan for {model.name} fits the memory. Its first step will tell if it fits whole."
                )
                if not planning.copies_save_memory(first.outline, problem.devices):
                    raise _Crowded
            return None
        with _engine_traces():
            division = Division(Outline(model, data, specs, training=True))
            chain = for_training(division.chain, report)
        if request.dry_run or not report.fits:
            raise Halt("plan")
        self._report("plan", model=model.name)
        self._say_differences(model, findings())
        return Driver(self._crew, division, chain, rule, report, data, self._idle)

    def _say_differences(self, model: keras.Model, findings: Findings) -> None:
        if findings.random:
            self.say(f"Dropout and noise in {model.name} draw other random numbers than in Keras alone.")
