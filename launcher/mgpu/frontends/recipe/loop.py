"""The training loop: steps, validation, checkpoints, and when to stop."""

import gc
import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np

from mgpu.data.order import training_batches
from mgpu.engine.feed import ahead
from mgpu.engine.timeline import Timeline, peak_bytes
from mgpu.errors import InputError, MgpuError
from mgpu.files import writing
from mgpu.frontends.recipe.course import Course
from mgpu.frontends.recipe.trainer import NotFinite, Trainer
from mgpu.run.checkpoints import CHECKPOINTED, Checkpoints, identity, read_progress
from mgpu.run.metrics import Metrics

_NAMED_EXAMPLES = 256


class _RankStatus(NamedTuple):
    peak_bytes: int
    busy: float
    stop: bool
    save: bool


class Loop:
    """Drives a `Trainer` from its last checkpoint to the end of a launch."""

    def __init__(
        self,
        trainer: Trainer,
        run: Path,
        stop: threading.Event,
        report: Callable[..., None],
        scorer: Callable[[Path], dict[str, float]],
        patient: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        """`report(kind, **facts)` tells the user what happens, and `scorer` scores a checkpoint's outputs.
        Both are called on rank 0 only. `patient()` surrounds what may rest for long without being frozen."""
        self._trainer, self._run, self._stop, self._scorer = trainer, run, stop, scorer
        self._settings, self._world = trainer.settings, trainer.world
        self._report = report if self._world.rank == 0 else lambda kind, **facts: None
        self._checkpoints = Checkpoints(run / "checkpoints")
        self._metrics: Metrics | None = None
        self._mark = (time.perf_counter(), self._world.waited)
        self._saved_at = time.monotonic()
        self._started, self._patient = False, patient
        trainer.saver.patient, trainer.saver.committed = patient, (run / CHECKPOINTED).touch

    @property
    def rescuable(self) -> bool:
        """Whether there is progress to save, and the state is that of a whole step."""
        trainer = self._trainer
        return self._started and trainer.intact and trainer.progress.step > 0 and not trainer.saver.failed

    def _agreed(self, choose: Callable[[], Path | None]) -> Path | None:
        """The checkpoint that rank 0 chooses, of which every rank sees the same copy."""
        world = self._world
        with self._patient():
            path = world.share(choose() if world.rank == 0 else None)[0]
            seen = world.share(identity(path) if path else None)
        if strangers := [str(rank) for rank, found in enumerate(seen) if found != seen[0]]:
            raise InputError(
                f"Rank 0 has the checkpoint {path}, but rank {', '.join(strangers)} sees none there, or "
                "another. Put it on a file system that all hosts share."
            )
        return path

    def restore(self, scale: str, earlier_scale: str) -> None:
        """The launcher has verified the latest checkpoint. The scales are those of the run's marker."""
        trainer, checkpoints, source = self._trainer, self._checkpoints, self._settings.init_from
        if path := self._agreed(lambda: next(map(checkpoints.path, checkpoints.steps()[::-1]), None)):
            with self._patient():
                trainer.load(path)
            precision = trainer.progress.precision
            trainer.progress = read_progress(path).model_copy(update={"precision": precision})
        elif source and (path := self._agreed(Checkpoints(source / "checkpoints").preferred)):
            with self._patient():
                trainer.load(path, weights_only=True)
        else:
            trainer.initialise()
        rescaled = trainer.progress.rescale(self._settings.criterion, scale, earlier_scale)
        if rescaled and not trainer.validation:
            trainer.progress.best_step = None  # No later step could replace it.

    def train(self, until: int | None, profile: bool = False) -> str:
        """Returns why it ended: `done`, `no improvement` or `stopped`."""
        trainer, settings, progress = self._trainer, self._settings, self._trainer.progress
        course = Course(settings, trainer.training, trainer.validation is not None, until)
        if not course.ending(progress):
            trainer.rehearse(lambda done, total: self._report("compiling", done=done, total=total))
        order = training_batches(trainer.training, settings.batch_size, settings.seed, progress.step)
        numbered = enumerate(order, progress.step + 1)
        batches = ahead(
            (trainer.executor.prepared(trainer.feed.batch(trainer.training, indices, step)), indices)
            for step, indices in numbered
        )
        if self._world.rank == 0:
            with writing(self._run):
                self._metrics = Metrics(self._run, progress.step, progress.validated_step)
        self._report("training", step=progress.step, last=course.last)
        timeline = Timeline(self._world, self._run, profile)
        self._started, stopped, save = True, False, False
        try:
            while True:
                if not stopped and course.validation_due(progress):
                    save |= self._validate()
                    # A scheduler that has asked for a stop may not wait for one more step.
                    stopped = any(self._world.share(self._stop.is_set()))
                ending = "stopped" if stopped else course.ending(progress)
                self._mark, stalled = (time.perf_counter(), self._world.waited), trainer.saver.stalled
                if progress.step and (save or ending):
                    self.save(wait=ending is not None)
                if ending:
                    return ending
                with timeline.step(progress.step + 1, progress.step + 1 == course.last):
                    stopped, save = self._step(batches, course.per_epoch, stalled)
        finally:
            if self._metrics:
                self._metrics.close()

    def _step(self, batches: Iterator[Any], per_epoch: int, stalled: float) -> tuple[bool, bool]:
        """Returns whether to stop, and whether to save. `stalled` is the saver's count before this turn."""
        trainer, progress = self._trainer, self._trainer.progress
        with self._world.clock.span("input"):
            batch, indices = next(batches)
        try:
            outcome = trainer.step(batch, self._status)
        except NotFinite as error:
            self._give_up(error, indices)
        if not gc.isenabled():  # It rests during start-up. What exists by now stays, so skip it.
            gc.freeze()
            gc.enable()
        peaks, busy, stops, saves = zip(*outcome.remarks, strict=True)
        self._record(
            "step",
            loss=outcome.loss,
            tokens=batch.tokens,
            seconds=time.perf_counter() - self._mark[0],
            peak_bytes=peaks,
            busy=busy,
            epoch=(progress.step - 1) // per_epoch + 1,
            learning_rate=outcome.learning_rate,
            gradient_norm=outcome.gradient_norm,
            save_seconds=trainer.saver.stalled - stalled,
        )
        return any(stops), saves[0] or progress.step % self._settings.checkpoint_every == 0

    def _give_up(self, error: NotFinite, indices: np.ndarray) -> NoReturn:
        """The weights may be what is wrong, so their checkpoint displaces no older one."""
        step, numbers = self._trainer.progress.step, np.sort(indices) + 1
        self._started = False
        more = f" and {len(numbers) - _NAMED_EXAMPLES} more" if len(numbers) > _NAMED_EXAMPLES else ""
        message = (
            f"{error}\nThat step has the examples {', '.join(map(str, numbers[:_NAMED_EXAMPLES]))}{more}, "
            "counting from 1 those that are trained on."
        )
        try:
            if step:
                self._trainer.save(self._checkpoints, prune=False)
                message += f"\nIt changed nothing, and step {step} has a checkpoint."
        except MgpuError as unsaved:
            message += f"\n{unsaved}"
        raise MgpuError(message)

    def _status(self) -> _RankStatus:
        start, waited = self._mark
        busy = 1 - (self._world.waited - waited) / (time.perf_counter() - start)
        overdue = time.monotonic() - self._saved_at > 60 * self._settings.checkpoint_minutes
        return _RankStatus(peak_bytes(), round(busy, 3), self._stop.is_set(), overdue)

    def _record(self, kind: str, **facts: Any) -> None:
        record = {"step": self._trainer.progress.step, **facts}
        if self._metrics:
            with writing(self._run):
                self._metrics.write(record)
        self._report(kind, **record)

    def _validate(self) -> bool:
        """Returns whether this step is a new best."""
        trainer, progress = self._trainer, self._trainer.progress
        assert trainer.validation is not None
        scores = {"loss": trainer.evaluate(trainer.validation)}
        if progress.criterion != "loss" or self._settings.valid_script:
            self.save()
            with self._patient():
                scored = self._scorer(self._checkpoints.path(progress.step)) if self._world.rank == 0 else {}
            scores |= self._world.share(scored)[0]
        best = {"loss": "lowest", "script": "highest", **trainer.task.metrics}[progress.criterion]
        loss = scores[progress.criterion] * (1 if best == "lowest" else -1)
        improved = math.isfinite(loss) and (progress.best_loss is None or loss < progress.best_loss)
        progress.validated_step, progress.failures = progress.step, 0 if improved else progress.failures + 1
        if improved:
            progress.best_step, progress.best_loss = progress.step, loss
        elif progress.failures % self._settings.decay_patience == 0:
            progress.plateaus += 1
        self._record("validation", **{f"valid_{name}": x for name, x in scores.items()}, best=improved)
        return improved

    def save(self, wait: bool = True) -> None:
        if self._metrics:
            with self._patient():
                self._metrics.sync()
        self._trainer.save(self._checkpoints, wait)
        self._saved_at = time.monotonic()
