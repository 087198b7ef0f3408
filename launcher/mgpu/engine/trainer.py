"""One rank's model: its state, and the steps and evaluations that all ranks take together."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from mgpu.checkpoints import Checkpoints, Progress, TensorFile, tensor_path
from mgpu.comm.world import World
from mgpu.data.order import longest, sorted_batches
from mgpu.engine.chain import Chain
from mgpu.engine.executor import Executor
from mgpu.engine.feed import Batch, Feed, ahead
from mgpu.engine.initial import Initial
from mgpu.engine.layout import Plan
from mgpu.engine.optimizer import WEIGHTS, Optimizer
from mgpu.engine.rate import learning_rate
from mgpu.engine.split import Splitter
from mgpu.engine.store import Store
from mgpu.errors import InputError, MgpuError
from mgpu.model import Examples, Fields
from mgpu.recipe.load import Recipe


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
        training, self.validation = self.task.examples(data, "train"), self.task.examples(data, "valid")
        assert training is not None
        self.training: Examples = training
        self.progress = Progress(precision=plan.precision)
        self.intact = True
        """False while the weights are half updated."""
        self._chain = Chain(self.task, data, plan.precision)
        self.store = Store(self._chain, plan, world.rank)
        self.executor = Executor(self._chain, self.store, plan, world)
        self.optimizer = Optimizer(self.settings.optimizer, self.store, world, fuse=plan.xla != "none")
        splitter = Splitter(
            plan.layout,
            self.settings.batch_size,
            longest(training, self.validation),
            plan.along_time,
            plan.xla == "blocks",
        )
        self.feed = Feed(splitter, world.rank, self.settings.seed)

    def initialise(self) -> None:
        self.optimizer.load(WEIGHTS, Initial(self.settings.seed, self.store.buckets).read)

    def load(self, checkpoint: Path, kinds: tuple[str, ...]) -> None:
        for kind in kinds:
            file = TensorFile(tensor_path(checkpoint, kind))
            for name, shape in self.store.shapes.items():
                if file.shapes.get(name) != shape:
                    found = f"has the shape {file.shapes[name]}" if name in file.shapes else "is missing"
                    raise InputError(
                        f"{name} {found} in {checkpoint}; this model needs {shape}. Use the same model keys."
                    )
            self.optimizer.load(kind, file.read)

    def save(self, checkpoints: Checkpoints) -> None:
        world, kinds = self.world, self.optimizer.kinds
        fresh = world.rank == 0 and not checkpoints.path(self.progress.step).exists()
        if fresh:
            checkpoints.begin(kinds, self.store.shapes)
        for kind in kinds if world.share(fresh)[0] else ():
            TensorFile(tensor_path(checkpoints.partial, kind)).write(self.optimizer.dump(kind))
        world.share(None)
        if world.rank == 0:
            checkpoints.commit(self.progress, self.settings.keep_checkpoints)
        world.share(None)

    def rehearse(self) -> None:
        """Tries the largest batch as step 1 does, leaving the weights as they are."""
        self.executor.run(self.feed.batch(self.training, np.arange(1), step=1), seed=0.0)
        self.optimizer.clear()
        self.world.share(None)

    def step(self, batch: Batch, remark: Any = lambda: None) -> Outcome:
        """Trains on a batch. Ranks exchange one control message a step, and `remark()` travels in it."""
        settings, progress = self.settings, self.progress
        scaled = progress.precision == "float16"
        scale = progress.loss_scale.value if scaled else 1.0
        count = batch.examples if self._chain.loss.mean_over == "examples" else batch.tokens
        own = self.executor.run(batch, seed=scale / count), self.optimizer.squared_norm()
        losses, squares, remarks = zip(*self.world.share((*own, remark())), strict=True)
        loss, norm = sum(losses) / batch.tokens, math.sqrt(sum(squares)) / scale
        rate = learning_rate(settings, progress.step + 1)
        if math.isfinite(loss + norm):
            clip = settings.clip_norm / norm if 0 < settings.clip_norm < norm else 1.0
            self.intact = False
            self.optimizer.apply(clip / scale, rate, progress.updates + 1)
            self.intact = True
            progress.updates += 1
            if scaled:
                progress.loss_scale.succeeded()
        elif scaled and math.isfinite(loss) and progress.loss_scale.overflowed():
            self.optimizer.clear()
        else:
            advice = (
                "Use train.precision=bfloat16 or float32." if scaled else "Try a lower train.learning_rate."
            )
            raise MgpuError(f"The loss or its gradient is not finite at step {progress.step + 1}. {advice}")
        progress.step += 1
        return Outcome(loss, norm if math.isfinite(norm) else None, rate, list(remarks))

    def evaluate(self, examples: Examples) -> float:
        """The loss per target token."""
        order = sorted_batches(examples, np.arange(len(examples.lengths)), self.settings.batch_size)
        batches = ahead(self.feed.batch(examples, indices, step=0) for indices in order)
        total = sum(self.executor.run(batch, seed=None) for batch in batches)
        return sum(self.world.share(total)) / int(examples.lengths[:, -1].sum())

    def predict(self, fields: Fields) -> np.ndarray:
        """The likeliest id for each of the [time, rows] targets, which must not be padded."""
        shape = fields[self._chain.loss.targets].shape
        return self.executor.predict(self.feed.given(fields, shape[1])).reshape(shape)


def peak_bytes() -> int:
    device = "GPU:0" if tf.config.list_logical_devices("GPU") else "CPU:0"
    return tf.config.experimental.get_memory_info(device)["peak"]
