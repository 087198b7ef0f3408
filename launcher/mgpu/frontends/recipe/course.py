"""When a run validates and when it ends. Free of TensorFlow, so that the launcher can tell a finished run."""

from pathlib import Path
from typing import Self

from mgpu.data.order import steps_per_epoch
from mgpu.model import Examples
from mgpu.recipe.load import Recipe
from mgpu.recipe.settings import Train
from mgpu.run.checkpoints import Progress


class Course:
    """The steps at which a run validates and ends."""

    def __init__(self, settings: Train, training: Examples, validates: bool, until: int | None) -> None:
        self.per_epoch = steps_per_epoch(training, settings.batch_size)
        self.last = min(until or settings.max_steps, settings.max_steps, settings.max_epochs * self.per_epoch)
        self._every = self.per_epoch if settings.validate_every == "epoch" else settings.validate_every
        self._validates, self._patience = validates, settings.patience

    @classmethod
    def of(cls, recipe: Recipe, data: Path, until: int | None) -> Self:
        task = recipe.task()
        training = task.examples(data, "train")
        assert training is not None
        return cls(recipe.train, training, task.examples(data, "valid") is not None, until)

    def validation_due(self, progress: Progress) -> bool:
        on_schedule = progress.step % self._every == 0
        return self._validates and on_schedule and progress.step > progress.validated_step

    def ending(self, progress: Progress) -> str | None:
        """Why training ends here, if it does: `done` or `no improvement`."""
        if self.validation_due(progress):
            return None
        if progress.failures > self._patience:
            return "no improvement"
        return "done" if progress.step >= self.last else None
