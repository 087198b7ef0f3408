"""One rank's model: its state, and the steps and evaluations that all ranks take together."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from mgpu.checkpoints import CARRIED, WEIGHTS, Checkpoints, Progress, tensor_path
from mgpu.comm.world import World
from mgpu.data.order import fixed_batches, longest
from mgpu.data.prepared import require_whole
from mgpu.engine.carry import Carry, starting
from mgpu.engine.chain import Chain
from mgpu.engine.executor import Executor
from mgpu.engine.feed import Batch, Feed, ahead
from mgpu.engine.inherited import Inherited
from mgpu.engine.initial import Initial
from mgpu.engine.layout import Plan
from mgpu.engine.optimizer import Optimizer
from mgpu.engine.passes import States
from mgpu.engine.rate import learning_rate
from mgpu.engine.saver import Saver
from mgpu.engine.split import Splitter
from mgpu.engine.store import Store
from mgpu.errors import MgpuError
from mgpu.model import Examples, Fields, Loss
from mgpu.recipe.load import Recipe
from mgpu.tensor_files import Range, TensorFile


class NotFinite(MgpuError):
    """Raised on all ranks together, with the state still that of the step before."""


@dataclass(frozen=True)
class Outcome:
    loss: float
    """Per target token."""
    gradient_norm: float | None
    """Before clipping. None if float16 overflowed and the step was skipped."""
    learning_rate: float
    remarks: list[Any]
    """What each rank sent along."""


class Trainer:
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
        self.store = Store(self._chain, plan, world.rank)
        self.executor = Executor(self._chain, self.store, plan, world)
        self.optimizer = Optimizer(self.settings.optimizer, self.store, world, plan.xla != "none", plan.piece)
        splitter = Splitter(
            plan.layout,
            self.settings.batch_size,
            longest(training, self.validation),
            plan.along_time,
            plan.xla == "blocks",
        )
        self.feed = Feed(splitter, world.rank, self.settings.seed)
        self._parts: dict[str, Optimizer | Carry] = dict.fromkeys(self.optimizer.kinds, self.optimizer)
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
        state: dict[str, Iterable[Range]] = {kind: self.optimizer.dump(kind) for kind in self.optimizer.kinds}
        if CARRIED in self._parts:
            state[CARRIED] = list(self._carry.dump(CARRIED))
        self.saver.start(checkpoints, self.progress, self.settings.keep_checkpoints if prune else None, state)
        if wait:
            self.saver.finish()

    def rehearse(self) -> None:
        """Tries the largest batch as step 1 does, leaving the weights as they are."""
        self.executor.run(self.feed.batch(self.training, np.arange(1), step=1), seed=0.0)
        self.store.clear()
        self.world.share(None)

    def step(self, batch: Batch, remark: Any = lambda: None) -> Outcome:
        """Trains on a batch. Ranks exchange one control message a step, and `remark()` travels in it."""
        settings, progress = self.settings, self.progress
        scaled = progress.precision == "float16"
        scale = progress.loss_scale.value if scaled else 1.0
        count = batch.examples if self._chain.loss.mean_over == "examples" else batch.tokens
        states = starting(batch, self._carry.states)
        total = self.executor.run(batch, scale / count, states)
        with self.world.clock.span("compute", "gradient norm"):
            own = total, self.optimizer.squared_norm()
        self.saver.release()
        losses, squares, written, remarks = zip(
            *self.world.share((*own, self.saver.written(), remark())), strict=True
        )
        if all(written):
            self.saver.complete()
        loss, norm = sum(losses) / batch.tokens, math.sqrt(sum(squares)) / scale
        rate = learning_rate(settings, progress.step + 1, progress.plateaus)
        if math.isfinite(loss + norm):
            clip = settings.clip_norm / norm if 0 < settings.clip_norm < norm else 1.0
            clip *= not 0 < settings.grad_norm_clip_to_zero <= norm
            self.intact = False
            with self.world.clock.span("compute", "update"):
                self.optimizer.apply(clip / scale, rate, progress.updates + 1)
            self.intact = True
            progress.updates += 1
            if scaled:
                progress.loss_scale.succeeded()
        elif scaled and math.isfinite(loss) and progress.loss_scale.overflowed():
            self.store.clear()
        else:
            advice = (
                "Use train.precision=bfloat16 or float32." if scaled else "Try a lower train.learning_rate."
            )
            raise NotFinite(f"The loss or its gradient is not finite at step {progress.step + 1}. {advice}")
        progress.step += 1
        if CARRIED in self._parts:
            self._carry.states = states
        return Outcome(loss, norm if math.isfinite(norm) else None, rate, list(remarks))

    def evaluate(self, examples: Examples) -> float:
        """The loss per target token."""
        order = fixed_batches(examples, self.settings.batch_size)
        states: dict[int, States] = {}
        total = 0.0
        for batch in ahead(self.feed.batch(examples, indices, step=0) for indices in order):
            total += self.executor.run(batch, None, states := starting(batch, states))
        return sum(self.world.share(total)) / int(examples.lengths[:, -1].sum())

    def predict(self, fields: Fields) -> np.ndarray:
        """The likeliest id for each of the [time, rows] targets, which must not be padded."""
        assert isinstance(self._chain.loss, Loss)
        shape = fields[self._chain.loss.targets].shape
        return self.executor.predict(self.feed.given(fields, shape[1])).reshape(shape)


def peak_bytes() -> int:
    device = "GPU:0" if tf.config.list_logical_devices("GPU") else "CPU:0"
    return tf.config.experimental.get_memory_info(device)["peak"]
