"""One rank's model: its state, and the steps and evaluations that all ranks take together."""

import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from mgpu.comm.world import World
from mgpu.data.order import longest
from mgpu.data.prepared import require_whole
from mgpu.engine.chain import Chain
from mgpu.engine.executor import Executor, Inputs
from mgpu.engine.feed import Batch, Feed, ahead
from mgpu.engine.flat_params import FlatParams
from mgpu.engine.initial import Initial
from mgpu.engine.layout import SLOTS, Plan
from mgpu.engine.optimizer import Optimizer
from mgpu.engine.padding import padded_lengths
from mgpu.engine.passes import States
from mgpu.engine.program_cache import Turns
from mgpu.engine.recipe_rule import RecipeRule
from mgpu.engine.recurrent_state import Carry
from mgpu.engine.replay import Replay
from mgpu.engine.saver import Saver
from mgpu.engine.split import Splitter
from mgpu.errors import MgpuError
from mgpu.files import full_disk
from mgpu.frontends.recipe.inherited import Inherited
from mgpu.frontends.recipe.rate import learning_rate
from mgpu.frontends.recipe.validation import ValidationFeed
from mgpu.model import Examples, Fields, Loss
from mgpu.recipe.load import Recipe
from mgpu.run.checkpoints import CARRIED, WEIGHTS, Checkpoints, Progress, tensor_path
from mgpu.run.tensor_files import Range, TensorFile


class NotFinite(MgpuError):
    """Raised on all ranks together, with the state still that of the step before."""


class ValidationOutOfMemory(Exception):
    """Smaller batches for validation would cure it, and training could stay as it is."""


@dataclass(frozen=True)
class Outcome:
    """The figures of one training step."""

    loss: float
    """Per target token."""
    gradient_norm: float | None
    """Before clipping. None if float16 overflowed and the step was skipped."""
    learning_rate: float
    remarks: list[Any]
    """What each rank sent along."""


class Trainer:
    """One rank's part of a recipe's training: its model, its optimizer and its share of each batch."""

    def __init__(self, recipe: Recipe, data: Path, plan: Plan, world: World) -> None:
        self.settings, self.world, self.task = recipe.train, world, recipe.task()
        self._data = data
        require_whole(data)
        training, self.validation = self.task.examples(data, "train"), self.task.examples(data, "valid")
        assert training is not None
        self.training: Examples = training
        self.progress = Progress(precision=plan.precision)
        self.intact = True
        """False while the weights are half updated."""
        self._chain = Chain(self.task, data, plan.precision)
        self.store = FlatParams(self._chain, plan, world.rank)
        self.executor = Executor(self._chain, self.store, plan, world)
        self.optimizer = Optimizer(self.store, world, plan, SLOTS[self.settings.optimizer])
        self.rule = RecipeRule(self.settings, self.optimizer, world, plan)
        self._kinds = (WEIGHTS, *SLOTS[self.settings.optimizer])
        size, static = self.settings.batch_size, plan.xla == "blocks"
        shapes = padded_lengths(training, size) if static else ()
        splitter = Splitter(plan.layout, size, longest(training), plan.along_time, shapes)
        self.feed = Feed(splitter, world.rank, self.settings.seed)
        self._validation_feed = functools.cache(
            lambda examples: ValidationFeed(examples, self.feed, plan.validation_parts)
        )
        turns = Turns(world, plan.layout.place(world.rank)[0])

        def replayed(name: str, function: Callable[[Any], Any]) -> Callable[[Any], Any]:
            return Replay(name, function, world.clock, turns.turn) if static else function

        self._passes = replayed("passes", self._passes_and_totals)
        self._update = replayed("update", self.rule.apply)
        self._evaluate = replayed("validation", self.executor.queue)
        self._parts: dict[str, Optimizer | Carry] = dict.fromkeys(self._kinds, self.optimizer)
        self._shapes = dict.fromkeys(self._parts, self.store.shapes)
        self._carry = Carry(self._chain, plan, splitter, world.rank)
        if training.order == "streams":
            self._parts[CARRIED], self._shapes[CARRIED] = self._carry, self._carry.shapes
        self.saver = Saver(world, self._shapes)

    def initialise(self) -> None:
        self.optimizer.load(WEIGHTS, Initial(self.settings.seed, self.store.buckets).read)

    def load(self, checkpoint: Path, weights_only: bool = False) -> None:
        if weights_only:
            base, fresh = self.settings.init_from, Initial(self.settings.seed, self.store.buckets).read
            assert base is not None
            inherited = Inherited(self.task, self._data, base, checkpoint, self.store.shapes, fresh)
            return self.optimizer.load(WEIGHTS, inherited.read)
        for kind in self._parts:
            file = TensorFile(tensor_path(checkpoint, kind))
            file.require(self._shapes[kind])
            self._parts[kind].load(kind, file.read)

    def save(self, checkpoints: Checkpoints, wait: bool = True, prune: bool = True) -> None:
        """Without `wait`, the checkpoint is completed during later steps, or by `saver.finish()`."""
        state: dict[str, Iterable[Range]] = {kind: self.optimizer.dump(kind) for kind in self._kinds}
        if CARRIED in self._parts:
            state[CARRIED] = list(self._carry.dump(CARRIED))
        self.saver.start(checkpoints, self.progress, self.settings.keep_checkpoints if prune else None, state)
        if wait:
            self.saver.finish()

    def rehearse(self, compiling: Callable[[int, int], None] = lambda done, total: None) -> None:
        """Runs the batches that could fail or stall later, leaving the weights as they are.

        Those are all static shapes, which `compiling(done, total)` counts. Otherwise step 1 is the largest
        batch itself, so only a resumed run tries it here, and validation only if its examples are longer.
        """
        splitter = self.feed.splitter
        shapes = splitter.shapes[::-1] or ([splitter.longest] if self.progress.step else [])
        batches = [(self.feed.padded(self.training, lengths), True) for lengths in shapes]
        if self.validation:
            feed = self._validation_feed(self.validation)
            if splitter.shapes or feed.outgrows_training:
                batches += [(batch, False) for batch in feed.largest()]
        for done, (batch, training) in enumerate(batches):
            if splitter.shapes:
                compiling(done, len(batches))
            if training:
                self._passes((self.executor.inputs(batch, 0.0, {}), self.rule.controls(1.0, 0.0, 1)))
                self.store.clear()
            else:
                self._validate(batch, {})
            self.world.share(None)

    def _passes_and_totals(self, given: tuple[Inputs, Any]) -> tuple[tf.Tensor, dict[int, States]]:
        inputs, controls = given
        loss, states = self.executor.queue(inputs)
        with self.world.clock.span("compute", "gradient norm"):
            return self.rule.totals(loss, controls), states

    def step(self, batch: Batch, remark: Any = lambda: None) -> Outcome:
        """Trains on a batch. Ranks exchange one control message a step, and `remark()` travels in it.

        No rank queues its update before that message, which says that all have queued their passes.
        """
        settings, progress = self.settings, self.progress
        scaled = progress.precision == "float16"
        scale = progress.loss_scale.value if scaled else 1.0
        count = batch.examples if self._chain.loss.mean_over == "examples" else batch.tokens
        rate = learning_rate(settings, progress.step + 1, progress.plateaus)
        inputs = self.executor.inputs(batch, scale / count, self._carry.states)
        totals, states = self._passes((inputs, self.rule.controls(scale, rate, progress.updates + 1)))
        self.saver.release()
        written, remarks = zip(*self.world.share((self.saver.written(), remark())), strict=True)
        if all(written):
            self.saver.complete()
        self.intact = False
        with self.world.clock.span("compute", "update"):
            total, norm = _read(self._update(totals))
        self.intact = True
        loss = total / batch.tokens
        if math.isfinite(loss + norm):
            progress.updates += 1
            if scaled:
                progress.loss_scale.succeeded()
        elif not (scaled and math.isfinite(loss) and progress.loss_scale.overflowed()):
            advice = (
                "Use train.precision=bfloat16 or float32." if scaled else "Try a lower train.learning_rate."
            )
            raise NotFinite(f"The loss or its gradient is not finite at step {progress.step + 1}. {advice}")
        progress.step += 1
        if CARRIED in self._parts:
            self._carry.states = states
        return Outcome(loss, norm if math.isfinite(norm) else None, rate, list(remarks))

    def _validate(self, batch: Batch, states: dict[int, States]) -> tuple[float, dict[int, States]]:
        try:
            loss, states = self._evaluate(self.executor.inputs(batch, None, states))
        except tf.errors.ResourceExhaustedError as error:
            if full_disk(error):
                raise
            raise ValidationOutOfMemory from error
        return _read(loss), states

    def evaluate(self, examples: Examples) -> float:
        """The loss per target token."""
        states: dict[int, States] = {}
        total = 0.0
        for batch in ahead(self._validation_feed(examples).batches()):
            loss, states = self._validate(batch, states)
            total += loss
        return sum(self.world.share(total)) / int(examples.lengths[:, -1].sum())

    def predict(self, fields: Fields) -> np.ndarray:
        """The likeliest id for each of the [time, rows] targets, which must not be padded."""
        assert isinstance(self._chain.loss, Loss)
        shape = fields[self._chain.loss.targets].shape
        return self.executor.predict(self.feed.given(fields, shape[1])).reshape(shape)


def _read(x: tf.Tensor) -> Any:
    """Brings a result to the host. This is where a step waits for its device."""
    return x.numpy().tolist()
