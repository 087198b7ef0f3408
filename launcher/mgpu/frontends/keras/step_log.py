"""A script's metrics.jsonl."""

import math
from pathlib import Path

from mgpu.files import writing
from mgpu.run.metrics import Metrics


class StepLog:
    """Counts the training steps of all of a script's models, and writes a line for each."""

    def __init__(self, run: Path) -> None:
        self._run = run
        self._metrics: Metrics | None = None
        self.step = self._validated_step = 0

    def go_on_from(self, step: int, validated: bool) -> None:
        """Lines of later steps are set aside, since those steps will be taken again."""
        self.close()
        self.step, self._validated_step = step, step if validated else step - 1

    def add_step(self, loss: float | None, rows: int, seconds: float, peak_bytes: list[int]) -> None:
        self._write(self.step + 1, loss=_finite(loss), rows=rows, seconds=seconds, peak_bytes=peak_bytes)
        self.step += 1

    def add_validation(self, loss: float) -> None:
        self._write(self.step, valid_loss=_finite(loss))

    def _write(self, step: int, **figures: object) -> None:
        with writing(self._run):
            if self._metrics is None:
                self._metrics = Metrics(self._run, self.step, self._validated_step, plotted=False)
            self._metrics.write({"step": step, **figures})

    def sync(self) -> None:
        if self._metrics:
            self._metrics.sync()

    def close(self) -> None:
        if self._metrics:
            self._metrics.close()
        self._metrics = None


def _finite(loss: float | None) -> float | None:
    """JSON has no words for the others."""
    return loss if loss is not None and math.isfinite(loss) else None
